"""The record of the node groups that have been seen, so that a group is still known at zero nodes.

It is the data of a ConfigMap, and docs/policy.md describes its format. It is stored data: later releases must read it.
"""

import re
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import orjson

from webhook.capacity.groups import ANY_VALUE, group_labels, group_name
from webhook.capacity.instances import TYPE_KEYS
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.nodepools import NODEPOOL_LABEL, NodePool
from webhook.kube.schema import AMOUNTS, STRINGS, conform
from webhook.kube.selectors import is_label_key, is_label_value
from webhook.kube.snapshot import Node
from webhook.kube.taints import EFFECTS, Taint
from webhook.kube.times import timestamp, written

KEPT_SECONDS = 30 * 24 * 3600

_VERSION = 1
_REFRESH_SECONDS = 3600
_SETTLE_SECONDS = 60  # so that a label that keeps changing costs one write a minute
_MOST_BYTES = 800_000  # a ConfigMap holds 1 MiB
_LARGEST_AMOUNT = 2**63
_SCHEMA = {"version": int, "lastSeen": str, "labels": STRINGS, "taints": [str], "allocatable": AMOUNTS}


class Seen(NamedTuple):
    """The nodes of one instance type in one group."""

    node: Node  # what they have in common; its name is the key in the record
    last_seen: float

    def is_as_recent_as(self, other: "Seen") -> bool:
        """The record has whole seconds."""
        return self.last_seen > other.last_seen - 1

    def can_come_back(self, nodepools: Mapping[str, NodePool]) -> bool:
        """A NodePool's nodes outlive it, and so get recorded. A new NodePool of that name speaks for itself."""
        return self.node.labels.get(NODEPOOL_LABEL) in (None, *nodepools) and is_in_a_group(self.node, nodepools)

    def text(self) -> str:
        entry = {
            "version": _VERSION,
            "lastSeen": written(self.last_seen),
            "labels": self.node.labels,
            "taints": list(map(str, self.node.taints)),
            "allocatable": self.node.allocatable,
        }
        return orjson.dumps(entry, option=orjson.OPT_SORT_KEYS).decode()


def key_of(node: Node) -> str:
    return re.sub(
        r"[^\w.-]|\.(?=\.)", "-", f"{group_name(node) or 'nodes'}.{node.instance_type or 'unknown'}", flags=re.A
    )


def is_in_a_group(node: Node, nodepools: Mapping[str, NodePool]) -> bool:
    """Whether only the node itself shows that there can be such nodes. Most NodePools say so at any size."""
    nodepool = nodepools.get(node.labels.get(NODEPOOL_LABEL, ""))
    is_described = nodepool and not (nodepool.problem or nodepool.hides_its_types or nodepool.replicas)
    return not (is_described or node.is_fargate)


def seen_among(nodes: Iterable[Node], nodepools: Mapping[str, NodePool], now: float) -> dict[str, Seen]:
    members: dict[str, list[Node]] = {}
    for node in nodes:
        if is_in_a_group(node, nodepools):
            members.setdefault(key_of(node), []).append(node)
    return {key: Seen(_in_common(key, alike), now) for key, alike in members.items()}


def _in_common(key: str, nodes: list[Node]) -> Node:
    labels: dict[str, str] = {}
    allocatable: dict[str, float] = {}
    for node in nodes:
        for name, value in group_labels(node).items():
            labels[name] = value if labels.get(name, value) == value else ANY_VALUE
        for resource, amount in node.size.items():
            allocatable[resource] = max(amount, allocatable.get(resource, 0))
    taints = set.intersection(*(set(node.lasting_taints) for node in nodes))
    return Node(key, labels, tuple(sorted(taints, key=str)), allocatable)


class Record(NamedTuple):
    entries: dict[str, Seen]
    damaged: list[str]  # the keys that can't be read; one in a later release's format is no damage

    def current(self, now: float) -> list[Seen]:
        return [seen for _, seen in sorted(self.entries.items()) if now - seen.last_seen < KEPT_SECONDS]


def is_the_record(raw: Json) -> bool:
    """Among the objects of a dump."""
    return dig(raw, "metadata", "labels", "accelgate.io/record") == "groups" and isinstance(raw.get("data"), dict)


def read_record(data: Mapping[str, str]) -> Record:
    record = Record({}, [])
    for key, text in data.items():
        try:
            if seen := _read_entry(key, text):
                record.entries[key] = seen
        except (InputError, ValueError, KeyError, TypeError, AttributeError):
            record.damaged.append(key)
    return record


