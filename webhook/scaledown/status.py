"""What the autoscaler will do with a node, and what stops it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from webhook.fixes import Fix
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.pod import Pod


class NodeState(StrEnum):
    HELD = "held"  # it is idle, and something keeps it up
    UNKNOWN = "unknown"  # it is idle, and something that can't be seen may keep it up; or it may be in use
    FREE = "free"  # it is idle, and the autoscaler will remove it
    BUSY = "busy"  # a pod uses one of its devices


class Blocker(NamedTuple):
    """One thing that keeps an idle node up."""

    pod: Pod | None  # None for a setting of the node, its NodePool or its group
    rule: str  # it completes "Karpenter can't remove the idle node: ...". Without a pod, it is also the node's `heldBy`
    fix: Fix


@dataclass
class ScaleDownStatus:
    node: AcceleratorNode
    blockers: list[Blocker] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)  # what may hold it; each completes "can't see ..."
    to_move: list[Pod] = field(default_factory=list)  # the pods that the autoscaler must find other nodes for

    @property
    def state(self) -> NodeState:
        if self.node.possible_use:
            return NodeState.UNKNOWN
        if self.node.busy:
            return NodeState.BUSY
        if self.blockers:
            return NodeState.HELD
        if self.unknowns:
            return NodeState.UNKNOWN
        return NodeState.FREE

    @property
    def autoscaler(self) -> str:
        return "cluster-autoscaler" if self.node.nodepool is None else "Karpenter"

    @property
    def namespaces(self) -> list[str]:
        """Those whose pods hold it. The empty name stands for its own settings."""
        holders = {blocker.pod.namespace for blocker in self.blockers if blocker.pod}
        return sorted(holders) or [""]
