"""What stops Karpenter from consolidating a node."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import orjson
from cronsim import CronSim, CronSimError

from webhook.fixes import Fix, advice, annotate, move_off, unannotate_node
from webhook.kube import Json
from webhook.kube.nodepools import NodePool
from webhook.kube.pods import owned_by_daemonset
from webhook.kube.taints import Taint
from webhook.kube.times import parse_duration
from webhook.scaledown.cluster_autoscaler import spent_budgets
from webhook.scaledown.status import Blocker, Outlook
from webhook.state.accelerator_node import AcceleratorNode, is_initialized
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import counted, listed

NAME = "Karpenter"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"

_DISRUPTED = Taint("karpenter.sh/disrupted", "")
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_SHORT_DELAY = {"disruption": {"consolidateAfter": "1m"}}
_SCHEDULES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def outlook(each: AcceleratorNode, state: ClusterState) -> Outlook:
    found = Outlook(list(_of_the_node(each, state)))
    for pod in each.pods:
        found.blockers += _of_a_pod(pod, state)
    movable = [pod for pod in each.pods if not (owned_by_daemonset(pod.metadata) or pod.is_mirror)]
    costly = [pod for pod in movable if _eviction_cost(pod) > 0]
    found.to_move = movable if costly else []  # otherwise the node counts as empty
    if (nodepool := state.nodepools.get(each.nodepool or "")) is not None:
        found.blockers += _of_the_nodepool(nodepool, costly, state)
        if costly and nodepool.disruption.get("consolidationPolicy") == "Balanced":
            found.doubts.append("whether the saving outweighs the disruption, which a Balanced NodePool scores")
    elif state.collected.live and state.knows("NodePool"):
        rule = f"its NodePool {each.nodepool} does not exist"
        found.blockers.append(Blocker(None, rule, advice("Delete its NodeClaim, or create the NodePool again.")))
    else:
        found.doubts.append(f"the disruption settings of NodePool {each.nodepool}")
    return found


def _of_the_node(each: AcceleratorNode, state: ClusterState) -> Iterator[Blocker]:
    if each.node.annotations.get(DO_NOT_DISRUPT) == "true":
        yield Blocker(None, f"the node is annotated {DO_NOT_DISRUPT}", unannotate_node(each.name, DO_NOT_DISRUPT))
    if not is_initialized(each.node) and state.is_past_startup(each.node.started_at):
        fix = advice("Get its device plugin running and its startup taints removed, or delete its NodeClaim.")
        yield Blocker(None, "the node never initialised (it has no karpenter.sh/initialized label)", fix)


def _of_a_pod(pod: Pod, state: ClusterState) -> Iterator[Blocker]:
    if forbids_disruption(pod, state.now):
        fix = annotate(pod, "If it may be evicted, remove the annotation", f"{DO_NOT_DISRUPT}-")
        yield Blocker(pod, f"the pod is annotated {DO_NOT_DISRUPT}", fix)
    # Karpenter doesn't evict a pod that tolerates its taint, so no budget is asked.
    if pod.is_mirror or pod.tolerations.tolerate(_DISRUPTED):
        return
    budgets = state.budgets_of(pod)
    if len(budgets) > 1:
        names = listed(budget.name for budget in budgets)
        rule = f"the pod has more than one PodDisruptionBudget ({names}), which eviction doesn't support"
        yield Blocker(pod, rule, advice("Change their selectors so that only one covers it."))
    elif not (budgets and budgets[0].lets_unready_go and pod.status.unready_since):
        yield from spent_budgets(pod, state)


def forbids_disruption(pod: Pod, now: float) -> bool:
    """The value is "true", or a duration counted from the pod's start."""
    value = pod.annotations.get(DO_NOT_DISRUPT) or ""
    if seconds := parse_duration(value):
        return now - (pod.started_at or now) < seconds
    return value == "true"


def _eviction_cost(pod: Pod) -> float:
    cost = 1 + pod.priority / 2**25
    with contextlib.suppress(ValueError):
        cost += float(pod.annotations.get(_DELETION_COST) or 0) / 2**27
    return cost


