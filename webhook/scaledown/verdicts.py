"""Whether each accelerator node will go."""

from collections import Counter
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from webhook.capacity.autoscaler_status import NodeGroup
from webhook.capacity.fit import Answer, fit
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.fixes import move_off
from webhook.kube.nodepools import CAPACITY_TYPE
from webhook.scaledown import cluster_autoscaler, karpenter
from webhook.scaledown.simulation import Home, Homes
from webhook.scaledown.status import Blocker, Outlook
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import listed

_NOWHERE = "no other node that stays can take the pod"
_TIED = f"the pod selects accelerator nodes, and {_NOWHERE}"


class NodeState(StrEnum):
    HELD = "held"
    UNKNOWN = "unknown"
    FREE = "free"
    BUSY = "busy"


class Judged(NamedTuple):
    each: AcceleratorNode
    outlook: Outlook

    @property
    def state(self) -> NodeState:
        if self.each.busy:
            return NodeState.BUSY
        return NodeState.HELD if self.outlook.blockers else NodeState.UNKNOWN if self.outlook.doubts else NodeState.FREE

    @property
    def autoscaler(self) -> str:
        return cluster_autoscaler.NAME if self.each.nodepool is None else karpenter.NAME

    @property
    def namespaces(self) -> list[str]:
        """Those that hold it. The empty name stands for its own settings."""
        return sorted({it.pod.namespace for it in self.outlook.blockers if it.pod}) or [""]


def judge_nodes(state: ClusterState) -> list[Judged]:
    nodes = state.accelerator_nodes.values()
    judged = [Judged(each, Outlook() if each.busy else outlook_of(each, state)) for each in nodes]
    homes, sizes = Homes(state), GroupSizes(state)
    staying = [it for it in judged if it.state in (NodeState.BUSY, NodeState.HELD)]
    homes.add(it.each.node for it in staying)
    for each, outlook in staying:
        outlook.blockers += _tied_as_well(each, outlook, staying, state)
    leaving = [it for it in judged if it.state in (NodeState.FREE, NodeState.UNKNOWN)]
    # Both autoscalers remove empty nodes first.
    for each, outlook in sorted(leaving, key=lambda it: len(it.outlook.to_move)):
        _find_homes(each, outlook, homes, state)
        if not outlook.blockers:
            sizes.remove(each, outlook)
        if outlook.blockers:
            homes.add([each.node])
    return judged


def outlook_of(each: AcceleratorNode, state: ClusterState) -> Outlook:
    """By the node's own pods and settings."""
    if not state.knows("Pod"):
        return Outlook(doubts=["its pods"])  # it may well be busy
    outlook = (cluster_autoscaler.outlook if each.nodepool is None else karpenter.outlook)(each, state)
    if outlook.to_move and state.is_forbidden("PodDisruptionBudget"):
        outlook.doubts.append("its pods' disruption budgets")
    if state.capacity_buffers:
        outlook.doubts.append(f"whether the CapacityBuffer {listed(state.capacity_buffers)} keeps it up")
    return outlook


def _tied_as_well(each: AcceleratorNode, outlook: Outlook, staying: list[Judged], state: ClusterState) -> list[Blocker]:
    """Pods that would still hold a held node once its other blockers are lifted."""
    told = {(it.pod, it.fix) for it in outlook.blockers}
    blockers = []
    for pod in outlook.to_move:
        if pod.selects_accelerators:
            fits, fix = pod.constraints.can_run_on, move_off(pod, state)[1]
            if (pod, fix) not in told and not any(it.each is not each and fits(it.each.node) for it in staying):
                blockers.append(Blocker(pod, _TIED, fix))
    return blockers


def _find_homes(each: AcceleratorNode, outlook: Outlook, homes: Homes, state: ClusterState) -> None:
    placed, launched_for = [], {}
    for pod in outlook.to_move:
        needs = homes.needs_of(pod)
        if home := homes.take(needs):
            placed.append((home.place.name, needs))
        else:
            _, home = homes.first_launch(needs, pod)
            if rule := _why_no_new_node(each, pod, home, state):
                outlook.blockers.append(Blocker(pod, rule, move_off(pod, state)[1]))
            else:
                launched_for[pod] = needs
        outlook.doubts += _doubts(each, pod, needs, home) if home else ()
    if len(launched_for) > 1 and state.knows("NodePool") and not homes.fit_one_launch(list(launched_for.values())):
        rule = "its pods would need more than one new node, and it launches only one to replace another"
        outlook.blockers += [Blocker(pod, rule, move_off(pod, state)[1]) for pod in launched_for]
    if outlook.blockers:
        for node, needs in placed:
            homes.give_back(node, needs)


