"""Finds busy nodes whose pods would fit on the other nodes, or on a cheaper new one.

The planner tries to empty one node at a time, those that waste most first. Each attempt is a trial in the simulation,
and is kept only if the node would then surely go and the bill would fall.
"""

from collections.abc import Iterable
from typing import NamedTuple

from webhook.capacity.fit import Answer, Fit, Why, fit
from webhook.capacity.instances import COUNTED, InstanceType, find_instance
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.decision.result import FENCING_MODES
from webhook.kube.nodepools import CAPACITY_TYPE
from webhook.kube.selectors import ARCH
from webhook.kube.snapshot import Node
from webhook.kube.taints import CORDON
from webhook.scaledown.further_removals import RemovalSimulation
from webhook.scaledown.new_nodes import cheapest_node
from webhook.scaledown.protections import Protection, protections
from webhook.scaledown.simulation import ARCHITECTURES
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import device_share, gives_as_much
from webhook.state.pod import Pod
from webhook.state.workload import Workload

WAIVED_BY_REPACK = {
    Protection.EXEMPT,  # an exemption lets a pod stay on accelerator nodes, and a repack leaves it free to
    Protection.EMPTY_DIR,  # a person runs the drain, and its step says that emptyDirs are emptied
    Protection.EPHEMERAL_VOLUME,  # `fit` is never sure of a pod with a volume, so no such move is planned anyway
    Protection.SIBLING_PENDING,  # the moved pod has its own room
    Protection.BUDGET_FOR_ALL,  # a drain waits for the budget between two pods
}

_MOST_TRIED = 250  # nodes of one accelerator, which bounds the work and the length of the fix
_LEAST_SAVING = 0.01  # dollars an hour


class PlannedNode(NamedTuple):
    """A node that Karpenter would launch for some of the moved pods."""

    nodepool: NodeTemplate
    instance: InstanceType
    hourly_cost: float
    may_be_spot: bool


class Repack(NamedTuple):
    """Where the pods of one node would go."""

    source: AcceleratorNode
    targets: dict[Pod, AcceleratorNode]  # for the pods with devices that go to a running node
    new_nodes: list[PlannedNode]

    @property
    def hourly_saving(self) -> float:
        return (self.source.hourly_cost or 0) - sum(node.hourly_cost for node in self.new_nodes)


def drained_pods(node: AcceleratorNode) -> list[Pod]:
    """Return the pods that a drain would evict, which are all but those that come with the node."""
    return [*node.users, *node.strays]


