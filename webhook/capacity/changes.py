"""Says when the pools must be discovered again, and from which nodes.

Nodes come and go all the time, but most are just like another. So each node gets a signature, made of what discovery
reads of it, and one example is kept for each signature. Discovery is due only when a signature appears or disappears,
or when a NodePool or a DaemonSet changes.

Two kinds of label would defeat that, and count as having any value: one that keeps changing on a node, and one that
differs from node to node (see `varied_labels`). Otherwise each change would rewrite the policy and the registrations.
"""

import threading
import time
from collections import Counter
from typing import Any, NamedTuple

from webhook.capacity.declared import Declared
from webhook.capacity.groups import ANY_VALUE, group_labels
from webhook.capacity.instances import TYPE_KEYS
from webhook.capacity.pools import GROUP_LABELS
from webhook.capacity.varied_labels import VariedLabels
from webhook.kube.selectors import LOCATION_KEYS, canonical
from webhook.kube.snapshot import Node, Snapshot

# A label flaps after this many changes on one node, until it has rested for this long.
_CHANGES_TO_FLAP = 3
_SECONDS_TO_SETTLE = 60


class _LabelChanges(NamedTuple):
    """The changes of one label on one node, since it last settled."""

    times_changed: int
    last_changed_at: float

    def has_settled(self, now: float) -> bool:
        return now - self.last_changed_at > _SECONDS_TO_SETTLE


class Changes:
    """Listens to a snapshot, and keeps one example of each set of nodes that are alike."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._lock = threading.Lock()  # the watches report from threads of their own
        self._discovery_is_due = threading.Event()
        self._discovery_is_due.set()

        self._signatures: dict[str, int] = {}  # by the node's name
        self._counts: Counter[int] = Counter()  # how many nodes have each signature
        self._examples: dict[int, Node] = {}  # one node for each signature

        self._label_changes: dict[str, dict[str, _LabelChanges]] = {}  # by the node's name and the label's key
        self._varied: VariedLabels | None = None  # None until the policy is known
        self._followed: tuple[Declared, set[str]] | None = None  # what `_varied` was made from
        snapshot.listeners.append(self._on_change)

    def take(self) -> bool:
        """Return whether discovery is due. That is true once for any number of changes."""
        with self._lock:
            self._recount_settled_nodes()
        is_due = self._discovery_is_due.is_set()
        if is_due:
            self._discovery_is_due.clear()
        return is_due

    def follow(self, declared: Declared) -> None:
        """Learn which labels can tell pools apart. Any other that has very many values counts as having any."""
        keys = self._pool_label_keys(declared)
        if self._followed == (declared, keys):
            return
        with self._lock:
            self._varied = VariedLabels(declared, pool_keys=set(map(canonical, keys)))
            for node in self._snapshot.nodes():
                self._recount(node.name, node)
        self._followed = (declared, keys)

    def distinct_nodes(self) -> list[Node]:
        """Return one example of each set of nodes that are alike."""
        return list(self._examples.copy().values())

    def _pool_label_keys(self, declared: Declared) -> set[str]:
        keys = {*GROUP_LABELS, *TYPE_KEYS, *LOCATION_KEYS}
        for pool in declared.pools:
            keys.update(pool.all_labels)
        for nodepool in self._snapshot.all("NodePool").values():
            keys.update(nodepool.labels)
            keys.update(requirement.key for requirement in nodepool.requirements)
        return keys

    def _on_change(self, kind: str, old: Any, new: Any) -> None:
        """Take in one change of the snapshot. `old` is None for a new object, and `new` for a deleted one."""
        if kind == "Node":
            self._on_node_change(old, new)
        elif kind == "DaemonSet":
            self._discovery_is_due.set()
        elif kind == "NodePool":
            # Usage is no part of a node template: `fit` is given it from the snapshot.
            only_usage_changed = old and new and old._replace(used=new.used) == new
            if not only_usage_changed:
                self._discovery_is_due.set()

    def _on_node_change(self, old: Node | None, new: Node | None) -> None:
        with self._lock:
            if old and new:
                self._note_label_changes(old, new)
            if new:
                self._recount(new.name, new)
            elif old:
                self._recount(old.name, None)

    def _note_label_changes(self, old: Node, new: Node) -> None:
        changed_keys = {key for key, _ in old.labels.items() ^ new.labels.items()}
        for key in changed_keys.difference(GROUP_LABELS, TYPE_KEYS):
            by_key = self._label_changes.setdefault(new.name, {})
            earlier = by_key[key].times_changed if key in by_key else 0
            by_key[key] = _LabelChanges(times_changed=earlier + 1, last_changed_at=time.monotonic())

    def _recount_settled_nodes(self) -> None:
        """Give each label that has stopped changing its value back."""
        now = time.monotonic()
        for name, by_key in list(self._label_changes.items()):
            if any(changes.has_settled(now) for changes in by_key.values()):
                self._recount(name, self._snapshot.node(name))

    def _recount(self, name: str, node: Node | None) -> None:
        """Count the node under the signature that it has now. None means that it is gone."""
        self._forget_settled_labels(name, is_gone=node is None)
        if node:
            node = self._without_flapping_values(node)
        # One node more or less can change which labels count as varied, and so how its peers look.
        changed = self._varied.put(name, node) if self._varied else {name: node}
        for changed_name, changed_node in changed.items():
            old_signature = self._signatures.pop(changed_name, None)
            # Add before removing, so that a signature that stays never seems to disappear.
            if changed_node:
                self._signatures[changed_name] = self._add(changed_node)
            if old_signature is not None:
                self._remove(old_signature)

    def _forget_settled_labels(self, name: str, *, is_gone: bool) -> None:
        by_key = self._label_changes.pop(name, {})
        now = time.monotonic()
        unsettled = {key: changes for key, changes in by_key.items() if not changes.has_settled(now)}
        if unsettled and not is_gone:
            self._label_changes[name] = unsettled

    def _without_flapping_values(self, node: Node) -> Node:
        by_key = self._label_changes.get(node.name, {})
        flapping = {key: ANY_VALUE for key, changes in by_key.items() if changes.times_changed >= _CHANGES_TO_FLAP}
        return node._replace(labels=node.labels | flapping) if flapping else node

    def _add(self, node: Node) -> int:
        """Count the node, and return its signature."""
        signature = _signature(node)
        self._counts[signature] += 1
        if signature not in self._examples:
            self._examples[signature] = node
            self._discovery_is_due.set()
        return signature

    def _remove(self, signature: int) -> None:
        self._counts[signature] -= 1
        if self._counts[signature] == 0:
            del self._counts[signature]
            del self._examples[signature]
            self._discovery_is_due.set()


def _signature(node: Node) -> int:
    """Return a hash of all that discovery reads of the node."""
    labels = frozenset(group_labels(node).items())
    size = frozenset(node.size.items())
    return hash((labels, size, tuple(node.lasting_taints), node.takes_pods))
