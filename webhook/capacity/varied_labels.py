"""Finds the labels that differ from node to node, such as a serial number, as nodes come and go.

Such a label would make each node unlike all others, so that every replaced node had the pools found again from all
the nodes. A group with that many values counts as having any value anyway, so the value can be dropped beforehand.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from webhook.capacity.declared import Declared
from webhook.capacity.groups import ANY_VALUE, MOST_VALUES, group_labels, group_name, speaks_of_accelerators
from webhook.capacity.pools import accelerator_of
from webhook.kube.selectors import canonical
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint


class _PeerKey(NamedTuple):
    """What nodes must have in common to be peers."""

    group: str
    instance_type: str
    accelerator: str
    taints: frozenset[Taint]
    takes_pods: bool


class _Peers:
    """Nodes that are peers, and how many of them have each value of each label.

    A few nodes can't have too many values, so nothing is counted until there are more than `MOST_VALUES` of them.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._values: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by the label's key

    def add(self, node: Node) -> None:
        self.nodes[node.name] = node
        if len(self.nodes) <= MOST_VALUES:
            return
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
        """Return the keys of the labels that have too many values."""
        return {key for key, counts in self._values.items() if len(counts) > MOST_VALUES}


class VariedLabels:
    """Keeps all nodes with their peers, and gives each back without the values of its varied labels."""

    def __init__(self, declared: Declared, pool_keys: set[str]) -> None:
        """The labels with `pool_keys` can tell pools apart, so they keep their values."""
        self._declared = declared
        self._pool_keys = pool_keys
        self._peers: dict[_PeerKey, _Peers] = {}
        self._peer_keys: dict[str, _PeerKey] = {}  # by the node's name

    def put(self, name: str, node: Node | None) -> dict[str, Node | None]:
        """Note a node, or that it is gone. Return it, and all others that look different now, by name."""
        old_key = self._peer_keys.pop(name, None)
        new_key = self._peer_key(node) if node else None
        touched = {key: self._peers.setdefault(key, _Peers()) for key in (old_key, new_key) if key}
        varied_before = {key: peers.varied_keys() for key, peers in touched.items()}

        changed: dict[str, Node | None] = {name: None}
        if old_key:
            touched[old_key].remove(name)
        if node and new_key:
            self._peer_keys[name] = new_key
            touched[new_key].add(node)
            changed |= self._without_varied_values(touched[new_key], [name])

        for key, peers in touched.items():
            if peers.varied_keys() != varied_before[key]:
                changed |= self._without_varied_values(peers, list(peers.nodes))
            if not peers.nodes:
                del self._peers[key]
        return changed

    def _peer_key(self, node: Node) -> _PeerKey:
        accelerator = accelerator_of(node, self._declared.pools, self._declared.accelerators)
        return _PeerKey(
            group=group_name(node),
            instance_type=node.instance_type,
            accelerator=accelerator.name if accelerator else "",
            taints=frozenset(node.lasting_taints),
            takes_pods=node.takes_pods,
        )

    def _without_varied_values(self, peers: _Peers, names: list[str]) -> dict[str, Node]:
        keys = {key for key in peers.varied_keys() if not self._can_mark_a_pool(key)}
        return {name: _with_any_value(peers.nodes[name], keys) for name in names}

    def _can_mark_a_pool(self, key: str) -> bool:
        return canonical(key) in self._pool_keys or self._declared.accelerators.of_label(key) is not None


def _with_any_value(node: Node, keys: set[str]) -> Node:
    """Return the node with "*" as the value of these labels.

    A label such as role=gpu keeps its value, because it can identify a group unless a CPU node has it too.
    """
    dropped = {}
    for key in node.labels.keys() & keys:
        if not speaks_of_accelerators(key, node.labels[key]):
            dropped[key] = ANY_VALUE
    return node._replace(labels=node.labels | dropped) if dropped else node
