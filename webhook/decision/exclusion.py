"""Says "only these declared pools" in one required term, by naming the other places.

Karpenter launches a node for the first of a pod's required terms that it can meet, whatever its NodePools' weights
and prices. So pools that share no label key can't have a term each. Instead, the one term lists the NodePools and the
instance types that are not theirs.
"""

from collections.abc import Sequence

from webhook.capacity.fit import Why, fit
from webhook.capacity.instances import names_of
from webhook.capacity.karpenter import narrowed
from webhook.capacity.pools import NodeTemplate, Pool, Source
from webhook.decision.fence import any_pod_selecting
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import INSTANCE_TYPE, Requirement, Term
from webhook.policy.model import Policy


def off_other_places(policy: Policy, pools: Sequence[Pool], terms: Sequence[Term]) -> list[Requirement]:
    """Return requirements that rule out the NodePools and instance types that can meet none of the pools' terms."""
    wanted_nodepools: set[str] = set()
    wanted_types = {name for pool in pools for name in pool.instance_types}
    for term in terms:
        for place in _places_meeting(policy, term):
            wanted_types.update(_types_of(place, term))
            if place.karpenter:
                wanted_nodepools.add(place.name)

    accelerators = {pool.accelerator for pool in pools}
    other_nodepools: set[str] = set()
    other_types: set[str] = set()
    for place in _seen_places(policy):
        if place.karpenter and place.name not in wanted_nodepools:
            other_nodepools.add(place.name)
        elif place.accelerator in accelerators:
            other_types.update(_types_of(place, ()) - wanted_types)

    needs = []
    if other_nodepools:
        needs.append(Requirement(NODEPOOL_LABEL, "NotIn", sorted(other_nodepools)))
    # A group that is declared by its labels, and has never had a node, may be of any type.
    if other_types and all(known_types(policy, pool) for pool in pools):
        needs.append(Requirement(INSTANCE_TYPE, "NotIn", sorted(other_types)))
    return needs


def rules_out(policy: Policy, needs: Term, pool: Pool) -> bool:
    """Return whether these requirements are known to keep a pod off the pool."""
    term = _term_of(pool)
    return bool(_places_meeting(policy, term)) and not _places_meeting(policy, [*term, *needs])


def known_types(policy: Policy, pool: Pool) -> set[str]:
    """Return the pool's instance types. One that has only labels is of the types that are seen with them, if any."""
    if pool.instance_types:
        return set(pool.instance_types)
    term = _term_of(pool)
    return {name for place in _places_meeting(policy, term) for name in _types_of(place, term)}


def _places_meeting(policy: Policy, term: Term) -> list[NodeTemplate]:
    """Return the places whose nodes may have the labels that a term asks for, whether or not they can grow now."""
    any_pod = any_pod_selecting((term,))
    return [place for place in _seen_places(policy) if fit(any_pod, place).code not in (Why.SELECTOR, Why.NO_TYPE)]


def _seen_places(policy: Policy) -> list[NodeTemplate]:
    return [place for place in policy.inventory.templates if place.source is not Source.POLICY]


def _term_of(pool: Pool) -> Term:
    """Return what the pool's nodes meet."""
    term = [Requirement(key, "In", (value,)) for key, value in pool.labels.items()]
    if pool.instance_types:
        term.append(Requirement(INSTANCE_TYPE, "In", pool.instance_types))
    return term


def _types_of(place: NodeTemplate, term: Term) -> set[str]:
    """Return the instance types of a place that meets the term. A NodePool may meet it with only some of them."""
    if not place.karpenter:
        return {name for need in place.requirements.get(INSTANCE_TYPE, ()) for name in need.values if name}
    types = place.types
    for need in term:
        types = narrowed(types, need.key, [need], place.karpenter)
    return set(names_of(types))
