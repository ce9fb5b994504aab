"""What discovery found in the cluster. It is a plain value, so that a change shows in a comparison."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from webhook.kube.quantity import UNKNOWN_SIZE, Size
from webhook.kube.selectors import HOSTNAME, NODE_NAME, Requirement, Term
from webhook.kube.taints import Taint
from webhook.policy.instances import TYPE_KEYS, labels_in_name
from webhook.policy.pools import Pool

OS = "kubernetes.io/os"
_WELL_KNOWN = re.compile(
    r"(beta\.)?kubernetes\.io/(os|arch)|(topology|failure-domain\.beta)\.kubernetes\.io/(zone|region)"
    r"|node\.kubernetes\.io/(instance-type|windows-build)|topology\.k8s\.aws/zone-id|karpenter\.sh/capacity-type"
    r"|karpenter\.(k8s\.aws|azure\.com)/.*|eks\.amazonaws\.com/(instance-.*|compute-type)"
)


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
