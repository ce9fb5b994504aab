"""A fence: required node affinity that keeps a pod off accelerator nodes, and off no CPU node."""

from collections.abc import Iterator

from webhook.capacity.accelerators import is_on
from webhook.capacity.index import Shapes
from webhook.capacity.pools import OS, CpuPool
from webhook.decision.record import Affinity
from webhook.decision.view import PodView
from webhook.kube.pods import containers
from webhook.kube.quantity import UNKNOWN_SIZE, Size
from webhook.kube.selectors import ANYWHERE, Requirement, Term, merged
from webhook.policy.model import Policy


def fence_around(policy: Policy, shapes: Shapes) -> Affinity:
    members, inventory = policy.index.members(shapes), policy.inventory
    fence = merged(need for shape in members for need in shape.fence(policy.accelerators, inventory.karpenter))
    return Affinity.of(list(allowing({key for pool in inventory.cpu_pools for key in pool.labels}, fence, policy)))


def has_somewhere_to_go(pod: PodView, devices: set[str], fence: Affinity, policy: Policy) -> bool:
    """Whether a known CPU pool or node could take the pod once it is fenced, if it were empty."""
    return any(devices <= pool.devices and _could_take(pool, pod) for pool in policy.derived(_cpu_pools_within, fence))


def _could_take(pool: CpuPool, pod: PodView) -> bool:
    selection = pod.selection
    if pool.taints and pod.tolerations.stopped_by(pool.taints):
        return False
    if selection is not ANYWHERE and not (
        pool.could_meet(selection.selector) and any(map(pool.could_meet, selection.terms))
    ):
        return False
    if pool.is_windows and all(need.key != OS for need in selection.requirements):
        return False
    return pool.largest == UNKNOWN_SIZE or pool.largest.holds(_size_of(pod))


def _size_of(pod: PodView) -> Size:
    """At least. The API server has copied limits to requests, which a file may not have."""
    main = [each for each in containers(pod.spec) if each.group == "containers"]
    return Size.of(*(each.amounts("limits") | each.amounts("requests") for each in main))


def _cpu_pools_within(policy: Policy, fence: Affinity) -> tuple[CpuPool, ...]:
    return tuple(pool for pool in policy.inventory.cpu_pools if pool.could_meet(fence.alternatives[0]))


def allowing(labels: set[str], fence: Term, policy: Policy) -> Iterator[Requirement]:
    """CPU nodes have these labels too (gpu.present=false), so only their accelerator values are fenced."""
    for need in fence:
        if need.operator == "NotIn" or need.key not in labels:
            yield need
        elif values := tuple(filter(is_on, policy.index.values_of(need.key))):
            yield Requirement(need.key, "NotIn", values)
