"""The affinity of `steering: open`: one term that names the pools known to be wrong for a pod.

A list of the right pools would strand a pod whose pool comes later, and Karpenter would put a second term or a
preference above its NodePools' weights. Size is left to the scheduler, which knows it better.
"""

from collections.abc import Iterator

from webhook.decision.affinity import Affinity
from webhook.decision.fence import merged
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import INSTANCE_TYPE, Requirement
from webhook.policy.accelerators import Accelerator
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.policy.pools import Pool, is_restricted


def excluding(policy: Policy, accelerator: Accelerator, closed: Shapes) -> Affinity | None:
    """`closed` are the accelerator's own shapes that the pod mayn't use."""
    index, own = policy.index, policy.index.of([accelerator])
    right = index.pools_in(own & ~closed)
    needs = [need for pool in index.pools_in(closed) for need in _off_closed_pool(pool, right)]
    # Only EC2's own accelerators are known to come with certain instance types, and with no others.
    if accelerator.has_known_types:
        lacking = [name for name, can in policy.inventory.nodepools if can is not None and accelerator.name not in can]
        needs += [Requirement(NODEPOOL_LABEL, "NotIn", lacking)] if lacking else []
        needs += [
            need
            for pool in index.pools_in(index.in_pools & ~own)
            for need in _off_other_pool(pool, accelerator, policy)
        ]
    return Affinity.of(merged(needs)) if needs else None


def _off_other_pool(pool: Pool, accelerator: Accelerator, policy: Policy) -> Iterator[Requirement]:
    """Another accelerator's. A NodePool speaks for itself, since it may launch this one's types too."""
    types = [
        name
        for name in pool.instance_types
        if policy.accelerators.of_instance_type(name) not in (None, accelerator)
        and name not in accelerator.instance_types
    ]
    if types and not pool.nodepool:
        yield Requirement(INSTANCE_TYPE, "NotIn", types)


def _off_closed_pool(pool: Pool, right: list[Pool]) -> Iterator[Requirement]:
    """By the first thing that tells it from every pool that the pod may use."""
    labels = {NODEPOOL_LABEL: pool.nodepool} if pool.nodepool else {}
    labels |= {
        key: value for key, value in pool.labels.items() if not is_restricted(key) and not key.endswith(".present")
    }
    for key, value in labels.items():
        if all({**other.shared_labels, **other.labels}.get(key) != value for other in right):
            yield Requirement(key, "NotIn", (value,))
            return
    if types := set(pool.instance_types).difference(*(other.instance_types for other in right)):
        yield Requirement(INSTANCE_TYPE, "NotIn", sorted(types))
