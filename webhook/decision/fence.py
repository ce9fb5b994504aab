"""A fence: required node affinity that keeps a pod off accelerator nodes, and off no CPU node."""

from collections.abc import Iterable, Iterator

from webhook.decision.affinity import Affinity
from webhook.decision.view import PodView
from webhook.kube.selectors import ANYWHERE, Requirement, Term
from webhook.policy.accelerators import is_on
from webhook.policy.index import Shapes
from webhook.policy.inventory import CpuPool
from webhook.policy.model import Policy


def fence_around(policy: Policy, shapes: Shapes) -> Affinity:
    members, inventory = policy.index.members(shapes), policy.inventory
    fence = merged(need for shape in members for need in shape.fence(policy.accelerators, inventory.karpenter))
    return Affinity.of(list(allowing({key for pool in inventory.cpu_pools for key in pool.labels}, fence, policy)))


def merged(needs: Iterable[Requirement]) -> Term:
    """NotIn and DoesNotExist requirements, each key once."""
    values: dict[tuple[str, str], set[str]] = {}
    for need in needs:
        values.setdefault((need.operator, need.key), set()).update(need.values)
    return [Requirement(key, operator, tuple(sorted(values[operator, key]))) for operator, key in sorted(values)]


def has_somewhere_to_go(pod: PodView, devices: set[str], fence: Affinity, policy: Policy) -> bool:
    """Whether a known CPU pool or node could take the pod once it is fenced, if it has room."""
    selector, terms = pod.selection
    return any(
        devices <= pool.devices
        and not pod.tolerations.stopped_by(pool.taints)
        and (pod.selection is ANYWHERE or (pool.could_meet(selector) and any(map(pool.could_meet, terms))))
        for pool in policy.derived(_cpu_pools_within, fence)
    )


def _cpu_pools_within(policy: Policy, fence: Affinity) -> tuple[CpuPool, ...]:
    return tuple(pool for pool in policy.inventory.cpu_pools if pool.could_meet(fence.alternatives[0]))


def allowing(labels: set[str], fence: Term, policy: Policy) -> Iterator[Requirement]:
    """CPU nodes have these labels too (gpu.present=false), so only their accelerator values are fenced."""
    for need in fence:
        if need.operator == "NotIn" or need.key not in labels:
            yield need
        elif values := tuple(filter(is_on, policy.index.values_of(need.key))):
            yield Requirement(need.key, "NotIn", values)
