"""Which of the pools' taints an accelerated pod is made to tolerate."""

from typing import NamedTuple

from webhook.kube.taints import Taint, Tolerations, tolerations_of
from webhook.policy.accelerators import EFA_TAINT_KEYS
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.policy.pools import Pool, Source


class Opening(NamedTuple):
    taints: tuple[Taint, ...]
    # A toleration is not for one pool: these of the taints are on reserved pools too, which are these shapes.
    shared_taints: tuple[Taint, ...]
    also_opened: Shapes


def is_own(taint: Taint, policy: Policy) -> bool:
    """Values under such a key differ between clusters, and drift from what a policy says, so any is tolerated."""
    return taint.key in policy.accelerators.by_taint_key or taint.key in EFA_TAINT_KEYS


def opening_for(policy: Policy, shapes: Shapes, usable: Shapes) -> Opening:
    """For `steering: open`. `usable` are those of the shapes that can hold the pod."""
    # Tolerating EFA's taint, or a NoExecute one, could take the pod to a dearer pool than it would reach by itself.
    last_resort = not any(not _unusual_taints(pool, policy) for pool in policy.index.pools_in(usable))
    taints = dict.fromkeys(
        taint._replace(value=None) if is_own(taint, policy) else taint
        for pool in policy.index.pools_in(shapes)
        for taint in pool.taints
        if pool.source is Source.POLICY
        or (taint.blocks and (last_resort or taint not in _unusual_taints(pool, policy)))
    )
    return opening_with(policy, tuple(taints))


def opening_with(policy: Policy, taints: tuple[Taint, ...]) -> Opening:
    foreign = [taint for taint in taints if not is_own(taint, policy)]
    added = Tolerations(tolerations_of(foreign))
    opened = [pool for pool in policy.pools if any(map(added.tolerate, pool.reserved_taints))]
    keys = {taint.key for pool in opened for taint in pool.reserved_taints}
    return Opening(taints, tuple(taint for taint in foreign if taint.key in keys), policy.index.of_pools(opened))


def _unusual_taints(pool: Pool, policy: Policy) -> list[Taint]:
    usual = policy.accelerators.by_name[pool.accelerator].taints
    return [it for it in pool.taints if it.blocks and is_own(it, policy) and it._replace(value=None) not in usual]
