"""Findings about pods: strays, accelerator pods that can't be placed, and retired hardware."""

from collections.abc import Iterator

import jsonpatch

from webhook.decision.advice import elastic_inference
from webhook.decision.engine import decide
from webhook.decision.result import Decision, Verdict
from webhook.kube.pods import effective_amounts
from webhook.kube.selectors import Selection, required_terms
from webhook.kube.taints import Taint, Tolerations
from webhook.manifests.submit import clone, resubmit
from webhook.scan.autoscalers import spent_budgets
from webhook.scan.model import AcceleratorNode, Facts, Finding, Pod

_OPT_IN = "kubectl label namespace {0} accelgate.io/mode=enforce --overwrite"


def _finding(code: str, pod: Pod, message: str, fix: str) -> Finding:
    return Finding(code, pod.spec.get("nodeName"), pod.id, pod.workload, message, fix)


def _replacement(pod: Pod, facts: Facts) -> Decision:
    replacement, requester = resubmit(pod.raw)
    return decide(replacement, pod.namespace, requester, facts.policy, facts.snapshot)


def _recreate(pod: Pod) -> str:
    kind, _, name = pod.workload.partition(f" {pod.namespace}/")
    if kind in ("Deployment", "StatefulSet"):
        return f"kubectl rollout restart -n {pod.namespace} {kind.lower()}/{name}"
    return f"kubectl delete pod -n {pod.namespace} {pod.name}" + ("" if pod.owner else ", and create it again")


def strays(each: AcceleratorNode, blocking: set[str], facts: Facts) -> Iterator[Finding]:
    for pod in each.pods:
        if pod.uses_device or pod.is_daemon or pod.is_mirror:
            continue
        decision = _replacement(pod, facts)
        # While the devices are in use, a helper that was let on is doing its job.
        if each.busy and decision.verdict is Verdict.EXEMPT and pod.namespace not in facts.policy.excluded_namespaces:
            continue
        effect = ""
        if not each.busy and pod.id not in blocking:
            spent = next(spent_budgets(pod, facts.budgets_of(pod)), None)
            effect = f"; {spent.rule}, so evicting it fails" if spent else "; it delays scale-down until it is moved"
        outcome, fix = _what_admission_would_do(pod, decision)
        yield _finding("stray-pod", pod, f"requests no accelerator{effect}. Its replacement would be {outcome}", fix)


def _what_admission_would_do(pod: Pod, decision: Decision) -> tuple[str, str]:
    enforce, recreate = _OPT_IN.format(pod.namespace), _recreate(pod)
    if decision.verdict is Verdict.FENCED:
        return "fenced off accelerator nodes in enforce mode", f"{enforce}, then {recreate}"
    if decision.verdict is Verdict.REJECTED:
        reason = decision.reasons[0]
        return f"rejected in enforce mode: {reason.field}: {reason.cause}", f"Correct {reason.field}, then {recreate}"
    if decision.verdict is Verdict.EXEMPT:
        fix = (
            "If it doesn't belong here, narrow its tolerations or give it a "
            f"nodeSelector for CPU nodes, then {recreate}"
        )
        return f"exempt: {decision.reasons[0].cause}", fix
    fix = f"Taint the node's group, or declare it as a pool with its real taints and {enforce}; then {recreate}"
    return "untouched, because the policy doesn't know that it can reach this node", fix


def pending(facts: Facts) -> Iterator[Finding]:
    answers: dict[str, tuple[str, str] | None] = {}  # the pods of one workload are alike, and may be thousands
    for pod in facts.pending:
        key = str(
            [
                pod.workload,
                effective_amounts(pod.demand.asks),
                *map(pod.spec.get, ("tolerations", "nodeSelector", "affinity")),
            ]
        )
        if key not in answers:
            answers[key] = _why_pending(pod, facts)
        if answer := answers[key]:
            yield _finding("pending-pod", pod, answer[0], answer[1] + _recreate(pod))


def _why_pending(pod: Pod, facts: Facts) -> tuple[str, str] | None:
    if not (obstacle := _obstacle(pod, facts)):
        return None
    patch = _replacement(pod, facts).patch
    if patch and not _obstacle(Pod(jsonpatch.apply_patch(pod.raw, clone(patch)), facts.policy), facts):
        message = (
            f"can't reach any pool: {obstacle}. It wasn't patched: the webhook "
            "was down, or its namespace has not opted in"
        )
        return message, f"{_OPT_IN.format(pod.namespace)}, then accelgate verify -n {pod.namespace}, then "
    return f"can't reach any pool: {obstacle}", "Change the pod, or declare a pool that fits it; then "


def _obstacle(pod: Pod, facts: Facts) -> str:
    """Why no declared pool and no existing node will do. Empty if one will, even if it is full or at zero nodes."""
    index, kind = facts.policy.index, pod.demand.accelerators[0]
    amounts = effective_amounts(pod.demand.asks)
    tolerations = Tolerations(pod.spec.get("tolerations") or ())
    selection = Selection.of(pod.spec, required_terms(pod.spec))
    nodes = [each.node for each in facts.accelerator_nodes.values() if each.accelerator is kind]
    own = index.of_accelerator.get(kind.name, 0)
    # With no pool declared, a group at zero nodes may be of any conventional shape.
    shapes = own & index.declared or own

    shapes &= index.selected(selection)[1]
    nodes = [node for node in nodes if selection.admits(node.name, node.labels)]
    if not shapes and not nodes:
        return f"its node selection rules out every {kind.name} pool"
    shapes &= index.holding(amounts)
    nodes = [it for it in nodes if all((it.devices.get(name) or amount) >= amount for name, amount in amounts.items())]
    if not shapes and not nodes:
        return "none has as many devices as it asks for"

    # The nodes that exist say more about the taints than the convention does.
    taint_sets = [node.lasting_taints for node in nodes] + [
        it.pool.taints for it in index.members(shapes & index.declared) if it.pool
    ]
    if not taint_sets:
        usual = kind.taint_keys[:1]
        return (
            "" if all(map(tolerations.tolerate_some_value, usual)) else f"it doesn't tolerate {Taint(usual[0], None)}"
        )
    fewest = min(map(tolerations.stopped_by, taint_sets), key=lambda taints: (len(taints), str(taints)))
    return f"it doesn't tolerate {', '.join(map(str, fewest))}" if fewest else ""


def retired(facts: Facts) -> Iterator[Finding]:
    for pod in facts.retired:
        if reason := elastic_inference(pod.raw):
            yield _finding(reason.code, pod, reason.cause, reason.fix)
    running = {pod.workload for pod in facts.retired}
    for daemonset in facts.daemonsets:
        if f"DaemonSet {daemonset.id}" not in running and (reason := elastic_inference({"spec": daemonset.spec})):
            yield Finding(reason.code, None, None, f"DaemonSet {daemonset.id}", reason.cause, reason.fix)
