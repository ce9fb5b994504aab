"""Turns the annotation `accelgate.io/model` into node affinity.

The affinity lists the instance types that have the model. Every autoscaler knows a node's instance type at zero nodes,
which it doesn't of a GPU product label.
"""

from webhook.capacity.index import Shapes
from webhook.decision.demand import MODEL_ANNOTATION, Demand
from webhook.decision.record import Affinity
from webhook.decision.result import Code, Reason, UnmetRequest, annotation_field
from webhook.decision.view import PodView
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, NODE_NAME, Requirement, Selection
from webhook.policy.model import Policy
from webhook.text import listed

_PRODUCT_LABEL_ENDINGS = ("accelerator", "product", "family", "-name")


def model_affinity(pod: PodView, demand: Demand, policy: Policy) -> Affinity | Reason | None:
    """Return the affinity for the pod's models, the reason why it can't have it, or None if it needs none."""
    if not demand.models:
        return None
    index = policy.index
    models = listed(demand.models)
    shapes = index.of(demand.accelerators) & sum(index.of_model[model] for model in demand.models)
    if not shapes:
        cause = f"{models} is not a model of {listed(accelerator.name for accelerator in demand.accelerators)}"
        raise UnmetRequest(Code.CONFLICTING_REQUEST, MODEL_ANNOTATION, cause, "Name a model of what the pod requests.")

    affinity = policy.derived(_affinity_for_types_of, shapes & ~index.unnamed_hyperpod(pod.selection))
    if pod.selection.implies(affinity.alternatives):
        return None
    if pod.takes_affinity and pod.has_room_for(affinity) and shapes & _left_open(pod.selection, policy):
        return affinity
    cause = f"the pod's own choice of nodes wins over {models}"
    return Reason(Code.MODEL_IGNORED, annotation_field(MODEL_ANNOTATION), cause, "Remove one of them.")


def _affinity_for_types_of(policy: Policy, shapes: Shapes) -> Affinity:
    types = {shape.instance_type for shape in policy.index.members(shapes)}
    return Affinity.of([Requirement(INSTANCE_TYPE, "In", tuple(sorted(types)))])


def _left_open(selection: Selection, policy: Policy) -> Shapes:
    """Return the shapes that the pod's own selection leaves. Where it has chosen the hardware, only sure ones count."""
    shapes = policy.index.selected(selection).possibly
    for need in selection.requirements:
        if _chooses_hardware(need, policy):
            shapes &= policy.index.meeting([need]).surely
    return shapes


def _chooses_hardware(need: Requirement, policy: Policy) -> bool:
    """Return whether the requirement names a node, a product or a pool."""
    if need.operator != "In":
        return False
    if need.key in (HOSTNAME, NODE_NAME):
        return True
    if need.key.endswith(_PRODUCT_LABEL_ENDINGS) and policy.accelerators.of_label(need.key):
        return True
    has_a_pools_value = not policy.pool_labels.get(need.key, set()).isdisjoint(need.values)
    return has_a_pools_value and not need.key.endswith(".present")
