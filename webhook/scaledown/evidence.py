"""Weighs what the cluster itself says about an idle node against our model of its autoscaler.

The model says what an autoscaler with default flags would do. The cluster may show that it doesn't: the node's deletion
hangs, Karpenter keeps saying why it can't act, or the node's delay is long over. So evidence can hold a node, or make
its state unknown, but it never frees one. It counts only while it is current and has lasted, and "lasted" means for
`--startup-time` throughout.
"""

from webhook.fixes import advice, move_off
from webhook.kube.snapshot import Node
from webhook.kube.times import parse_duration, written, written_duration
from webhook.scaledown.status import Blocker, ScaleDownStatus
from webhook.state.accelerator_node import AcceleratorNode, is_initialized
from webhook.state.autoscaler_records import Event, EventReason
from webhook.state.cluster_state import ClusterState
from webhook.text import brief

# Karpenter repeats these Events every 2 and 15 minutes while they hold, so an older one is over.
_CURRENT_SECONDS = {EventReason.DISRUPTION_BLOCKED: 5 * 60, EventReason.UNCONSOLIDATABLE: 20 * 60}
# Its time to react, as a part of --startup-time: 2 minutes by default. It looks every 10 seconds, and then waits 15.
_REACTION_SHARE = 0.2
# cluster-autoscaler's taints. The value of each is the time at which it was added.
_TO_BE_DELETED = "ToBeDeletedByClusterAutoscaler"
_DELETION_CANDIDATE = "DeletionCandidateOfClusterAutoscaler"
_LONGEST_CANDIDACY_SECONDS = 3600  # its delay is a flag that can't be seen, and is 10 minutes by default


def weigh_the_node(status: ScaleDownStatus, state: ClusterState) -> None:
    """Add the evidence that holds whichever pods the node has. Savings and eviction heed it too."""
    node = status.node
    if deleted_at := _deletion_began(node.node):
        if state.is_past_startup(deleted_at):
            status.blockers.append(_hung_deletion(node, deleted_at))
    elif _is_starting(node, state):
        status.unknowns.append("what it will run, since it is still starting")
    elif not status.blockers:  # otherwise the model has the same cause, with a better fix
        events = [event for event in _lasting_events(node, state) if not event.is_about_pods]
        status.blockers += [_said_by_karpenter(event, node) for event in events]


def weigh_the_verdict(status: ScaleDownStatus, state: ClusterState) -> None:
    """Add the evidence against a node that the model would let go, with the pods that it really has."""
    node = status.node
    if status.blockers or not state.sees_all_pods or _deletion_began(node.node):
        return
    if node.nodepool is None:
        status.unknowns += _overdue_for_cluster_autoscaler(node.node, state)
        return

    for event in _lasting_events(node, state):
        if event.reason is EventReason.UNCONSOLIDATABLE and status.to_move:
            rule = _quote(event)
            status.blockers += [Blocker(pod, rule, move_off(pod, state).fix) for pod in status.to_move]
        else:
            status.blockers.append(_said_by_karpenter(event, node))
    if not status.blockers:
        _weigh_the_delay(status, state)


def _deletion_began(node: Node) -> float | None:
    return node.deleted_at or _tainted_at(node, _TO_BE_DELETED)


def _tainted_at(node: Node, key: str) -> float | None:
    for taint in node.taints:
        if taint.key == key and taint.value and taint.value.isdecimal() and len(taint.value) <= 10:
            return float(taint.value)
    return None


def _hung_deletion(node: AcceleratorNode, began: float) -> Blocker:
    text = "See which pod, volume or finalizer it waits for, and check that its autoscaler is running:"
    fix = advice(text, "kubectl", "describe", f"node/{node.name}")
    return Blocker(None, f"its deletion began at {written(began)}, and has not ended", fix)


def _is_starting(node: AcceleratorNode, state: ClusterState) -> bool:
    if state.is_past_startup(node.node.started_at):
        return False
    if node.nodepool is not None:
        return not is_initialized(node.node)
    has_devices = any(amount and node.accelerator.is_resource(name) for name, amount in node.node.devices.items())
    return not (node.node.is_ready and has_devices)


def _lasting_events(node: AcceleratorNode, state: ClusterState) -> list[Event]:
    """Return what Karpenter still says about the node, and has said for a while since its pods last changed."""
    unchanged_since = max(node.last_pod_event or 0, node.last_device_use or 0, node.node.started_at or 0)
    lasting = []
    for event in state.node_events.get(node.name, ()):
        if event.at is None or state.now - event.at > _CURRENT_SECONDS[event.reason]:
            continue
        since = max(event.first_at or event.at, unchanged_since)
        if event.at - since >= state.startup_seconds:
            lasting.append(event)
    return lasting


def _quote(event: Event) -> str:
    return f'its Event {event.reason} keeps saying "{brief(event.message, 300)}"'


def _said_by_karpenter(event: Event, node: AcceleratorNode) -> Blocker:
    fix = advice("Read its Events, and remove their cause:", "kubectl", "describe", f"node/{node.name}")
    return Blocker(None, _quote(event), fix)


def _weigh_the_delay(status: ScaleDownStatus, state: ClusterState) -> None:
    """Notice a node that Karpenter should have removed by now."""
    node = status.node
    nodepool = state.nodepools.get(node.nodepool or "")
    began_at = state.delay_began_at.get(node.name)
    has_terminating_pods = any(not pod.status.has_ended for pod in node.past_pods)
    if nodepool is None or began_at is None or has_terminating_pods:
        return
    delay = parse_duration(str(nodepool.disruption.get("consolidateAfter", "0s")))
    if delay is None:
        return
    idle_since = max(began_at, node.last_device_use or 0)
    due_at = idle_since + delay
    if state.now - due_at < _REACTION_SHARE * state.startup_seconds:
        return

    # Room for its pods may have only just appeared, and a budget lets only some nodes go at a time.
    may_be_waiting = bool(status.to_move) or nodepool.name in state.shrinking_nodepools
    if may_be_waiting or not state.is_past_startup(due_at):
        status.unknowns.append(f"why Karpenter hasn't removed it, though its delay ended at {written(due_at)}")
        return
    rule = f"it has been empty since {written(idle_since)}, though its delay is {written_duration(delay)}"
    text = "Check that Karpenter is running, and read its log and the node's Events:"
    status.blockers.append(Blocker(None, rule, advice(text, "kubectl", "describe", f"node/{node.name}")))


def _overdue_for_cluster_autoscaler(node: Node, state: ClusterState) -> list[str]:
    since = _tainted_at(node, _DELETION_CANDIDATE)
    if since is None or state.now - since < _LONGEST_CANDIDACY_SECONDS:
        return []
    return [f"why cluster-autoscaler hasn't removed it, though it has found it unneeded since {written(since)}"]
