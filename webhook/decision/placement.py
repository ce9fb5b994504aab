"""Which pools an accelerated pod can use, and the tolerations and affinity that lead there."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.decision.affinity import Affinity
from webhook.decision.codes import Code
from webhook.decision.demand import Demand
from webhook.decision.exclusion import excluding
from webhook.decision.opening import Opening, opening_for
from webhook.decision.record import AFFINITY, OPENED, POOLS
from webhook.decision.result import Reason
from webhook.decision.steering import steering_to
from webhook.decision.view import PodView
from webhook.kube import dig
from webhook.kube.pods import claims_of, effective_amounts
from webhook.kube.selectors import ANYWHERE, PREFERRED, Requirement
from webhook.kube.taints import Taint
from webhook.policy.index import Match, Shapes
from webhook.policy.model import Policy
from webhook.text import brief, listed


class Placement(NamedTuple):
    amounts: dict[str, float]
    usable: Shapes  # of pools that are open to the pod, that its selection leaves, and that can hold it
    conventional: Shapes  # likewise, of the conventional shapes
    confined: bool = False  # whether, of the known shapes, it will be able to run on the usable ones only
    taints: Sequence[Taint] = ()
    affinity: Affinity | None = None
    preference: Requirement | None = None
    record: Sequence[tuple[str, str]] = ()
    warning: Reason | None = None


class _Candidates(NamedTuple):
    amounts: dict[str, float]
    own: Shapes  # of the pod's accelerator
    match: Match
    holding: Shapes
    closed: Shapes  # to its namespace
    reserved: Shapes  # by a taint that its author doesn't tolerate
    conventional: Shapes


def place(pod: PodView, demand: Demand, policy: Policy) -> Placement:
    index, amounts = policy.index, effective_amounts(demand.asks)
    own, match = index.of(demand.accelerators), index.selected(pod.selection)
    holding = index.holding(amounts) if len(demand.accelerators) == 1 else 0
    closed, reserved = policy.closed_to(pod.namespace), index.reserved_against(pod.authors_tolerations)
    conventional = own & index.conventional & match.possibly & holding
    candidates = _Candidates(amounts, own, match, holding, own & closed, own & reserved, conventional)
    if policy.steering == "declared" and own & index.declared:
        return _to_declared_pools(pod, candidates, policy)
    return _off_wrong_pools(pod, demand, candidates, policy)


def _off_wrong_pools(pod: PodView, demand: Demand, candidates: _Candidates, policy: Policy) -> Placement:
    amounts, own, match, holding, closed, reserved, conventional = candidates
    selectable = own & policy.index.in_pools & match.possibly & ~(closed | reserved)
    usable = selectable & holding
    opening, affinity, record = policy.derived(opening_for, selectable, usable), None, []
    if len(demand.accelerators) == 1:
        wrong = policy.derived(excluding, demand.accelerators[0], closed | reserved & opening.also_opened)
        affinity = _safe_affinity(pod, [wrong] if wrong else [])
    if affinity:
        record.append((AFFINITY, affinity.signature))
    taints, opened = _tolerated(pod, candidates, opening, affinity)
    # Karpenter treats a preference as required, whatever its NodePools' weights and prices.
    preference = None if policy.inventory.karpenter else _marker_preference(pod, demand)
    warning = None if usable else _no_pool(pod, candidates, own & policy.index.in_pools, policy)
    return Placement(
        amounts, usable, conventional, bool(usable), taints, affinity, preference, record + opened, warning
    )


def _to_declared_pools(pod: PodView, candidates: _Candidates, policy: Policy) -> Placement:
    amounts, own, match, holding, closed, reserved, conventional = candidates
    declared = own & policy.index.declared
    allowed = declared & ~(closed | reserved)
    if not (selectable := allowed & match.possibly):
        return Placement(amounts, 0, conventional, warning=_no_pool(pod, candidates, declared, policy))

    usable = selectable & holding
    steering = policy.derived(steering_to, usable or selectable, declared & ~(allowed & holding))
    confined = (
        bool(usable)
        and pod.selection is not ANYWHERE
        and any(pod.selection.implies(each.alternatives) for each in steering.choices)
    )
    affinity = _safe_affinity(pod, steering.choices) if usable & match.surely and not confined else None
    # Also with no usable pool, since the figures may be wrong (time-slicing).
    taints, record = _tolerated(pod, candidates, steering.opening, affinity)
    if affinity:
        record = [(POOLS, steering.names), *([(AFFINITY, affinity.signature)] if affinity.signature else []), *record]
    warning = None if usable else _no_pool(pod, candidates, declared, policy)
    return Placement(amounts, usable, conventional, confined or bool(affinity), taints, affinity, None, record, warning)


def _tolerated(
    pod: PodView, candidates: _Candidates, opening: Opening, affinity: Affinity | None
) -> tuple[Sequence[Taint], list[tuple[str, str]]]:
    """The taints to tolerate, and the record by which a second call tells our tolerations from the author's."""
    if not opening.also_opened or not (ours := pod.authors_tolerations.lacking(opening.shared_taints)):
        return opening.taints, []
    exposed = opening.also_opened & candidates.reserved & candidates.match.possibly
    if exposed and affinity is None and pod.takes_affinity:  # nothing would keep it off the reserved pool
        return [taint for taint in opening.taints if taint not in ours], []
    return opening.taints, [(OPENED, ",".join(map(str, ours)))]


def _safe_affinity(pod: PodView, choices: Sequence[Affinity]) -> Affinity | None:
    # A claim that pods share may be allocated on some node already.
    if not pod.takes_affinity or any(kind == "ResourceClaim" for kind, _ in claims_of(pod.spec)):
        return None
    for affinity in choices:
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


def _no_pool(pod: PodView, candidates: _Candidates, pools: Shapes, policy: Policy) -> Reason | None:
    fitting = pools & candidates.match.possibly & ~candidates.closed
    if reserved := policy.index.pools_in(fitting & candidates.reserved & candidates.holding)[:1]:
        taints = listed(map(str, pod.authors_tolerations.stopped_by(reserved[0].reserved_taints)))
        cause = f"every known pool that fits it is reserved, as {brief(reserved[0].name)} is by {taints}"
        return Reason(Code.NO_POOL, "spec.tolerations", cause, "Tolerate that if the pool is meant for you.")
    if not pools & policy.index.declared:  # a group at zero nodes may yet fit it
        return None
    if fitting:
        asked = listed(f"{amount:g} {resource}" for resource, amount in candidates.amounts.items()) or "its devices"
        cause, fix = f"no declared pool can hold {asked}", "Ask for less, or declare a pool that can."
    elif pools & ~candidates.closed:
        cause, fix = (
            "its choice of nodes rules out every declared pool",
            "Change it, or declare the pool that it means.",
        )
    else:
        cause, fix = f"no declared pool is open to namespace {brief(pod.namespace)}", "Add it to a pool's namespaces."
    return Reason(Code.NO_POOL, "spec", cause, fix)
