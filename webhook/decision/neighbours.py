"""Rules that tie a pod to other pods: affinity, anti-affinity, topology spread and host ports.

Admission doesn't see the other pods. So it can only ask whether such a rule might be met on accelerator nodes alone.
If it might, the pod's place on CPU nodes is unknown, and it gets a soft fence. A domain is one value of a rule's
topology key, such as one zone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.capacity.fit import Why, fit
from webhook.capacity.karpenter import is_custom_label
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.kube import Json, dig
from webhook.kube.pods import host_ports
from webhook.kube.selectors import HOSTNAME, REQUIRED, Requirement, Selection, Term, can_all_hold, canonical
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.wire import PodSpec
from webhook.policy.model import Policy
from webhook.text import brief, listed

_AFFINITY_FIELD = f"spec.affinity.podAffinity.{REQUIRED}"
_ANTI_AFFINITY_FIELD = f"spec.affinity.podAntiAffinity.{REQUIRED}"
_SPREAD_FIELD = "spec.topologySpreadConstraints"
_STEPS_A_KEY = 100
_MOST_DOMAINS = 32  # of one topology key; with more, they all count as unmet without a closer look


class Unknown(NamedTuple):
    """Why it isn't sure that a pod has a place on CPU nodes."""

    field: str
    need: str  # a clause that names what no CPU place is known to meet


class Neighbours(NamedTuple):
    """A pod's hard rules about other pods. The scheduler may break a preference, so those are left out."""

    affinity: list[Json]
    anti_affinity: list[Json]
    spreads: list[Json]
    host_ports: frozenset[int]

    @classmethod
    def of(cls, spec: PodSpec) -> "Neighbours":
        if "affinity" not in spec and "topologySpreadConstraints" not in spec:
            ports = host_ports(spec)  # most pods have no rules, and this is the quick way to tell
            return cls([], [], [], ports) if ports else _NO_NEIGHBOURS
        spreads = dig(spec, "topologySpreadConstraints") or ()
        return cls(
            affinity=dig(spec, "affinity", "podAffinity", REQUIRED) or [],
            anti_affinity=dig(spec, "affinity", "podAntiAffinity", REQUIRED) or [],
            spreads=[spread for spread in spreads if spread.get("whenUnsatisfiable") != "ScheduleAnyway"],
            host_ports=host_ports(spec),
        )


_NO_NEIGHBOURS = Neighbours([], [], [], frozenset())


class CpuOffer(NamedTuple):
    """What the CPU side of the cluster offers a pod, apart from its neighbours."""

    needs: Needs
    places: list[Node | NodeTemplate]  # those that take the pod, if they have room
    launching: list[NodeTemplate]  # the NodePools among them that can launch one more node now


def unknowns_about(neighbours: Neighbours, offer: CpuOffer, policy: Policy, snapshot: Snapshot) -> Iterator[Unknown]:
    """Yield each way in which the pod's rules about other pods might be met only on accelerator nodes."""
    if neighbours.affinity:
        yield Unknown(_AFFINITY_FIELD, "the pods that it must be near may be where there are only accelerator nodes")

    if neighbours.host_ports and not _can_launch_with_free_ports(neighbours.host_ports, offer):
        ports = listed(map(str, sorted(neighbours.host_ports)))
        yield Unknown("spec.containers", f"its host port {ports} may be taken on every CPU node")

    yield from _unknowns_of_anti_affinity(neighbours.anti_affinity, offer, policy, snapshot)
    yield from _unknowns_of_spreads(neighbours.spreads, offer, policy, snapshot)


def _unknowns_of_anti_affinity(
    terms: list[Json], offer: CpuOffer, policy: Policy, snapshot: Snapshot
) -> Iterator[Unknown]:
    if terms and not offer.launching:
        yield Unknown(_ANTI_AFFINITY_FIELD, "its anti-affinity may need more CPU nodes than there can be")
    for key in _topology_keys(terms):
        if key == HOSTNAME:
            continue
        domains = _domains_without_cpu_place(key, offer, policy, snapshot)
        if domain := _domain_in_words(key, domains, offer, policy):
            yield Unknown(_ANTI_AFFINITY_FIELD, f"its anti-affinity may need {domain}")


def _unknowns_of_spreads(spreads: list[Json], offer: CpuOffer, policy: Policy, snapshot: Snapshot) -> Iterator[Unknown]:
    for spread in spreads:
        if (spread.get("minDomains") or 1) > 1:
            yield Unknown(_SPREAD_FIELD, "CPU nodes may be in fewer domains than its spread's minDomains")
        if spread.get("nodeAffinityPolicy") == "Ignore":
            yield Unknown(_SPREAD_FIELD, "its spread has nodeAffinityPolicy: Ignore, and so counts accelerator nodes")
    if not policy.inventory.seen:
        return
    for key in _topology_keys(spreads):
        if need := _unmet_spread(key, offer, policy, snapshot):
            yield Unknown(_SPREAD_FIELD, need)


def _topology_keys(terms: list[Json]) -> list[str]:
    return list(dict.fromkeys(str(term.get("topologyKey")) for term in terms))


def _can_launch_with_free_ports(ports: frozenset[int], offer: CpuOffer) -> bool:
    return any(ports.isdisjoint(nodepool.daemons.host_ports) for nodepool in offer.launching)


