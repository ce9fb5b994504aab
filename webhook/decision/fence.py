"""What a fence says: node requirements that rule out accelerator nodes, and no CPU node."""

from collections.abc import Collection, Iterator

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
    members, inventory = policy.index.members(shapes), policy.inventory
    fence = merged(need for shape in members for need in shape.fence(policy.accelerators, inventory.karpenter))
    return allowing(inventory.markers_on_cpu_nodes, fence, policy)


def allowing(markers: Collection[str], fence: Term, policy: Policy) -> Affinity:
    """The fence, changed for marker labels that CPU nodes have too, as in nvidia.com/gpu.present=false."""

    def changed() -> Iterator[Requirement]:
        for need in fence:
            if need.operator == "NotIn" or need.key not in markers:
                yield need
            elif policy.inventory.karpenter:  # NotIn would make it give new CPU nodes a random value for the label
                if (accelerator := policy.accelerators.of_label(need.key)) and accelerator.instance_types:
                    yield Requirement(INSTANCE_TYPE, "NotIn", accelerator.instance_types)
            elif values := tuple(filter(is_on, policy.index.values_of(need.key))):
                yield Requirement(need.key, "NotIn", values)

    needs = list(changed())
    return Affinity.of(needs if len({need.key for need in needs}) == len(needs) else merged(needs))


def cpu_places_within(policy: Policy, fence: Affinity) -> tuple[NodeTemplate, ...]:
    any_pod = Needs({}, Selection((), fence.alternatives), Tolerations([{"operator": "Exists"}]))
    return tuple(place for place in policy.cpu_places if fit(any_pod, place).answer is not Answer.NO)
