"""A pool: a group of accelerator nodes, as it is known when it has none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import INSTANCE_TYPE
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint
from webhook.policy.accelerators import Accelerators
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
