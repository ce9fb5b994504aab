"""Which pools an accelerated pod may use, and the tolerations and node affinity that lead there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from webhook.capacity.accelerators import Accelerator
from webhook.capacity.index import Shapes
from webhook.capacity.instances import Match
from webhook.capacity.pools import GROUP_LABELS, Pool, Source, is_restricted
from webhook.decision.demand import Demand
from webhook.decision.exclusion import known_types, off_other_places, rules_out
from webhook.decision.record import AFFINITY, OPENED, POOLS, Affinity
from webhook.decision.result import Code, Reason
from webhook.decision.view import PodView
from webhook.kube import dig
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.pods import claims_of, effective_amounts
from webhook.kube.selectors import ANYWHERE, INSTANCE_TYPE, Requirement, Term, merged
from webhook.kube.taints import Taint, Tolerations, tolerations_of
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


class Opening(NamedTuple):
    """Tolerations to add. One that opens the right pools also opens any reserved pool that has the same taint."""

    taints: tuple[Taint, ...]
    shared_taints: tuple[Taint, ...]  # those that reserve other pools
    exposed: Shapes  # those pools


class Steering(NamedTuple):
    names: str
    opening: Opening
    terms: tuple[Term, ...]  # a node that meets any one of these is in the pools
    choices: tuple[Affinity, ...]  # best first; a later one has fewer alternatives. Empty if nothing is to be ruled out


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
    only_declared = policy.steering == "declared" or all(map(_is_unknown_to_the_scheduler, demand.accelerators))
    if only_declared and own & index.declared:
        return _to_declared_pools(pod, candidates, policy)
    return _off_wrong_pools(pod, demand, candidates, policy)


def _is_unknown_to_the_scheduler(accelerator: Accelerator) -> bool:
    """With no resource and no DRA class, only node affinity can keep its pods off CPU nodes."""
    return not accelerator.resources and not accelerator.device_classes


def _off_wrong_pools(pod: PodView, demand: Demand, candidates: _Candidates, policy: Policy) -> Placement:
    amounts, own, match, holding, closed, reserved, conventional = candidates
    selectable = own & policy.index.in_pools & match.possibly & ~(closed | reserved)
    usable = selectable & holding & ~policy.index.remembered  # a group that may be gone decides no share of EFA
    opening, affinity, record = policy.derived(opening_for, selectable, usable), None, []
    if len(demand.accelerators) == 1:
        wrong = policy.derived(excluding, demand.accelerators[0], closed | reserved & opening.exposed)
        affinity = _safe_affinity(pod, [wrong] if wrong else [])
    if affinity:
        record.append((AFFINITY, affinity.signature))
    taints, opened = _tolerated(pod, candidates, opening, affinity)
    # Karpenter treats a preference as required, whatever its NodePools' weights and prices.
    preference = None if policy.inventory.karpenter else _marker_preference(pod, demand)
    warning = None if selectable & holding else _no_pool(pod, candidates, own & policy.index.in_pools, policy)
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
    steering = policy.derived(steering_to, usable or selectable, declared & ~(allowed & holding), closed | reserved)
    confined = bool(usable) and _needs_no_affinity(pod, steering)
    affinity = _safe_affinity(pod, steering.choices) if usable & match.surely and not confined else None
    # Also with no usable pool, since the figures may be wrong (time-slicing).
    taints, record = _tolerated(pod, candidates, steering.opening, affinity)
    if affinity:
        record = [(POOLS, steering.names), *([(AFFINITY, affinity.signature)] if affinity.signature else []), *record]
    warning = None if usable else _no_pool(pod, candidates, declared, policy)
    return Placement(amounts, usable, conventional, confined or bool(affinity), taints, affinity, None, record, warning)


def _needs_no_affinity(pod: PodView, steering: Steering) -> bool:
    """Whether no other place is known, or the pod's own choice of nodes already keeps it to the pools."""
    if not steering.choices:
        return True
    if pod.selection is ANYWHERE:
        return False
    if pod.selection.implies(steering.terms):
        return True
    return any(pod.selection.implies(choice.alternatives) for choice in steering.choices)


def _tolerated(
    pod: PodView, candidates: _Candidates, opening: Opening, affinity: Affinity | None
) -> tuple[Sequence[Taint], list[tuple[str, str]]]:
    """The taints to tolerate, and the record by which a second call tells our tolerations from the author's."""
    if not opening.exposed or not (ours := pod.authors_tolerations.lacking(opening.shared_taints)):
        return opening.taints, []
    exposed = opening.exposed & candidates.reserved & candidates.match.possibly
    if exposed and affinity is None and pod.takes_affinity:  # nothing would keep it off the reserved pool
        return [taint for taint in opening.taints if taint not in ours], []
    return opening.taints, [(OPENED, ",".join(map(str, ours)))]


