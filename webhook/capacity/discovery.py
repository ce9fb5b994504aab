"""Finds the pools among a cluster's NodePools and Nodes. A declared pool wins over the same pool discovered."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from webhook.capacity.accelerators import Accelerators, is_on
from webhook.capacity.fit import with_daemon_share
from webhook.capacity.groups import (
    ANY_VALUE,
    SPEAKS_OF_ACCELERATORS,
    Group,
    Labels,
    accelerator_groups,
    cpu_labels,
    group_labels,
    group_places,
    pools_of,
)
from webhook.capacity.instances import TYPE_KEYS, instance_table, types_meeting
from webhook.capacity.karpenter import checked_nodepool, is_custom_label, launchable, nodepool_group, nodepool_places
from webhook.capacity.needs import Needs
from webhook.capacity.pools import (
    GROUP_LABELS,
    Drift,
    Inventory,
    NodeTemplate,
    Pool,
    Source,
    accelerator_of,
    is_restricted,
)
from webhook.capacity.remembered import Seen, is_in_a_group, key_of
from webhook.capacity.varied_labels import VariedLabels
from webhook.kube.nodepools import NODEPOOL_LABEL, TOLERATE_ANNOTATION, NodePool
from webhook.kube.selectors import INSTANCE_TYPE, LOCATION_KEYS, OS, Requirement, canonical
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.taints import Taint
from webhook.text import listed

_NETWORKING = "vpc.amazonaws.com/"  # EFA and pod interfaces, which CPU types have too
_FLAPS, _FLAP_SECONDS = 3, 60  # a label flaps after this many changes on one node, with no rest this long between them


class Declared(NamedTuple):
    """What a policy says, before anything is discovered."""

    pools: tuple[Pool, ...]
    accelerators: Accelerators

    def is_cpu_node(self, node: Node) -> bool:
        return not accelerator_of(node, *self)


def discover(declared: Declared, snapshot: Snapshot, nodes: list[Node], remembered: Sequence[Seen]) -> Inventory:
    """One of each set of nodes that are alike is enough."""
    nodepools = {name: checked_nodepool(it) for name, it in sorted(snapshot.all("NodePool").items())}
    by_name = {name: nodepool_group(it, declared.accelerators) for name, it in nodepools.items() if not it.problem}
    remembered = [it for it in remembered if it.can_come_back(nodepools)]
    unexplained = [node for node in nodes if not _is_explained(node, by_name, declared)]
    of_nodes = list(map(_with_identifying_labels, accelerator_groups(unexplained, *declared)))
    seen_nodes = [*nodes, *(seen.node for seen in _without_nodes(remembered, nodes))]
    cpu_nodes = list(filter(declared.is_cpu_node, seen_nodes))
    on_cpu_nodes = cpu_labels(by_name.values(), declared.accelerators)
    on_cpu_nodes |= {pair for node in cpu_nodes for pair in node.labels.items() if pair[1] != ANY_VALUE}

    # Nodes don't show whether their NodePool also launches CPU types.
    also_any_nodepool = on_cpu_nodes | {(NODEPOOL_LABEL, ANY_VALUE)}
    sources = [(group, Source.NODEPOOL, on_cpu_nodes) for group in by_name.values()]
    sources += [(group, Source.NODES, also_any_nodepool) for group in of_nodes]
    pools, drift, described_by_nodepools = list[Pool](), [], []
    notes = [f"NodePool {name} is passed over: {it.problem}" for name, it in nodepools.items() if it.problem]
    for group, source, shared in sources:
        for found in pools_of(group, declared.accelerators, shared):
            left, lacking = beyond_the_declared(replace(found, source=source), group, declared)
            drift += [lacking] if lacking else []
            described_by_nodepools += standing_for(found, group, declared) if source is Source.NODEPOOL else []
            if left and not _can_be_told_apart(left, declared.accelerators):
                notes.append(f"the nodes of {left.name} can't be told from CPU nodes; declare them as a pool")
            elif left:
                pools.append(left)

    places = [
        *_nodepool_places(nodepools, by_name, declared.accelerators),
        *_group_places([node for node in nodes if is_in_a_group(node, nodepools)], remembered, declared),
        *(_declared_place(pool) for pool in declared.pools if pool not in described_by_nodepools),
    ]
    daemonsets = list(map(Needs.of, snapshot.all("DaemonSet").values()))
    return Inventory(
        bool(nodepools) or "NodePool" in snapshot.served or any(NODEPOOL_LABEL in node.labels for node in nodes),
        (*pools, *_remembered_pools(remembered, nodes, declared, also_any_nodepool)),
        tuple(with_daemon_share(place, daemonsets) for place in places),
        _accelerator_labels(nodepools, by_name, on_cpu_nodes, declared),
        frozenset(key for key, _ in on_cpu_nodes if declared.accelerators.of_label(key)),
        tuple((name, _launchable(it, declared, of_nodes)) for name, it in nodepools.items()),
        tuple(drift),
        (*notes, *_reservations(pools)),
        tuple((seen.node.name, seen.last_seen) for seen in remembered),
        cpu_locations=frozenset(map(_location, cpu_nodes)),
        device_resources=_unfamiliar_devices(seen_nodes, cpu_nodes, declared.accelerators),
        seen=bool(nodes or nodepools or remembered),
    )


def _location(node: Node) -> frozenset[tuple[str, str]]:
    labels = {canonical(key): value for key, value in node.labels.items() if value != ANY_VALUE}
    return frozenset((key, labels[key]) for key in LOCATION_KEYS if key in labels)


def _unfamiliar_devices(nodes: list[Node], cpu_nodes: list[Node], accelerators: Accelerators) -> frozenset[str]:
    """Return the extended resources that only accelerator nodes advertise, and that no accelerator is known by."""

    def advertised(some_nodes: list[Node]) -> set[str]:
        return {name for node in some_nodes for name, amount in node.devices.items() if amount > 0}

    names = advertised(nodes) - advertised(cpu_nodes)
    return frozenset(name for name in names if not (accelerators.may_be_device(name) or name.startswith(_NETWORKING)))


def _nodepool_places(
    nodepools: dict[str, NodePool], groups: dict[str, Group], accelerators: Accelerators
) -> Iterator[NodeTemplate]:
    for name in sorted(groups, key=lambda name: (nodepools[name].weight, name), reverse=True):
        yield from nodepool_places(nodepools[name], groups[name], accelerators)


def _group_places(nodes: list[Node], remembered: Sequence[Seen], declared: Declared) -> Iterator[NodeTemplate]:
    # A cordoned CPU node is nowhere to go, while an accelerator node is still a pool that its pods can wait for.
    working = [node for node in nodes if node.takes_pods or not declared.is_cpu_node(node)]
    yield from group_places(working, Source.NODES, *declared)
    yield from group_places((it.node for it in _without_nodes(remembered, working)), Source.REMEMBERED, *declared)


def _without_nodes(remembered: Sequence[Seen], nodes: list[Node]) -> list[Seen]:
    present = set(map(key_of, nodes))
    return [seen for seen in remembered if seen.node.name not in present]


def _declared_place(pool: Pool) -> NodeTemplate:
    needs = [
        Requirement(canonical(key), "In", (value,)) for key, value in {**pool.shared_labels, **pool.labels}.items()
    ]
    of_its_types = Requirement(INSTANCE_TYPE, "In", pool.instance_types)
    needs += [of_its_types] if pool.instance_types else []
    types = types_meeting(of_its_types) if instance_table().keys() >= set(pool.instance_types) else 0
    return NodeTemplate(
        name=pool.name,
        accelerator=pool.accelerator,
        source=Source.POLICY,
        taints=pool.all_taints,
        requirements={need.key: (need,) for need in needs},
        types=types,
        resources=pool.resources,
        karpenter=None,
    )


def _remembered_pools(
    remembered: Sequence[Seen], nodes: list[Node], declared: Declared, on_cpu_nodes: Labels
) -> Iterator[Pool]:
    """The group may be gone, and its labels in use elsewhere. So only its instance type tells it from CPU nodes."""
    for seen in _without_nodes(remembered, nodes):
        for group in map(_with_identifying_labels, accelerator_groups([seen.node], *declared)):
            for found in pools_of(group, declared.accelerators, on_cpu_nodes):
                if left := beyond_the_declared(found, group, declared)[0]:
                    known = {key: it for key, it in {**left.shared_labels, **left.labels}.items() if it != ANY_VALUE}
                    pool = replace(
                        left, labels={}, shared_labels=known, source=Source.REMEMBERED, last_seen=seen.last_seen
                    )
                    yield from [pool] if _can_be_told_apart(pool, declared.accelerators) else []


def _accelerator_labels(
    nodepools: dict[str, NodePool], groups: dict[str, Group], on_cpu_nodes: Labels, declared: Declared
) -> frozenset[tuple[str, str]]:
    """NodePools list their labels. So beside CPU NodePools, a label's wording doesn't matter: who has it does."""
    if any(it.problem for it in nodepools.values()) or not any(
        group.has_cpu_types and not nodepools[name].hides_its_types for name, group in groups.items()
    ):
        return frozenset()
    shared = on_cpu_nodes | {pair for pool in declared.pools for pair in pool.shared_labels.items()}
    return frozenset(
        (key, value)
        for group in groups.values()
        for key, value in (*group.labels.items(), *group.possible_labels)
        if not group.has_cpu_types and value != ANY_VALUE and shared.isdisjoint({(key, value), (key, ANY_VALUE)})
        if is_custom_label(key) and (is_on(value) or not declared.accelerators.of_label(key))
    )


def _can_be_told_apart(pool: Pool, accelerators: Accelerators) -> bool:
    """Outside EC2, CPU and GPU nodes may have the same instance type: on k3s it is always "k3s"."""
    return bool(pool.labels or (pool.instance_types and all(map(accelerators.of_instance_type, pool.instance_types))))


def _is_explained(node: Node, nodepools: dict[str, Group], declared: Declared) -> bool:
    """Whether its NodePool says all there is to say. It may not, of a type that is newer than the table."""
    if (group := nodepools.get(node.labels.get(NODEPOOL_LABEL, ""))) is None:
        return False
    return node.instance_type in group.instance_types or bool(group.accelerator) or declared.is_cpu_node(node)


def _with_identifying_labels(group: Group) -> Group:
    """Its name, and labels such as role=gpu. Those that agents add after boot would change with each new node."""
    identifying = {
        key: value
        for key, value in group.labels.items()
        if key in GROUP_LABELS
        or (key, value) == (OS, "windows")
        or (SPEAKS_OF_ACCELERATORS.search(f"{key}={value}") and not is_restricted(key) and "nvidia.com/" not in key)
    }
    return replace(group, known_labels=identifying | group.known_labels)


def _launchable(nodepool: NodePool, declared: Declared, of_nodes: list[Group]) -> frozenset[str] | None:
    if nodepool.problem or (accelerators := launchable(nodepool, declared.accelerators)) is None:
        return None
    seen = [group.accelerator for group in of_nodes if group.labels.get(NODEPOOL_LABEL) == nodepool.name]
    return accelerators.union(seen, (it.accelerator for it in declared.pools if it.nodepool == nodepool.name))


def _reservations(pools: Iterable[Pool]) -> Iterator[str]:
    for pool in pools:
        if taints := [taint for taint in pool.reserved_taints if taint.blocks]:
            keys = ",".join(dict.fromkeys(taint.key for taint in taints))
            way = f'annotate its NodePool {TOLERATE_ANNOTATION}: "{keys}"' if pool.nodepool else "declare it"
            yield f"pool {pool.name} is reserved by the taint {listed(map(str, taints))}; to open it to all, {way}"


def beyond_the_declared(found: Pool, group: Group, declared: Declared) -> tuple[Pool | None, Drift | None]:
    """What is left of a discovered pool, and how the policy falls short of it."""
    same = standing_for(found, group, declared)
    if not same:
        return found, Drift(found.name, f"the {found.accelerator} pool {found.name} is not declared")
    rest = tuple(name for name in found.instance_types if not any(_covers(pool, name) for pool in same))
    left = _with_its_rules(replace(found, instance_types=rest), same) if rest else None
    if lacking := [
        str(taint) for taint in group.taints if taint.blocks and not _is_listed(taint, same, declared.accelerators)
    ]:
        return left, Drift(found.name, f"{found.name} has the taint {listed(lacking)}, which pool {same[0].name} lacks")
    if rest and not any(pool.labels for pool in same):  # otherwise their labels lead pods to the rest too
        return left, Drift(found.name, f"{found.name} has the type {listed(rest)}, which pool {same[0].name} lacks")
    return left, None


def standing_for(found: Pool, group: Group, declared: Declared) -> list[Pool]:
    return [pool for pool in declared.pools if _is_the_same(pool, found, group)]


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


def _is_listed(taint: Taint, pools: list[Pool], accelerators: Accelerators) -> bool:
    """Any value is tolerated under an accelerator's own key, and for a taint that is declared without one."""
    accelerator = accelerators.by_name[pools[0].accelerator]
    return accelerator.as_tolerated(taint) in accelerator.taints or any(
        accelerator.as_tolerated(own) == accelerator.as_tolerated(taint) or own == taint._replace(value="")
        for pool in pools
        for own in pool.all_taints
    )


