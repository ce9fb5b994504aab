"""Which pools an accelerated pod can use, and the tolerations and affinity that lead there."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.decision.affinity import Affinity
from webhook.decision.codes import Code
from webhook.decision.demand import Demand
from webhook.decision.record import AFFINITY, POOLS
from webhook.decision.result import Reason
from webhook.decision.steering import Steering, steering_to
from webhook.decision.view import PodView
from webhook.kube import dig
from webhook.kube.pods import claims_of, effective_amounts
from webhook.kube.selectors import ANYWHERE, PREFERRED, Requirement
from webhook.kube.taints import Taint
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.text import brief, listed


class Placement(NamedTuple):
    amounts: dict[str, float]
    usable: Shapes  # of pools that are open to the pod, that its selection leaves, and that can hold it
    conventional: Shapes  # likewise, of the conventional shapes
    confined: bool = False  # whether it will be able to run on the usable shapes only
    taints: Sequence[Taint] = ()
    affinity: Affinity | None = None
    preference: Requirement | None = None
    record: Sequence[tuple[str, str]] = ()
    warning: Reason | None = None


def place(pod: PodView, demand: Demand, policy: Policy) -> Placement:
    index, amounts = policy.index, effective_amounts(demand.asks)
    own, match = index.of(demand.accelerators), index.selected(pod.selection)
    holding = index.holding(amounts) if len(demand.accelerators) == 1 else 0
    conventional = own & index.conventional & match.possibly & holding
    if not (in_pools := own & index.in_pools):
        return Placement(amounts, 0, conventional, preference=_marker_preference(pod, demand))

    allowed = in_pools & ~policy.closed_to(pod.namespace)
    if not (selectable := allowed & match.possibly):
        return Placement(amounts, 0, conventional, warning=_none_selectable(pod, allowed))

    usable = selectable & holding
    steering = policy.derived(steering_to, usable or selectable, in_pools & ~(allowed & holding))
    if not usable:  # the figures may be wrong (time-slicing), so the pod still gets the tolerations
        return Placement(amounts, 0, conventional, taints=steering.taints, warning=_none_large_enough(amounts))

    if pod.selection is not ANYWHERE and any(pod.selection.implies(each.alternatives) for each in steering.choices):
        return Placement(amounts, usable, conventional, True, steering.taints)
    if not (usable & match.surely and (affinity := _safe_affinity(pod, steering))):
        return Placement(amounts, usable, conventional, False, steering.taints)
    record = [(POOLS, steering.names), *([(AFFINITY, affinity.signature)] if affinity.signature else [])]
    return Placement(amounts, usable, conventional, True, steering.taints, affinity, None, record)


def _safe_affinity(pod: PodView, steering: Steering) -> Affinity | None:
    # A claim that pods share may be allocated on some node already.
    if not pod.takes_affinity or any(kind == "ResourceClaim" for kind, _ in claims_of(pod.spec)):
        return None
    for affinity in steering.choices:
        if affinity.fits(pod.terms):
            return affinity
    return None


def _marker_preference(pod: PodView, demand: Demand) -> Requirement | None:
    """Only a preference, because a required label that the autoscaler doesn't know stops scale-from-zero."""
    markers = demand.accelerators[0].marker_labels if len(demand.accelerators) == 1 else ()
    # Karpenter gives up required terms before preferences, so it would never try the first of several alone.
    if not markers or not pod.takes_affinity or len(pod.terms or ()) > 1:
        return None
    for term in dig(pod.spec, "affinity", "nodeAffinity", PREFERRED) or ():
        if any(own.get("key") == markers[0] for own in dig(term, "preference", "matchExpressions") or ()):
            return None
    return Requirement(markers[0], "Exists")


def _none_selectable(pod: PodView, allowed: Shapes) -> Reason:
    if allowed:
        cause = "its choice of nodes rules out every declared pool"
        return Reason(Code.NO_POOL, "spec", cause, "Change it, or declare the pool that it means.")
    cause = f"no declared pool is open to namespace {brief(pod.namespace)}"
    return Reason(Code.NO_POOL, "spec", cause, "Add it to a pool's namespaces.")


def _none_large_enough(amounts: dict[str, float]) -> Reason:
    asked = listed(f"{amount:g} {resource}" for resource, amount in amounts.items()) or "its devices"
    return Reason(
        Code.NO_POOL, "spec", f"no declared pool can hold {asked}", "Ask for less, or declare a pool that can."
    )
