"""The annotation that picks a model of device."""

from webhook.decision.affinity import Affinity
from webhook.decision.codes import Code
from webhook.decision.demand import MODEL_ANNOTATION, Demand
from webhook.decision.result import Reason, UnmetRequest, annotation_field
from webhook.decision.view import PodView
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, NODE_NAME, Requirement, Selection
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.text import listed

_PRODUCT_LABEL_ENDINGS = ("accelerator", "product", "family", "-name")


def model_affinity(pod: PodView, demand: Demand, policy: Policy) -> Affinity | Reason | None:
    """Every autoscaler knows a node's instance type at zero nodes, which it doesn't of a GPU product label."""
    if not demand.models:
        return None
    index, models = policy.index, listed(demand.models)
    shapes = index.of(demand.accelerators) & sum(index.of_model[model] for model in demand.models)
    if not shapes:
        cause = f"{models} is not a model of {listed(each.name for each in demand.accelerators)}"
        raise UnmetRequest(Code.CONFLICTING_REQUEST, MODEL_ANNOTATION, cause, "Name a model of what the pod requests.")
    affinity = policy.derived(_of_instance_types, shapes & ~index.unnamed_hyperpod(pod.selection))
    if pod.selection.implies(affinity.alternatives):
        return None
    if pod.takes_affinity and affinity.fits(pod.terms) and shapes & _left_open(pod.selection, policy):
        return affinity
    cause = f"the pod's own choice of nodes wins over {models}"
    return Reason(Code.MODEL_IGNORED, annotation_field(MODEL_ANNOTATION), cause, "Remove one of them.")


def _left_open(selection: Selection, policy: Policy) -> Shapes:
    """A selection of a node, a pool or a product has chosen the hardware, so "possibly" is not enough there."""
    shapes = policy.index.selected(selection).possibly
    for need in (need for need in selection.requirements if need.operator == "In"):
        names_pool = not policy.pool_labels.get(need.key, set()).isdisjoint(need.values)
        names_product = need.key.endswith(_PRODUCT_LABEL_ENDINGS) and policy.accelerators.of_label(need.key)
        if need.key in (HOSTNAME, NODE_NAME) or names_product or (names_pool and not need.key.endswith(".present")):
            shapes &= policy.index.meeting([need]).surely
    return shapes


def _of_instance_types(policy: Policy, shapes: Shapes) -> Affinity:
    types = {shape.instance_type for shape in policy.index.members(shapes)}
    return Affinity.of([Requirement(INSTANCE_TYPE, "In", tuple(sorted(types)))])
