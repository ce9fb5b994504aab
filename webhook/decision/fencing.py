"""Gives a stray the strongest fence that it can bear.

The firm fence is required node affinity, and the soft one is the same rule as a preference. A pod that can bear
neither gets only a warning. `fence.py` says what is in a fence, and `fence_strength.py` how strong it may be.
"""

from webhook.capacity.pools import is_restricted
from webhook.decision.demand import Demand
from webhook.decision.exemptions import ask_to_be_allowed
from webhook.decision.fence import allowing, fence_around
from webhook.decision.fence_strength import FenceChoice, Strength, choose_fence, soft_because
from webhook.decision.guard import Stray, only_accelerator_nodes_meet
from webhook.decision.neighbours import Neighbours, Unknown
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
_SERVICE_WAS_DOWN = Unknown("metadata.ownerReferences", "its service was down while a fenced pod waited for a node")
_NO_ROOM = Reason(
    Code.ANNOTATIONS_FULL, "metadata.annotations", f"have no room for a record, {_NOT_FENCED}", "Make them smaller."
)


def fence(
    pod: PodView, demand: Demand, stray: Stray, reasons: list[Reason], plan: Plan, policy: Policy, snapshot: Snapshot
) -> Judgement:
    """Return the judgement that keeps a stray off the nodes that it could reach, or that says why nothing does.

    `reasons` and `plan` are what the pod has got so far. That plan has only amounts and taints.
    """
    affinity = policy.derived(fence_around, stray.reachable)
    if pod.selection is not ANYWHERE:
        affinity = _allowing_needed_labels(pod, affinity, policy, snapshot)
    if not affinity.alternatives[0]:  # nothing tells those nodes from CPU nodes
        return _unfenced(None, reasons, plan)
    # A fence that isn't recorded could never be taken off.
    if not has_room(pod.annotations, len(affinity.signature) + _REST_OF_A_RECORD):
        return _unfenced(_NO_ROOM, reasons, plan)
    if tied := _topology_of_accelerator_nodes(pod, policy):
        return _unfenced(tied, reasons, plan)

    choice = choose_fence(pod, demand, affinity, policy, snapshot)
    if choice.strength is Strength.NONE:
        return _unfenced(choice.warning, reasons, plan)
    is_rescued = bool(snapshot.rescued) and dig(controller_of(pod.metadata), "uid") in snapshot.rescued
    if is_rescued:
        choice = soft_because(_SERVICE_WAS_DOWN)

    if choice.strength is Strength.FIRM:
        fenced = Plan(plan.amounts, plan.taints, required=[affinity], record=[(FENCE, affinity.signature)])
        return Judgement(Verdict.FENCED, reasons + _explanation("Fenced", choice, stray, policy), fenced)

    soft = _soft_affinity(pod, affinity, policy)
    if soft is None:
        return _unfenced(_no_preference_is_safe(choice.warning), reasons, plan)
    record = [(SOFT_FENCE, soft.signature)]
    if is_rescued:
        record.append((RESCUED, "true"))
    fenced = Plan(plan.amounts, plan.taints, soft_fence=_preferences(pod, soft, policy), record=record)
    return Judgement(Verdict.FENCED, reasons + _explanation("Softly fenced", choice, stray, policy), fenced)


def _unfenced(why: Reason | None, reasons: list[Reason], plan: Plan) -> Judgement:
    return Judgement(Verdict.UNTOUCHED, [*reasons, why] if why else reasons, plan)


def _explanation(what_was_done: str, choice: FenceChoice, stray: Stray, policy: Policy) -> list[Reason]:
    """Return any warning about the fence, and then why the pod is a stray."""
    fix = f"{what_was_done} off accelerator nodes; to run there, request a device or {ask_to_be_allowed(policy)}."
    reasons = [choice.warning] if choice.warning else []
    for reason in stray.reasons:
        reasons.append(reason.with_fix(fix))
    return reasons


def _allowing_needed_labels(pod: PodView, affinity: Affinity, policy: Policy, snapshot: Snapshot) -> Affinity:
    """Return the fence, changed to allow any marker label that the pod needs on a CPU node."""
    needed_labels = set()
    for need in pod.selection.requirements:
        needs_the_label = not need.accepts(None)
        if needs_the_label and not only_accelerator_nodes_meet(need, policy, snapshot):
            needed_labels.add(need.key)
    if not needed_labels:
        return affinity
    return allowing(needed_labels, affinity.alternatives[0], policy)


def _topology_of_accelerator_nodes(pod: PodView, policy: Policy) -> Reason | None:
    """Return a warning if the pod has a topologyKey that only accelerator nodes have.

    The scheduler refuses a node that lacks the topologyKey of a required pod affinity or spread.
    """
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
    if not policy.inventory.has_karpenter:
        return affinity
    # Before Karpenter gives up a preference it drops every required term but the last, which may be the wrong one.
    if len(pod.terms or ()) > 1:
        return None
    # It doesn't check a preference's keys, and a restricted one would make the whole NodeClaim invalid.
    allowed = [need for need in affinity.alternatives[0] if need.key == INSTANCE_TYPE or not is_restricted(need.key)]
    return Affinity.of(allowed) if allowed else None


def _no_preference_is_safe(why_soft: Reason | None) -> Reason:
    cause = f"its place on CPU nodes is in doubt, and under Karpenter a preference could strand it, {_NOT_FENCED}"
    fix = "It may keep an accelerator node up; give it at most one required term of node affinity."
    return Reason(Code.NO_SAFE_FENCE, why_soft.field if why_soft else "spec", cause, fix)


def _preferences(pod: PodView, fence: Affinity, policy: Policy) -> list[Json]:
    """Return the soft fence's terms, which go ahead of the pod's own preferences."""
    expressions = [need.expression() for need in fence.alternatives[0]]
    alone = {"weight": _HEAVIEST, "preference": {"matchExpressions": expressions}}
    if not policy.inventory.has_karpenter or not pod.preferences:
        return [alone]

    # Karpenter looks at one preference at a time, the heaviest first. So it is first offered both wishes together.
    heaviest = max(pod.preferences, key=lambda term: term.get("weight") or 0)
    own = heaviest.get("preference") or {}
    own_expressions = own.get("matchExpressions") or ()
    together = own | {"matchExpressions": [*own_expressions, *expressions]}
    return [{"weight": _HEAVIEST, "preference": together}, alone]
