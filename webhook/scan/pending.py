"""Findings about pods that wait: accelerator pods, and pods that accelgate fenced."""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.capacity.answers import amount_in_words
from webhook.capacity.fit import Answer, Fit, Why, best_fit
from webhook.capacity.needs import Needs
from webhook.decision.existing import Running
from webhook.decision.record import AFFINITY, FENCE, RECORD, parse_record
from webhook.decision.result import Code, Verdict
from webhook.kube import dig
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import required_terms
from webhook.scan.facts import Facts
from webhook.scan.findings import Finding, Fix, advice, opt_in, recreate
from webhook.scan.workloads import ScannedPod
from webhook.text import brief, listed

_TELL_THE_AUTOSCALER = (
    "Ask for what the instance type is known to have, or declare the resource to the autoscaler: "
    "in a NodeOverlay for Karpenter, or a node-template tag for cluster-autoscaler."
)


class _Cause(NamedTuple):
    message: str
    fix: Fix
    needs_a_new_pod: bool = True


def pending(facts: Facts) -> Iterator[Finding]:
    causes: dict[object, _Cause | None] = {}  # the pods of one workload are alike, and may be thousands
    for pod in facts.pending:
        is_late = facts.is_past_startup(pod.summary.created)
        if not (pod.running.uses_device or FENCE in _record(pod)):
            continue
        if (key := (pod.workload, pod.summary.spec.packed, is_late)) not in causes:
            causes[key] = _cause(pod, is_late, facts)
        if cause := causes[key]:
            fix = cause.fix + (recreate(pod) if cause.needs_a_new_pod else ())
            yield Finding.on_pod("pending-pod", pod, cause.message, fix)
        elif is_late:
            yield _in_the_schedulers_words(pod)


def _record(pod: ScannedPod) -> dict[str, str]:
    return parse_record(pod.annotations.get(RECORD) or "")


def _cause(pod: ScannedPod, is_late: bool, facts: Facts) -> _Cause | None:
    """What is sure is said at once. What a node that is on its way could disprove waits for the start-up time."""
    if gates := dig(pod.spec, "schedulingGates"):
        message = f"waits for the scheduling gate {listed(str(gate.get('name')) for gate in gates)}"
        return _Cause(message, advice("See the queue or controller that owns the gate."), False) if is_late else None
    if not pod.running.demand.accelerators:
        return _held_by_the_fence(pod) if is_late and FENCE in _record(pod) else None
    if not pod.running.view.from_daemonset and (cause := _reaches_no_pool(pod, facts)):
        return cause
    return _likely_cause(pod, facts) if is_late else None


def _held_by_the_fence(pod: ScannedPod) -> _Cause | None:
    verdict, reasons, _ = pod.replacement.decision
    fenced = "accelgate fenced it off accelerator nodes"
    if any(reason.code is Code.NO_CPU_NODES for reason in reasons):
        fix = advice("Add CPU nodes that fit its selector and tolerations.")
        return _Cause(f"{fenced}, and no known CPU pool or node can take it", fix, False)
    if verdict in (Verdict.EXEMPT, Verdict.UNTOUCHED):
        return _Cause(f"{fenced}, and would not do so now", ())
    return None


def _nearest(pod: Running, facts: Facts) -> tuple[str, Fit] | None:
    """The best that a pool or a node with its accelerator says, even one that is full or at zero nodes."""
    names = {accelerator.name for accelerator in pod.demand.accelerators}
    pools = [place for place in facts.policy.inventory.places if place.accelerator in names]
    nodes = [it.node for it in facts.accelerator_nodes.values() if it.accelerator.name in names]
    return best_fit(Needs.of(pod.view.spec), [*pools, *nodes], facts.snapshot)


def _obstacle(pod: Running, facts: Facts) -> str:
    """Empty if a group that has never been seen could yet take the pod."""
    accelerator, index = pod.demand.accelerators[0], facts.policy.index
    if not (nearest := _nearest(pod, facts)):
        is_stopped = accelerator.taints and not pod.view.tolerations.tolerate_some_value(accelerator.taints[0].key)
        return f"it doesn't tolerate {accelerator.taints[0]}" if is_stopped else ""
    name, found = nearest
    if found.code is Why.TAINT:
        return f"it doesn't tolerate {found.detail}"
    if found.answer is not Answer.NO or found.for_now or not index.of([accelerator]) & index.declared:
        return ""
    if found.code is Why.TOO_LARGE and accelerator.is_resource(found.about):
        return "none has as many devices as it asks for"
    return f"{name} comes nearest, and {found.message}"


