"""Tells whether a change in the cluster could change a pool. Nodes come and go all day, and nearly none does."""

import threading
from collections import Counter
from typing import Any

from webhook.discovery.nodes import group_labels
from webhook.kube.snapshot import Node, Snapshot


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
