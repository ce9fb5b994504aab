"""Which pools an accelerated pod goes to, and the affinity that sends it there."""

from dataclasses import dataclass

from webhook.decision.demand import Demand
from webhook.decision.draft import Draft
from webhook.decision.steering import Route, Steering, steering_to
from webhook.kube.pods import effective_amounts
from webhook.kube.selectors import ANYWHERE, Selection, Term
from webhook.policy.index import Shapes
from webhook.policy.model import Policy


@dataclass(slots=True)
class Placement:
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
        confined = pod.selection is not ANYWHERE and any(
            already_on(pod.selection, each.alternatives) for each in steering.routes
        )
        if not confined and usable & surely and takes_affinity(pod) and not demand.holds_shared_claim:
            for route in steering.routes:
                if pod.can_require(len(route.alternatives)):
                    break
            else:
                route = None
    conventional = own & ~index.declared & possibly & holding
    return Placement(
        amounts, declared, selectable, usable, conventional, steering, route, confined or route is not None
    )


def already_on(selection: Selection, alternatives: list[Term]) -> bool:
    keys = {need.key for wanted in alternatives for need in wanted}
    selector = [need for need in selection.selector if need.key in keys]

    def confines(term: Term) -> bool:
        own = [*selector, *term]
        return any(all(any(has.implies(need) for has in own) for need in wanted) for wanted in alternatives)

    return all(map(confines, selection.terms))
