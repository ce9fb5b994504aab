"""Reading a pod's containers, resources and owner."""

from dataclasses import dataclass
from typing import NamedTuple

from webhook.kube import Json
from webhook.kube.quantity import parse_quantity

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
DAEMONSET_CONTROLLER = "system:serviceaccount:kube-system:daemon-set-controller"


@dataclass(slots=True, eq=False)
class Container:
    group: str
    position: int
    raw: Json

    @property
    def field(self) -> str:
        return f"spec.{self.group}[{self.position}]"

    def amounts(self, side: str) -> Json:
        """Its `requests` or its `limits`."""
        return (self.raw.get("resources") or {}).get(side) or {}


class Ask(NamedTuple):
    """One extended resource that one container names."""

    container: Container
    resource: str
    amount: float


def containers(spec: Json) -> list[Container]:
    return [
        Container(group, position, raw)
        for group in ("initContainers", "containers")
        for position, raw in enumerate(spec.get(group) or ())
    ]


def extended_asks(spec: Json) -> list[Ask]:
    """Every extended resource that the pod names, zero amounts included."""
    asks = []
    for container in containers(spec):
        if resources := container.raw.get("resources"):
            requests, limits = resources.get("requests") or {}, resources.get("limits") or {}
            # Sorted, as the API server sends them, so that a file gives the same patch.
            for name in sorted(requests | limits):
                if "/" in name:
                    amount = max(parse_quantity(requests.get(name)), parse_quantity(limits.get(name)))
                    asks.append(Ask(container, name, amount))
    return asks


def effective_amounts(asks: list[Ask]) -> dict[str, float]:
    """What the scheduler reserves: init containers take turns, while sidecars stay beside all that follow."""
    running: dict[str, float] = {}
    peak: dict[str, float] = {}
    for container, resource, amount in asks:
        if amount > 0:
            total = running.get(resource, 0.0) + amount
            peak[resource] = max(peak.get(resource, 0.0), total)
            if container.group == "containers" or container.raw.get("restartPolicy") == "Always":
                running[resource] = total
    return peak


def controller_of(metadata: Json) -> Json | None:
    for owner in metadata.get("ownerReferences") or ():
        if owner.get("controller"):
            return dict(owner)
    return None


def owned_by_daemonset(metadata: Json) -> bool:
    owner = controller_of(metadata)
    return owner is not None and owner.get("kind") == "DaemonSet"


def display_name(metadata: Json) -> str:
    return str(metadata.get("name") or metadata.get("generateName") or "")
