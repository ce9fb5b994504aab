"""The tolerations and node affinity of `steering: declared`, which lead to a set of declared pools."""

from typing import NamedTuple

from webhook.decision.affinity import Affinity
from webhook.decision.opening import Opening, opening_with
from webhook.kube.selectors import INSTANCE_TYPE, Requirement, Term
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA_TAINT_KEYS
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.policy.pools import Pool, is_restricted
from webhook.text import listed


class Steering(NamedTuple):
    names: str
    opening: Opening
    choices: tuple[Affinity, ...]  # best first; a later one has fewer alternatives


def steering_to(policy: Policy, shapes: Shapes, unfit: Shapes) -> Steering:
    """`unfit` are the shapes of the same accelerator that the pod can't or mayn't use."""
    pools = policy.index.pools_in(shapes)
    others = policy.index.pools_in(unfit & ~policy.index.of_pools(pools))
    choices = [Affinity.of(*(_term(group, others) for group in _by_label_keys(pools)))]
    if len(choices[0].alternatives) > 1 and all(pool.instance_types for pool in pools):
        choices.append(Affinity.of([_of_types(pools)]))
    return Steering(listed(pool.name for pool in pools), opening_with(policy, _taints(pools, policy)), tuple(choices))


def _taints(pools: list[Pool], policy: Policy) -> tuple[Taint, ...]:
    accelerators = [policy.accelerators.by_name[pool.accelerator] for pool in pools]
    own_keys = {*EFA_TAINT_KEYS, *(key for each in accelerators for key in each.taint_keys)}
    taints = [taint for pool in pools for taint in pool.taints]
    # Values under an accelerator's own key differ between clusters, and drift from what a policy says.
    own = [taint._replace(value=None) for taint in taints if taint.key in own_keys]
    other = [taint if taint.value else taint._replace(value=None) for taint in taints if taint.key not in own_keys]
    return tuple(dict.fromkeys(own + other))


def _by_label_keys(pools: list[Pool]) -> list[list[Pool]]:
    """Groups that one term each can describe: their pools have a label key in common, or no labels."""
    groups: list[list[Pool]] = []
    for pool in pools:
        for group in groups:
            if _common_keys([*group, pool]) or not (pool.labels or group[0].labels):
                group.append(pool)
                break
        else:
            groups.append([pool])
    return groups


def _common_keys(pools: list[Pool]) -> list[str]:
    common = [key for key in pools[0].labels if all(key in pool.labels for pool in pools)]
    return [key for key in common if not is_restricted(key)] or common


def _of_types(pools: list[Pool]) -> Requirement:
    return Requirement(INSTANCE_TYPE, "In", tuple(sorted({name for pool in pools for name in pool.instance_types})))


def _term(pools: list[Pool], others: list[Pool]) -> Term:
    # Labels come first: a list of instance types goes stale when the group gains one.
    term = [Requirement(key, "In", tuple(sorted({pool.labels[key] for pool in pools}))) for key in _common_keys(pools)]
    if not term:
        return [_of_types(pools)]
    if all(pool.instance_types for pool in pools):
        lookalikes = [other for other in others if all(need.accepts(other.labels.get(need.key)) for need in term)]
        if avoid := sorted(set(_of_types(lookalikes).values) - set(_of_types(pools).values)):
            term.append(Requirement(INSTANCE_TYPE, "NotIn", tuple(avoid)))
    return term
