"""Where the replacements of one node's strays would go, and whether that could do harm or cost more than it saves."""

from collections.abc import Iterable
from typing import NamedTuple

from webhook.capacity.fit import Answer, fit
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.capacity.prices import dollars
from webhook.kube import dig
from webhook.kube.pods import is_of_a_service
from webhook.kube.selectors import ARCH
from webhook.scaledown.new_nodes import NewNode, cheapest_node
from webhook.scaledown.simulation import Home, Homes
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod

_LEAST_SPOT_PRICE = 0.1  # as a part of the listed price: EC2's spot discount is up to 90%
_NEEDS_A_NODE = "its replacement may need a new node"


def largest_first(strays: Iterable[Pod]) -> list[Pod]:
    """Return strays in the order of their eviction. A small one might take the only room that a large one fits."""

    def size(pod: Pod) -> tuple[float, float]:
        requests = pod.requests
        return requests.get("cpu", 0), requests.get("memory", 0)

    return sorted(strays, key=size, reverse=True)


class _Launch(NamedTuple):
    node: NewNode
    pods: list[Needs]


class Move:
    """Places the replacements one after another, as eviction makes them."""

    def __init__(self, source: AcceleratorNode, homes: Homes, state: ClusterState) -> None:
        self._source, self._homes, self._state = source, homes, state
        self._launches: list[_Launch] = []

    def objection_to(self, stray: Pod, replacement: Pod, *, can_rescue: bool = True) -> str:
        """Take the replacement's room, and return what speaks against evicting the stray, if anything does.

        Only the webhook knows whether rescue works, and it is asked just before an eviction.
        """
        homes, arch = self._homes, self._source.node.labels.get(ARCH, "")
        if replacement.spec.get("schedulingGates"):
            return "its replacement would wait for a scheduling gate"
        if arch and (other := homes.other_architecture(replacement, arch)):
            return f"its replacement may land on {other} with another architecture; have it select {ARCH}={arch}"

        needs = homes.needs_of(replacement, arch)
        running_node = homes.take(needs)
        if running_node and running_node.fit.answer is Answer.YES:
            return ""

        new_node = self._new_node_for(needs, replacement)  # before its launch counts against the NodePool's limits
        nodepool = homes.launch_cpu_node(needs, reserve=not running_node)
        if not (nodepool and nodepool.fit.answer is Answer.YES):
            return _why_unsure(needs, nodepool or running_node)
        if node := self._where_it_could_preempt(needs, replacement):
            return f"its replacement could preempt a pod on {node}; make room there, or use preemptionPolicy: Never"
        if not is_of_a_service(stray.metadata):
            return f"{_NEEDS_A_NODE}, and rescue can't help its kind of controller if none comes"
        if not can_rescue:
            return f"{_NEEDS_A_NODE}, and rescue is off or lacks its rights, so nothing would help if none comes"
        return self._why_too_dear(needs, new_node)

    def _where_it_could_preempt(self, needs: Needs, replacement: Pod) -> str:
        """Return a node that has a pod of lower priority. The scheduler preempts at once, and waits for no launch."""
        if dig(replacement.spec, "preemptionPolicy") == "Never":
            return ""
        for name, lowest in self._state.lowest_priority.items():
            node = self._state.nodes.get(name)
            if node and lowest < needs.priority and fit(needs, node).answer is not Answer.NO:
                return name
        return ""

    def _new_node_for(self, needs: Needs, replacement: Pod) -> NewNode | None:
        """Return the node that Karpenter would launch for this pod alone, if that is known."""
        attempt, home = self._homes.first_launch(needs, replacement)
        if not (home and isinstance(home.place, NodeTemplate)):
            return None
        return cheapest_node(home.place, [attempt], self._homes.used_of(home.place))

    def _why_too_dear(self, needs: Needs, new_node: NewNode | None) -> str:
        """Count the pod's node, and say so if the new nodes may then cost as much as the one that is freed."""
        if earlier := self._launch_with_room_for(needs):
            earlier.pods.append(needs)
            return ""
        if new_node is None:
            return f"{_NEEDS_A_NODE}, whose price is not known"
        self._launches.append(_Launch(new_node, [needs]))

        source = self._source
        if source.hourly_cost is None:
            return f"{_NEEDS_A_NODE}, and the price of this one is not known; add its type to the prices"
        saved = source.hourly_cost * (_LEAST_SPOT_PRICE if source.is_spot else 1)
        types = [launch.node.instance.name for launch in self._launches]
        cost = sum(self._state.prices.hourly[name] for name in types)
        if cost < saved:
            return ""
        this_node = "this spot node may cost as little as" if source.is_spot else "this node costs"
        return (
            f"the replacements would need {' and '.join(types)} at {dollars(cost)} an hour, "
            f"and {this_node} {dollars(saved)}"
        )

    def _launch_with_room_for(self, needs: Needs) -> _Launch | None:
        """Return a node that was launched for an earlier replacement, and that surely takes this one too."""
        for launch in self._launches:
            pods = [*launch.pods, needs]
            # With another choice of nodes, it may need another zone than the one that the node got.
            are_alike = all(pod.selection == needs.selection and not pod.unmodelled_on_a_node for pod in pods)
            if are_alike and launch.node.holds(pods):
                return launch
        return None


def _why_unsure(needs: Needs, nearest: Home | None) -> str:
    if nearest is None:
        return "no CPU node has room for its replacement, and no NodePool can launch one within its limits"
    if unmodelled := needs.unmodelled or needs.unmodelled_on_a_node:
        return f"its {unmodelled[0]} may leave its replacement nowhere to run"
    return f"its replacement may have nowhere to run ({nearest.place.name}: {nearest.fit.message})"