def _unmet_spread(key: str, offer: CpuOffer, policy: Policy, snapshot: Snapshot) -> str | None:
    """Say why a hard spread over this key might stop a fenced pod, if it might.

    A domain that counts, and that the pod can't enter, stays empty. That caps every other domain at maxSkew pods.
    """
    if key == HOSTNAME:
        if offer.launching or not _has_a_closed_cpu_node(offer.needs, policy, snapshot):
            return None
        return "its spread counts CPU nodes that can't take it, and so may need accelerator nodes"

    if not _is_offered(Requirement(key, "Exists"), offer):
        return f"no CPU node that takes it is known to have the label {brief(key)} of its spread"
    domains = _domains_without_cpu_place(key, offer, policy, snapshot)
    # The scheduler counts only the nodes that pass the fence. Karpenter counts the domains of every NodePool.
    if not policy.inventory.has_karpenter:
        domains = [domain for domain in domains if _has_a_cpu_node(key, domain, policy, snapshot)]
    domain = _domain_in_words(key, domains, offer, policy)
    return f"its spread may need {domain}" if domain else None


def _domain_in_words(key: str, unmet: list[str], offer: CpuOffer, policy: Policy) -> str | None:
    """Describe the unmet domains, or else one that no node has shown yet. Return None if there is neither."""
    if unmet:
        return f"{brief(key)}={listed(unmet, 2)}, where only accelerator nodes are known to take it"
    if nodepool := _nodepool_with_unseen_domains(key, offer, policy):
        return f"a value of {brief(key)} that only the NodePool {brief(nodepool.name, 40)} offers, as that lists none"
    return None


def _nodepool_with_unseen_domains(key: str, offer: CpuOffer, policy: Policy) -> NodeTemplate | None:
    """Return an accelerator NodePool that may offer the pod a domain which no node has shown yet.

    A NodePool that doesn't list its zones launches nodes in any that has its types, and that may have no CPU type.
    """
    if is_custom_label(key):  # a NodePool lists the values of these
        return None
    nodepools = [place for place in policy.inventory.templates if place.accelerator and place.karpenter]
    unlisted = [pool for pool in nodepools if not _listed_values(key, pool.requirements.get(canonical(key), ()))]
    if not unlisted or _keeps_to_offered_domains(key, offer):
        return None
    return unlisted[0]


def _keeps_to_offered_domains(key: str, offer: CpuOffer) -> bool:
    """Return whether each of the pod's terms lists its domains, and a CPU place takes the pod in all of those."""
    values_by_term = [_listed_values(key, term) for term in offer.needs.terms]
    if not all(values_by_term):
        return False
    selected = [value for values in values_by_term for value in values]
    return all(_is_offered(Requirement(key, "In", (value,)), offer) for value in selected)


def _listed_values(key: str, term: Term) -> list[str]:
    on_the_key = [need for need in term if canonical(need.key) == canonical(key)]
    return [value for need in on_the_key if need.operator == "In" for value in need.values]


def _has_a_closed_cpu_node(needs: Needs, policy: Policy, snapshot: Snapshot) -> bool:
    """Return whether the pod selects a CPU node that is tainted against it, too small for it, or cordoned."""
    if any(fit(needs, place).code in (Why.TAINT, Why.TOO_LARGE) for place in policy.cpu_templates):
        return True
    return any(node.is_cordoned and not policy.accelerator_of(node) for node in snapshot.nodes())


def _has_a_cpu_node(key: str, domain: str, policy: Policy, snapshot: Snapshot) -> bool:
    nodes = (node for node in snapshot.nodes() if node.labels.get(key) == domain)
    return any(not policy.accelerator_of(node) for node in nodes)


def _domains_without_cpu_place(key: str, offer: CpuOffer, policy: Policy, snapshot: Snapshot) -> list[str]:
    """Return the values of a topology key that accelerator nodes have, and no CPU place that takes the pod."""
    budget = offer.needs.budget
    if budget and not budget.spend(len(snapshot.karpenter_samples()) + _STEPS_A_KEY):
        return []  # the spent budget makes the fence soft
    domains = _accelerator_domains(key, policy, snapshot)
    if len(domains) > _MOST_DOMAINS:
        return domains
    unmet = []
    for domain in domains:
        in_domain = Requirement(key, "In", (domain,))
        if _is_selectable(in_domain, offer.needs) and not _is_offered(in_domain, offer):
            unmet.append(domain)
    return unmet


def _accelerator_domains(key: str, policy: Policy, snapshot: Snapshot) -> list[str]:
    """Return the values that accelerator pools name for a label, and those that their nodes have now."""
    domains: set[str | None] = set()
    for place in policy.inventory.templates:
        for need in place.requirements.get(canonical(key), ()):
            if place.accelerator and need.operator == "In":
                domains.update(need.values)
    for node in snapshot.karpenter_samples():
        if node.labels.get(key) not in domains and policy.accelerator_of(node):
            domains.add(node.labels.get(key))
    return sorted(filter(None, domains))


def _is_selectable(need: Requirement, needs: Needs) -> bool:
    """Return whether the pod's own choice of nodes leaves any that meet this requirement."""
    for term in needs.terms:
        on_the_same_key = [own for own in term if own.key == need.key]
        if can_all_hold([need, *on_the_same_key]):
            return True
    return False


def _is_offered(need: Requirement, offer: CpuOffer) -> bool:
    """Return whether a CPU place that takes the pod also meets this requirement."""
    selection = offer.needs.selection
    narrowed = offer.needs._replace(selection=Selection([*selection.selector, need], selection.terms))
    return any(fit(narrowed, place).is_sure_but_for_room for place in offer.places)
