"""Whether evicting a node's strays is safe and would free it, as far as the watched objects show."""

from collections import Counter
from collections.abc import Iterator, Mapping

from webhook.decision.record import SOFT_FENCE
from webhook.decision.result import FENCING_MODES, Code, Verdict
from webhook.kube.device_signs import device_sign
from webhook.kube.pods import REPLACING_KINDS
from webhook.kube.times import written
from webhook.monitor.move import Move, largest_first
from webhook.scaledown.cluster_autoscaler import SAFE_TO_EVICT, unsafe_local_volumes
from webhook.scaledown.karpenter import DO_NOT_DISRUPT, forbids_disruption
from webhook.scaledown.simulation import Homes
from webhook.scaledown.verdicts import GroupSizes, outlook_of
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import listed


def hindrances(state: ClusterState, returned: Mapping[Workload, object]) -> dict[str, str]:
    """For each accelerator node, the first thing that speaks against evicting from it. Empty if nothing does."""
    judge = _Judge(state, returned)
    fewest_first = sorted(state.accelerator_nodes.values(), key=lambda each: len(each.strays))
    return {each.name: judge.hindrance(each) for each in fewest_first}


class _Judge:
    def __init__(self, state: ClusterState, returned: Mapping[Workload, object]) -> None:
        self._state, self._returned = state, returned
        self._homes, self._sizes = Homes(state), GroupSizes(state)
        self._waiting = {pod.workload for pod in state.pending}

    def hindrance(self, each: AcceleratorNode) -> str:
        return next(self._of_the_node(each), "")

    def _of_the_node(self, each: AcceleratorNode) -> Iterator[str]:
        state, strays = self._state, each.strays
        if each.busy:
            yield "a device is in use"
        if each.is_prepaid:
            yield "it is reserved capacity, which is paid for whether it stays or goes"
        for pod in strays:
            yield from (f"{pod.workload}: {why}" for why in self._of_a_pod(pod, each))
        yield from _of_the_budgets(strays, state)
        emptied = outlook_of(each.without(strays), state)
        if not emptied.blockers:
            self._sizes.remove(each, emptied)
        if not strays:
            yield "it has no stray to evict"
        yield from (f"it would still be held: {blocker.rule}" for blocker in emptied.blockers)
        yield from (f"it might still be held: can't see {doubt}" for doubt in emptied.doubts)
        move = Move(each, self._homes, state)
        for pod in largest_first(strays):
            if why := move.objection_to(pod, pod.patched_replacement):
                yield f"{pod.workload}: {why}"

    def _of_a_pod(self, pod: Pod, each: AcceleratorNode) -> Iterator[str]:
        verdict, reasons, _ = pod.replacement.decision
        if verdict in (Verdict.EXEMPT, Verdict.UNKNOWN):
            yield f"it is exempt, or may be: {reasons[-1].cause}"
        if (mode := self._state.mode_of(pod.namespace)) not in FENCING_MODES:
            yield f"its namespace is in mode {mode or 'unknown'}, which fences no pod"
        if not pod.owner:
            yield "it has no controller to replace it"
        if pod.owner.get("kind") not in REPLACING_KINDS:
            yield f"a {pod.owner.get('kind')} may not replace it, or would lose its work"
        yield from _protections(pod, self._state.now)
        if verdict is Verdict.REJECTED:
            yield f"its replacement would be denied: {reasons[0].field}: {reasons[0].cause}"
        if any(reason.code is Code.NO_CPU_NODES for reason in reasons):
            yield "its replacement would have nowhere to run: no CPU node has room, and no pool can launch one"
        if pod.workload in self._returned:
            yield "it came back to an accelerator node after an eviction"
        if until := self._state.rescued.get(pod.workload):
            yield f"it was rescued when no CPU node could be had, and is left alone until {written(until)}"
        if pod.replacement.is_softly_fenced:
            yield f"its replacement would be only softly fenced: {pod.replacement.doubt}"
        if SOFT_FENCE in pod.record and not pod.replacement.is_firmly_fenced:
            yield "it is softly fenced, and its replacement would not be firmly fenced"
        if verdict.is_fenced and not pod.replacement.is_patched:  # unlike our memory, this outlasts a restart
            yield "it got here although it was fenced"
        if pod.could_return_to(each.node):
            yield "its replacement would not be kept off this node"
        if pod.workload in self._waiting:
            yield "another of its pods is waiting for a node"


def _protections(pod: Pod, now: float) -> Iterator[str]:
    """Either autoscaler's annotations count, whichever runs the node."""
    safe = pod.annotations.get(SAFE_TO_EVICT)
    if forbids_disruption(pod, now):
        yield f"it is annotated {DO_NOT_DISRUPT}"
    if safe in ("false", "on-completion"):
        yield f'it is annotated {SAFE_TO_EVICT}: "{safe}"'
    if sign := device_sign(pod.spec):
        yield f"it may use a device without requesting one, as it has {sign.what}"
    local = unsafe_local_volumes(pod) + [str(it.get("name")) for it in pod.volumes if "ephemeral" in it]
    if local and safe != "true":
        yield f"it would lose local data ({listed(local)})"


def _of_the_budgets(strays: list[Pod], state: ClusterState) -> Iterator[str]:
    if strays and not state.knows("PodDisruptionBudget"):
        yield "disruption budgets can't be read"
    needed = Counter[tuple[str, str]]()
    for pod in strays:
        if len(budgets := state.budgets_of(pod)) > 1:
            yield f"{pod.workload}: it has more than one PodDisruptionBudget"
        for budget in budgets:
            needed[pod.namespace, budget.name] += 1
            if needed[pod.namespace, budget.name] > budget.allowed:
                yield f"{pod.workload}: the PodDisruptionBudget {budget.name} allows too few disruptions"
