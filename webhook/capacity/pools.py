"""A pool: a NodePool or a group of nodes, as it is known when it has none."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from webhook.capacity.accelerators import Accelerator, Accelerators, is_on
from webhook.capacity.instances import Types
from webhook.kube.nodepools import CAPACITY_TYPE, NODEPOOL_LABEL, NodePool
from webhook.kube.selectors import INSTANCE_TYPE, OS, Term
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint

# Each names the group that a node is in.
GROUP_LABELS = (
    NODEPOOL_LABEL,
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "agentpool",
)
UNGROUPED = "nodes"  # stands for the group of CPU nodes that have none of those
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


class Source(StrEnum):
    POLICY = "policy"
    NODEPOOL = "nodepool"
    NODES = "nodes"
    REMEMBERED = "remembered"


class DaemonShare(NamedTuple):
    """What DaemonSets take of a new node."""

    least: Mapping[str, float] = {}
    most: Mapping[str, float] = {}
    host_ports: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Pool:
    """Some accelerator nodes: how to recognise them, and which pods they are for."""

    name: str
    accelerator: str
    instance_types: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)  # that no CPU node has
    shared_labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()  # that its accelerator's pods are made to tolerate
    reserved_taints: tuple[Taint, ...] = ()  # that only a pod's author can tolerate
    resources: Mapping[str, int] = field(default_factory=dict)
    namespaces: tuple[str, ...] = ()
    efa_auto: bool = False
    hugepages: str = ""
    source: Source = Source.POLICY
    last_seen: float | None = None  # of a remembered group

    @property
    def nodepool(self) -> str:
        return self.labels.get(NODEPOOL_LABEL) or self.shared_labels.get(NODEPOOL_LABEL, "")

    @cached_property
    def all_taints(self) -> tuple[Taint, ...]:
        return self.taints + self.reserved_taints

    def ambiguities(self, accelerators: Accelerators) -> Iterator[tuple[str, str]]:
        """The key and the reason, if its nodes can't be told from CPU nodes."""
        if self.labels:
            return
        if not self.instance_types:
            yield "", "nothing tells its nodes from CPU nodes; give instanceTypes, or labels that only they have"
        if plain := [name for name in self.instance_types if accelerators.is_cpu_hardware(INSTANCE_TYPE, name)]:
            yield ".instanceTypes", f"CPU nodes can be {plain[0]} too; give labels that only this pool has"

    def has(self, node: Node) -> bool:
        if self.nodepool and node.labels.get(NODEPOOL_LABEL) != self.nodepool:
            return False
        if self.instance_types and node.instance_type not in self.instance_types:
            return bool(self.labels) and not node.instance_type and self.labels.items() <= node.labels.items()
        return self.labels.items() <= node.labels.items()


@dataclass(frozen=True, kw_only=True)
class NodeTemplate:
    """What a new node of a NodePool, a node group or a declared pool would offer. `fit` holds a pod against it."""

    name: str
    accelerator: str  # empty for CPU nodes
    source: Source
    taints: tuple[Taint, ...]
    requirements: Mapping[str, Term]  # by key, what the node's label meets
    types: Types  # the rows of the table that the node can be; none where `resources` alone gives its size
    resources: Mapping[str, float]  # the most that a group's nodes have offered, or what a policy states
    karpenter: NodePool | None  # the NodePool that would launch it
    daemons: DaemonShare = field(default_factory=DaemonShare)

    @cached_property
    def is_windows(self) -> bool:
        return not all(need.accepts("linux") for need in self.requirements.get(OS, ()))

    @property
    def allows_spot(self) -> bool:
        return all(need.accepts("spot") for need in self.requirements.get(CAPACITY_TYPE, ()))


def pool_of(node: Node, pools: Iterable[Pool]) -> Pool | None:
    """Of the pools that fit a node, a declared one, and the one that says most about it."""
    return max(
        (pool for pool in pools if pool.source is not Source.REMEMBERED and pool.has(node)),
        key=lambda pool: (pool.source is Source.POLICY, len(pool.labels), bool(pool.instance_types)),
        default=None,
    )


def accelerator_of(node: Node, pools: Iterable[Pool], accelerators: Accelerators) -> Accelerator | None:
    """Which accelerator this node has, by the strongest evidence. A taint alone is none."""
    for resource, amount in node.devices.items():
        if amount > 0 and (found := accelerators.of_resource(resource)):
            return found
    if pool := pool_of(node, pools):
        return accelerators.by_name[pool.accelerator]
    if found := accelerators.of_instance_type(node.instance_type):
        return found
    if accelerators.is_cpu_hardware(INSTANCE_TYPE, node.instance_type):
        return None
    marked = (accelerators.of_label(key) for key, value in node.labels.items() if is_on(value))
    return next(filter(None, marked), None)


class Drift(NamedTuple):
    pool: str
    message: str


class Inventory(NamedTuple):
    """What discovery found in a cluster."""

    karpenter: bool = False
    pools: tuple[Pool, ...] = ()  # the accelerator pools that no declared pool stands for
    places: tuple[NodeTemplate, ...] = ()  # NodePools come first, in the order that Karpenter tries them
    accelerator_labels: frozenset[tuple[str, str]] = frozenset()  # of NodePools, that no CPU node can have
    markers_on_cpu_nodes: frozenset[str] = frozenset()  # such as the key of nvidia.com/gpu.present=false
    # For each NodePool, the accelerators that it can launch, or None if that could be any.
    nodepools: tuple[tuple[str, frozenset[str] | None], ...] = ()
    drift: tuple[Drift, ...] = ()
    notes: tuple[str, ...] = ()  # for the operator
    last_seen: tuple[tuple[str, float], ...] = ()  # for each key in the record of groups
    # The zone and region labels that CPU nodes have been seen with, once for each zone.
    cpu_locations: frozenset[frozenset[tuple[str, str]]] = frozenset()
    device_resources: frozenset[str] = frozenset()  # unfamiliar ones that only accelerator nodes advertise
    seen: bool = False  # whether there was any node or NodePool
