"""A pool: a group of nodes, as it is known when it has none."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.instances import TYPE_KEYS, labels_in_name
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.quantity import UNKNOWN_SIZE, Size
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, NODE_NAME, Requirement, Term
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint
from webhook.policy.settings import PoolSettings

# Each names the group that a node is in.
GROUP_LABELS = (
    NODEPOOL_LABEL,
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "agentpool",
)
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

OS = "kubernetes.io/os"
_WELL_KNOWN = re.compile(
    r"(beta\.)?kubernetes\.io/(os|arch)|(topology|failure-domain\.beta)\.kubernetes\.io/(zone|region)"
    r"|node\.kubernetes\.io/(instance-type|windows-build)|topology\.k8s\.aws/zone-id|karpenter\.sh/capacity-type"
    r"|karpenter\.(k8s\.aws|azure\.com)/.*|eks\.amazonaws\.com/(instance-.*|compute-type)"
)


def is_restricted(key: str) -> bool:
    """Karpenter or Auto Mode may ignore a pod whose required affinity has such a key."""
    domain = "." + key.rpartition("/")[0]
    return key != NODEPOOL_LABEL and domain.endswith(tuple(f".{name}" for name in RESTRICTED_DOMAINS))


class Source(StrEnum):
    POLICY = "policy"
    NODEPOOL = "nodepool"
    NODES = "nodes"


@dataclass(frozen=True)
class Pool:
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

    @classmethod
    def of(cls, settings: PoolSettings) -> Self:
        shared = {key: value for key, value in settings.labels.items() if key in ALWAYS_SHARED}
        return cls(
            settings.name,
            settings.accelerator,
            settings.instance_types,
            {key: value for key, value in settings.labels.items() if key not in shared},
            shared | settings.shared_labels,
            settings.taints,
            settings.reserved_taints,
            dict(settings.resources),
            settings.namespaces,
            settings.efa == "auto",
            settings.hugepages,
        )

    @property
    def nodepool(self) -> str:
        return self.labels.get(NODEPOOL_LABEL) or self.shared_labels.get(NODEPOOL_LABEL, "")

    @property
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


class CpuPool(NamedTuple):
    """Somewhere for a fenced pod to go: a NodePool that can launch CPU types, or CPU nodes that are alike."""

    name: str
    labels: Mapping[str, Term]  # by key, what the value on its nodes meets
    taints: tuple[Taint, ...] = ()
    devices: frozenset[str] = frozenset()
    largest: Size = UNKNOWN_SIZE
    is_nodepool: bool = False

    @property
    def is_windows(self) -> bool:
        return not all(need.accepts("linux") for need in self.labels.get(OS, ()))

    def could_meet(self, term: Term) -> bool:
        return all(map(self._could_meet, term))

    def _could_meet(self, need: Requirement) -> bool:
        if need.key in (HOSTNAME, NODE_NAME):
            return True
        if need.operator == "In" and need.key in TYPE_KEYS:
            return any(self._could_be(name) for name in need.values)
        if (own := self.labels.get(need.key)) is None:
            # Karpenter launches a node for a well-known label, but not for a custom one that the NodePool lacks.
            return need.accepts(None) or (self.is_nodepool and bool(_WELL_KNOWN.fullmatch(need.key)))
        both = (need, *own)
        values = next((each.values for each in both if each.operator == "In"), None)
        if values is None:
            return need.operator != "DoesNotExist" or all(each.accepts(None) for each in own)
        return any(all(each.accepts(value) for each in both) for value in values)

    def _could_be(self, instance_type: str) -> bool:
        labels = labels_in_name(instance_type) | dict.fromkeys(TYPE_KEYS, instance_type)
        return all(own.accepts(value) for key, value in labels.items() for own in self.labels.get(key, ()))


class Drift(NamedTuple):
    pool: str
    message: str


class Inventory(NamedTuple):
    karpenter: bool = False
    pools: tuple[Pool, ...] = ()  # that no declared pool stands for
    cpu_pools: tuple[CpuPool, ...] = ()
    # For each NodePool, the accelerators that it can launch, or None if that could be any.
    nodepools: tuple[tuple[str, frozenset[str] | None], ...] = ()
    drift: tuple[Drift, ...] = ()
    notes: tuple[str, ...] = ()  # for the operator
    seen: bool = False  # whether there was any node or NodePool
