"""The pools that a policy declares, and how a discovered pool compares with them.

A declared pool wins over the same pool discovered. What it doesn't cover, such as one more instance type, stays a
discovered pool with the declared one's rules, and is reported as drift.
"""

from dataclasses import replace
from typing import NamedTuple

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.groups import Group
from webhook.capacity.instances import instance_table, types_meeting
from webhook.capacity.pools import Drift, NodeTemplate, Pool, Source, accelerator_of
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import INSTANCE_TYPE, Requirement, Term, canonical
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint
from webhook.text import listed


class Declared(NamedTuple):
    """What a policy says, before anything is discovered."""

    pools: tuple[Pool, ...]
    accelerators: Accelerators

    def is_cpu_node(self, node: Node) -> bool:
        return accelerator_of(node, self.pools, self.accelerators) is None


class Undeclared(NamedTuple):
    """What a discovered pool has beyond the declared ones."""

    pool: Pool | None  # the part of it that no declared pool covers
    drift: Drift | None  # how the policy falls short of it


def declared_template(pool: Pool) -> NodeTemplate:
    """Return what a new node of a declared pool would offer, as far as the policy says."""
    requirements: dict[str, Term] = {}
    for written_key, value in pool.all_labels.items():
        key = canonical(written_key)
        requirements[key] = (Requirement(key, "In", (value,)),)

    types = 0
    if pool.instance_types:
        of_its_types = Requirement(INSTANCE_TYPE, "In", pool.instance_types)
        requirements[INSTANCE_TYPE] = (of_its_types,)
        if all(name in instance_table() for name in pool.instance_types):  # a type that it lacks may be of any size
            types = types_meeting(of_its_types)

    return NodeTemplate(
        name=pool.name,
        accelerator=pool.accelerator,
        source=Source.POLICY,
        taints=pool.all_taints,
        requirements=requirements,
        types=types,
        resources=pool.resources,
        karpenter=None,
    )


def standing_for(found: Pool, group: Group, declared: Declared) -> list[Pool]:
    """Return the declared pools that describe the same nodes as a pool that was found in this group."""
    return [pool for pool in declared.pools if _stands_for(pool, found, group)]


def _stands_for(pool: Pool, found: Pool, group: Group) -> bool:
    if pool.accelerator != found.accelerator:
        return False
    if pool.nodepool and pool.nodepool != group.labels.get(NODEPOOL_LABEL):
        return False
    if pool.labels:
        return pool.labels.items() <= group.labels.items()
    return not set(pool.instance_types).isdisjoint(found.instance_types)


def beyond_the_declared(found: Pool, group: Group, declared: Declared) -> Undeclared:
    """Return what is left of a discovered pool beside the declared ones, and how the policy falls short of it."""
    same = standing_for(found, group, declared)
    if not same:
        return Undeclared(found, Drift(found.name, f"the {found.accelerator} pool {found.name} is not declared"))

    other_types = [name for name in found.instance_types if not _is_type_covered(name, same)]
    rest = _with_the_rules_of(same, replace(found, instance_types=tuple(other_types))) if other_types else None

    blocking = [taint for taint in group.taints if taint.blocks]
    other_taints = [str(taint) for taint in blocking if not _is_taint_covered(taint, same, declared.accelerators)]
    if other_taints:
        lacking = f"taint {listed(other_taints)}"
    elif other_types and not any(pool.labels for pool in same):  # labels would lead pods to the other types too
        lacking = f"type {listed(other_types)}"
    else:
        return Undeclared(rest, drift=None)
    return Undeclared(rest, Drift(found.name, f"{found.name} has the {lacking}, which pool {same[0].name} lacks"))


def _is_type_covered(instance_type: str, pools: list[Pool]) -> bool:
    for pool in pools:
        covers_every_type = NODEPOOL_LABEL in pool.labels or not pool.instance_types
        if covers_every_type or instance_type in pool.instance_types:
            return True
    return False


def _is_taint_covered(taint: Taint, pools: list[Pool], accelerators: Accelerators) -> bool:
    """Return whether these pools of one accelerator account for the taint.

    Any value is tolerated under an accelerator's own key, and for a taint that is declared without one.
    """
    accelerator = accelerators.by_name[pools[0].accelerator]
    tolerated = accelerator.as_tolerated(taint)
    if tolerated in accelerator.taints:
        return True
    without_value = taint._replace(value="")
    for pool in pools:
        for declared_taint in pool.all_taints:
            if accelerator.as_tolerated(declared_taint) == tolerated or declared_taint == without_value:
                return True
    return False


def _with_the_rules_of(same: list[Pool], rest: Pool) -> Pool:
    """Return the rest of a discovered pool, with the open taints and the namespaces of the declared ones."""
    opened = []
    reserved = []
    for taint in rest.reserved_taints:
        if any(taint in pool.taints for pool in same):
            opened.append(taint)
        else:
            reserved.append(taint)

    namespaces: list[str] = []
    if all(pool.namespaces for pool in same):  # a pool without any is open to all
        for pool in same:
            namespaces += pool.namespaces
    return replace(rest, taints=(*rest.taints, *opened), reserved_taints=tuple(reserved), namespaces=tuple(namespaces))
