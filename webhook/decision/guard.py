"""Strays: pods that request no accelerator but are aimed at accelerator nodes, or could drift there."""

from typing import NamedTuple

from webhook import limits
from webhook.decision.affinity import Affinity
from webhook.decision.aim import added_for_zero, aimed_selection, aimed_tolerations, only_accelerator_nodes_meet
from webhook.decision.codes import Code
from webhook.decision.demand import Demand
from webhook.decision.exemptions import ask_to_be_allowed
from webhook.decision.fence import allowing, fence_around, has_somewhere_to_go
from webhook.decision.plan import Judgement, Plan
from webhook.decision.reach import reach_of
from webhook.decision.record import FENCE, has_room
from webhook.decision.result import Reason, Verdict
from webhook.decision.view import PodView
from webhook.kube.selectors import ANYWHERE, TERMS_FIELD
from webhook.kube.snapshot import Snapshot
from webhook.kube.taints import Tolerations, tolerations_of
from webhook.policy.accelerators import EFA
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.text import brief, listed

_REST_OF_A_RECORD = 1024  # bytes
_NO_CPU_NODES = "no known CPU pool or node can take the pod"
_NOT_FENCED = Reason(
    Code.NO_CPU_NODES,
    "spec",
    f"{_NO_CPU_NODES}, so it was not fenced",
    "It may keep an accelerator node up; add CPU nodes that fit it.",
)
_MAY_STAY_PENDING = Reason(
    Code.NO_CPU_NODES,
    "spec",
    _NO_CPU_NODES,
    "It stays Pending unless a CPU group scales up; check its selector and tolerations.",
)


class Stray(NamedTuple):
    reasons: list[Reason]
    aimed: bool
    reachable: Shapes  # none where a fence can't work: it would leave the pod nowhere to go

    def must_reject(self, policy: Policy) -> bool:
        guard = policy.settings.guard
        if self.aimed:
            return guard.aimed == "reject" or not self.reachable
        # Otherwise one new untainted NodePool would have every plain pod in the cluster denied.
        return guard.drifting == "reject" and bool(self.reachable & ~policy.index.discovered)

    def denials(self, pod: PodView, policy: Policy) -> list[Reason]:
        first = "select other nodes" if self.reasons[0].code is Code.UNTAINTED_POOL else "remove this"
        fix = f"The pod requests no accelerator: {first}, request one, or {ask_to_be_allowed(policy)}."
        if any(reason.field.startswith(("spec.nodeSelector", "spec.tolerations[")) for reason in self.reasons):
            # The API server merges these into a pod before any webhook sees it.
            runtime = f"RuntimeClass {brief(name)} or " if (name := pod.spec.get("runtimeClassName")) else ""
            fix += f" If you didn't write it, see {runtime}the namespace's defaults."
        return [reason._replace(fix=fix) for reason in self.reasons]


def find_stray(pod: PodView, demand: Demand, plan: Plan, policy: Policy, snapshot: Snapshot) -> Stray | None:
    reach = reach_of(pod, policy, snapshot)
    by_selection = aimed_selection(pod, policy, snapshot)
    by_toleration = aimed_tolerations(pod, demand, reach.at_most, policy)
    if by_selection:
        return Stray(by_selection + by_toleration, aimed=True, reachable=0)
    reachable = reach.possibly & policy.index.tolerated(_tolerations_after(plan, pod))
    if by_toleration:
        # A toleration that opens no pool leaves nothing to fence, and is harmless unless the policy rejects it.
        harmless = policy.settings.guard.aimed == "fence" and not reachable
        return None if harmless else Stray(by_toleration, True, reachable)
    return Stray([_why_it_drifts(pod, demand, reachable, policy)], False, reachable) if reachable else None


def _tolerations_after(plan: Plan, pod: PodView) -> Tolerations:
    if not plan.taints:
        return pod.tolerations
    return Tolerations([*(pod.spec.get("tolerations") or ()), *tolerations_of(plan.taints)])


def unjudged_pin(pod: PodView, snapshot: Snapshot) -> list[Reason]:
    if not (name := pod.spec.get("nodeName")) or snapshot.node(name):
        return []
    return [Reason(Code.UNKNOWN_NODE, "spec.nodeName", f"node {brief(name)} is not known, so the pin was not judged")]