def _read_entry(key: str, text: str) -> Seen | None:
    entry = orjson.loads(text)
    if entry["version"] > _VERSION:
        return None
    conform(entry, _SCHEMA)
    labels, taints = entry["labels"], tuple(map(Taint.parse, entry["taints"]))
    last_seen = timestamp(entry["lastSeen"])
    allocatable = {name: float(amount) for name, amount in entry["allocatable"].items()}
    # These words go into other people's pods, and the API server would refuse those for a bad one.
    pairs = [*labels.items(), *((taint.key, taint.value or "") for taint in taints)]
    if (
        last_seen is None
        or any(labels.get(name) == ANY_VALUE for name in TYPE_KEYS)
        or not all(is_label_key(name) and (value == ANY_VALUE or is_label_value(value)) for name, value in pairs)
        or not all(taint.effect in EFFECTS and taint.value != ANY_VALUE for taint in taints)
        or not all(0 <= amount <= _LARGEST_AMOUNT for amount in allocatable.values())
    ):
        raise ValueError(key)
    return Seen(Node(key, labels, taints, allocatable), last_seen)


class Memory:
    """One replica's groups: those in the record, and those that it has seen since."""

    def __init__(self) -> None:
        self.stored = Record({}, [])
        self.is_full = False  # whether the last changes had to leave out a group
        self._sizes: dict[str, int] = {}  # of all the keys in the record, in bytes
        self._present: dict[str, Seen] = {}
        self._gone: dict[str, Seen] = {}  # and not yet in the record
        self._lock = threading.Lock()

    def load(self, data: Mapping[str, str]) -> None:
        with self._lock:
            self.stored = read_record(data)
            self._sizes = {key: _size(key, text) for key, text in data.items()}
            self._gone = self._unrecorded(self._gone)

    def note(self, nodes: Iterable[Node], nodepools: Mapping[str, NodePool], now: float) -> None:
        present = seen_among(nodes, nodepools, now)
        with self._lock:
            gone = self._gone | {key: seen._replace(last_seen=now) for key, seen in self._present.items()}
            self._present, self._gone = (
                present,
                self._unrecorded({key: gone[key] for key in gone.keys() - present.keys()}),
            )

    def _unrecorded(self, gone: dict[str, Seen]) -> dict[str, Seen]:
        """Once the record has a group, it alone speaks for it, so that removing the key forgets the group."""
        stored = self.stored.entries
        return {key: seen for key, seen in gone.items() if key not in stored or not stored[key].is_as_recent_as(seen)}

    def remembered(self, now: float) -> list[Seen]:
        with self._lock:
            return Record(self.stored.entries | self._gone, []).current(now)

    def changes(self, now: float) -> dict[str, str | None]:
        """The keys that are due to be written. None removes one."""
        with self._lock:
            stored = self.stored.entries
            changes: dict[str, str | None] = {}
            for key, seen in stored.items():
                if now - seen.last_seen >= KEPT_SECONDS:
                    changes[key] = None
            current = self._gone | {key: seen._replace(last_seen=now) for key, seen in self._present.items()}
            for key, seen in current.items():
                if now - seen.last_seen >= KEPT_SECONDS:
                    continue
                newer = _next_entry(stored[key], seen, is_gone=key in self._gone) if key in stored else seen
                if newer and read_record({key: newer.text()}).entries:  # or it would be due again at once
                    changes[key] = newer.text()
            return self._within_the_limit(changes, stored | current)

    def _within_the_limit(self, changes: dict[str, str | None], groups: dict[str, Seen]) -> dict[str, str | None]:
        """Leave out the groups that were seen longest ago, until the record fits."""
        sizes = self._sizes | {key: _size(key, text) for key, text in changes.items()}
        excess = sum(sizes.values()) - _MOST_BYTES
        self.is_full = excess > 0
        if not self.is_full:
            return changes
        # Among groups that have nodes, a recorded one keeps its place, or they would push each other out for ever.
        for key in sorted(groups, key=lambda key: (groups[key].last_seen, key in self._sizes, key)):
            if excess <= 0:
                break
            excess -= sizes.get(key, 0)
            if key in self._sizes:
                changes[key] = None
            else:
                changes.pop(key, None)
        return changes


def _size(key: str, text: str | None) -> int:
    return 0 if text is None else len(key) + len(text)


def _next_entry(old: Seen, seen: Seen, *, is_gone: bool) -> Seen | None:
    """A group's last node is not all that the group can be, so what earlier nodes showed is kept."""
    age, node = seen.last_seen - old.last_seen, _in_common(old.node.name, [old.node, seen.node])
    if is_gone:
        return None if old.is_as_recent_as(seen) else Seen(node, seen.last_seen)
    if age >= _REFRESH_SECONDS:  # a taint that all its nodes have by now is the group's
        return Seen(node._replace(taints=seen.node.taints), seen.last_seen)
    return Seen(node, seen.last_seen) if node != old.node and age >= _SETTLE_SECONDS else None
