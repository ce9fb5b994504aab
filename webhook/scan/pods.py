"""What the scan says of running pods: strays, exemptions, devices that do no work, and retired hardware."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from webhook.decision.advice import elastic_inference
from webhook.decision.exemptions import ALLOW_UNTIL
from webhook.decision.result import Code, Verdict
from webhook.fixes import Finding, advice, move_off
from webhook.kube.taints import CORDON
from webhook.kube.times import written
from webhook.scaledown.cluster_autoscaler import spent_budgets
from webhook.scaledown.verdicts import Judged
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import device_cost, is_stuck
from webhook.state.workload import Workload


def strays(judged: Judged, state: ClusterState) -> Iterator[Finding]:
    each, outlook = judged
    delaying = set(outlook.to_move) - {it.pod for it in outlook.blockers}
    for pod in each.strays:
        # While the devices are in use, a helper that was let on is doing its job.
        let_on = pod.replacement.decision.verdict in (Verdict.EXEMPT, Verdict.UNKNOWN)
        if each.busy and let_on and pod.namespace not in state.policy.excluded_namespaces:
            continue
        message = "requests no accelerator"
        if pod in delaying:
            spent = next(spent_budgets(pod, state), None)
            message += f"; {spent.rule}, so evicting it fails" if spent else "; it delays scale-down until it is moved"
        if pod.tolerations.tolerate(CORDON):
            message += ". Its toleration with no key can bring it back after an eviction, even to a cordoned node"
        outcome, fix = move_off(pod, state)
        yield Finding.on_pod("stray-pod", pod, f"{message}. Its replacement would be {outcome}", fix)


class Exemption(NamedTuple):
    workload: Workload
    code: Code
    reason: str
    until: str | None
    nodes: list[str]
    hourly_cost: float | None  # None if one of the nodes has no price


def exemptions(nodes: list[Judged]) -> list[Exemption]:
    """Those whose pods hold an idle node, the dearest first. A node's cost is shared as in the bill."""
    shares: dict[tuple[Workload, Code, str, str | None], dict[str, float | None]] = {}
    for each, outlook in nodes:
        holders = {it.pod.workload: it.pod for it in outlook.blockers if it.pod}
        in_namespace = Counter(workload.namespace for workload in holders)
        for workload, pod in holders.items():
            verdict, reasons, _ = pod.replacement.decision
            if verdict is Verdict.EXEMPT and pod in each.strays:
                code, _, cause, _ = reasons[-1]
                until = pod.annotations.get(ALLOW_UNTIL) if code is Code.ALLOWED else None
                parts = len(in_namespace) * in_namespace[workload.namespace]
                share = None if each.hourly_cost is None else each.hourly_cost / parts
                shares.setdefault((workload, code, cause, until), {})[each.name] = share
    found = [
        Exemption(*key, sorted(costs), None if None in costs.values() else sum(filter(None, costs.values())))
        for key, costs in shares.items()
    ]
    return sorted(found, key=lambda it: (-(it.hourly_cost or 0), it.workload, it.reason))


def stuck(each: AcceleratorNode, state: ClusterState) -> Iterator[Finding]:
    for pod in (pod for pod in each.users if is_stuck(pod, state)):
        status = pod.status
        if status.crash_loops:
            message = "holds a device, and crash-loops"
            fix = advice("Read why it fails:", "kubectl", "logs", "-n", pod.namespace, f"pod/{pod.name}", "--previous")
        else:
            problem = "only its helper containers have run" if status.is_finished else "has not been Ready"
            message = f"holds a device, and {problem} since {written(status.stalled_since or 0)}"
            fix = advice("See what it waits for:", "kubectl", "describe", "-n", pod.namespace, f"pod/{pod.name}")
        finding = Finding.on_pod("stuck-on-device", pod, message, fix + advice("Mend it, or stop its workload."))
        yield finding._replace(hourly_cost=device_cost(pod, each))


def retired(state: ClusterState) -> Iterator[Finding]:
    for pod in state.retired:
        if reason := pod.retired_hardware:
            yield Finding.on_pod(reason.code, pod, reason.cause, advice(reason.fix))
    running = {pod.workload for pod in state.retired}
    for daemonset in state.daemonsets:
        if daemonset.workload not in running and (reason := elastic_inference({"spec": daemonset.spec})):
            yield Finding(reason.code, None, None, daemonset.workload, reason.cause, advice(reason.fix))
