"""Where the replacements of one node's strays would go, and whether that could do harm or cost more than it saves.

A running node with room is always fine. A new node is fine only if the replacement can't preempt a pod while it
waits, if rescue could help should no node come, and if all new nodes together cost less than the one that is freed.
"""

from collections.abc import Iterable
from typing import NamedTuple

from webhook.capacity.fit import Answer, fit
from webhook.capacity.needs import Needs
from webhook.capacity.prices import dollars
from webhook.kube import dig
from webhook.kube.pods import is_of_a_service
from webhook.kube.selectors import ARCH
from webhook.scaledown.new_nodes import NewNode, cheapest_node, smallest_node
from webhook.scaledown.simulation import ARCHITECTURES, Launch, Placement, Simulation
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod

_LEAST_SPOT_PRICE = 0.1  # as a part of the listed price: EC2's spot discount is up to 90%
_NEEDS_A_NODE = "its replacement may need a new node"


def largest_first(strays: Iterable[Pod]) -> list[Pod]:
    """Return strays in the order of their eviction. A small one might take the only room that a large one fits."""
    return sorted(strays, key=lambda pod: (pod.requests.get("cpu", 0), pod.requests.get("memory", 0)), reverse=True)


class _CountedNode(NamedTuple):
    node: NewNode
    pods: list[Needs]


class Move:
    """Places the replacements one after another, as eviction makes them."""

    def __init__(self, source: AcceleratorNode, simulation: Simulation, state: ClusterState) -> None:
        self._source = source
        self._simulation = simulation
        self._state = state
        self._new_nodes: list[_CountedNode] = []

    def copy(self) -> "Move":
        """Return a move that goes on from this one, and can be dropped."""
        move = Move(self._source, self._simulation, self._state)
        move._new_nodes = [_CountedNode(counted.node, list(counted.pods)) for counted in self._new_nodes]
        return move

    def objection_to(self, stray: Pod, replacement: Pod, *, can_rescue: bool = True) -> str | None:
        """Take the replacement's room, and return what speaks against evicting the stray, if anything does.

        Only the webhook knows whether rescue works, and it is asked just before an eviction.
        """
        simulation = self._simulation
        arch = self._source.node.labels.get(ARCH, "")
        if replacement.spec.get("schedulingGates"):
            return "its replacement would wait for a scheduling gate"
        if arch and (other := self._place_of_another_architecture(replacement, arch)):
            return f"its replacement may land on {other} with another architecture; have it select {ARCH}={arch}"

        needs = simulation.needs_of(replacement, arch)
        placement = simulation.place(needs)
        if placement and placement.is_certain:
            return None

        new_node = self._new_node_for(needs, replacement)  # before its launch counts against the NodePool's limits
        launch = simulation.cpu_launch_for(needs)
        if not (launch and launch.is_certain):
            return _why_unsure(needs, launch, placement)
        if not placement:
            simulation.count_launch(launch.template, smallest_node(needs, launch.template))

        if node := self._where_it_could_preempt(needs, replacement):
            return f"its replacement could preempt a pod on {node}; make room there, or use preemptionPolicy: Never"
        if not is_of_a_service(stray.metadata):
            return f"{_NEEDS_A_NODE}, and rescue can't help its kind of controller if none comes"
        if not can_rescue:
            return f"{_NEEDS_A_NODE}, and rescue is off or lacks its rights, so nothing would help if none comes"
        return self._why_too_dear(needs, new_node)

    def _place_of_another_architecture(self, replacement: Pod, arch: str) -> str | None:
        """Name a NodePool or node of another architecture that may get the pod. Its images may not run there."""
        simulation = self._simulation
        needs = simulation.needs_of(replacement)
        if launch := simulation.cpu_launch_for(needs):
            for other in ARCHITECTURES:
                if other != arch and fit(needs._replace(arch=other), launch.template).is_likely:
                    return f"NodePool {launch.template.name}"
        node = simulation.node_of_another_architecture(needs, arch)
        return f"node {node.name}" if node else None

    def _where_it_could_preempt(self, needs: Needs, replacement: Pod) -> str | None:
        """Return a node that has a pod of lower priority. The scheduler preempts at once, and waits for no launch."""
        if dig(replacement.spec, "preemptionPolicy") == "Never":
            return None
        for name, lowest in self._state.lowest_priority.items():
            node = self._state.nodes.get(name)
            if node and lowest < needs.priority and fit(needs, node).answer is not Answer.NO:
                return name
        return None

    def _new_node_for(self, needs: Needs, replacement: Pod) -> NewNode | None:
        """Return the node that Karpenter would launch for this pod alone, if that is known."""
        launch = self._simulation.karpenters_choice(needs, replacement)
        if launch is None:
            return None
        return cheapest_node(launch.template, [launch.needs], self._simulation.used_of(launch.template))

    def _why_too_dear(self, needs: Needs, new_node: NewNode | None) -> str | None:
        """Count the pod's node, and say so if the new nodes may then cost as much as the one that is freed."""
        if self._source.busy or self._source.is_prepaid:
            return f"{_NEEDS_A_NODE}, and this one is paid for either way"
        if earlier := self._new_node_with_room_for(needs):
            earlier.pods.append(needs)
            return None
        if new_node is None:
            return f"{_NEEDS_A_NODE}, whose price is not known"
        self._new_nodes.append(_CountedNode(new_node, [needs]))

        source = self._source
        if source.hourly_cost is None:
            return f"{_NEEDS_A_NODE}, and the price of this one is not known; add its type to the prices"
        may_cost_less = source.is_spot and source.has_estimated_price
        saved = source.hourly_cost * (_LEAST_SPOT_PRICE if may_cost_less else 1)
        types = [counted.node.instance.name for counted in self._new_nodes]
        cost = sum(self._state.prices.of_new_node(name, source.offering).hourly for name in types)
        if cost < saved:
            return None
        this_node = "this spot node may cost as little as" if may_cost_less else "this node costs"
        return (
            f"the replacements would need {' and '.join(types)} at {dollars(cost)} an hour, "
            f"and {this_node} {dollars(saved)}"
        )

    def _new_node_with_room_for(self, needs: Needs) -> _CountedNode | None:
        """Return a node that was launched for an earlier replacement, and that surely takes this one too."""
        for counted in self._new_nodes:
            pods = [*counted.pods, needs]
            # With another choice of nodes, it may need another zone than the one that the node got.
            are_alike = all(pod.selection == needs.selection and not pod.unmodelled_on_a_node for pod in pods)
            if are_alike and counted.node.holds(pods):
                return counted
        return None


def _why_unsure(needs: Needs, launch: Launch | None, placement: Placement | None) -> str:
    if launch:
        nearest = f"{launch.template.name}: {launch.fit.message}"
    elif placement:
        nearest = f"{placement.node.name}: {placement.fit.message}"
    else:
        return "no CPU node has room for its replacement, and no NodePool can launch one within its limits"
    if unmodelled := needs.unmodelled or needs.unmodelled_on_a_node:
        return f"its {unmodelled[0]} may leave its replacement nowhere to run"
    return f"its replacement may have nowhere to run ({nearest})"
