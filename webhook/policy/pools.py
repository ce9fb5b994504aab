"""Pools, and the shapes of node that they launch."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from webhook.kube import Json
from webhook.kube.selectors import INSTANCE_TYPE, Requirement
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA, NEURON_CORE, Accelerator, Accelerators
from webhook.policy.instances import HYPERPOD_PREFIX, TYPE_KEYS, find_instance

NODEPOOL_LABEL = "karpenter.sh/nodepool"
# Any kind of node can have these, whatever a policy says, and a fence on one would strand CPU pods.
ALWAYS_SHARED = frozenset(
    {
        "kubernetes.io/os",
        "kubernetes.io/arch",
        "topology.kubernetes.io/region",
        "topology.kubernetes.io/zone",
        "karpenter.sh/capacity-type",
        "eks.amazonaws.com/capacityType",
        "eks.amazonaws.com/compute-type",
    }
)
RESTRICTED_DOMAINS = ("kubernetes.io", "k8s.io", "karpenter.sh", "karpenter.k8s.aws", "eks.amazonaws.com")


def is_restricted(key: str) -> bool:
    """Karpenter or Auto Mode may ignore a pod whose required affinity has such a key."""
    domain = "." + key.rpartition("/")[0]
    return key != NODEPOOL_LABEL and domain.endswith(tuple(f".{name}" for name in RESTRICTED_DOMAINS))


@dataclass(eq=False)
class Pool:
    name: str
    accelerator: Accelerator
    instance_types: list[str]
    labels: dict[str, str]
    shared_labels: dict[str, str]
    taints: list[Taint]
    resources: dict[str, int]
    namespaces: list[str]
    efa_auto: bool
    hugepages: str | None

    @classmethod
    def of(cls, data: Json, accelerators: Accelerators) -> "Pool":
        labels = data.get("labels", {})
        return cls(
            data["name"],
            accelerators.by_name[data["accelerator"]],
            data.get("instanceTypes", []),
            {key: value for key, value in labels.items() if key not in ALWAYS_SHARED},
            {key: value for key, value in labels.items() if key in ALWAYS_SHARED} | data.get("sharedLabels", {}),
            [Taint.parse(text) for text in data.get("taints", [])],
            data.get("resources", {}),
            data.get("namespaces", []),
            data.get("efa") == "auto",
            data.get("hugepages2Mi"),
        )

    def has(self, node: Node) -> bool:
        if self.instance_types and node.instance_type not in self.instance_types:
            return bool(self.labels) and not node.instance_type and self.labels.items() <= node.labels.items()
        return self.labels.items() <= node.labels.items()


@dataclass(eq=False)
class Shape:
    """One kind of node as it is known before it exists: an instance type of a declared or conventional pool."""

    accelerator: Accelerator
    pool: Pool | None  # None in the conventional pool
    instance_type: str  # empty where it isn't known
    labels: dict[str, str | None]  # None: present, with a value that isn't known
    fence: list[Requirement]  # each keeps a pod off this shape and off no CPU node
    capacity: dict[str, int] = field(default_factory=dict)
    model: str = ""
    optional_labels: dict[str, str] = field(default_factory=dict)  # have these values where they are present

    def __post_init__(self) -> None:
        known: dict[str, str | None] = {"kubernetes.io/os": "linux"}
        if self.instance_type:
            known |= dict.fromkeys(TYPE_KEYS, self.instance_type)
        if row := find_instance(self.instance_type):
            known["kubernetes.io/arch"] = row.arch
            self.model, self.optional_labels = row.model, row.provisioner_labels()
            # EC2 counts a fractional GPU (g6f) as none, while its node advertises one.
            figures = {
                self.accelerator.resource: row.devices or None,
                NEURON_CORE: row.neuron_cores,
                EFA: row.efa_interfaces,
            }
            self.capacity = {name: figure for name, figure in figures.items() if figure is not None}
        self.labels = known | self.labels
        self.capacity |= self.pool.resources if self.pool else {}


def _off_type(instance_type: str) -> Requirement:
    return Requirement(INSTANCE_TYPE, "NotIn", (instance_type,))


def declared_shapes(pool: Pool, accelerators: Accelerators) -> Iterator[Shape]:
    for instance_type in pool.instance_types or [""]:
        # A pool may sit on a type that CPU groups use too; then only its labels tell it apart.
        by_type = bool(instance_type) and (not pool.labels or accelerators.of_instance_type(instance_type) is not None)
        fence = _label_fence(pool, accelerators, needed=not by_type) + ([_off_type(instance_type)] if by_type else [])
        yield Shape(pool.accelerator, pool, instance_type, {**pool.shared_labels, **pool.labels}, fence)


def _label_fence(pool: Pool, accelerators: Accelerators, needed: bool) -> list[Requirement]:
    """One label is enough. A marker is best: NotIn makes Karpenter create the label on CPU nodes."""
    usable = [key for key in pool.labels if needed or not is_restricted(key)]
    if not usable:
        return []
    key = min(usable, key=lambda key: (is_restricted(key), accelerators.of_label(key) is None))
    if accelerators.of_label(key):
        return [Requirement(key, "DoesNotExist")]
    return [Requirement(key, "NotIn", (pool.labels[key],))]  # CPU nodes may have the key with another value


def conventional_shapes(accelerator: Accelerator) -> Iterator[Shape]:
    for key in accelerator.marker_labels:
        value = "true" if key.endswith(".present") else None
        yield Shape(accelerator, None, "", {key: value}, [Requirement(key, "DoesNotExist")])
    for name in accelerator.instance_types:
        for spelling in (name, HYPERPOD_PREFIX + name):
            yield Shape(accelerator, None, spelling, {}, [_off_type(spelling)])
