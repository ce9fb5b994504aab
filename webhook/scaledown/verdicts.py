"""Gives each accelerator node of a cluster its `ScaleDownStatus`.

Nodes compete for room, so they are judged together. The busy and the held ones stay, and can take other nodes' pods.
The rest are then removed one after another in one simulation. A node that can't go joins those that stay.
"""

from webhook.fixes import move_off
from webhook.scaledown.removal import NO_OTHER_NODE_FOR_ITS_SELECTOR, simulate_removal, status_by_its_own_rules
from webhook.scaledown.simulation import Simulation
from webhook.scaledown.status import Blocker, NodeState, ScaleDownStatus
from webhook.state.cluster_state import ClusterState


def judge_nodes(state: ClusterState) -> list[ScaleDownStatus]:
    statuses = []
    for node in state.accelerator_nodes.values():
        is_surely_busy = node.busy and not node.possible_use
        statuses.append(ScaleDownStatus(node) if is_surely_busy else status_by_its_own_rules(node, state))
    staying = [status for status in statuses if status.state in (NodeState.BUSY, NodeState.HELD)]
    leaving = [status for status in statuses if status.state in (NodeState.FREE, NodeState.UNKNOWN)]
    leaving = [status for status in leaving if not status.node.possible_use]  # nothing counts on what becomes of those

    simulation = Simulation(state)
    for status in staying:
        simulation.open_node(status.node.node)
        status.blockers += _later_blockers(status, staying, state)

    # Both autoscalers remove empty nodes first.
    for status in sorted(leaving, key=lambda status: len(status.to_move)):
        with simulation.trial() as trial:
            simulate_removal(status, simulation, state)
            if not status.blockers:
                trial.commit()
        if status.blockers:
            simulation.open_node(status.node.node)
    return statuses


def _later_blockers(status: ScaleDownStatus, staying: list[ScaleDownStatus], state: ClusterState) -> list[Blocker]:
    """Return the pods that would still hold a held node once its other blockers are lifted."""
    already_told = {(blocker.pod, blocker.fix) for blocker in status.blockers}
    blockers = []
    for pod in status.to_move:
        if not pod.selects_accelerators:
            continue
        fix = move_off(pod, state).fix
        if (pod, fix) in already_told:
            continue
        constraints = pod.constraints
        if not any(other is not status and constraints.can_run_on(other.node.node) for other in staying):
            blockers.append(Blocker(pod, NO_OTHER_NODE_FOR_ITS_SELECTOR, fix))
    return blockers