def _patch(name: str, text: str, spec: Json) -> Fix:
    patch = orjson.dumps({"spec": spec}).decode()
    return advice(text, "kubectl", "patch", f"nodepool/{name}", "--type=merge", "-p", patch)


def shorten_delay(nodepool: NodePool) -> Fix:
    moves_pods = nodepool.disruption.get("consolidationPolicy") != "WhenEmpty"
    effect = "New pods then wait for a node more often" + (", and running ones are moved sooner" if moves_pods else "")
    return _patch(nodepool.name, f"Shorten the delay. {effect}:", _SHORT_DELAY)


def _of_the_nodepool(nodepool: NodePool, pods: list[Pod], state: ClusterState) -> Iterator[Blocker]:
    name, disruption = nodepool.name, nodepool.disruption
    if nodepool.replicas is not None:
        text = "Lower its replicas, minding that Karpenter chooses which node goes:"
        fix = _patch(name, text, {"replicas": max(0, nodepool.replicas - 1)})
        yield Blocker(None, f"NodePool {name} is static, with replicas: {nodepool.replicas}", fix)
        return
    if disruption.get("consolidateAfter") == "Never":
        fix = _patch(name, "Let it remove idle nodes:", _SHORT_DELAY)
        yield Blocker(None, f"NodePool {name} has consolidateAfter: Never", fix)

    if unready := _unready_nodes_that_spend_a_budget(nodepool, "Underutilized" if pods else "Empty", state):
        rule = f"NodePool {name} has {counted(unready, 'node')} not Ready, which uses up its disruption budget"
        yield Blocker(None, rule, advice("Repair those nodes, or delete their NodeClaims."))

    only_when_empty = (
        "has consolidationPolicy: WhenEmpty" if disruption.get("consolidationPolicy") == "WhenEmpty" else ""
    )
    if not only_when_empty and _closed_budgets(disruption, "Underutilized", state.now):
        only_when_empty = "has a budget of 0 for underutilized nodes"
    closed = _closed_budgets(disruption, "Empty", state.now)
    if closed and (only_when_empty or not pods):
        when = " at this hour" if all(budget.get("schedule") for budget in closed) else ""
        kept = [budget | {"nodes": "10%"} if budget in closed else budget for budget in disruption["budgets"]]
        fix = _patch(name, "Unless that is meant, raise it:", {"disruption": {"budgets": kept}})
        yield Blocker(None, f"NodePool {name} has a disruption budget of 0{when}", fix)
    if only_when_empty and not (closed and only_when_empty.endswith("nodes")):
        rule = f"NodePool {name} {only_when_empty}, so it never moves the pod"
        yield from (Blocker(pod, rule, move_off(pod, state)[1]) for pod in pods)


def _unready_nodes_that_spend_a_budget(nodepool: NodePool, reason: str, state: ClusterState) -> int:
    ready, unready = (state.readiness[nodepool.name, is_ready] for is_ready in (True, False))
    for budget in (nodepool.disruption.get("budgets") or [{"nodes": "10%"}]) if unready else ():
        size = re.fullmatch("([0-9]{1,9})(%?)", budget.get("nodes") or "10%")
        if size and reason in (budget.get("reasons") or [reason]) and _is_in_force(budget, state.now):
            allowed = math.ceil(int(size[1]) * (ready + unready) / 100) if size[2] else int(size[1])
            if 0 < allowed <= unready:
                return unready
    return 0


def _closed_budgets(disruption: Mapping[str, Any], reason: str, now: float) -> list[Json]:
    return [
        budget
        for budget in disruption.get("budgets") or ()
        if budget.get("nodes") and not budget["nodes"].strip("0%")
        if reason in (budget.get("reasons") or [reason]) and _is_in_force(budget, now)
    ]


def _is_in_force(budget: Json, now: float) -> bool:
    if not (schedule := budget.get("schedule")):
        return True
    try:
        earliest = datetime.fromtimestamp(now - (parse_duration(budget.get("duration") or "") or 0), UTC)
        return next(CronSim(_SCHEDULES.get(schedule, schedule.replace("?", "*")), earliest)).timestamp() <= now
    except (CronSimError, StopIteration, ValueError, OverflowError):
        return True  # Karpenter, too, allows nothing under a budget that it can't read
