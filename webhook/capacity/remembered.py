"""The record of the node groups that have been seen, so that a group is still known at zero nodes.

The record has one entry for each instance type of each group, with what its nodes had in common. Each replica keeps a
`Memory` of the record and of the nodes that it sees, and asks it which entries are due to be written.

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
_NOT_IN_A_KEY = re.compile(r"[^\w.-]|\.(?=\.)", re.ASCII)  # of a ConfigMap


class Seen(NamedTuple):
    """One entry: the nodes of one instance type in one group."""

    node: Node  # what they have in common; its name is the key in the record
    last_seen: float

    def is_as_recent_as(self, other: "Seen") -> bool:
        """Return whether it is no older than the other, given that the record has only whole seconds."""
        return self.last_seen > other.last_seen - 1

    def has_expired(self, now: float) -> bool:
        return now - self.last_seen >= KEPT_SECONDS

    def can_come_back(self, nodepools: Mapping[str, NodePool]) -> bool:
        """Return whether the entry still says something about nodes that may be launched.

        A NodePool's nodes outlive it, and so get recorded. A new NodePool of that name speaks for itself.
        """
        nodepool_name = self.node.labels.get(NODEPOOL_LABEL)
        if nodepool_name is not None and nodepool_name not in nodepools:
            return False
        return is_in_a_group(self.node, nodepools)

    def text(self) -> str:
        """Return the entry as it is stored."""
        entry = {
            "version": _VERSION,
            "lastSeen": written(self.last_seen),
            "labels": self.node.labels,
            "taints": list(map(str, self.node.taints)),
            "allocatable": self.node.allocatable,
        }
        return orjson.dumps(entry, option=orjson.OPT_SORT_KEYS).decode()


# From nodes to entries.


def key_of(node: Node) -> str:
    """Return the key of the entry that the node belongs to."""
    group = group_name(node) or "nodes"
    instance_type = node.instance_type or "unknown"
    return _NOT_IN_A_KEY.sub("-", f"{group}.{instance_type}")


def is_in_a_group(node: Node, nodepools: Mapping[str, NodePool]) -> bool:
    """Return whether only the node itself shows that there can be such nodes. Most NodePools say so at any size."""
    if node.is_fargate:
        return False
    nodepool = nodepools.get(node.labels.get(NODEPOOL_LABEL, ""))
    if nodepool is None:
        return True
    return bool(nodepool.problem or nodepool.hides_its_types or nodepool.replicas)


def seen_among(nodes: Iterable[Node], nodepools: Mapping[str, NodePool], now: float) -> dict[str, Seen]:
    """Return the entries that these nodes make, by key."""
    members: dict[str, list[Node]] = {}
    for node in nodes:
        if is_in_a_group(node, nodepools):
            members.setdefault(key_of(node), []).append(node)
    return {key: Seen(_in_common(key, alike), now) for key, alike in members.items()}


def _in_common(key: str, nodes: list[Node]) -> Node:
    """Return one node that stands for all of these.

    It has the labels of any of them, with "*" where values differ, the taints of all of them, and their largest size.
    """
    labels: dict[str, str] = {}
    allocatable: dict[str, float] = {}
    for node in nodes:
        for label_key, value in group_labels(node).items():
            differs = label_key in labels and labels[label_key] != value
            labels[label_key] = ANY_VALUE if differs else value
        for resource, amount in node.size.items():
            allocatable[resource] = max(amount, allocatable.get(resource, 0))
    taints = set.intersection(*(set(node.lasting_taints) for node in nodes))
    return Node(name=key, labels=labels, taints=tuple(sorted(taints, key=str)), allocatable=allocatable)


# Reading the record.


class Record(NamedTuple):
    """What could be read of the ConfigMap."""

    entries: dict[str, Seen]
    damaged: list[str]  # the keys that can't be read; one in a later release's format is no damage

    def current(self, now: float) -> list[Seen]:
        """Return the entries that haven't expired, in the order of their keys."""
        return [seen for _, seen in sorted(self.entries.items()) if not seen.has_expired(now)]


def is_the_record(raw: Json) -> bool:
    """Return whether an object of a dump is the record's ConfigMap."""
    return dig(raw, "metadata", "labels", "accelgate.io/record") == "groups" and isinstance(raw.get("data"), dict)


def read_record(data: Mapping[str, str]) -> Record:
    """Return the record in a ConfigMap's data. A damaged entry doesn't affect the others."""
    record = Record(entries={}, damaged=[])
    for key, text in data.items():
        try:
            if seen := _read_entry(key, text):
                record.entries[key] = seen
        except (InputError, ValueError, KeyError, TypeError, AttributeError):
            record.damaged.append(key)
    return record


def _read_entry(key: str, text: str) -> Seen | None:
    """Return one entry, or None if it is in a later release's format. A damaged one raises an error."""
    entry = orjson.loads(text)
    if entry["version"] > _VERSION:
        return None
    conform(entry, _SCHEMA)
    node = Node(
        name=key,
        labels=entry["labels"],
        taints=tuple(map(Taint.parse, entry["taints"])),
        allocatable={resource: float(amount) for resource, amount in entry["allocatable"].items()},
    )
    last_seen = timestamp(entry["lastSeen"])
    if last_seen is None or not _is_valid(node):
        raise ValueError(key)
    return Seen(node, last_seen)