def _safe_affinity(pod: PodView, choices: Sequence[Affinity]) -> Affinity | None:
    # A claim that pods share may be allocated on some node already.
    if not pod.takes_affinity or any(kind == "ResourceClaim" for kind, _ in claims_of(pod.spec)):
        return None
    for affinity in choices:
        if pod.has_room_for(affinity):
            return affinity
    return None


def _marker_preference(pod: PodView, demand: Demand) -> Requirement | None:
    """Only a preference, because a required label that the autoscaler doesn't know stops scale-from-zero."""
    markers = demand.accelerators[0].marker_labels if len(demand.accelerators) == 1 else ()
    # Karpenter gives up required terms before preferences, so it would never try the first of several alone.
    if not markers or not pod.takes_affinity or len(pod.terms or ()) > 1:
        return None
    for term in pod.preferences:
        if any(own.get("key") == markers[0] for own in dig(term, "preference", "matchExpressions") or ()):
            return None
    return Requirement(markers[0], "Exists")


def _no_pool(pod: PodView, candidates: _Candidates, pools: Shapes, policy: Policy) -> Reason | None:
    fitting = pools & candidates.match.possibly & ~candidates.closed
    if reserved := policy.index.pools_in(fitting & candidates.reserved & candidates.holding)[:1]:
        taints = listed(map(str, pod.authors_tolerations.stopped_by(reserved[0].reserved_taints)))
        cause = f"every known pool that fits it is reserved, as {brief(reserved[0].name)} is by {taints}"
        return Reason(Code.NO_POOL, "spec.tolerations", cause, "Tolerate that if the pool is meant for you.")
    if not pools & policy.index.declared:  # `fits_no_pool` speaks for discovered pools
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


def opening_for(policy: Policy, shapes: Shapes, usable: Shapes) -> Opening:
    """For `steering: open`. `usable` are those of the shapes that can hold the pod."""
    # Tolerating EFA's taint, or a NoExecute one, could take the pod to a dearer pool than it would reach by itself.
    last_resort = all(_unusual_taints(pool, policy) for pool in policy.index.pools_in(usable))
    pools = policy.index.pools_in(shapes)
    taints = dict.fromkeys(
        policy.accelerators.by_name[pool.accelerator].as_tolerated(taint)
        for pool in pools
        for taint in pool.taints
        if pool.source is Source.POLICY
        or (taint.blocks and (last_resort or taint not in _unusual_taints(pool, policy)))
    )
    return _opening_with(policy, tuple(taints), pools)


def _opening_with(policy: Policy, taints: tuple[Taint, ...], pools: list[Pool]) -> Opening:
    accelerators = {policy.accelerators.by_name[pool.accelerator] for pool in pools}
    foreign = [taint for taint in taints if not any(accelerator.owns(taint) for accelerator in accelerators)]
    added = Tolerations(tolerations_of(foreign))
    exposed = [pool for pool in policy.pools if any(map(added.tolerate, pool.reserved_taints))]
    keys = {taint.key for pool in exposed for taint in pool.reserved_taints}
    return Opening(taints, tuple(taint for taint in foreign if taint.key in keys), policy.index.of_pools(exposed))


def _unusual_taints(pool: Pool, policy: Policy) -> list[Taint]:
    accelerator = policy.accelerators.by_name[pool.accelerator]
    own = [taint for taint in pool.taints if taint.blocks and accelerator.owns(taint)]
    return [taint for taint in own if accelerator.as_tolerated(taint) not in accelerator.taints]


def excluding(policy: Policy, accelerator: Accelerator, closed: Shapes) -> Affinity | None:
    """The affinity of `steering: open`: one term that names the pools known to be wrong for the pod.

    A list of the right pools would strand a pod whose pool comes later, and Karpenter would put a second term or a
    preference above its NodePools' weights. `closed` are the accelerator's own shapes that the pod mayn't use.
    """
    index, own = policy.index, policy.index.of([accelerator])
    right = index.pools_in(own & ~closed)
    needs = [need for pool in index.pools_in(closed) for need in _off_closed_pool(pool, right, policy)]
    # Only EC2's own accelerators are known to come with certain instance types, and with no others.
    if accelerator.has_known_types:
        lacking = [name for name, can in policy.inventory.nodepools if can is not None and accelerator.name not in can]
        needs += [Requirement(NODEPOOL_LABEL, "NotIn", lacking)] if lacking else []
        needs += [
            need
            for pool in index.pools_in(index.in_pools & ~own)
            for need in _off_other_pool(pool, accelerator, policy)
        ]
    return Affinity.of(merged(needs)) if needs else None


def _off_other_pool(pool: Pool, accelerator: Accelerator, policy: Policy) -> Iterator[Requirement]:
    """Another accelerator's. A NodePool speaks for itself, since it may launch this one's types too."""
    types = [
        name
        for name in pool.instance_types
        if policy.accelerators.of_instance_type(name) not in (None, accelerator)
        and name not in accelerator.instance_types
    ]
    if types and not pool.nodepool:
        yield Requirement(INSTANCE_TYPE, "NotIn", types)


