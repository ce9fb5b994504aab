"""Findings about pods that wait: accelerator pods, and pods that accelgate fenced."""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.capacity.accelerators import EFA, NEURON_CORE
from webhook.capacity.instances import find_instance
from webhook.capacity.pools import is_restricted
from webhook.decision.existing import Running
from webhook.decision.record import AFFINITY, FENCE, RECORD, parse_record
from webhook.decision.result import Code, Verdict
from webhook.kube import dig
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.pods import containers, effective_amounts
from webhook.kube.selectors import NODE_NAME, Selection, required_terms
from webhook.kube.snapshot import Node, Snapshot
from webhook.policy.model import Policy
from webhook.scan.facts import Facts
from webhook.scan.findings import Finding, Fix, advice, opt_in, recreate
from webhook.scan.workloads import ScannedPod
from webhook.text import brief, listed

_SIZES = {"cpu": (1, "CPUs"), "memory": (2**30, "GiB of memory")}

_KARPENTER_COUNTS = ("nvidia.com/gpu", "amd.com/gpu", "habana.ai/gaudi", "aws.amazon.com/neuron", NEURON_CORE, EFA)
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


def _nodes_for(pod: Running, facts: Facts) -> list[Node]:
    return [each.node for each in facts.accelerator_nodes.values() if each.accelerator in pod.demand.accelerators]


def _obstacle(pod: Running, facts: Facts) -> str:
    return obstacle(pod, _nodes_for(pod, facts), facts.policy)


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
    nodes = _nodes_for(pod.running, facts)
    if found := likely_obstacle(pod.running, nodes, facts.policy, facts.snapshot):
        return _Cause(found.cause + _quote(pod), advice(found.fix), False)
    if AFFINITY in _record(pod) and required_terms(pod.admitted_anew.view.spec) != required_terms(pod.spec):
        return _Cause("the affinity that accelgate gave it is out of date, as the pools have changed since", ())
    return _drift(pod, "accelgate steered it to the declared pools", facts) or _too_large(pod, nodes, facts)


def _too_large(pod: ScannedPod, nodes: list[Node], facts: Facts) -> _Cause | None:
    requests = dict(pod.summary.spec.requests)
    for resource, (unit, words) in _SIZES.items():
        largest = max((facts.nodes[node.name].allocatable.get(resource, 0) for node in nodes), default=0)
        if 0 < largest < requests.get(resource, 0):
            asked, offered = requests[resource] / unit, largest / unit
            message = f"asks for {asked:g} {words}, and the largest node with its accelerator has {offered:.4g}"
            return _Cause(message + _quote(pod), advice("Ask for less, or allow a larger instance type."), False)
    return None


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


def obstacle(pod: Running, nodes: list[Node], policy: Policy) -> str:
    """Empty if a pool or one of its accelerator's nodes will do, even one that is full or at zero nodes."""
    index, accelerator, tolerations = policy.index, pod.demand.accelerators[0], pod.view.tolerations
    amounts = effective_amounts(pod.demand.asks)
    selection = Selection.of(pod.view.spec, required_terms(pod.view.spec))  # with our own affinity

    shapes = policy.expected_shapes(accelerator) & index.selected(selection).possibly
    nodes = [node for node in nodes if selection.admits(node.name, node.labels)]
    if not shapes and not nodes:
        return f"its node selection rules out every {accelerator.name} pool"
    shapes &= index.holding(amounts)
    nodes = [it for it in nodes if all((it.devices.get(name) or amount) >= amount for name, amount in amounts.items())]
    if not shapes and not nodes:
        return "none has as many devices as it asks for"

    # The nodes that exist say more about the taints than the convention does.
    taint_sets = [*(node.lasting_taints for node in nodes), *(pool.all_taints for pool in index.pools_in(shapes))]
    if taint_sets:
        stopping = min(map(tolerations.stopped_by, taint_sets), key=lambda taints: (len(taints), str(taints)))
    else:
        stopping = [usual for usual in accelerator.taints[:1] if not tolerations.tolerate_some_value(usual.key)]
    return f"it doesn't tolerate {', '.join(map(str, stopping))}" if stopping else ""


class Obstacle(NamedTuple):
    cause: str
    fix: str


def likely_obstacle(pod: Running, nodes: list[Node], policy: Policy, snapshot: Snapshot) -> Obstacle | None:
    """For a pod that has waited long. A group at zero nodes could disprove these, but would have grown by now."""
    return _unknown_label(pod, nodes, policy, snapshot) or _uncounted_at_zero(pod, policy)


def _unknown_label(pod: Running, nodes: list[Node], policy: Policy, snapshot: Snapshot) -> Obstacle | None:
    nodepools, (selector, terms) = snapshot.all("NodePool").values(), pod.view.selection
    known = {key for node in nodes for key in node.labels}
    known.update(key for pool in policy.pools for key in (*pool.labels, *pool.shared_labels))
    known.update(key for each in nodepools for key in (*each.labels, *(need.key for need in each.requirements)))
    for need in (*selector, *(terms[0] if len(terms) == 1 else ())):
        if need.accepts(None) or need.key == NODE_NAME or is_restricted(need.key):
            continue
        if need.key == NODEPOOL_LABEL and nodepools and not any(need.accepts(each.name) for each in nodepools):
            return Obstacle(f"it selects the NodePool {listed(need.values)}, which does not exist", "Correct the name.")
        if need.key not in known:
            cause = f"it selects the label {brief(need.key)}, which no known pool or node with its accelerator has"
            return Obstacle(cause, "Correct the selector, or put the label on the NodePool or node group.")
    return None


def _uncounted_at_zero(pod: Running, policy: Policy) -> Obstacle | None:
    """Requests that a running node meets, but that the autoscaler doesn't know an instance type to meet."""
    selection, index = Selection.of(pod.view.spec, required_terms(pod.view.spec)), policy.index
    shapes = index.members(index.of(pod.demand.accelerators) & index.in_pools & index.selected(selection).possibly)
    rows = [find_instance(shape.instance_type) for shape in shapes]
    if rows and all(row and row.devices == 0 for row in rows):
        cause = "its pools have only fractional GPUs, such as g6f, which the autoscaler counts as none"
        return Obstacle(cause, _TELL_THE_AUTOSCALER)
    if not policy.inventory.karpenter:
        return None
    amounts = effective_amounts(pod.demand.asks)
    names = [*amounts, *(name for each in containers(pod.view.spec) for name in each.amounts("limits"))]
    if unknown := [
        name for name in names if name.startswith("hugepages-") or (name in amounts and name not in _KARPENTER_COUNTS)
    ]:
        return Obstacle(f"Karpenter launches no node for {listed(unknown)}, which it can't count", _TELL_THE_AUTOSCALER)
    asked = amounts.get(pod.demand.accelerators[0].resource, 0)
    if rows and all(row and row.devices and row.devices < asked for row in rows):
        cause = "it asks for more devices than its pools' types have, and Karpenter doesn't count time slices"
        return Obstacle(cause, _TELL_THE_AUTOSCALER)
    return None
