"""What could be saved, and how. A saving counts only nodes that would go or shrink, and no node is in two."""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.capacity.prices import rate
from webhook.cost.activity import Activity
from webhook.cost.repack import repacks
from webhook.cost.saving import Saving
from webhook.fixes import Fix, advice, stop
from webhook.kube.times import parse_duration, written_duration
from webhook.scaledown.karpenter import shorten_delay
from webhook.scaledown.verdicts import Departures, Judged, NodeState
from webhook.state.accelerator_node import AcceleratorNode, is_initialized
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import device_cost
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import counted, listed

_LONG_DELAY_SECONDS = 300  # a shorter one costs about as much as starting a node anew


class Unused(NamedTuple):
    """A workload that has pods whose devices show no activity."""

    workload: Workload
    node: str  # of one such pod
    pod: str
    can_be_stopped: bool  # none of its other pods works
    message: str
    fix: Fix


def unused_workloads(activity: Activity, state: ClusterState) -> list[Unused]:
    users: dict[Workload, list[tuple[Pod, AcceleratorNode]]] = {}
    for each in state.accelerator_nodes.values() if activity.unused else ():
        for pod in each.users:
            users.setdefault(pod.workload, []).append((pod, each))
    found = []
    for workload, pods in users.items():
        if not (quiet := [(pod, each) for pod, each in pods if pod.id in activity.unused]):
            continue
        (pod, each), costs = quiet[0], [device_cost(pod, each) for pod, each in quiet]
        which = "" if len(pods) == 1 else f" in {len(quiet)} of its {len(pods)} pods"
        cost = "" if None in costs else f", at {rate(sum(filter(None, costs)))}"
        message = f"{workload} has left its devices unused for {written_duration(activity.window)}{which}{cost}"
        can_be_stopped = len(quiet) == len(pods) and not pod.from_daemonset
        fix = stop(pod) if can_be_stopped else advice("See whether fewer pods would do, or why these get no work.")
        found.append(Unused(workload, each.name, pod.id, can_be_stopped, message, fix))
    return found


def find_savings(judged: list[Judged], unused: list[Unused], state: ClusterState) -> list[Saving]:
    """The largest first."""
    departures = Departures(state, judged)
    savings = [*_shorter_delays(judged, state, departures), *_of_unused_devices(unused, state, departures)]
    savings += repacks(state, departures, {name for saving in savings for name in saving.nodes})
    savings.sort(key=lambda it: (-it.hourly_saving, it.code, it.nodes, it.workloads))
    return [_with_spot_noted(saving, state) for saving in savings]


def _is_paid_by_the_hour(each: AcceleratorNode) -> bool:
    return bool(each.hourly_cost) and not each.is_prepaid


def _cost(nodes: list[AcceleratorNode]) -> float:
    return sum(each.hourly_cost or 0 for each in nodes)


def _with_spot_noted(saving: Saving, state: ClusterState) -> Saving:
    if spot := [name for name in saving.nodes if state.accelerator_nodes[name].is_spot]:
        note = f". That counts {counted(len(spot), 'spot node')} at the listed price, and spot often costs less"
        return saving._replace(message=saving.message + note)
    return saving


def _waits_out_its_delay(judged: Judged, departures: Departures) -> bool:
    """The delay doesn't run on a node that is starting or on its way out, or whose last pod is still ending."""
    each = judged.each
    is_empty = not judged.outlook.to_move and all(pod.status.has_ended for pod in each.past_pods)
    is_settled = each.node.takes_pods and is_initialized(each.node)
    return judged.state is NodeState.FREE and is_empty and is_settled and departures.could_go(each)


def _shorter_delays(judged: list[Judged], state: ClusterState, departures: Departures) -> Iterator[Saving]:
    """cluster-autoscaler's delay is a flag of its own, which the scan can't see."""
    waiting: dict[str, list[AcceleratorNode]] = {}
    for it in judged:
        if it.each.nodepool and _is_paid_by_the_hour(it.each) and _waits_out_its_delay(it, departures):
            waiting.setdefault(it.each.nodepool, []).append(it.each)
    for name, nodes in waiting.items():
        nodepool = state.nodepools[name]
        if (delay := parse_duration(str(nodepool.disruption.get("consolidateAfter"))) or 0) > _LONG_DELAY_SECONDS:
            message = (
                f"NodePool {name} keeps a node for {written_duration(delay)} after its last pod, and has "
                f"{counted(len(nodes), 'empty node')} now. The saving lasts for as long as they would have waited"
            )
            yield Saving("shorter-delay", [it.name for it in nodes], [], _cost(nodes), message, shorten_delay(nodepool))


def _of_unused_devices(unused: list[Unused], state: ClusterState, departures: Departures) -> Iterator[Saving]:
    """Workloads that share a node save it only together. One that frees no node is named too, and saves nothing."""
    stoppable = {it.workload: it for it in unused if it.can_be_stopped}
    freed: dict[tuple[Workload, ...], list[AcceleratorNode]] = {}
    for each in state.accelerator_nodes.values() if stoppable else ():
        workloads = tuple(sorted({pod.workload for pod in each.users}))
        is_unused = each.busy and stoppable.keys() >= set(workloads)
        if is_unused and _is_paid_by_the_hour(each) and departures.goes(each.without(each.users)):
            freed.setdefault(workloads, []).append(each)
    for workloads, nodes in freed.items():
        names, together = [each.name for each in nodes], [stoppable[workload] for workload in workloads]
        message = f"{'. '.join(it.message for it in together)}. That keeps {listed(names, 3)} up"
        fix = tuple(step for it in together for step in it.fix)
        yield Saving("unused-device", names, list(workloads), _cost(nodes), message, fix)
    told = {workload for workloads in freed for workload in workloads}
    for it in unused:
        if it.workload not in told:
            message = f"{it.message}. Others could have them, though no node that is paid by the hour is sure to go"
            yield Saving("unused-device", [], [it.workload], 0, message, it.fix)
