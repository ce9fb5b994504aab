"""The annotation that picks a model of device."""

from webhook.decision.demand import MODEL_ANNOTATION, Demand
from webhook.decision.draft import Draft
from webhook.decision.placement import already_on, takes_affinity
from webhook.decision.result import UnmetRequest, annotation_field
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, NODE_NAME, Requirement, Selection
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.text import listed

_PRODUCT_LABEL_ENDINGS = ("accelerator", "product", "family", "-name")


def require_model(pod: Draft, demand: Demand, policy: Policy) -> None:
    """Every autoscaler knows a node's instance type at zero nodes, which it doesn't of a GPU product label."""
    index, models = policy.index, listed(demand.models)
    own = sum(index.of_accelerator.get(accelerator.name, 0) for accelerator in demand.accelerators)
    shapes = own & sum(index.of_model[model] for model in demand.models)
    if not shapes:
        cause = f"{models} is not a model of {listed(each.name for each in demand.accelerators)}"
        raise UnmetRequest("conflicting-request", MODEL_ANNOTATION, cause, "Name a model of what the pod requests.")
    wanted = policy.derived(_instance_types, shapes & ~index.unnamed_hyperpod(pod.selection))
    if already_on(pod.selection, [[wanted]]):
        return
    if takes_affinity(pod) and pod.can_require() and shapes & _left_open(pod.selection, policy):
        pod.require([[wanted.expression()]])
        pod.selection = Selection.of(pod.spec, pod.terms)
        pod.record("model", models)
    else:
        cause = f"the pod's own choice of nodes wins over {models}"
        pod.note("model-ignored", annotation_field(MODEL_ANNOTATION), cause, "Remove one of them.")


def _left_open(selection: Selection, policy: Policy) -> Shapes:
    """A selection of a node, a pool or a product has chosen the hardware, so "possibly" is not enough there."""
    shapes = policy.index.selected(selection)[1]
    for need in (need for term in (selection.selector, *selection.terms) for need in term if need.operator == "In"):
        names_pool = not policy.pool_labels.get(need.key, set()).isdisjoint(need.values)
        names_product = need.key.endswith(_PRODUCT_LABEL_ENDINGS) and policy.accelerators.of_label(need.key)
        if need.key in (HOSTNAME, NODE_NAME) or names_product or (names_pool and not need.key.endswith(".present")):
            shapes &= policy.index.meeting([need])[0]
    return shapes


def _instance_types(policy: Policy, shapes: Shapes) -> Requirement:
    return Requirement(INSTANCE_TYPE, "In", sorted({shape.instance_type for shape in policy.index.members(shapes)}))
