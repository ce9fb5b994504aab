"""Finds busy nodes whose pods would fit on the other nodes, or on a cheaper new one.

The planner tries to empty one node at a time, those that waste most first. Each attempt is a trial in the simulation,
and is kept only if the node would then surely go and the bill would fall.

The scheduler doesn't follow a plan, and a user may run any of the repacks in any order. So a node's pods with devices
go to one running node, or are all alike, or go to one new node; and while they move, every node on which they could do
harm is cordoned.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from webhook.capacity.fit import Answer, Fit, Why, fit, shortage
from webhook.capacity.instances import COUNTED, DEVICES, InstanceType, find_instance
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.cost.like_for_like import LikeForLike
from webhook.decision.result import FENCING_MODES
from webhook.fixes import Action, rolling_owner
from webhook.kube.selectors import ARCH
from webhook.kube.snapshot import Node
from webhook.kube.taints import CORDON
from webhook.scaledown.further_removals import RemovalSimulation
from webhook.scaledown.gate import Gate, drained_pods
from webhook.scaledown.new_nodes import cheapest_node
from webhook.scaledown.simulation import ARCHITECTURES
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.state.workload import Workload

_MOST_TRIED = 250  # nodes of one accelerator, which bounds the work
_MOST_REPACKS = 20  # of one accelerator, since each must cordon the nodes that the others count on
_LEAST_SAVING = 0.01  # dollars an hour


class PlannedNode(NamedTuple):
    """A node that Karpenter would launch for some of the moved pods."""

    nodepool: NodeTemplate
    instance: InstanceType
    hourly_cost: float
    has_spare_devices: bool


class Repack(NamedTuple):
    """Where the pods of one node would go."""

    source: AcceleratorNode
    targets: list[str]  # the running nodes that take its pods with devices; none if those get a new node
    new_nodes: list[PlannedNode]

    @property
    def hourly_saving(self) -> float:
        return (self.source.hourly_cost or 0) - sum(node.hourly_cost for node in self.new_nodes)

    @property
    def workloads(self) -> set[Workload]:
        return {pod.workload for pod in drained_pods(self.source)}


class RepackPlanner:
    def __init__(self, state: ClusterState, removals: RemovalSimulation, gate: Gate) -> None:
        self._gate = gate
        self._like_for_like = LikeForLike(state)
        self._state = state
        self._removals = removals
        self._simulation = removals.simulation
        self._nodes_by_architecture: dict[str, list[Node]] = {}
        for node in state.nodes.values():
            self._nodes_by_architecture.setdefault(_architecture(node), []).append(node)
        self._may_leave: dict[tuple[Hashable, str], bool] = {}  # by a replacement's spec, and its node's architecture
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
        moving: set[Workload] = set()
        tries = 0
        for node in sorted(paid_by_the_hour, key=waste_and_cost, reverse=True):
            if tries == _MOST_TRIED or len(repacks) == _MOST_REPACKS:
                break
            # Two replicas that moved at once could meet on one node.
            if node.name in staying or any(pod.workload in moving for pod in node.users):
                continue
            if not self._can_be_drained(node):
                continue
            tries += 1
            others = [other for other in with_room.values() if other is not node]
            repack = self._try_to_empty(node, others, staying, is_first=not repacks)
            if repack is None:
                continue
            repacks.append(repack)
            if _opens_room(repack):
                break
            staying.update(repack.targets)
            moving.update(pod.workload for pod in node.users)
            with_room.pop(node.name, None)
            if len(repack.targets) > 1:  # how much room each has left depends on the scheduler
                for name in repack.targets:
                    del with_room[name]
        return repacks

    def nodes_to_cordon(self, repack: Repack, reserved: Collection[str]) -> list[Node]:
        """Return the source, and the nodes on which one of its pods could land and do harm.

        Other savings count on the nodes in `reserved`, or may make room there.
        """
        source = repack.source
        distinct_needs = self._distinct_needs(drained_pods(source))
        has_a_stray_at_large = not all(map(self._is_fenced, source.strays))
        nodes = [source.node]
        for other in self._state.accelerator_nodes.values():
            if other is source or other.name in repack.targets:
                continue
            is_reserved = other.name in reserved
            if not any(self._could_land(needs, other, is_reserved) for needs in distinct_needs):
                continue
            # A pod that lands on a node as good as its target only leaves more room on that target.
            may_stay_open = bool(repack.targets) and not is_reserved and not has_a_stray_at_large
            if not (may_stay_open and self._like_for_like.is_running_node(other, source)):
                nodes.append(other.node)
        return [node for node in nodes if not node.is_cordoned]  # or the last step would open it

    def _could_land(self, needs: Needs, node: AcceleratorNode, may_get_room: bool) -> bool:
        state = self._state
        is_full = shortage(needs.requests, node.node.allocatable, state.requested.get(node.name, {}))
        could_preempt = state.lowest_priority.get(node.name, needs.priority) < needs.priority
        has_a_pod_leaving = any(not pod.status.has_ended for pod in node.past_pods)
        if is_full and not (may_get_room or could_preempt or has_a_pod_leaving):
            return False
        return _may_take(needs, node.node)

    def _can_be_drained(self, node: AcceleratorNode) -> bool:
        if not node.node.is_ready:  # its pods would never finish terminating
            return False
        if self._gate.objection_to(Action.DRAIN, node.name):
            return False
        pods = drained_pods(node)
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

    def _distinct_needs(self, pods: list[Pod]) -> list[Needs]:
        by_id = {id(needs): needs for needs in map(self._needs, pods)}  # like pods share one object
        return list(by_id.values())

    def _try_to_empty(
        self, node: AcceleratorNode, others: list[AcceleratorNode], taken: Collection[str], *, is_first: bool
    ) -> Repack | None:
        """Return a repack that works beside the earlier ones, whose targets are in `taken`."""
        with self._simulation.trial() as trial:
            repack = self._place_pods(node, others, taken)
            if repack is None or (_opens_room(repack) and not is_first):
                return None
            if not self._keeps_its_architecture(node):
                return None
            if not self._removals.goes(node.without(drained_pods(node))):
                return None
            for new_node in repack.new_nodes:
                self._simulation.count_launch(new_node.nodepool, _counted_against_limits(new_node))
            trial.commit()
            return repack

    def _place_pods(
        self, node: AcceleratorNode, others: list[AcceleratorNode], taken: Collection[str]
    ) -> Repack | None:
        """Place the node's pods on running nodes, or else on new ones. Return None unless that saves money."""
        candidates = self._possible_targets(node, others)
        untouched = [other for other in candidates if other.name not in taken]
        targets = self._place_together(node.users, candidates) or self._place_like_pods(node.users, untouched)
        unplaced = [] if targets else list(node.users)
        # The nodes stay cordoned until the new one has its pods, and kubectl can wait only for a rollout.
        if not all(map(rolling_owner, unplaced)):
            return None
        repack = self._with_new_nodes(node, targets, unplaced)
        if repack is None or not node.strays:  # the strays could only make it dearer
            return repack

        for pod in node.strays:
            placement = self._simulation.place(self._needs(pod))
            if not (placement and placement.is_certain):
                unplaced.append(pod)
        return self._with_new_nodes(node, targets, unplaced)

    def _possible_targets(self, source: AcceleratorNode, others: list[AcceleratorNode]) -> list[AcceleratorNode]:
        first_user = self._needs(source.users[0])
        strays = self._distinct_needs(source.strays)
        targets = []
        for other in others:
            if not self._simulation.has_room(first_user, other.node):  # quick, and most nodes fail it
                continue
            if not self._like_for_like.is_running_node(other, source):
                continue
            # A stray that got there first could take the room.
            if not any(_may_take(needs, other.node) for needs in strays):
                targets.append(other)
        return targets

    def _place_together(self, pods: list[Pod], candidates: list[AcceleratorNode]) -> list[str]:
        """Take room for all the pods on one node, and return its name in a list, which is empty if there is none."""
        for node in candidates:
            with self._simulation.trial() as trial:
                if all(self._simulation.place_on_devices(pod, self._needs(pod), node) for pod in pods):
                    trial.commit()
                    return [node.name]
        return []

    def _place_like_pods(self, pods: list[Pod], candidates: list[AcceleratorNode]) -> list[str]:
        """Take room on several nodes, and return their names. Unlike pods could take each other's places."""
        needs = self._needs(pods[0])
        if len(pods) == 1 or any(self._needs(pod).requests != needs.requests for pod in pods):
            return []
        # Whichever of them comes first, it must be able to take any of the places.
        candidates = [node for node in candidates if all(_is_sure(self._needs(pod), node.node) for pod in pods)]
        names = []
        with self._simulation.trial() as trial:
            for pod in pods:
                name = self._place_together([pod], candidates)
                if not name:
                    return []
                names += name
            trial.commit()
        return sorted(set(names))

    def _with_new_nodes(self, source: AcceleratorNode, targets: list[str], unplaced: list[Pod]) -> Repack | None:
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
            if new_node.instance.vendor and not self._like_for_like.is_new_node(template, pods, source):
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
        return PlannedNode(template, node.instance, price.hourly, _has_spare_devices(node.instance, pods))

    def _keeps_its_architecture(self, node: AcceleratorNode) -> bool:
        """Return whether no pod could land on another CPU architecture, and note the workloads that could.

        Nothing says what a pod's images are built for, and Graviton types are often the cheapest.
        """
        architecture = _architecture(node.node)
        if not architecture:
            return True
        unpinned = [pod for pod in drained_pods(node) if self._could_leave(architecture, pod)]
        self.without_architecture.update(pod.workload for pod in unpinned)
        return not unpinned

    def _could_leave(self, architecture: str, pod: Pod) -> bool:
        key = (self._replacement(pod).spec_key, architecture)
        if key not in self._may_leave:
            fits = self._fits_on_other_architectures(architecture, self._needs(pod))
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


def _may_take(needs: Needs, node: Node) -> bool:
    """Return whether the node could take the pod if it had room, now or once it is Ready."""
    found = fit(needs, node)
    return found.answer is not Answer.NO or found.for_now


def _is_sure(needs: Needs, node: Node) -> bool:
    return fit(needs, node).answer is Answer.YES


def _has_spare_devices(instance: InstanceType, pods: list[Needs]) -> bool:
    if not instance.vendor:
        return False
    for resource in DEVICES:
        requested = sum(needs.requests.get(resource, 0) for needs in pods)
        if requested and requested >= instance.capacity(resource).most:
            return False
    return True


def _opens_room(repack: Repack) -> bool:
    """Return whether it brings a node that another repack's pods could land on. That node has no name to cordon."""
    return any(node.has_spare_devices for node in repack.new_nodes)


def _counted_against_limits(node: PlannedNode) -> dict[str, float]:
    limits = node.nodepool.karpenter.limits if node.nodepool.karpenter else {}
    amounts = {resource: node.instance.capacity(resource).most for resource in COUNTED.intersection(limits)}
    return {"nodes": 1, **amounts}
