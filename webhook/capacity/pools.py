"""Pools and node templates, and the inventory in which discovery returns them.

A `Pool` says which nodes belong together and which pods they are for. Only accelerator nodes have one, and fences and
steering are built from it. A `NodeTemplate` says what a new node would offer, so that `fit` can answer for a NodePool
or node group that has no node now. CPU nodes have templates too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from webhook.capacity.accelerators import Accelerator, Accelerators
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
_RESTRICTED_SUFFIXES = tuple(f".{domain}" for domain in RESTRICTED_DOMAINS)


def is_restricted(key: str) -> bool:
    """Return whether the label's key is in a restricted domain, or in a subdomain of one.

    Karpenter or Auto Mode may ignore a pod whose required affinity has such a key.
    """
    if key == NODEPOOL_LABEL:
        return False
    domain = key.rpartition("/")[0]
    return f".{domain}".endswith(_RESTRICTED_SUFFIXES)


class Source(StrEnum):
    """Where a pool or a node template is known from."""

    POLICY = "policy"
    NODEPOOL = "nodepool"
    NODES = "nodes"
    REMEMBERED = "remembered"


@dataclass(frozen=True)
class Pool:
    """Some accelerator nodes: how to recognise them, and which pods they are for."""

    name: str
    accelerator: str
    instance_types: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)  # that no CPU node has
    shared_labels: Mapping[str, str] = field(default_factory=dict)  # that CPU nodes may have too
    taints: tuple[Taint, ...] = ()  # that its accelerator's pods are made to tolerate
    reserved_taints: tuple[Taint, ...] = ()  # that only a pod's author can tolerate
    resources: Mapping[str, int] = field(default_factory=dict)  # of one node; they win over the table's figures
    namespaces: tuple[str, ...] = ()  # patterns for those that may use it; with none, all may
    efa_auto: bool = False
    hugepages: str = ""
    source: Source = Source.POLICY
    last_seen: float | None = None  # of a remembered group

    @property
    def nodepool(self) -> str:
        """Return the name of the NodePool that its nodes belong to, or "" if its labels name none."""
        return self.labels.get(NODEPOOL_LABEL) or self.shared_labels.get(NODEPOOL_LABEL, "")

    @property
    def all_labels(self) -> dict[str, str]:
        return {**self.shared_labels, **self.labels}

    @cached_property
    def all_taints(self) -> tuple[Taint, ...]:
        return self.taints + self.reserved_taints

    def ambiguities(self, accelerators: Accelerators) -> list[tuple[str, str]]:
        """Return why its nodes can't be told from CPU nodes, if they can't: the field to blame, and the reason."""
        if self.labels:
            return []
        if not self.instance_types:
            return [("", "nothing tells its nodes from CPU nodes; give instanceTypes, or labels that only they have")]
        for name in self.instance_types:
            if accelerators.is_cpu_hardware(INSTANCE_TYPE, name):
                return [(".instanceTypes", f"CPU nodes can be {name} too; give labels that only this pool has")]
        return []

    def has(self, node: Node) -> bool:
        """Return whether the node is one of this pool's."""
        if self.nodepool and node.labels.get(NODEPOOL_LABEL) != self.nodepool:
            return False
        if not self.labels.items() <= node.labels.items():
            return False
        if not self.instance_types or node.instance_type in self.instance_types:
            return True
        # A node that doesn't show its instance type can still be known by the pool's labels.
        return bool(self.labels) and not node.instance_type


def pool_of(node: Node, pools: Iterable[Pool]) -> Pool | None:
    """Return the node's pool. Of several, a declared one wins, and then the one that says most about the node."""
    candidates = [pool for pool in pools if pool.source is not Source.REMEMBERED and pool.has(node)]
    return max(candidates, key=_precedence, default=None)


def _precedence(pool: Pool) -> tuple[bool, int, bool]:
    return pool.source is Source.POLICY, len(pool.labels), bool(pool.instance_types)


def accelerator_of(node: Node, pools: Iterable[Pool], accelerators: Accelerators) -> Accelerator | None:
    """Return the node's accelerator, or None for a CPU node.

    The strongest evidence counts: a device that it advertises, its pool, its instance type, and last a label.
    A taint alone is no evidence.
    """
    for resource, amount in node.devices.items():
        advertised = accelerators.of_resource(resource) if amount > 0 else None
        if advertised:
            return advertised
    if pool := pool_of(node, pools):
        return accelerators.by_name[pool.accelerator]
    if of_its_type := accelerators.of_instance_type(node.instance_type):
        return of_its_type
    if accelerators.is_cpu_hardware(INSTANCE_TYPE, node.instance_type):
        return None
    return accelerators.of_labels(node.labels)


class DaemonShare(NamedTuple):
    """What DaemonSets take of a new node."""

    least: Mapping[str, float] = {}  # the requests of those that surely run there
    most: Mapping[str, float] = {}  # the requests of those that may
    host_ports: frozenset[int] = frozenset()  # of those that may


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
        return not self._allows(OS, "linux")

    @property
    def allows_spot(self) -> bool:
        return self._allows(CAPACITY_TYPE, "spot")

    def _allows(self, key: str, value: str) -> bool:
        return all(requirement.accepts(value) for requirement in self.requirements.get(key, ()))


class Drift(NamedTuple):
    """A way in which the policy's pools fall short of one that was discovered."""

    pool: str
    message: str


class Inventory(NamedTuple):
    """What discovery found in a cluster."""

    has_karpenter: bool = False
    pools: tuple[Pool, ...] = ()  # the accelerator pools that no declared pool stands for
    templates: tuple[NodeTemplate, ...] = ()  # NodePools come first, in the order that Karpenter tries them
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
