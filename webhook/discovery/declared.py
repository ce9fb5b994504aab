"""A declared pool wins over the same pool discovered. What the policy lacks of it is drift."""

from dataclasses import replace

from webhook.discovery.group import Group
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA_TAINT_KEYS
from webhook.policy.inventory import Drift
from webhook.policy.model import Policy
from webhook.policy.pools import Pool
from webhook.text import listed


def beyond_the_declared(found: Pool, group: Group, policy: Policy) -> tuple[Pool | None, Drift | None]:
    """What is left of a discovered pool, and how the policy falls short of it."""
    same = standing_for(found, group, policy)
    if not same:
        return found, Drift(found.name, f"the {found.accelerator} pool {found.name} is not declared")
    rest = tuple(name for name in found.instance_types if not any(_covers(pool, name) for pool in same))
    left = _with_its_rules(replace(found, instance_types=rest), same) if rest else None
    if lacking := [str(taint) for taint in group.taints if taint.blocks and not _is_listed(taint, same, policy)]:
        return left, Drift(found.name, f"{found.name} has the taint {listed(lacking)}, which pool {same[0].name} lacks")
    if rest and not any(pool.labels for pool in same):  # otherwise their labels lead pods to the rest too
        return left, Drift(found.name, f"{found.name} has the type {listed(rest)}, which pool {same[0].name} lacks")
    return left, None


def standing_for(found: Pool, group: Group, policy: Policy) -> list[Pool]:
    return [pool for pool in policy.declared_pools if _is_the_same(pool, found, group)]


def _is_the_same(declared: Pool, found: Pool, group: Group) -> bool:
    return (
        declared.accelerator == found.accelerator
        and declared.nodepool in ("", group.labels.get(NODEPOOL_LABEL))
        and declared.labels.items() <= group.labels.items()
        and bool(declared.labels or set(declared.instance_types) & set(found.instance_types))
    )


def _covers(declared: Pool, instance_type: str) -> bool:
    return NODEPOOL_LABEL in declared.labels or instance_type in (declared.instance_types or [instance_type])


def _with_its_rules(rest: Pool, same: list[Pool]) -> Pool:
    opened = [taint for taint in rest.reserved_taints if any(taint in pool.taints for pool in same)]
    return replace(
        rest,
        taints=(*rest.taints, *opened),
        reserved_taints=tuple(taint for taint in rest.reserved_taints if taint not in opened),
        namespaces=tuple(name for pool in same for name in pool.namespaces)
        if all(it.namespaces for it in same)
        else (),
    )


def _is_listed(taint: Taint, pools: list[Pool], policy: Policy) -> bool:
    """Any value is tolerated under an accelerator's own key, and for a taint that is declared without one."""
    any_value = taint.key in EFA_TAINT_KEYS or taint.key in policy.accelerators.by_taint_key
    return taint._replace(value=None) in policy.accelerators.by_name[pools[0].accelerator].taints or any(
        (own.key, own.effect) == (taint.key, taint.effect) and (any_value or own.value in ("", taint.value))
        for pool in pools
        for own in pool.all_taints
    )
