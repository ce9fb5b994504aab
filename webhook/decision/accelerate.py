"""What an accelerated pod gets: limits, tolerations and node affinity."""

from webhook.decision.affinity import Affinity
from webhook.decision.codes import Code
from webhook.decision.demand import Demand
from webhook.decision.device_model import model_affinity
from webhook.decision.efa import efa_share, hugepages, unsized
from webhook.decision.opening import opening_for
from webhook.decision.placement import Placement, place
from webhook.decision.plan import Amount, Judgement, Plan
from webhook.decision.record import MODEL, MODEL_AFFINITY
from webhook.decision.resources import amounts_to_add, unequal_amounts, with_counts
from webhook.decision.result import Reason, Verdict
from webhook.decision.ties import accelerated_follower
from webhook.decision.view import PodView
from webhook.kube.pods import Ask
from webhook.kube.selectors import Selection
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA, EFA_TAINT_KEYS
from webhook.policy.model import Policy
from webhook.text import listed

_EFA_TAINTS = [Taint(key, None) for key in EFA_TAINT_KEYS]


def accelerate(pod: PodView, demand: Demand, policy: Policy) -> Judgement:
    """Each optional step gives its result, or the reason why it can't, or None where it doesn't apply."""
    reasons = [*demand.reasons, *unequal_amounts(demand)]
    demand = with_counts(pod, demand)
    required, record = [], []

    model = model_affinity(pod, demand, policy)
    if isinstance(model, Affinity):
        terms = model.added_to(pod.terms)
        pod = pod._replace(terms=terms, selection=Selection.of(pod.spec, terms))
        required.append(model)
        record += [(MODEL, listed(demand.models)), (MODEL_AFFINITY, model.signature)]

    placement = place(pod, demand, policy)
    efa = efa_share(pod, demand, placement, policy)
    if isinstance(efa, Ask):
        demand = demand.granting(efa)
        placement = place(pod, demand, policy)

    pages = hugepages(pod, demand, placement, policy)
    reasons += [
        each
        for each in (model, efa, pages, placement.warning, accelerated_follower(pod, policy))
        if isinstance(each, Reason)
    ]
    amounts: list[Amount] = amounts_to_add(demand) + (pages if isinstance(pages, list) else [])
    if placement.affinity:
        required.append(placement.affinity)
    plan = Plan(amounts, _taints(demand, placement), required, placement.preference, [*record, *placement.record])
    return Judgement(Verdict.ACCELERATED, reasons, plan)


def _taints(demand: Demand, placement: Placement) -> list[Taint]:
    usual = [taint for accelerator in demand.accelerators for taint in accelerator.taints]
    efa = _EFA_TAINTS if EFA in placement.amounts else []
    return list(dict.fromkeys([*usual, *efa, *placement.taints]))


def with_every_way_open(pod: PodView, plan: Plan, policy: Policy) -> Plan:
    """For a pod whose claim doesn't exist yet: Helm creates it after the workload. The claim will pick its node."""
    accelerators, index = [each for each in policy.accelerators.all if each.device_classes], policy.index
    shapes = index.of(accelerators) & index.in_pools & index.selected(pod.selection).possibly
    shapes &= ~(policy.closed_to(pod.namespace) | index.reserved_against(pod.tolerations))
    opening = policy.derived(opening_for, shapes, 0)
    of_pools = [taint for taint in opening.taints if taint not in opening.shared_taints]
    usual = [taint for each in accelerators for taint in each.taints]
    return plan._replace(taints=list(dict.fromkeys([*plan.taints, *usual, *of_pools])))


def efa_alone(pod: PodView, demand: Demand) -> tuple[list[Reason], Plan]:
    """EFA without an accelerator gets its limit and its own taints, and no way onto accelerator nodes."""
    if not (demand.asks_for(EFA) or demand.counts):
        raise unsized("it requests no accelerator")
    requested = Reason(Code.EFA, "spec.containers", "requests EFA, which is no accelerator")
    reasons = [*demand.reasons, *unequal_amounts(demand), requested]
    return reasons, Plan(amounts_to_add(with_counts(pod, demand)), _EFA_TAINTS)
