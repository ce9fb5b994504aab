"""Whether evicting a node's strays is safe and would free it, as far as the watched objects show.

Each node gets the first thing that speaks against it. The checks go from the node to its strays, then to whether the
emptied node would go, and last to where the replacements would run. Nodes share one simulation, so two of them
never count on the same room.
"""

from collections.abc import Container
from enum import Enum, auto
from typing import NamedTuple

from webhook.decision.record import SOFT_FENCE
from webhook.decision.result import FENCING_MODES, Code
from webhook.scaledown.move import Move, largest_first
from webhook.scaledown.protections import Protection, protections
from webhook.scaledown.removal import shrink_group, status_by_its_own_rules
from webhook.scaledown.simulation import Simulation
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.state.workload import Workload

# `last_checks` asks the API server whether the pod's whole workload is Ready, which is newer and says more.
WAIVED_BY_EVICTION = {Protection.NOT_READY}


class Blocked(Enum):
    """Why eviction leaves a node alone."""

    IN_USE = auto()
    PREPAID = auto()
    NO_STRAY = auto()
    PROTECTED = auto()
    NOT_KEPT_OFF = auto()  # a replacement could come back
    STILL_HELD = auto()
    NO_SAFE_PLACEMENT = auto()
    POLICY_UNREAD = auto()
    NOT_DUE = auto()
    EARLIER_EVICTION = auto()
    LAST_CHECK = auto()


class EvictionBlocker(NamedTuple):
    why: Blocked
    message: str

    @classmethod
    def by_pod(cls, why: Blocked, pod: Pod, message: str) -> "EvictionBlocker":
        return cls(why, f"{pod.workload}: {message}")


def eviction_blockers(state: ClusterState, returned: Container[Workload]) -> dict[str, EvictionBlocker]:
    """Return the blocker of each accelerator node that has one. `returned` came back after an earlier eviction."""
    simulation = Simulation(state)
    blockers = {}
    for node in sorted(state.accelerator_nodes.values(), key=lambda node: len(node.strays)):
        blocker = (
            _node_blocker(node)
            or _stray_blocker(node, returned, state)
            or _scale_down_blocker(node, simulation, state)
            or _placement_blocker(node, simulation, state)
        )
        if blocker:
            blockers[node.name] = blocker
    return blockers


def _node_blocker(node: AcceleratorNode) -> EvictionBlocker | None:
    if node.busy:
        return EvictionBlocker(Blocked.IN_USE, "a device is in use")
    if node.possible_use:
        return EvictionBlocker(Blocked.IN_USE, f"a pod may use a device: can't see {node.possible_use}")
    if node.is_prepaid:
        return EvictionBlocker(Blocked.PREPAID, "it is reserved capacity, which is paid for whether it stays or goes")
    return None


def _stray_blocker(node: AcceleratorNode, returned: Container[Workload], state: ClusterState) -> EvictionBlocker | None:
    for pod in node.strays:
        mode = state.mode_of(pod.namespace)
        if mode not in FENCING_MODES:
            message = f"its namespace is in mode {mode or 'unknown'}, which fences no pod"
            return EvictionBlocker.by_pod(Blocked.NOT_KEPT_OFF, pod, message)

    if protected := next(protections(node.strays, state, WAIVED_BY_EVICTION), None):
        return EvictionBlocker.by_pod(Blocked.PROTECTED, protected.pod, protected.why)

    for pod in node.strays:
        if any(reason.code is Code.NO_CPU_NODES for reason in pod.replacement.decision.reasons):
            message = "its replacement would have nowhere to run: no CPU node has room, and no pool can launch one"
            return EvictionBlocker.by_pod(Blocked.NO_SAFE_PLACEMENT, pod, message)
        if why := _why_it_could_come_back(pod, node, returned):
            return EvictionBlocker.by_pod(Blocked.NOT_KEPT_OFF, pod, why)
    return None


def _why_it_could_come_back(pod: Pod, node: AcceleratorNode, returned: Container[Workload]) -> str | None:
    replacement = pod.replacement
    if pod.workload in returned:
        return "it came back to an accelerator node after an eviction"
    if replacement.is_softly_fenced:
        return f"its replacement would be only softly fenced: {replacement.doubt}"
    if SOFT_FENCE in pod.record and not replacement.is_firmly_fenced:
        return "it is softly fenced, and its replacement would not be firmly fenced"
    # It has the fence already. Unlike `returned`, this outlasts a restart of the monitor.
    if replacement.decision.verdict.is_fenced and not replacement.is_patched:
        return "it got here although it was fenced"
    if pod.could_return_to(node.node):
        return "its replacement would not be kept off this node"
    return None


def _scale_down_blocker(node: AcceleratorNode, simulation: Simulation, state: ClusterState) -> EvictionBlocker | None:
    """Return what would keep the node up without its strays."""
    emptied = status_by_its_own_rules(node.without(node.strays), state)
    if not emptied.blockers:
        # This is never undone: even if nothing is evicted here, the autoscaler may remove the node by itself.
        shrink_group(emptied, simulation, state)
    if not node.strays:
        return EvictionBlocker(Blocked.NO_STRAY, "it has no stray to evict")
    if emptied.blockers:
        return EvictionBlocker(Blocked.STILL_HELD, f"it would still be held: {emptied.blockers[0].rule}")
    if emptied.unknowns:
        return EvictionBlocker(Blocked.STILL_HELD, f"it might still be held: can't see {emptied.unknowns[0]}")
    return None


def _placement_blocker(node: AcceleratorNode, simulation: Simulation, state: ClusterState) -> EvictionBlocker | None:
    """Take room for all the replacements, or for none if one of them has no safe place."""
    with simulation.trial() as trial:
        move = Move(node, simulation, state)
        for pod in largest_first(node.strays):
            if objection := move.objection_to(pod, pod.patched_replacement):
                return EvictionBlocker.by_pod(Blocked.NO_SAFE_PLACEMENT, pod, objection)
        trial.commit()
    return None