def _off_closed_pool(pool: Pool, right: list[Pool], policy: Policy) -> Iterator[Requirement]:
    """By the first thing that tells it from every pool that the pod may use."""
    labels = {NODEPOOL_LABEL: pool.nodepool} if pool.nodepool else {}
    for key, value in pool.labels.items():
        # Karpenter may ignore a pod for a restricted key, such as the one with a managed node group's name.
        names_its_group = key in GROUP_LABELS and not policy.inventory.karpenter
        if names_its_group or not (is_restricted(key) or key.endswith(".present")):
            labels[key] = value
    for key, value in labels.items():
        if all({**other.shared_labels, **other.labels}.get(key) != value for other in right):
            yield Requirement(key, "NotIn", (value,))
            return
    if types := known_types(policy, pool).difference(*(known_types(policy, other) for other in right)):
        yield Requirement(INSTANCE_TYPE, "NotIn", sorted(types))


def steering_to(policy: Policy, shapes: Shapes, unfit: Shapes, closed: Shapes) -> Steering:
    """`unfit` are the declared shapes of the same accelerator that the pod can't or mayn't use.

    `closed` are all that it mayn't use.
    """
    pools = policy.index.pools_in(shapes)
    others = policy.index.pools_in(unfit & ~policy.index.of_pools(pools))
    terms = tuple(tuple(_term(group, others, policy.inventory.karpenter)) for group in _by_label_keys(pools))
    names = listed(pool.name for pool in pools)
    opening = _opening_with(policy, _taints(pools, policy), pools)
    return Steering(names, opening, terms, _choices(policy, pools, terms, closed))


def _choices(policy: Policy, pools: list[Pool], terms: tuple[Term, ...], closed: Shapes) -> tuple[Affinity, ...]:
    """Return the ways to require one of the pools' terms, best first."""
    if len(terms) == 1:
        return (Affinity.of(*terms),)

    # An exclusion leaves CPU node groups open, so it needs the scheduler to look for the device.
    accelerators = [policy.accelerators.by_name[pool.accelerator] for pool in pools]
    if policy.inventory.karpenter and not any(map(_is_unknown_to_the_scheduler, accelerators)):
        needs = off_other_places(policy, pools, terms)
        for pool in policy.index.pools_in(closed):
            if not rules_out(policy, needs, pool):
                needs += _off_closed_pool(pool, pools, policy)
        return (Affinity.of(merged(needs)),) if needs else ()

    if all(pool.instance_types for pool in pools):
        return Affinity.of(*terms), Affinity.of([_of_types(pools)])
    return (Affinity.of(*terms),)


def _taints(pools: list[Pool], policy: Policy) -> tuple[Taint, ...]:
    """The accelerator's own come first. A taint that is declared without a value is tolerated with any."""
    own, other = list[Taint](), list[Taint]()
    for pool in pools:
        accelerator = policy.accelerators.by_name[pool.accelerator]
        own += [accelerator.as_tolerated(taint) for taint in pool.taints if accelerator.owns(taint)]
        other += [taint._replace(value=taint.value or None) for taint in pool.taints if not accelerator.owns(taint)]
    return tuple(dict.fromkeys(own + other))


def _by_label_keys(pools: list[Pool]) -> list[list[Pool]]:
    """Groups that one term each can describe: their pools have a label key in common, or no labels."""
    groups: list[list[Pool]] = []
    for pool in pools:
        for group in groups:
            if _common_keys([*group, pool]) or not (pool.labels or group[0].labels):
                group.append(pool)
                break
        else:
            groups.append([pool])
    return groups


def _common_keys(pools: list[Pool]) -> list[str]:
    common = [key for key in pools[0].labels if all(key in pool.labels for pool in pools)]
    return [key for key in common if not is_restricted(key)] or common


def _of_types(pools: list[Pool]) -> Requirement:
    return Requirement(INSTANCE_TYPE, "In", tuple(sorted({name for pool in pools for name in pool.instance_types})))


def _term(pools: list[Pool], others: list[Pool], karpenter: bool) -> Term:
    # Labels come first: a list of instance types goes stale when the group gains one.
    # A label such as nvidia.com/gpu.present can be false while a node boots, and Karpenter would launch a second node.
    term = [
        Requirement(key, "Exists")
        if karpenter and key.endswith(".present")
        else Requirement(key, "In", tuple(sorted({pool.labels[key] for pool in pools})))
        for key in _common_keys(pools)
    ]
    if not term:
        return [_of_types(pools)]
    if all(pool.instance_types for pool in pools):
        lookalikes = [other for other in others if all(need.accepts(other.labels.get(need.key)) for need in term)]
        if avoid := sorted(set(_of_types(lookalikes).values) - set(_of_types(pools).values)):
            term.append(Requirement(INSTANCE_TYPE, "NotIn", tuple(avoid)))
    return term
