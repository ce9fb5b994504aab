"""What a fence says: node requirements that rule out accelerator nodes, and no CPU node.

Each shape in the policy's index gives the requirements that keep a pod off it, and a fence is those merged into one
term. `fencing` decides whether a pod gets it.
"""

from collections.abc import Collection

from webhook.capacity.accelerators import is_on
from webhook.capacity.fit import Answer, fit
from webhook.capacity.index import Shapes
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.decision.record import Affinity
from webhook.kube.selectors import INSTANCE_TYPE, Requirement, Selection, Term, merged
from webhook.kube.taints import Tolerations
from webhook.policy.model import Policy


def fence_around(policy: Policy, shapes: Shapes) -> Affinity:
    """Return the fence that keeps a pod off these shapes."""
    needs = []
    for shape in policy.index.members(shapes):
        needs += shape.fence(policy.accelerators, policy.inventory.has_karpenter)
    return allowing(policy.inventory.markers_on_cpu_nodes, merged(needs), policy)


def allowing(markers: Collection[str], fence: Term, policy: Policy) -> Affinity:
    """Return the fence, changed for marker labels that CPU nodes have too, as in nvidia.com/gpu.present=false."""
    needs = []
    for need in fence:
        if need.operator == "NotIn" or need.key not in markers:
            needs.append(need)
        elif stand_in := _in_place_of_marker(need.key, policy):
            needs.append(stand_in)
    repeats_a_key = len({need.key for need in needs}) < len(needs)
    return Affinity.of(merged(needs) if repeats_a_key else needs)


def _in_place_of_marker(key: str, policy: Policy) -> Requirement | None:
    """Return a requirement that rules out the marker's accelerator nodes, and lets a CPU node have the label."""
    if not policy.inventory.has_karpenter:
        values = tuple(value for value in policy.index.values_of(key) if is_on(value))
        return Requirement(key, "NotIn", values) if values else None
    # With NotIn on the label, Karpenter would give new CPU nodes a random value for it.
    accelerator = policy.accelerators.of_label(key)
    if accelerator and accelerator.instance_types:
        return Requirement(INSTANCE_TYPE, "NotIn", accelerator.instance_types)
    return None


def cpu_templates_within(policy: Policy, affinity: Affinity) -> tuple[NodeTemplate, ...]:
    """Return the templates of the CPU nodes that may meet this affinity."""
    any_pod = any_pod_selecting(affinity.alternatives)
    return tuple(place for place in policy.cpu_templates if fit(any_pod, place).answer is not Answer.NO)


def any_pod_selecting(terms: tuple[Term, ...]) -> Needs:
    """Return the needs of a pod that has these terms, requests nothing and tolerates everything."""
    return Needs(requests={}, selection=Selection((), terms), tolerations=Tolerations([{"operator": "Exists"}]))