def _is_valid(node: Node) -> bool:
    """Return whether an entry's node is one that could exist.

    Its words go into other people's pods, and the API server would refuse those for a bad one.
    """
    for key, value in node.labels.items():
        may_have_any_value = key not in TYPE_KEYS
        is_valid_value = may_have_any_value if value == ANY_VALUE else is_label_value(value)
        if not is_label_key(key) or not is_valid_value:
            return False
    for taint in node.taints:
        if not is_label_key(taint.key) or not is_label_value(taint.value or "") or taint.effect not in EFFECTS:
            return False
    return all(0 <= amount <= _LARGEST_AMOUNT for amount in node.allocatable.values())


# Keeping the record up to date.


class Memory:
    """One replica's groups: those in the record, and those that it has seen since."""

    def __init__(self) -> None:
        self.stored = Record(entries={}, damaged=[])
        self.is_full = False  # whether the last changes had to leave out a group
        self._sizes: dict[str, int] = {}  # of all the keys in the record, in bytes
        self._present: dict[str, Seen] = {}  # the groups that have nodes
        self._gone: dict[str, Seen] = {}  # the groups whose last node has gone, until the record shows that
        self._lock = threading.Lock()

    def load(self, data: Mapping[str, str]) -> None:
        """Take in the ConfigMap's data, as it is stored now."""
        with self._lock:
            self.stored = read_record(data)
            self._sizes = {key: _size(key, text) for key, text in data.items()}
            self._gone = self._unrecorded(self._gone)

    def note(self, nodes: Iterable[Node], nodepools: Mapping[str, NodePool], now: float) -> None:
        """Take in the nodes that the cluster has now."""
        present = seen_among(nodes, nodepools, now)
        with self._lock:
            gone = {key: seen for key, seen in self._seen_here(now).items() if key not in present}
            self._gone = self._unrecorded(gone)
            self._present = present

    def remembered(self, now: float) -> list[Seen]:
        """Return the groups in the record, and those that are gone and have yet to be written."""
        with self._lock:
            return Record(entries=self.stored.entries | self._gone, damaged=[]).current(now)

    def changes(self, now: float) -> dict[str, str | None]:
        """Return the keys that are due to be written, with their texts. None removes one."""
        with self._lock:
            changes: dict[str, str | None] = {}
            for key, seen in self.stored.entries.items():
                if seen.has_expired(now):
                    changes[key] = None

            seen_here = self._seen_here(now)
            for key, seen in seen_here.items():
                if seen.has_expired(now):
                    continue
                if text := self._due_text(key, seen):
                    changes[key] = text
            return self._within_the_limit(changes, self.stored.entries | seen_here)

    def _seen_here(self, now: float) -> dict[str, Seen]:
        """Return the groups that this replica knows by itself. Those that had nodes count as seen now."""
        present = {key: seen._replace(last_seen=now) for key, seen in self._present.items()}
        return self._gone | present

    def _unrecorded(self, gone: dict[str, Seen]) -> dict[str, Seen]:
        """Return those of the groups that the record lacks, or has from an earlier time.

        Once the record has a group, it alone speaks for it, so that removing the key forgets the group.
        """
        stored = self.stored.entries
        return {key: seen for key, seen in gone.items() if key not in stored or not stored[key].is_as_recent_as(seen)}

    def _due_text(self, key: str, seen: Seen) -> str | None:
        """Return the text to write for a group, or None if nothing is due."""
        stored = self.stored.entries.get(key)
        entry = _next_entry(stored, seen, is_gone=key in self._gone) if stored else seen
        if entry is None:
            return None
        text = entry.text()
        can_be_read_back = key in read_record({key: text}).entries
        return text if can_be_read_back else None  # or it would be due again at once

    def _within_the_limit(self, changes: dict[str, str | None], groups: dict[str, Seen]) -> dict[str, str | None]:
        """Return the changes, with the groups that were seen longest ago left out until the record fits."""
        sizes = self._sizes | {key: _size(key, text) for key, text in changes.items()}
        excess = sum(sizes.values()) - _MOST_BYTES
        self.is_full = excess > 0
        if not self.is_full:
            return changes
        # Among groups that have nodes, a recorded one keeps its place, or they would push each other out for ever.
        oldest_first = sorted(groups, key=lambda key: (groups[key].last_seen, key in self._sizes, key))
        for key in oldest_first:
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


def _next_entry(stored: Seen, seen: Seen, *, is_gone: bool) -> Seen | None:
    """Return the entry that should replace a stored one, or None if it can stay for now.

    A group's last node is not all that the group can be, so what earlier nodes showed is kept.
    """
    merged = _in_common(stored.node.name, [stored.node, seen.node])
    if is_gone:
        return None if stored.is_as_recent_as(seen) else Seen(merged, seen.last_seen)
    age = seen.last_seen - stored.last_seen
    if age >= _REFRESH_SECONDS:  # a taint that all its nodes have by now is the group's
        return Seen(merged._replace(taints=seen.node.taints), seen.last_seen)
    if merged != stored.node and age >= _SETTLE_SECONDS:
        return Seen(merged, seen.last_seen)
    return None
