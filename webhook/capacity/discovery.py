"""Finds the pools among a cluster's NodePools and Nodes. A declared pool wins over the same pool discovered."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from webhook.capacity.accelerators import EFA_TAINT_KEYS
from webhook.capacity.groups import (
    SPEAKS_OF_ACCELERATORS,
    Group,
    accelerator_groups,
    cpu_labels,
    cpu_pools,
    group_labels,
    pools_of,
)
from webhook.capacity.karpenter import cpu_pool, launchable, nodepool_group
from webhook.capacity.pools import GROUP_LABELS, Drift, Inventory, Pool, Source, is_restricted
from webhook.kube.nodepools import NODEPOOL_LABEL, TOLERATE_ANNOTATION, NodePool
from webhook.kube.selectors import Requirement
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.taints import Taint
from webhook.policy.model import Policy
from webhook.policy.settings import is_label_key, is_label_value
from webhook.text import listed, quoted


def with_discovery(policy: Policy, snapshot: Snapshot) -> Policy:
    declared = replace(policy, inventory=Inventory())
    return replace(policy, inventory=discover(declared, snapshot, snapshot.nodes()))


def discover(declared: Policy, snapshot: Snapshot, nodes: list[Node]) -> Inventory:
    """`declared` has no inventory of its own. One of each set of nodes that are alike is enough."""
    nodepools = [checked_nodepool(each) for _, each in sorted(snapshot.all("NodePool").items())]
    karpenter = bool(nodepools) or "NodePool" in snapshot.served or any(NODEPOOL_LABEL in it.labels for it in nodes)
    if not declared.settings.discovery:
        return Inventory(karpenter)

    by_name = {each.name: nodepool_group(each, declared.accelerators) for each in nodepools if not each.problem}
    unexplained = [node for node in nodes if not _is_explained(node, by_name, declared)]
    cpu_nodes = [node for node in unexplained if not declared.accelerator_of(node)]
    of_nodes = list(map(_with_telling_labels, accelerator_groups(unexplained, declared)))
    on_cpu_nodes = cpu_labels(by_name.values(), declared.accelerators)
    on_cpu_nodes |= {pair for node in cpu_nodes for pair in node.labels.items()}

    # Nodes don't show whether their NodePool also launches CPU types.
    sources = [(group, Source.NODEPOOL, on_cpu_nodes) for group in by_name.values()]
    sources += [(group, Source.NODES, on_cpu_nodes | {(NODEPOOL_LABEL, "*")}) for group in of_nodes]
    pools, drift = list[Pool](), []
    notes = [f"NodePool {each.name} is passed over: {each.problem}" for each in nodepools if each.problem]
    for group, source, shared in sources:
        for found in pools_of(group, declared.accelerators, shared):
            left, lacking = beyond_the_declared(replace(found, source=source), group, declared)
            drift += [lacking] if lacking and declared.steering == "declared" else []
            if left and not _can_be_told_apart(left, declared):
                notes.append(f"the nodes of {left.name} can't be told from CPU nodes; declare them as a pool")
            elif left:
                pools.append(left)

    usable = [
        each for each in nodepools if each.name in by_name and not (each.switched_off or _is_reserved_capacity(each))
    ]
    homes = [*(cpu_pool(each) for each in usable if by_name[each.name].has_cpu_types), *cpu_pools(cpu_nodes)]
    return Inventory(
        karpenter,
        tuple(pools),
        tuple(sorted(homes, key=lambda home: bool(home.taints))),  # the likeliest first
        tuple((each.name, _launchable(each, declared, of_nodes)) for each in nodepools),
        tuple(drift),
        (*notes, *_reservations(pools)),
        seen=bool(nodes or nodepools),
    )


def checked_nodepool(nodepool: NodePool) -> NodePool:
    """Its words go into other people's pods, and the API server would refuse those for a bad one."""
    keys = [*nodepool.labels, *(it.key for it in nodepool.requirements), *(it.key for it in nodepool.taints)]
    values = [*nodepool.labels.values(), *(value for it in nodepool.requirements for value in it.values)]
    values += [taint.value or "" for taint in nodepool.taints]
    if bad := [*filterfalse(is_label_key, keys), *filterfalse(is_label_value, values)]:
        return nodepool._replace(problem=f"{quoted(bad[0])} can't be in a label or a taint; correct it")
    return nodepool


