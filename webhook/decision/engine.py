"""The decision table."""

from webhook.decision import guard
from webhook.decision.accelerate import accelerate, efa_alone, tolerating_any_accelerator
from webhook.decision.demand import read_demand, refuse_forbidden_counts
from webhook.decision.exemptions import (
    ALLOW,
    belongs_on_the_node,
    might_be_exempt,
    out_of_scope,
    placed_by_kueue,
    reason_to_stay,
    why_not_allowed,
)
from webhook.decision.fencing import fence
from webhook.decision.plan import Judgement, Plan, patch_for
from webhook.decision.redirect import aims_of, redirect
from webhook.decision.result import ENFORCE, Decision, UnmetRequest, Verdict
from webhook.decision.view import PodView, view_of
from webhook.kube import Json
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy

_NOTHING = Plan()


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
    """What `redirect` does with this pod, or in any other mode what `enforce` does. The pod is not changed.

    `now` is the time, as `time.time()` gives it. Without it, no exemption has ended.
    """
    view = view_of(pod, namespace, requester, mode, now)
    verdict, reasons, plan = judge(view, policy, snapshot)
    return Decision(verdict, reasons, patch_for(pod, view, plan) if plan else [])


def judge(pod: PodView, policy: Policy, snapshot: Snapshot) -> Judgement:
    try:
        return _first_row_that_fits(pod, policy, snapshot)
    except UnmetRequest as unmet:
        # Denying a DaemonSet's pod would leave every node without it.
        return Judgement(Verdict.EXEMPT if pod.from_daemonset else Verdict.REJECTED, [unmet.reason])


def _first_row_that_fits(pod: PodView, policy: Policy, snapshot: Snapshot) -> Judgement:
    if reason := out_of_scope(pod, policy):
        return Judgement(Verdict.EXEMPT, [reason])

    demand = read_demand(pod, policy, snapshot)
    if demand.counts or demand.efa_auto:
        refuse_forbidden_counts(pod, demand, policy)
    if demand.accelerators:
        return accelerate(pod, demand, policy, snapshot)

    exemption = belongs_on_the_node(pod, policy)
    reasons, plan = list(demand.reasons), _NOTHING
    # EFA that is asked for by annotation comes from nobody else, so even a pod that we leave alone gets it.
    if demand.counts or (demand.wants_efa and not (exemption or demand.unresolved)):
        reasons, plan = efa_alone(pod, demand)

    if demand.awaits_claim and not pod.from_daemonset:
        plan = tolerating_any_accelerator(pod, plan, policy)

    if exemption:
        return Judgement(Verdict.EXEMPT, [*reasons, exemption], plan)

    if demand.unresolved:
        return Judgement(Verdict.UNKNOWN, [*reasons, *demand.unresolved], plan)

    stray = guard.find_stray(pod, demand, plan, policy, snapshot)
    if stray is None:
        return Judgement(Verdict.UNTOUCHED, reasons + guard.unjudged_pin(pod, snapshot), plan)

    lapsed = [why] if ALLOW in pod.annotations and (why := why_not_allowed(pod)) else []
    reasons += lapsed
    aims = aims_of(pod, stray, policy, snapshot) if pod.redirects else None

    if not aims and (by_kueue := placed_by_kueue(pod, stray.aimed, policy)):
        return Judgement(Verdict.EXEMPT, [*reasons, by_kueue], plan)

    # A pod that may need those nodes is denied only if its author aimed it there.
    is_denied = not pod.redirects and stray.must_reject(policy) and (stray.aimed or not pod.is_too_long)
    if not (aims or (is_denied and stray.aimed)) and (why_it_stays := reason_to_stay(pod, "so it was not fenced")):
        return Judgement(Verdict.UNTOUCHED, [*reasons, why_it_stays], plan)

    if pod.requester is None and (doubt := might_be_exempt(pod, policy)):
        return Judgement(Verdict.UNKNOWN, [doubt])

    if aims:
        return redirect(pod, demand, aims, reasons, plan, policy, snapshot)

    if is_denied:
        first, *others = stray.denials(pod, policy)
        return Judgement(Verdict.REJECTED, [first, *lapsed, *others])

    return fence(pod, demand, stray, reasons, plan, policy, snapshot)
