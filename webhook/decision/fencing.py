"""Gives a stray the strongest fence that it can bear: the firm one, the soft one, or only a warning."""

from webhook.capacity.pools import is_restricted
from webhook.decision.demand import Demand
from webhook.decision.exemptions import ask_to_be_allowed
from webhook.decision.fence import allowing, fence_around
from webhook.decision.guard import Stray, only_accelerator_nodes_meet
from webhook.decision.neighbours import Doubt, Neighbours
from webhook.decision.outlook import Strength, cpu_outlook, in_doubt
from webhook.decision.plan import Judgement, Plan
from webhook.decision.record import FENCE, RESCUED, SOFT_FENCE, Affinity, has_room
from webhook.decision.result import Code, Reason, Verdict
from webhook.decision.view import PodView
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of
from webhook.kube.selectors import ANYWHERE, INSTANCE_TYPE
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.text import brief

_REST_OF_A_RECORD = 1024  # bytes
_HEAVIEST = 100  # the most that a preference can weigh
_NOT_FENCED = "so the pod was not fenced off accelerator nodes"
_SERVICE_WAS_DOWN = Doubt("metadata.ownerReferences", "its service was down while a fenced pod waited for a node")


def fence(
    pod: PodView, demand: Demand, stray: Stray, reasons: list[Reason], plan: Plan, policy: Policy, snapshot: Snapshot
) -> Judgement:
    """Add to the reasons and the plan so far what keeps the pod off the nodes that it could reach."""

    def unfenced(why: Reason | None) -> Judgement:
        return Judgement(Verdict.UNTOUCHED, [*reasons, why] if why else reasons, plan)

    affinity = _affinity_for(pod, stray, policy, snapshot)
    if not affinity.alternatives[0]:
        return unfenced(None)
    if obstacle := _no_room_for_a_record(pod, affinity) or _device_topology(pod, policy):
        return unfenced(obstacle)

    outlook = cpu_outlook(pod, demand, affinity, policy, snapshot)
    if outlook.fence is Strength.NONE:
        return unfenced(outlook.warning)
    is_rescued = bool(snapshot.rescued) and dig(controller_of(pod.metadata), "uid") in snapshot.rescued
    if is_rescued:
        outlook = in_doubt(_SERVICE_WAS_DOWN)

    if outlook.fence is Strength.FIRM:
        fenced = Plan(plan.amounts, plan.taints, [affinity], record=[(FENCE, affinity.signature)])
    elif soft := _soft_affinity(pod, affinity, policy):
        record = [(SOFT_FENCE, soft.signature), *([(RESCUED, "true")] if is_rescued else [])]
        fenced = plan._replace(soft_fence=_preferences(pod, soft, policy), record=record)
    else:
        return unfenced(_no_preference_is_safe(outlook.warning))

    opening = "Fenced" if outlook.fence is Strength.FIRM else "Softly fenced"
    fix = f"{opening} off accelerator nodes; to run there, request a device or {ask_to_be_allowed(policy)}."
    warnings = [outlook.warning] if outlook.warning else []
    causes = [reason.with_fix(fix) for reason in stray.reasons]
    return Judgement(Verdict.FENCED, [*reasons, *warnings, *causes], fenced)


def _affinity_for(pod: PodView, stray: Stray, policy: Policy, snapshot: Snapshot) -> Affinity:
    """Return the fence, which must allow any marker label that the pod needs on a CPU node."""
    affinity = policy.derived(fence_around, stray.reachable)
    if pod.selection is ANYWHERE:
        return affinity
    needed_labels = {
        need.key
        for need in pod.selection.requirements
        if not need.accepts(None) and not only_accelerator_nodes_meet(need, policy, snapshot)
    }
    return allowing(needed_labels, affinity.alternatives[0], policy) if needed_labels else affinity


def _no_room_for_a_record(pod: PodView, affinity: Affinity) -> Reason | None:
    # A fence that isn't recorded could never be lifted.
    if not has_room(pod.annotations, len(affinity.signature) + _REST_OF_A_RECORD):
        cause = f"have no room for a record, {_NOT_FENCED}"
        return Reason(Code.ANNOTATIONS_FULL, "metadata.annotations", cause, "Make them smaller.")
    return None


def _device_topology(pod: PodView, policy: Policy) -> Reason | None:
    """The scheduler refuses a node that lacks the topologyKey of a required pod affinity or spread."""
    if "affinity" not in pod.spec and "topologySpreadConstraints" not in pod.spec:
        return None
    neighbours = Neighbours.of(pod.spec)
    for term in (*neighbours.affinity, *neighbours.spreads):
        key = str(term.get("topologyKey"))
        if policy.accelerators.of_label(key) and key not in policy.inventory.markers_on_cpu_nodes:
            cause = f"only accelerator nodes have the topologyKey {brief(key)}, so the pod was not kept off them"
            return Reason(Code.TIED_TO_A_POD, "spec", cause, "It may keep one up; see that it ends with its job.")
    return None


def _soft_affinity(pod: PodView, affinity: Affinity, policy: Policy) -> Affinity | None:
    """Return as much of the fence as is safe to prefer, or None if nothing is."""
    if not policy.inventory.karpenter:
        return affinity
    # Before Karpenter gives up a preference it drops every required term but the last, which may be the wrong one.
    if len(pod.terms or ()) > 1:
        return None
    # It doesn't check a preference's keys, and a restricted one would make the whole NodeClaim invalid.
    allowed = [need for need in affinity.alternatives[0] if need.key == INSTANCE_TYPE or not is_restricted(need.key)]
    return Affinity.of(allowed) if allowed else None


def _no_preference_is_safe(doubt: Reason | None) -> Reason:
    cause = f"its place on CPU nodes is in doubt, and under Karpenter a preference could strand it, {_NOT_FENCED}"
    fix = "It may keep an accelerator node up; give it at most one required term of node affinity."
    return Reason(Code.NO_SAFE_FENCE, doubt.field if doubt else "spec", cause, fix)


def _preferences(pod: PodView, fence: Affinity, policy: Policy) -> list[Json]:
    """Return the soft fence's terms, which go ahead of the pod's own preferences."""
    expressions = [need.expression() for need in fence.alternatives[0]]
    alone = {"weight": _HEAVIEST, "preference": {"matchExpressions": expressions}}
    if not (policy.inventory.karpenter and pod.preferences):
        return [alone]
    # Karpenter looks at one preference at a time, the heaviest first. So it is first offered both wishes together.
    heaviest = max(pod.preferences, key=lambda term: term.get("weight") or 0).get("preference") or {}
    together = heaviest | {"matchExpressions": [*(heaviest.get("matchExpressions") or ()), *expressions]}
    return [{"weight": _HEAVIEST, "preference": together}, alone]