class Changes:
    """Notices the changes to a snapshot that can change the pools, and keeps one node of each sort.

    A label that flaps counts as having any value. Otherwise each change would rewrite the policy and the registrations.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._counts: Counter[int] = Counter()
        self._examples: dict[int, Node] = {}
        self._counted: dict[str, int] = {}  # the sort of each node
        self._varied: VariedLabels | None = None  # until the policy is known
        self._followed: tuple[Declared, set[str]] | None = None
        self._label_changes: dict[str, dict[str, tuple[int, float]]] = {}  # by node and key: how many, and the last
        self._snapshot, self._lock = snapshot, threading.Lock()
        self._pending = threading.Event()
        self._pending.set()
        snapshot.listeners.append(self._note)

    def take(self) -> bool:
        """True once for any number of changes."""
        with self._lock:
            for name, by_key in list(self._label_changes.items()):
                if any(time.monotonic() - last > _FLAP_SECONDS for _, last in by_key.values()):
                    self._recount(name, self._snapshot.node(name))
        if pending := self._pending.is_set():
            self._pending.clear()
        return pending

    def follow(self, declared: Declared) -> None:
        """Learn which labels can tell pools apart. Any other that has very many values counts as having any."""
        keys = {*GROUP_LABELS, *TYPE_KEYS, *LOCATION_KEYS}
        for pool in declared.pools:
            keys.update(pool.labels, pool.shared_labels)
        for nodepool in self._snapshot.all("NodePool").values():
            keys.update(nodepool.labels, (need.key for need in nodepool.requirements))
        if self._followed == (declared, keys):
            return
        with self._lock:
            self._varied = VariedLabels(declared.pools, declared.accelerators, set(map(canonical, keys)))
            for node in self._snapshot.nodes():
                self._recount(node.name, node)
        self._followed = declared, keys

    def distinct_nodes(self) -> list[Node]:
        return list(self._examples.copy().values())

    def _note(self, kind: str, old: Any, new: Any) -> None:
        if kind == "NodePool" and old and new and old._replace(used=new.used) == new:
            return  # `fit` reads that from the snapshot
        if kind in ("NodePool", "DaemonSet"):
            self._pending.set()
        elif kind == "Node":
            with self._lock:
                if old and new:
                    self._note_label_changes(old, new)
                self._recount((new or old).name, new)

    def _note_label_changes(self, old: Node, new: Node) -> None:
        for key in {key for key, _ in old.labels.items() ^ new.labels.items()}.difference(GROUP_LABELS, TYPE_KEYS):
            by_key = self._label_changes.setdefault(new.name, {})
            by_key[key] = by_key.get(key, (0,))[0] + 1, time.monotonic()

    def _recount(self, name: str, node: Node | None) -> None:
        by_key, now = self._label_changes.pop(name, {}), time.monotonic()
        if node and (
            recent := {key: (count, last) for key, (count, last) in by_key.items() if now - last <= _FLAP_SECONDS}
        ):
            self._label_changes[name] = recent
            flapping = {key: ANY_VALUE for key, (count, _) in recent.items() if count >= _FLAPS}
            node = node._replace(labels=node.labels | flapping)
        self._count_all(self._varied.put(name, node) if self._varied else {name: node})

    def _count_all(self, nodes: dict[str, Node | None]) -> None:
        for name, node in nodes.items():
            before = self._counted.pop(name, None)
            if node:
                self._counted[name] = self._add(node)
            if before is not None:
                self._remove(before)

    def _add(self, node: Node) -> int:
        labels, size = frozenset(group_labels(node).items()), frozenset(node.size.items())
        sort = hash((labels, size, tuple(node.lasting_taints), node.takes_pods))
        self._counts[sort] += 1
        if sort not in self._examples:
            self._examples[sort] = node
            self._pending.set()
        return sort

    def _remove(self, sort: int) -> None:
        self._counts[sort] -= 1
        if not self._counts[sort]:
            del self._counts[sort], self._examples[sort]
            self._pending.set()
