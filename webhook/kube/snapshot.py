"""The little that a decision needs to know about the cluster: its nodes, and what DRA claims ask for."""

import re
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from webhook.kube import Json, dig
from webhook.kube.quantity import parse_quantity
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, OLD_INSTANCE_TYPE
from webhook.kube.taints import Taint

_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([^"']+)["']""")

# For each device request of a claim, the classes that would do.
DeviceRequests = list[list[str]]


class Node(NamedTuple):
    name: str
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    devices: dict[str, float]  # allocatable extended resources

    @classmethod
    def of(cls, raw: Json) -> "Node":
        # Nodes repeat each other's labels, so interning keeps 5,000 of them in a few MiB.
        labels = dig(raw, "metadata", "labels") or {}
        allocatable = dig(raw, "status", "allocatable") or {}
        return cls(
            dig(raw, "metadata", "name") or "",
            {sys.intern(key): sys.intern(value or "") for key, value in labels.items()},
            tuple(map(Taint.of, dig(raw, "spec", "taints") or ())),
            {sys.intern(name): parse_quantity(amount) for name, amount in allocatable.items() if "/" in name},
        )

    @property
    def lasting_taints(self) -> list[Taint]:
        return [taint for taint in self.taints if not taint.is_transient]

    @property
    def instance_type(self) -> str:
        return self.labels.get(INSTANCE_TYPE) or self.labels.get(OLD_INSTANCE_TYPE) or ""


def key_of(kind: str, raw: Json) -> str:
    name = dig(raw, "metadata", "name") or ""
    return f"{dig(raw, 'metadata', 'namespace') or 'default'}/{name}" if kind.startswith("ResourceClaim") else name


def _device_requests(claim: Any) -> DeviceRequests:
    return [
        [
            option.get("deviceClassName") or ""
            for option in request.get("firstAvailable") or [request.get("exactly") or request]
        ]
        for request in dig(claim, "devices", "requests") or ()
    ]


def _class_hints(spec: Any) -> list[str]:
    """The drivers and the extended resource that a DeviceClass names, which say what a custom class stands for."""
    expressions = [dig(selector, "cel", "expression") or "" for selector in dig(spec, "selectors") or ()]
    drivers = [driver for text in expressions if "||" not in text for driver in _DRIVER.findall(text)]
    return [*drivers, dig(spec, "extendedResourceName") or ""]


def summarise(kind: str, raw: Json) -> Any:
    match kind:
        case "Node":
            return Node.of(raw)
        case "ResourceClaim":
            return _device_requests(raw.get("spec"))
        case "ResourceClaimTemplate":
            return _device_requests(dig(raw, "spec", "spec"))
    return _class_hints(raw.get("spec"))


@dataclass
class Snapshot:
    """Watch threads write to it while admission reads: every read is one dict look-up, which is atomic."""

    _objects: dict[str, dict[str, Any]] = field(default_factory=dict)
    _by_hostname: dict[str, Node] = field(default_factory=dict)

    def node(self, name: str) -> Node | None:
        return self._objects.get("Node", {}).get(name)

    def node_by_hostname(self, hostname: str) -> Node | None:
        return self._by_hostname.get(hostname)

    def claim(self, kind: str, namespace: str, name: str) -> DeviceRequests | None:
        return self._objects.get(kind, {}).get(f"{namespace}/{name}")

    def class_hints(self, name: str) -> list[str]:
        return list(self._objects.get("DeviceClass", {}).get(name, ()))

    def put(self, kind: str, raw: Json) -> None:
        summary = self._objects.setdefault(kind, {})[key_of(kind, raw)] = summarise(kind, raw)
        if kind == "Node":
            self._by_hostname[_hostname(summary)] = summary

    def drop(self, kind: str, raw: Json) -> None:
        summary = self._objects.get(kind, {}).pop(key_of(kind, raw), None)
        if kind == "Node" and summary and self._by_hostname.get(host := _hostname(summary)) is summary:
            del self._by_hostname[host]  # unless its replacement has the name by now

    def replace(self, kind: str, summaries: dict[str, Any]) -> None:
        self._objects[kind] = summaries
        if kind == "Node":
            self._by_hostname = {_hostname(node): node for node in summaries.values()}

    def copy(self) -> "Snapshot":
        objects = {kind: summaries.copy() for kind, summaries in self._objects.copy().items()}
        return Snapshot(objects, self._by_hostname.copy())


def _hostname(node: Node) -> str:
    return node.labels.get(HOSTNAME, node.name)