def _why_no_new_node(each: AcceleratorNode, pod: Pod, launch: Home | None, state: ClusterState) -> str:
    if each.nodepool is None:
        return f"{_NOWHERE}, and it adds no node to empty another"
    if pod.selects_accelerators:
        return _TIED
    if each.is_prepaid:
        return f"{_NOWHERE}, and no new node is cheaper than reserved capacity, which is paid for either way"
    if not state.knows("NodePool"):
        return ""  # a doubt already
    if launch is None:
        return f"{_NOWHERE}, and no NodePool can launch one for it"
    if isinstance(launch.place, NodeTemplate) and launch.place.accelerator:
        return (
            f"{_NOWHERE}, and the first NodePool that fits it, {launch.place.name}, has only accelerator types for it"
        )
    return ""


def _doubts(each: AcceleratorNode, pod: Pod, needs: Needs, home: Home) -> list[str]:
    """A node is free only on a `yes` for each of its pods."""
    place, found = home
    unmodelled = needs.unmodelled if isinstance(place, NodeTemplate) else needs.unmodelled_on_a_node
    doubts = [f"where the {name} of {pod.workload} lets it run" for name in unmodelled]
    if found.answer is not Answer.YES and not doubts:
        doubts.append(f"whether {place.name} takes a pod of {pod.workload}: {found.message}")
    is_spot = each.node.labels.get(CAPACITY_TYPE) == "spot"
    if is_spot and isinstance(place, NodeTemplate) and place.allows_spot:
        doubts.append("whether SpotToSpotConsolidation is on, which replacing a spot node needs")
    return doubts


class GroupSizes:
    """cluster-autoscaler removes a group's nodes only down to its minimum."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self._removed = state, Counter[NodeGroup]()

    def remove(self, each: AcceleratorNode, outlook: Outlook) -> None:
        state = self._state
        if each.nodepool is not None:
            return
        if not state.node_groups:
            outlook.doubts.append("whether cluster-autoscaler manages it, and its group's minimum size")
            return
        groups = cluster_autoscaler.groups_of(each.node, self._state)
        if len(groups) != 1:
            outlook.doubts.append("which of cluster-autoscaler's groups it is in, if any")
        elif groups[0].minimum and groups[0].size - self._removed[groups[0]] <= groups[0].minimum:
            outlook.blockers.append(cluster_autoscaler.at_minimum(groups[0]))
        else:
            self._removed[groups[0]] += 1


class Departures:
    """Whether more nodes would go after the free ones, once some of their pods were gone. It asks for sure answers."""

    def __init__(self, state: ClusterState, judged: list[Judged]) -> None:
        self._state, self._sizes = state, GroupSizes(state)
        for it in judged:
            if it.state is NodeState.FREE:
                self._sizes.remove(it.each, Outlook())

    @cached_property
    def homes(self) -> Homes:
        return Homes(self._state)

    @cached_property
    def _waiting(self) -> list[Needs]:
        pods = (pod for pod in self._state.pending if pod.uses_device and not pod.spec.get("schedulingGates"))
        return list({id(needs): needs for needs in (self.homes.needs_of(pod) for pod in pods)}.values())

    def _is_awaited(self, each: AcceleratorNode) -> bool:
        """A pod that waits for devices would take the node, or one like it."""
        return any(fit(needs, each.node).is_likely for needs in self._waiting)

    def could_go(self, each: AcceleratorNode) -> bool:
        """By its own pods and settings."""
        return Judged(each, outlook_of(each, self._state)).state is NodeState.FREE and not self._is_awaited(each)

    def goes(self, each: AcceleratorNode) -> bool:
        """If it does, its pods take their room, and its group shrinks."""
        if self._is_awaited(each):
            return False
        judged = Judged(each, outlook_of(each, self._state))
        if judged.state is NodeState.FREE and judged.outlook.to_move:
            _find_homes(each, judged.outlook, self.homes, self._state)
        if judged.state is NodeState.FREE:
            self._sizes.remove(each, judged.outlook)
        return judged.state is NodeState.FREE
