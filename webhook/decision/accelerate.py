"""What an accelerated pod gets: limits, tolerations and node affinity."""

from webhook.decision.demand import Demand
from webhook.decision.draft import Draft
from webhook.decision.efa import add_hugepages, size_efa, unsized
from webhook.decision.models import require_model
from webhook.decision.placement import Placement, place, takes_affinity
from webhook.decision.record import AFFINITY, POOLS
from webhook.decision.resources import apply_counts, fill_limits
from webhook.decision.steering import Steering
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA, EFA_TAINT_KEYS
from webhook.policy.model import Policy
from webhook.text import brief, listed

_EFA_TAINTS = [Taint(key, None) for key in EFA_TAINT_KEYS]


def accelerate(pod: Draft, demand: Demand, policy: Policy) -> None:
    fill_limits(pod, demand)
    apply_counts(pod, demand)
    if demand.models:
        require_model(pod, demand, policy)
    placement = place(pod, demand, policy)
    if size_efa(pod, demand, placement, policy):
        placement = place(pod, demand, policy)
    add_hugepages(pod, demand, placement, policy)

    for accelerator in demand.accelerators:
        pod.tolerate(accelerator.taints)
    if EFA in placement.amounts:
        pod.tolerate(_EFA_TAINTS)
    if placement.steering:
        _tolerate_pools(pod, placement.steering)

    if placement.steering and placement.route:
        pod.require(placement.route.expressions)
        pod.record(POOLS, placement.steering.names)
        if placement.route.signature:
            pod.record(AFFINITY, placement.route.signature)
    elif not placement.declared:
        _prefer_marker(pod, demand)
    elif not placement.usable:
        _warn_of_no_pool(pod, placement, policy)


def give_efa_alone(pod: Draft, demand: Demand) -> None:
    """EFA without an accelerator gets its limit and its own taints, and no way onto accelerator nodes."""
    if any(ask.resource == EFA and ask.amount > 0 for ask in demand.asks) or EFA in demand.counts:
        fill_limits(pod, demand)
        apply_counts(pod, demand)
        pod.tolerate(_EFA_TAINTS)
        pod.note("efa", "spec.containers", "requests EFA, which is no accelerator")
    elif demand.efa_auto:
        raise unsized("it requests no accelerator")


def _tolerate_pools(pod: Draft, steering: Steering) -> None:
    pod.tolerate(steering.accelerator_taints)
    if pod.tolerations.mention(steering.other_keys):
        pod.tolerate(steering.other_taints)
    else:
        pod.append_tolerations(steering.other_tolerations)


def _prefer_marker(pod: Draft, demand: Demand) -> None:
    """Only a preference, because a required label that the autoscaler doesn't know stops scale-from-zero."""
    markers = demand.accelerators[0].marker_labels if len(demand.accelerators) == 1 else []
    # Karpenter gives up required terms before preferences, so it would never try the first of several alone.
    if markers and takes_affinity(pod) and len(pod.terms or ()) <= 1:
        pod.prefer({"key": markers[0], "operator": "Exists"})


def _warn_of_no_pool(pod: Draft, placement: Placement, policy: Policy) -> None:
    if placement.selectable:
        asked = listed(f"{amount:g} {resource}" for resource, amount in placement.amounts.items())
        cause, fix = f"no declared pool can hold {asked or 'its devices'}", "Ask for less, or declare a pool that can."
    elif placement.declared & policy.open_to(pod.namespace):
        cause, fix = (
            "its choice of nodes rules out every declared pool",
            "Change it, or declare the pool that it means.",
        )
    else:
        cause, fix = f"no declared pool is open to namespace {brief(pod.namespace)}", "Add it to a pool's namespaces."
    pod.note("no-pool", "spec", cause, fix)
