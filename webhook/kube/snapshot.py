"""The little that a decision needs to know about the cluster: its nodes, its NodePools, and what DRA claims ask for."""

import re
import sys
from typing import Any, NamedTuple

from webhook.kube import Json, dig
from webhook.kube.nodepools import read_nodepool
from webhook.kube.quantity import UNKNOWN_SIZE, Size, parse_quantity
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, OLD_INSTANCE_TYPE
from webhook.kube.store import Kind, Store
from webhook.kube.taints import Taint

_DRA = "resource.k8s.io"
_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([^"']+)["']""")

# For each device request of a claim, the classes that would do.
DeviceRequests = list[list[str]]


class Node(NamedTuple):
    name: str
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    devices: dict[str, float]  # allocatable extended resources
    size: Size = UNKNOWN_SIZE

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
            Size.of(allocatable).rounded_up() if allocatable.get("cpu") and allocatable.get("memory") else UNKNOWN_SIZE,
        )

    @property
    def lasting_taints(self) -> list[Taint]:
        return [taint for taint in self.taints if not taint.is_transient]

    @property
    def takes_pods(self) -> bool:
        """False while it is cordoned, or not ready."""
        return not any(taint.blocks and taint.key.startswith("node.kubernetes.io/") for taint in self.taints)

    @property
    def instance_type(self) -> str:
        return self.labels.get(INSTANCE_TYPE) or self.labels.get(OLD_INSTANCE_TYPE) or ""


def _device_requests(claim: Any) -> DeviceRequests:
    return [
        [
            option.get("deviceClassName") or ""
            for option in request.get("firstAvailable") or [request.get("exactly") or request]
        ]
        for request in dig(claim, "devices", "requests") or ()
    ]


class DeviceClass(NamedTuple):
    """What a custom class stands for."""

    drivers: list[str]
    extended_resource: str

    @classmethod
    def of(cls, raw: Json) -> "DeviceClass":
        expressions = [dig(selector, "cel", "expression") or "" for selector in dig(raw, "spec", "selectors") or ()]
        drivers = [driver for text in expressions if "||" not in text for driver in _DRIVER.findall(text)]
        return cls(drivers, dig(raw, "spec", "extendedResourceName") or "")


NODE = Kind("Node", "", "nodes", Node.of)
KINDS = (
    NODE,
    Kind("NodePool", "karpenter.sh", "nodepools", read_nodepool),
    Kind("ResourceClaim", _DRA, "resourceclaims", lambda raw: _device_requests(raw.get("spec")), namespaced=True),
    Kind(
        "ResourceClaimTemplate",
        _DRA,
        "resourceclaimtemplates",
        lambda raw: _device_requests(dig(raw, "spec", "spec")),
        namespaced=True,
    ),
    Kind("DeviceClass", _DRA, "deviceclasses", DeviceClass.of),
)


class Snapshot(Store):
    def __init__(self, summaries: dict[str, dict[str, Any]] | None = None) -> None:
        super().__init__(KINDS)
        self._summaries |= summaries or {}
        self._by_hostname = {_hostname(node): node for node in self.nodes()}
        self.listeners.append(self._index_hostname)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the objects, and none of the listeners."""
        return Snapshot, ({kind: self.all(kind) for kind in self.kinds},), {"served": set(self.served)}

    def nodes(self) -> list[Node]:
        return list(self.all("Node").values())

    def node(self, name: str) -> Node | None:
        node: Node | None = self.get("Node", name)
        return node

    def node_by_hostname(self, hostname: str) -> Node | None:
        return self._by_hostname.get(hostname)

    def claim(self, kind: str, namespace: str, name: str) -> DeviceRequests | None:
        requests: DeviceRequests | None = self.get(kind, f"{namespace}/{name}")
        return requests

    def class_hints(self, name: str) -> list[str]:
        found: DeviceClass | None = self.get("DeviceClass", name)
        return [*found.drivers, found.extended_resource] if found else []

    def classes_serving(self, resource: str) -> list[str]:
        return [name for name, each in self.all("DeviceClass").items() if each.extended_resource == resource]

    def class_resources(self) -> tuple[str, ...]:
        return tuple(sorted({each.extended_resource for each in self.all("DeviceClass").values()} - {""}))

    def _index_hostname(self, kind: str, old: Node | None, new: Node | None) -> None:
        if kind != "Node":
            return
        if new:
            self._by_hostname[_hostname(new)] = new
        if old and self._by_hostname.get(_hostname(old)) is old:  # unless its replacement has the name by now
            del self._by_hostname[_hostname(old)]


def _hostname(node: Node) -> str:
    return node.labels.get(HOSTNAME, node.name)
