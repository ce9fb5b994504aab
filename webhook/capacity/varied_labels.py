"""Finds the labels that differ from node to node, such as a serial number, as nodes come and go.

Such a label would make each node a sort of its own, so that every replaced node had the pools found again from all
the nodes. A group with that many values counts as having any value anyway, so the value can be dropped beforehand.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.groups import ANY_VALUE, MOST_VALUES, SPEAKS_OF_ACCELERATORS, group_labels, group_name
from webhook.capacity.pools import Pool, accelerator_of
from webhook.kube.selectors import canonical
from webhook.kube.snapshot import Node


class _Peers:
    """The nodes of one group that have the same instance type, accelerator, taints and state."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._values: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by key; empty while the nodes are few

    def add(self, node: Node) -> None:
        self.nodes[node.name] = node
        if len(self.nodes) > MOST_VALUES:
            uncounted = [node] if self._values else self.nodes.values()
            for peer in uncounted:
                for key, value in group_labels(peer).items():
                    self._values[key][value] += 1

    def remove(self, name: str) -> None:
        node = self.nodes.pop(name)
        if len(self.nodes) <= MOST_VALUES:
            self._values.clear()
            return
        for key, value in group_labels(node).items():
            counts = self._values[key]
            counts[value] -= 1
            if not counts[value]:
                del counts[value]
            if not counts:
                del self._values[key]

    def varied_keys(self) -> set[str]:
        return {key for key, counts in self._values.items() if len(counts) > MOST_VALUES}


class VariedLabels:
    def __init__(self, declared: tuple[Pool, ...], accelerators: Accelerators, pool_keys: set[str]) -> None:
        """The labels with these keys can tell pools apart, so they keep their values."""
        self._declared, self._accelerators, self._pool_keys = declared, accelerators, pool_keys
        self._peers: dict[Hashable, _Peers] = {}
        self._sort_by_name: dict[str, Hashable] = {}

    def put(self, name: str, node: Node | None) -> dict[str, Node | None]:
        """Note a node, or that it is gone. Return it, and all others that look different now, by name."""
        old_sort, new_sort = self._sort_by_name.pop(name, None), self._sort_of(node) if node else None
        touched = {sort: self._peers.setdefault(sort, _Peers()) for sort in (old_sort, new_sort) if sort}
        varied_before = {sort: peers.varied_keys() for sort, peers in touched.items()}

        changed: dict[str, Node | None] = {name: None}
        if old_sort:
            touched[old_sort].remove(name)
        if node:
            self._sort_by_name[name] = new_sort
            touched[new_sort].add(node)
            changed |= self._simplified(touched[new_sort], [name])
        for sort, peers in touched.items():
            if peers.varied_keys() != varied_before[sort]:
                changed |= self._simplified(peers, list(peers.nodes))
            if not peers.nodes:
                del self._peers[sort]
        return changed

    def _simplified(self, peers: _Peers, names: list[str]) -> dict[str, Node]:
        keys = {key for key in peers.varied_keys() if not self._marks_a_pool(key)}
        return {name: _with_any_value(peers.nodes[name], keys) for name in names}

    def _marks_a_pool(self, key: str) -> bool:
        return canonical(key) in self._pool_keys or self._accelerators.of_label(key) is not None

    def _sort_of(self, node: Node) -> Hashable:
        accelerator = accelerator_of(node, self._declared, self._accelerators)
        name = accelerator.name if accelerator else ""
        return group_name(node), node.instance_type, name, frozenset(node.lasting_taints), node.takes_pods


def _with_any_value(node: Node, keys: set[str]) -> Node:
    """A label such as role=gpu stays, because it can identify a group unless a CPU node has it too."""
    dropped = {}
    for key in node.labels.keys() & keys:
        if not SPEAKS_OF_ACCELERATORS.search(f"{key}={node.labels[key]}"):
            dropped[key] = ANY_VALUE
    return node._replace(labels=node.labels | dropped) if dropped else node
