"""Which pools an accelerated pod goes to, and the affinity that sends it there."""

from typing import NamedTuple

from webhook.decision.demand import MODEL_ANNOTATION, Demand
from webhook.decision.draft import Draft
from webhook.decision.result import UnmetRequest, annotation_field
from webhook.decision.steering import Route, Steering, steering_to
from webhook.kube.pods import effective_amounts
from webhook.kube.selectors import INSTANCE_TYPE, Requirement, Selection, Term
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.text import listed


class Placement(NamedTuple):
    amounts: dict[str, float]
    declared: Shapes  # of the pod's accelerator
    selectable: Shapes  # of those, the ones open to its namespace that its own selection doesn't rule out
    usable: Shapes  # of those, the ones that can hold it
    conventional: Shapes  # the conventional shapes that it could use
    steering: Steering | None
    route: Route | None  # to require, where that is provably safe
    confined: bool  # whether it will be able to run in the usable pools only


def takes_affinity(pod: Draft) -> bool:
    """Affinity on a pod whose node is settled can only make it fail there."""
    return not pod.from_daemonset and not pod.spec.get("nodeName")


def place(pod: Draft, demand: Demand, policy: Policy) -> Placement:
    index = policy.index
    amounts = effective_amounts(demand.asks)
    own = 0
    for accelerator in demand.accelerators:
        own |= index.of_accelerator.get(accelerator.name, 0)
    surely, possibly = index.selected(pod.selection)
    declared = own & index.declared
    allowed = declared & policy.open_to(pod.namespace)
    holding = index.holding(amounts) if len(demand.accelerators) == 1 else 0
    selectable = allowed & possibly
    usable = selectable & holding

    steering, route, confined = None, None, False
    # With no usable pool, the figures may be wrong (time-slicing), so the pod still gets the tolerations.
    if selectable:
        steering = policy.derived(steering_to, usable or selectable, declared & ~(allowed & holding))
    if steering and usable:
        confined = any(_already_on(pod.selection, each.alternatives) for each in steering.routes)
        if not confined and usable & surely and takes_affinity(pod) and not demand.holds_shared_claim:
            route = next((each for each in steering.routes if pod.can_require(len(each.alternatives))), None)
    conventional = own & ~index.declared & possibly & holding
    return Placement(
        amounts, declared, selectable, usable, conventional, steering, route, confined or route is not None
    )


def _already_on(selection: Selection, alternatives: list[Term]) -> bool:
    if not selection.selector and not any(selection.terms):
        return False
    keys = {need.key for wanted in alternatives for need in wanted}
    selector = [need for need in selection.selector if need.key in keys]

    def confines(term: Term) -> bool:
        own = [*selector, *term]
        return any(all(any(has.implies(need) for has in own) for need in wanted) for wanted in alternatives)

    return all(map(confines, selection.terms))


def require_model(pod: Draft, demand: Demand, policy: Policy) -> None:
    """Every autoscaler knows a node's instance type at zero nodes, which it doesn't of a GPU product label."""
    index, models = policy.index, listed(demand.models)
    own = sum(index.of_accelerator.get(accelerator.name, 0) for accelerator in demand.accelerators)
    shapes = own & sum(index.of_model[model] for model in demand.models)
    if not shapes:
        cause = f"{models} is not a model of {listed(each.name for each in demand.accelerators)}"
        raise UnmetRequest("conflicting-request", MODEL_ANNOTATION, cause, "Name a model of what the pod requests.")
    if not takes_affinity(pod) or not pod.can_require() or not shapes & index.selected(pod.selection)[1]:
        cause = f"the pod's own choice of nodes wins over {models}"
        pod.note("model-ignored", annotation_field(MODEL_ANNOTATION), cause, "Remove one of them.")
        return
    wanted = policy.derived(_instance_types, shapes & ~index.unnamed_hyperpod(pod.selection))
    if not _already_on(pod.selection, [[wanted]]):
        pod.require([[wanted.expression()]])
        pod.selection = Selection.of(pod.spec, pod.terms)
        pod.record("model", models)


def _instance_types(policy: Policy, shapes: Shapes) -> Requirement:
    return Requirement(INSTANCE_TYPE, "In", sorted({shape.instance_type for shape in policy.index.members(shapes)}))
