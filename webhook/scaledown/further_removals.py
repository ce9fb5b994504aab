"""Whether more nodes would go after the free ones, once some of their pods were gone.

A saving may count a node only if it would surely go, so here an unknown counts as a no.
"""

from functools import cached_property

from webhook.capacity.fit import fit
from webhook.capacity.needs import Needs
from webhook.scaledown.gate import Gate
from webhook.scaledown.removal import reschedule_pods, shrink_group, status_by_its_own_rules
from webhook.scaledown.simulation import Simulation
from webhook.scaledown.status import NodeState, ScaleDownStatus
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState


class RemovalSimulation:
    def __init__(self, state: ClusterState, statuses: list[ScaleDownStatus], gate: Gate) -> None:
        self._gate = gate
        self._state = state
        self._free_nodes = [status.node for status in statuses if status.state is NodeState.FREE]

    @cached_property
    def simulation(self) -> Simulation:
        """The gate's own, so that no two commands count on the same room. The free nodes have left their groups."""
        simulation = self._gate.simulation
        for node in self._free_nodes:
            shrink_group(ScaleDownStatus(node), simulation, self._state)
        return simulation

    def could_go(self, node: AcceleratorNode) -> bool:
        """Return whether the node's own pods and settings would let it go. This takes no room."""
        return status_by_its_own_rules(node, self._state).state is NodeState.FREE and not self._is_awaited(node)

    def goes(self, node: AcceleratorNode) -> bool:
        """Remove the node if it would surely go. Its pods then take their room, and its group shrinks."""
        if self._is_awaited(node):
            return False
        status = status_by_its_own_rules(node, self._state)
        with self.simulation.trial() as trial:
            for step in (reschedule_pods, shrink_group):
                if status.state is NodeState.FREE:
                    step(status, self.simulation, self._state)
            if status.state is NodeState.FREE:
                trial.commit()
        return trial.is_committed

    def _is_awaited(self, node: AcceleratorNode) -> bool:
        """Return whether a pod that waits for devices would take the node, or one like it."""
        return any(fit(needs, node.node).is_likely for needs in self._needs_of_waiting_pods)

    @cached_property
    def _needs_of_waiting_pods(self) -> list[Needs]:
        distinct = {}
        for pod in self._state.pending:
            if pod.uses_device and not pod.spec.get("schedulingGates"):
                needs = self.simulation.needs_of(pod)
                distinct[id(needs)] = needs  # like pods share one object
        return list(distinct.values())
