"""Decides what happens to a pod.

`decide` reads the pod, judges it, and turns the judgement's plan into a JSON Patch. Judging tries the verdicts in a
fixed order, and the first that applies wins. A pod that requests an accelerator is helped to reach one. Any other pod
is left alone, unless it is a stray: one that is aimed at accelerator nodes, or could drift there.
"""

from webhook.decision import guard
from webhook.decision.accelerate import accelerate, tolerating_any_accelerator
from webhook.decision.amounts import refuse_forbidden_counts
from webhook.decision.demand import Demand, read_demand
from webhook.decision.efa import plan_for_efa_alone
from webhook.decision.exemptions import (
    ALLOW,
    exemption_for,
    might_be_exempt,
    out_of_scope,
    placed_by_kueue,
    reason_to_stay,
    why_not_allowed,
)
from webhook.decision.fencing import fence
from webhook.decision.plan import Judgement, Plan, patch_for
from webhook.decision.redirect import aims_of, redirect
from webhook.decision.result import ENFORCE, Decision, Reason, UnmetRequest, Verdict
from webhook.decision.view import PodView, view_of
from webhook.kube import Json
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy

_ADD_NOTHING = Plan()


def decide(
    pod: Json,
    namespace: str,
    requester: str | None,
    policy: Policy,
    snapshot: Snapshot,
    *,
    mode: str = ENFORCE,
    now: float = 0,
) -> Decision:
    """Return the verdict for a new pod, its reasons and its patch. The pod itself is not changed.

    Every mode but `redirect` gets the decision of `enforce`, and the caller chooses whether to act on it.
    `now` is the time, as `time.time()` gives it. Without it, no exemption has ended.
    """
    view = view_of(pod, namespace, requester, mode, now)
    verdict, reasons, plan = judge(view, policy, snapshot)
    patch = patch_for(pod, view, plan) if plan else []
    return Decision(verdict, reasons, patch)


def judge(pod: PodView, policy: Policy, snapshot: Snapshot) -> Judgement:
    """Return the verdict for a pod, its reasons, and the plan of what to change."""
    if reason := out_of_scope(pod, policy):
        return Judgement(Verdict.EXEMPT, [reason])

    try:
        demand = read_demand(pod, policy, snapshot)
        if demand.counts or demand.efa_auto:
            refuse_forbidden_counts(pod, demand, policy)
        if demand.accelerators:
            return accelerate(pod, demand, policy, snapshot)
        return _judge_without_accelerator(pod, demand, policy, snapshot)
    except UnmetRequest as unmet:
        # Denying a DaemonSet's pod would leave every node without it.
        verdict = Verdict.EXEMPT if pod.from_daemonset else Verdict.REJECTED
        return Judgement(verdict, [unmet.reason])


def _judge_without_accelerator(pod: PodView, demand: Demand, policy: Policy, snapshot: Snapshot) -> Judgement:
    """Judge a pod that isn't known to request an accelerator."""
    exemption = exemption_for(pod, policy)
    is_left_alone = exemption is not None or bool(demand.unresolved)

    reasons = list(demand.reasons)
    plan = _ADD_NOTHING
    # EFA that is asked for by annotation comes from nobody else, so even a pod that we leave alone gets it.
    if demand.counts or (demand.wants_efa and not is_left_alone):
        reasons, plan = plan_for_efa_alone(pod, demand)
    if demand.awaits_claim and not pod.from_daemonset:
        plan = tolerating_any_accelerator(pod, plan, policy)

    if exemption:
        return Judgement(Verdict.EXEMPT, [*reasons, exemption], plan)
    if demand.unresolved:
        return Judgement(Verdict.UNKNOWN, [*reasons, *demand.unresolved], plan)

    stray = guard.find_stray(pod, demand, plan, policy, snapshot)
    if stray is None:
        return Judgement(Verdict.UNTOUCHED, reasons + guard.unjudged_pin(pod, snapshot), plan)
    return _judge_stray(pod, demand, stray, reasons, plan, policy, snapshot)


def _judge_stray(
    pod: PodView,
    demand: Demand,
    stray: guard.Stray,
    reasons: list[Reason],
    plan: Plan,
    policy: Policy,
    snapshot: Snapshot,
) -> Judgement:
    """Leave a stray alone, redirect it, deny it or fence it. `reasons` and `plan` are what the pod has got so far."""
    not_allowed = why_not_allowed(pod) if ALLOW in pod.annotations else None
    allow_warnings = [not_allowed] if not_allowed else []
    reasons = reasons + allow_warnings

    aims = aims_of(pod, stray, policy, snapshot) if pod.redirects else []
    is_denied = _is_denied(pod, stray, policy)

    # A pod with aims gets these two checks in `redirect`.
    if not aims:
        if by_kueue := placed_by_kueue(pod, stray.aimed, policy):
            return Judgement(Verdict.EXEMPT, [*reasons, by_kueue], plan)
        # A pod that may need accelerator nodes is denied only if its author aimed it there.
        if not (is_denied and stray.aimed):
            why_it_stays = reason_to_stay(pod, "so it was not fenced")
            if why_it_stays:
                return Judgement(Verdict.UNTOUCHED, [*reasons, why_it_stays], plan)

    if pod.requester is None:
        unknown_requester = might_be_exempt(pod, policy)
        if unknown_requester:
            return Judgement(Verdict.UNKNOWN, [unknown_requester])

    if aims:
        return redirect(pod, demand, aims, reasons, plan, policy, snapshot)
    if is_denied:
        first, *others = stray.denials(pod, policy)
        return Judgement(Verdict.REJECTED, [first, *allow_warnings, *others])
    return fence(pod, demand, stray, reasons, plan, policy, snapshot)


def _is_denied(pod: PodView, stray: guard.Stray, policy: Policy) -> bool:
    if pod.redirects:
        return False
    if pod.is_too_long and not stray.aimed:  # what wasn't read may keep it off accelerator nodes
        return False
    return stray.must_reject(policy)