def _why_it_drifts(pod: PodView, demand: Demand, reachable: Shapes, policy: Policy) -> Reason:
    for position, toleration in enumerate(pod.spec.get("tolerations") or ()):
        key = toleration.get("key")
        if not key and toleration.get("effect") in (None, "", "NoSchedule"):
            return Reason(Code.TOLERATES_EVERYTHING, f"spec.tolerations[{position}]", "tolerates every taint")
        if key in policy.accelerators.by_taint_key:
            field = f"spec.tolerations[{position}]"
            if added_for_zero(toleration, demand):
                return Reason(Code.ZERO_REQUEST, field, f"was added by the API server for {key}: 0")
            return Reason(Code.TOLERATES_ACCELERATOR, field, f"tolerates the accelerator taint {key}")
    return policy.derived(_no_taint_stops_it, reachable)


def _no_taint_stops_it(policy: Policy, shapes: Shapes) -> Reason:
    names = listed((pool.name for pool in policy.index.pools_in(shapes)), 2)
    return Reason(Code.UNTAINTED_POOL, "spec.tolerations", f"no taint keeps the pod off pool {names}")


def fence(
    pod: PodView, demand: Demand, stray: Stray, reasons: list[Reason], plan: Plan, policy: Policy, snapshot: Snapshot
) -> Judgement:
    """Add to the reasons and the plan so far what keeps the pod off the nodes that it could reach."""
    affinity = policy.derived(fence_around, stray.reachable)
    if pod.selection is not ANYWHERE and (labels := _labels_needed_on_cpu_nodes(pod, policy, snapshot)):
        affinity = Affinity.of(list(allowing(labels, affinity.alternatives[0], policy)))
    if not affinity.alternatives[0]:
        return Judgement(Verdict.UNTOUCHED, reasons, plan)
    if hindrance := _hindrance(pod, affinity):
        return Judgement(Verdict.UNTOUCHED, [*reasons, hindrance], plan)
    index = policy.index
    if (
        policy.inventory.seen
        and stray.reachable & index.in_pools
        and not has_somewhere_to_go(pod, _devices(demand, policy), affinity, policy)
    ):
        # A declared pool is the operator's word, and a CPU group at zero nodes can't be seen.
        if not stray.reachable & index.declared:
            return Judgement(Verdict.UNTOUCHED, [*reasons, _NOT_FENCED], plan)
        reasons = [*reasons, _MAY_STAY_PENDING]
    fix = f"Fenced off accelerator nodes; to run there, request a device or {ask_to_be_allowed(policy)}."
    reasons = reasons + [Reason(code, field, cause, fix) for code, field, cause, _ in stray.reasons]
    return Judgement(
        Verdict.FENCED, reasons, Plan(plan.amounts, plan.taints, [affinity], None, [(FENCE, affinity.signature)])
    )


def _devices(demand: Demand, policy: Policy) -> set[str]:
    """The extended resources that a CPU node must offer. The VPC CNI's own come with any node."""
    names = [*demand.named, *(count.resource for count in demand.counts)]
    return {
        name
        for name in names
        if name == EFA or not (name.startswith("vpc.amazonaws.com/") or policy.accelerators.of_resource(name))
    }


def _labels_needed_on_cpu_nodes(pod: PodView, policy: Policy, snapshot: Snapshot) -> set[str]:
    return {
        need.key
        for need in pod.selection.requirements
        if not need.accepts(None) and not only_accelerator_nodes_meet(need, policy, snapshot)
    }


def _hindrance(pod: PodView, affinity: Affinity) -> Reason | None:
    effect = "so the pod was not fenced off accelerator nodes"
    if not affinity.fits(pod.terms):
        cause = f"has more than {limits.AFFINITY_TERMS} terms, {effect}"
        return Reason(Code.TOO_MANY_TERMS, TERMS_FIELD, cause, "Use fewer terms.")
    # A fence that isn't recorded could never be lifted.
    if not has_room(pod.annotations, len(affinity.signature) + _REST_OF_A_RECORD):
        cause = f"have no room for a record, {effect}"
        return Reason(Code.ANNOTATIONS_FULL, "metadata.annotations", cause, "Make them smaller.")
    return None
