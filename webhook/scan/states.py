"""Whether each accelerator node will go."""

from collections import Counter
from enum import StrEnum
from typing import NamedTuple

from webhook.scan import cluster_autoscaler, karpenter
from webhook.scan.facts import AcceleratorNode, Facts
from webhook.scan.findings import Blocker, Outlook, move_off
from webhook.scan.homes import CAPACITY_TYPE, Homes
from webhook.scan.kinds import NodeGroup
from webhook.scan.workloads import Constraints, ScannedPod

_NOWHERE = "no other node that stays can take the pod"
_TIED = f"the pod selects accelerator nodes, and {_NOWHERE}"


class State(StrEnum):
    HELD = "held"
    UNKNOWN = "unknown"
    FREE = "free"
    BUSY = "busy"


class Judged(NamedTuple):
    each: AcceleratorNode
    outlook: Outlook

    @property
    def state(self) -> State:
        if self.each.busy:
            return State.BUSY
        return State.HELD if self.outlook.blockers else State.UNKNOWN if self.outlook.doubts else State.FREE

    @property
    def autoscaler(self) -> str:
        return cluster_autoscaler.NAME if self.each.nodepool is None else karpenter.NAME

    @property
    def namespaces(self) -> list[str]:
        """Those that hold it. The empty name stands for its own settings."""
        return sorted({it.pod.namespace for it in self.outlook.blockers if it.pod}) or [""]


def judge_nodes(facts: Facts) -> list[Judged]:
    nodes = facts.accelerator_nodes.values()
    judged = [Judged(each, Outlook() if each.busy else outlook_of(each, facts)) for each in nodes]
    homes, sizes = Homes(facts), GroupSizes(facts)
    staying = [it for it in judged if it.state in (State.BUSY, State.HELD)]
    homes.add(it.each.summary for it in staying)
    for each, outlook in staying:
        outlook.blockers += _tied_as_well(each, outlook, staying, facts)
    leaving = [it for it in judged if it.state in (State.FREE, State.UNKNOWN)]
    # Both autoscalers remove empty nodes first.
    for each, outlook in sorted(leaving, key=lambda it: len(it.outlook.to_move)):
        _find_homes(each, outlook, homes, facts)
        if not outlook.blockers:
            sizes.remove(each, outlook)
        if outlook.blockers:
            homes.add([each.summary])
    return judged


def outlook_of(each: AcceleratorNode, facts: Facts) -> Outlook:
    """By the node's own pods and settings."""
    if not facts.knows("Pod"):
        return Outlook(doubts=["its pods"])  # it may well be busy
    outlook = (cluster_autoscaler.outlook if each.nodepool is None else karpenter.outlook)(each, facts)
    if outlook.to_move and "PodDisruptionBudget" in facts.found.forbidden:
        outlook.doubts.append("its pods' disruption budgets")
    return outlook


def _tied_as_well(each: AcceleratorNode, outlook: Outlook, staying: list[Judged], facts: Facts) -> list[Blocker]:
    """Pods that would still hold a held node once its other blockers are lifted."""
    told = {(it.pod, it.fix) for it in outlook.blockers}
    blockers = []
    for pod in outlook.to_move:
        if pod.running.selects_accelerators(facts.policy, facts.snapshot):
            fits, fix = Constraints.of(pod.spec).can_run_on, move_off(pod, facts)[1]
            if (pod, fix) not in told and not any(it.each is not each and fits(it.each.node) for it in staying):
                blockers.append(Blocker(pod, _TIED, fix))
    return blockers


def _find_homes(each: AcceleratorNode, outlook: Outlook, homes: Homes, facts: Facts) -> None:
    placed, launched_for = [], []
    for pod in outlook.to_move:
        if node := homes.take(pod.spec, pod.summary.spec.requests):
            placed.append((node, pod.summary.spec.requests))
        elif rule := _why_no_new_node(each, pod, outlook, homes, facts):
            outlook.blockers.append(Blocker(pod, rule, move_off(pod, facts)[1]))
        else:
            launched_for.append(pod)
        for tie in homes.unfollowed_ties(pod.running, on_a_new_node=not node):
            outlook.doubts.append(f"where the {tie} of {pod.workload} lets it run")
    together = [(pod.running, pod.summary.spec.requests) for pod in launched_for]
    if len(together) > 1 and facts.knows("NodePool") and not homes.fit_one_launch(together):
        rule = "its pods would need more than one new node, and it launches only one to replace another"
        outlook.blockers += [Blocker(pod, rule, move_off(pod, facts)[1]) for pod in launched_for]
    if outlook.blockers:
        for node, requests in placed:
            homes.give_back(node, requests)


def _why_no_new_node(each: AcceleratorNode, pod: ScannedPod, outlook: Outlook, homes: Homes, facts: Facts) -> str:
    if each.nodepool is None:
        return f"{_NOWHERE}, and it adds no node to empty another"
    if pod.running.selects_accelerators(facts.policy, facts.snapshot):
        return _TIED
    if not facts.knows("NodePool"):
        return ""  # a doubt already
    if (launch := homes.launch_for(pod.running, pod.summary.spec.requests)) is None:
        return f"{_NOWHERE}, and no NodePool can launch one for it"
    if not launch.has_cpu_types:
        return f"{_NOWHERE}, and the first NodePool that fits it, {launch.pool.name}, has only accelerator types"
    if each.node.labels.get(CAPACITY_TYPE) == "spot" and launch.may_be_spot:
        outlook.doubts.append("whether SpotToSpotConsolidation is on, which replacing a spot node needs")
    return ""


class GroupSizes:
    """cluster-autoscaler removes a group's nodes only down to its minimum."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._removed = facts, Counter[NodeGroup]()

    def remove(self, each: AcceleratorNode, outlook: Outlook) -> None:
        facts = self._facts
        if each.nodepool is not None:
            return
        if not facts.node_groups:
            # Beside Karpenter, there is often no other autoscaler.
            if "ConfigMap" in facts.found.forbidden or (facts.found.live and facts.policy.inventory.karpenter):
                outlook.doubts.append("whether cluster-autoscaler manages it, and its group's minimum size")
            return
        groups = cluster_autoscaler.groups_of(each.node, self._facts)
        if len(groups) != 1:
            outlook.doubts.append("which of cluster-autoscaler's groups it is in, if any")
        elif groups[0].minimum and groups[0].size - self._removed[groups[0]] <= groups[0].minimum:
            outlook.blockers.append(cluster_autoscaler.at_minimum(groups[0]))
        else:
            self._removed[groups[0]] += 1
