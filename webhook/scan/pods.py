"""Findings about pods: strays, accelerator pods that can't be placed, and retired hardware."""

from collections.abc import Iterator

import jsonpatch

from webhook.decision.advice import elastic_inference
from webhook.decision.codes import Code
from webhook.decision.obstacle import obstacle
from webhook.decision.record import AFFINITY, RECORD, parse_record
from webhook.decision.result import Decision, Verdict
from webhook.kube.pods import effective_amounts
from webhook.scan.autoscalers import spent_budgets
from webhook.scan.facts import AcceleratorNode, Facts, Finding, ScannedPod

_OPT_IN = "kubectl label namespace {0} accelgate.io/mode=enforce --overwrite"


def _finding(code: str, pod: ScannedPod, message: str, fix: str) -> Finding:
    return Finding(code, pod.spec.get("nodeName"), pod.id, pod.workload, message, fix)


def _recreate(pod: ScannedPod) -> str:
    kind, namespace, name = pod.workload
    if kind in ("Deployment", "StatefulSet"):
        return f"kubectl rollout restart -n {namespace} {kind.lower()}/{name}"
    return f"kubectl delete pod -n {namespace} {pod.name}" + ("" if pod.owner else ", and create it again")


def strays(each: AcceleratorNode, blocking: set[str], facts: Facts) -> Iterator[Finding]:
    for pod in each.pods:
        if not pod.running.is_stray:
            continue
        decision = pod.running.replacement(facts.policy, facts.snapshot)
        # While the devices are in use, a helper that was let on is doing its job.
        let_on = decision.verdict in (Verdict.EXEMPT, Verdict.UNKNOWN)
        if each.busy and let_on and pod.namespace not in facts.policy.excluded_namespaces:
            continue
        effect = ""
        if not each.busy and pod.id not in blocking:
            spent = next(spent_budgets(pod, facts.budgets_of(pod)), None)
            effect = f"; {spent.rule}, so evicting it fails" if spent else "; it delays scale-down until it is moved"
        outcome, fix = _what_admission_would_do(pod, decision)
        yield _finding("stray-pod", pod, f"requests no accelerator{effect}. Its replacement would be {outcome}", fix)


def _what_admission_would_do(pod: ScannedPod, decision: Decision) -> tuple[str, str]:
    enforce, recreate = _OPT_IN.format(pod.namespace), _recreate(pod)
    if decision.verdict is Verdict.FENCED:
        return "fenced off accelerator nodes in enforce mode", f"{enforce}, then {recreate}"
    if decision.verdict is Verdict.REJECTED:
        reason = decision.reasons[0]
        return f"rejected in enforce mode: {reason.field}: {reason.cause}", f"Correct {reason.field}, then {recreate}"
    if decision.verdict is Verdict.UNKNOWN:
        return f"judged when it is created: {decision.reasons[-1].cause}", ""
    if decision.verdict is Verdict.EXEMPT:
        fix = "If it doesn't belong here, narrow its tolerations or give it a nodeSelector for CPU nodes."
        return f"exempt: {decision.reasons[-1].cause}", fix
    if decision.reasons and decision.reasons[-1].code is Code.NO_CPU_NODES:
        return f"untouched: {decision.reasons[-1].cause}", "Add CPU nodes that fit it."
    fix = f"Taint the node's group, or declare it as a pool with its real taints and {enforce}; then {recreate}"
    return "untouched, because the policy doesn't know that it can reach this node", fix


def pending(facts: Facts) -> Iterator[Finding]:
    answers: dict[str, tuple[str, str] | None] = {}  # the pods of one workload are alike, and may be thousands
    for pod in facts.pending:
        key = str(
            [
                pod.workload,
                effective_amounts(pod.running.demand.asks),
                *map(pod.spec.get, ("tolerations", "nodeSelector", "affinity")),
            ]
        )
        if key not in answers:
            answers[key] = _why_pending(pod, facts)
        if answer := answers[key]:
            yield _finding("pending-pod", pod, answer[0], answer[1] + _recreate(pod))


def _why_pending(pod: ScannedPod, facts: Facts) -> tuple[str, str] | None:
    if not (cause := _obstacle(pod, facts)):
        return None
    patch = pod.running.replacement(facts.policy, facts.snapshot).patch
    if patch and not _obstacle(ScannedPod(jsonpatch.apply_patch(pod.raw, patch), facts.policy, facts.snapshot), facts):
        if RECORD in pod.annotations:
            return f"can't reach any pool: {cause}. The pools have changed since accelgate patched it", ""
        message = (
            f"can't reach any pool: {cause}. It wasn't patched: the webhook was down, or its namespace has not opted in"
        )
        return message, f"{_OPT_IN.format(pod.namespace)}, then accelgate verify -n {pod.namespace}, then "
    if AFFINITY in parse_record(pod.annotations.get(RECORD) or "") and (drift := facts.policy.inventory.drift):
        return f"can't reach any pool: {cause}, and {drift[0].message}", "Declare it, or set steering: open; then "
    return f"can't reach any pool: {cause}", "Change the pod, or declare a pool that fits it; then "


def _obstacle(pod: ScannedPod, facts: Facts) -> str:
    accelerator = pod.running.demand.accelerators[0]
    nodes = [each.node for each in facts.accelerator_nodes.values() if each.accelerator is accelerator]
    return obstacle(pod.running, nodes, facts.policy)


def retired(facts: Facts) -> Iterator[Finding]:
    for pod in facts.retired:
        if reason := elastic_inference(pod.raw):
            yield _finding(reason.code, pod, reason.cause, reason.fix)
    running = {pod.workload for pod in facts.retired}
    for daemonset in facts.daemonsets:
        if daemonset.workload not in running and (reason := elastic_inference({"spec": daemonset.spec})):
            yield Finding(reason.code, None, None, daemonset.workload, reason.cause, reason.fix)