def _is_reserved_capacity(nodepool: NodePool) -> bool:
    """Then only its reservation says what it launches, and that is mostly GPUs."""
    return any(it == Requirement("karpenter.sh/capacity-type", "In", ("reserved",)) for it in nodepool.requirements)


def _can_be_told_apart(pool: Pool, policy: Policy) -> bool:
    """Outside EC2, CPU and GPU nodes may have the same instance type: on k3s it is always "k3s"."""
    return bool(
        pool.labels or (pool.instance_types and all(map(policy.accelerators.of_instance_type, pool.instance_types)))
    )


def _is_explained(node: Node, nodepools: dict[str, Group], policy: Policy) -> bool:
    """Whether its NodePool says all there is to say. It may not, of a type that is newer than the table."""
    if (group := nodepools.get(node.labels.get(NODEPOOL_LABEL, ""))) is None:
        return False
    return node.instance_type in group.instance_types or bool(group.accelerator) or not policy.accelerator_of(node)


def _with_telling_labels(group: Group) -> Group:
    """Its name, and labels such as role=gpu. Those that agents add after boot would change with each new node."""
    telling = {
        key: value
        for key, value in group.labels.items()
        if key in GROUP_LABELS
        or (SPEAKS_OF_ACCELERATORS.search(f"{key}={value}") and not is_restricted(key) and "nvidia.com/" not in key)
    }
    return replace(group, known_labels=telling | group.known_labels)


def _launchable(nodepool: NodePool, policy: Policy, of_nodes: list[Group]) -> frozenset[str] | None:
    if nodepool.problem or (accelerators := launchable(nodepool, policy.accelerators)) is None:
        return None
    seen = [group.accelerator for group in of_nodes if group.labels.get(NODEPOOL_LABEL) == nodepool.name]
    return accelerators.union(seen, (it.accelerator for it in policy.declared_pools if it.nodepool == nodepool.name))


def _reservations(pools: Iterable[Pool]) -> Iterator[str]:
    for pool in pools:
        if taints := [taint for taint in pool.reserved_taints if taint.blocks]:
            keys = ",".join(dict.fromkeys(taint.key for taint in taints))
            way = f'annotate its NodePool {TOLERATE_ANNOTATION}: "{keys}"' if pool.nodepool else "declare it"
            yield f"pool {pool.name} is reserved by the taint {listed(map(str, taints))}; to open it to all, {way}"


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


class Changes:
    def __init__(self, snapshot: Snapshot) -> None:
        self._counts: Counter[int] = Counter()
        self._examples: dict[int, Node] = {}
        self._pending = threading.Event()
        self._pending.set()
        snapshot.listeners.append(self._note)

    def take(self) -> bool:
        """True once for any number of changes."""
        if pending := self._pending.is_set():
            self._pending.clear()
        return pending

    def distinct_nodes(self) -> list[Node]:
        return list(self._examples.copy().values())

    def _note(self, kind: str, old: Any, new: Any) -> None:
        if kind == "NodePool":
            self._pending.set()
        elif kind == "Node":
            for node, step in ((new, 1), (old, -1)):
                if node:
                    self._count(node, step)

    def _count(self, node: Node, step: int) -> None:
        labels, devices = frozenset(group_labels(node).items()), frozenset(node.devices.items())
        key = hash((labels, devices, tuple(node.lasting_taints), node.size, node.takes_pods))
        self._counts[key] += step
        if not self._counts[key]:
            del self._counts[key], self._examples[key]
            self._pending.set()
        elif key not in self._examples:
            self._examples[key] = node
            self._pending.set()