class RepackPlanner:
    def __init__(self, state: ClusterState, removals: RemovalSimulation) -> None:
        self._state = state
        self._removals = removals
        self._simulation = removals.simulation
        self._nodes_by_architecture: dict[str, list[Node]] = {}
        for node in state.nodes.values():
            self._nodes_by_architecture.setdefault(_architecture(node), []).append(node)
        self._may_leave: dict[tuple[int, str], bool] = {}  # by the id of a pod's needs, and its node's architecture
        self.without_architecture: set[Workload] = set()  # whose moves were given up because they name none

    def plan(self, nodes: list[AcceleratorNode]) -> list[Repack]:
        """Empty the nodes that waste most into the fullest. A node that takes a pod stays."""
        spare = {node.name: self._simulation.spare_share(node) for node in nodes}
        fullest_first = sorted(nodes, key=lambda node: spare[node.name])
        with_room = {node.name: node for node in fullest_first if spare[node.name] > 0}

        def waste_and_cost(node: AcceleratorNode) -> tuple[float, float]:
            cost = node.hourly_cost or 0
            return spare[node.name] * cost, cost

        paid_by_the_hour = [node for node in nodes if node.hourly_cost and not node.is_prepaid]
        repacks: list[Repack] = []
        staying: set[str] = set()
        tries = 0
        for node in sorted(paid_by_the_hour, key=waste_and_cost, reverse=True):
            if tries == _MOST_TRIED:
                break
            if node.name in staying or not self._can_be_drained(node):
                continue
            tries += 1
            others = [other for other in with_room.values() if other is not node]
            if repack := self._try_to_empty(node, others):
                repacks.append(repack)
                staying.update(target.name for target in repack.targets.values())
                with_room.pop(node.name, None)
        return repacks

    def would_attract(self, idle: list[Node], repacks: list[Repack]) -> list[Node]:
        """Return the idle nodes on which a moved pod could land. The scheduler prefers an empty node."""
        moved = {}
        for repack in repacks:
            for pod in repack.source.users:
                needs = self._needs(pod)
                moved[id(needs)] = needs  # like pods share one object
        open_nodes = [node for node in idle if node.takes_pods]
        return [
            node for node in open_nodes if any(fit(needs, node).answer is not Answer.NO for needs in moved.values())
        ]

    def _can_be_drained(self, node: AcceleratorNode) -> bool:
        if not node.node.is_ready:  # its pods would never finish terminating
            return False
        pods = drained_pods(node)
        if any(protections(pods, self._state, WAIVED_BY_REPACK)):
            return False
        if any(self._ignores_a_cordon(pod, node.node) for pod in pods):
            return False
        return self._removals.could_go(node.without(pods))

    def _ignores_a_cordon(self, pod: Pod, node: Node) -> bool:
        """Return whether the pod's replacement could land on the drained node again."""
        if not pod.tolerations.tolerate(CORDON):
            return False
        return not self._is_fenced(pod) or pod.could_return_to(node)

    def _is_fenced(self, pod: Pod) -> bool:
        return self._state.mode_of(pod.namespace) in FENCING_MODES

    def _replacement(self, pod: Pod) -> Pod:
        return pod.patched_replacement if self._is_fenced(pod) else pod

    def _needs(self, pod: Pod) -> Needs:
        return self._simulation.needs_of(self._replacement(pod))

    def _try_to_empty(self, node: AcceleratorNode, others: list[AcceleratorNode]) -> Repack | None:
        with self._simulation.trial() as trial:
            repack = self._place_pods(node, others)
            if repack is None or not self._keeps_its_architecture(node):
                return None
            if not self._removals.goes(node.without(drained_pods(node))):
                return None
            for new_node in repack.new_nodes:
                self._simulation.count_launch(new_node.nodepool, _counted_against_limits(new_node))
            trial.commit()
            return repack

    def _place_pods(self, node: AcceleratorNode, others: list[AcceleratorNode]) -> Repack | None:
        """Place the node's pods on running nodes, and the rest on new ones. Return None unless that saves money."""
        targets = {}
        unplaced = []
        for pod in sorted(node.users, key=lambda pod: -(device_share(pod, node) or 0)):
            if target := self._place_on_devices(pod, node, others):
                targets[pod] = target
            else:
                unplaced.append(pod)
        repack = self._with_new_nodes(node, targets, unplaced)
        if repack is None or not node.strays:  # the strays could only make it dearer
            return repack

        for pod in node.strays:
            placement = self._simulation.place(self._needs(pod))
            if not (placement and placement.is_certain):
                unplaced.append(pod)
        return self._with_new_nodes(node, targets, unplaced)

    def _place_on_devices(
        self, pod: Pod, source: AcceleratorNode, others: list[AcceleratorNode]
    ) -> AcceleratorNode | None:
        needs = self._needs(pod)
        for other in others:
            if not self._simulation.has_room(needs, other.node):  # the quickest test, and most nodes fail it
                continue
            if gives_as_much(other, source) and self._simulation.place_on_devices(pod, needs, other):
                return other
        return None

    def _with_new_nodes(
        self, source: AcceleratorNode, targets: dict[Pod, AcceleratorNode], unplaced: list[Pod]
    ) -> Repack | None:
        """Add the nodes that Karpenter would launch for the unplaced pods. Return None unless that saves money."""
        # Only Karpenter is known to launch the cheapest type, and a spot node's real price may be below that.
        if unplaced and (source.nodepool is None or source.is_spot):
            return None

        # Karpenter puts pods that wait together on one node, even where several small ones would cost less.
        by_template: dict[int, tuple[NodeTemplate, list[Needs]]] = {}
        for pod in unplaced:
            replacement = self._replacement(pod)
            launch = self._simulation.karpenters_choice(self._simulation.needs_of(replacement), replacement)
            if not (launch and launch.is_certain):
                return None
            _, pods = by_template.setdefault(id(launch.template), (launch.template, []))
            pods.append(launch.needs)

        new_nodes = []
        for template, pods in by_template.values():
            new_node = self._cheapest_node(template, pods, source)
            if new_node is None:
                return None
            new_nodes.append(new_node)
        repack = Repack(source, targets, new_nodes)
        return repack if repack.hourly_saving >= _LEAST_SAVING else None

    def _cheapest_node(self, template: NodeTemplate, pods: list[Needs], source: AcceleratorNode) -> PlannedNode | None:
        node = cheapest_node(template, pods, self._simulation.used_of(template))
        if node is None:
            return None
        price = self._state.prices.of_new_node(node.instance.name, source.offering)
        if price.is_estimate and not source.has_estimated_price:  # another region's price could feign a saving
            return None
        return PlannedNode(template, node.instance, price.hourly, _may_get_spot(pods, template))

    def _keeps_its_architecture(self, node: AcceleratorNode) -> bool:
        """Return whether no pod could land on another CPU architecture, and note the workloads that could.

        Nothing says what a pod's images are built for, and Graviton types are often the cheapest.
        """
        architecture = _architecture(node.node)
        if not architecture:
            return True
        unpinned = [pod for pod in drained_pods(node) if self._could_leave(architecture, self._needs(pod))]
        self.without_architecture.update(pod.workload for pod in unpinned)
        return not unpinned

    def _could_leave(self, architecture: str, needs: Needs) -> bool:
        key = (id(needs), architecture)
        if key not in self._may_leave:
            fits = self._fits_on_other_architectures(architecture, needs)
            self._may_leave[key] = any(
                found.is_worth_waiting_for and found.code is not Why.NO_KNOWN_TYPE for found in fits
            )
        return self._may_leave[key]

    def _fits_on_other_architectures(self, architecture: str, needs: Needs) -> Iterable[Fit]:
        """Yield how the pod fits a new node of its first NodePool, and each node that is there."""
        launch = self._simulation.launch_for(needs)
        for other in ARCHITECTURES:
            if other == architecture:
                continue
            if launch:
                yield fit(needs._replace(arch=other), launch.template)
            for node in self._nodes_by_architecture.get(other, ()):
                yield fit(needs, node)


def _architecture(node: Node) -> str:
    """Return the node's CPU architecture, from its label or else its instance type. Empty if neither tells."""
    if labelled := node.labels.get(ARCH):
        return labelled
    instance = find_instance(node.instance_type)
    return instance.arch if instance else ""


def _may_get_spot(pods: list[Needs], template: NodeTemplate) -> bool:
    asked = [need for needs in pods for need in needs.selection.requirements if need.key == CAPACITY_TYPE]
    return template.allows_spot and all(need.accepts("spot") for need in asked)


def _counted_against_limits(node: PlannedNode) -> dict[str, float]:
    limits = node.nodepool.karpenter.limits if node.nodepool.karpenter else {}
    amounts = {resource: node.instance.capacity(resource).most for resource in COUNTED.intersection(limits)}
    return {"nodes": 1, **amounts}