def _reaches_no_pool(pod: ScannedPod, facts: Facts) -> _Cause | None:
    if not (cause := _obstacle(pod.running, facts)):
        return None
    message = f"can't reach any pool: {cause}"
    if _obstacle(pod.admitted_anew, facts):
        return _drift(pod, message, facts) or _Cause(message, advice("Change the pod, or declare a pool that fits it."))
    if RECORD in pod.annotations:
        return _Cause(f"{message}. The pools have changed since accelgate patched it", ())
    verify = advice("Check that the webhook is called:", "accelgate", "verify", "-n", pod.namespace)
    message += ". It wasn't patched: the webhook was down, or its namespace has not opted in"
    return _Cause(message, opt_in(pod.namespace, facts, up_to="warn") + verify)  # warn patches such pods too


def _drift(pod: ScannedPod, message: str, facts: Facts) -> _Cause | None:
    if AFFINITY in _record(pod) and (drift := facts.policy.inventory.drift):
        return _Cause(f"{message}, and {drift[0].message}", advice("Declare it, or set steering: open."))
    return None


def _likely_cause(pod: ScannedPod, facts: Facts) -> _Cause | None:
    """For a pod that has waited long. A group that has never been seen would have grown by now."""
    if AFFINITY in _record(pod) and required_terms(pod.admitted_anew.view.spec) != required_terms(pod.spec):
        return _Cause("the affinity that accelgate gave it is out of date, as the pools have changed since", ())
    if drift := _drift(pod, "accelgate steered it to the declared pools", facts):
        return drift
    if not (nearest := _nearest(pod.running, facts)) or nearest[1].is_likely:
        return None
    cause, fix = _in_words(*nearest, pod, facts)
    return _Cause(cause + _quote(pod), advice(fix), False)


def _in_words(name: str, found: Fit, pod: ScannedPod, facts: Facts) -> tuple[str, str]:
    """The cause and the fix, from the place that comes nearest."""
    accelerator = pod.running.demand.accelerators[0]
    nodes = [it.node for it in facts.accelerator_nodes.values() if it.accelerator is accelerator]
    if found.code is Why.SELECTOR and found.about == NODEPOOL_LABEL:
        if (wanted := found.detail.partition("=")[2]) and wanted not in facts.nodepools:
            return f"it selects the NodePool {wanted}, which does not exist", "Correct the name."
    elif found.code is Why.SELECTOR:
        cause = f"it selects the label {found.detail}, which no known pool or node with its accelerator has"
        return cause, "Correct the selector, or put the label on the NodePool or node group."
    elif found.code is Why.UNCOUNTED and found.about == accelerator.resource:
        return (
            "its pools have only fractional GPUs, such as g6f, which the autoscaler counts as none",
            _TELL_THE_AUTOSCALER,
        )
    elif found.code is Why.UNCOUNTED:
        return f"{name}: {found.message}", _TELL_THE_AUTOSCALER
    elif found.code is Why.TOO_LARGE and accelerator.is_resource(found.about):
        return (
            "no pool has as many devices as it asks for, and autoscalers don't count time slices",
            _TELL_THE_AUTOSCALER,
        )
    elif found.code is Why.TOO_LARGE and (most := max((it.allocatable.get(found.about, 0) for it in nodes), default=0)):
        cause = f"asks for {found.detail}, and the largest node with its accelerator has"
        return f"{cause} {amount_in_words(found.about, most)}", "Ask for less, or allow a larger instance type."
    return f"{name} comes nearest, and {found.message}", "Change the pod, or that pool."


def _quote(pod: ScannedPod) -> str:
    said = pod.summary.trouble.scheduler_says
    return f". The scheduler says: {brief(said, 400)}" if said else ""


def _in_the_schedulers_words(pod: ScannedPod) -> Finding:
    fenced = ", and accelgate fenced it off accelerator nodes" if FENCE in _record(pod) else ""
    fix = advice(
        "Its events have the autoscaler's reason:", "kubectl", "describe", "-n", pod.namespace, f"pod/{pod.name}"
    )
    message = f"has no node{fenced}{_quote(pod) or '. The scheduler has not said why'}"
    return Finding.on_pod("pending-pod", pod, message, fix)
