"""Rules that tie a pod to other pods: affinity, anti-affinity, topology spread and host ports.

Admission doesn't see the other pods. So it can only ask whether such a rule might be met on accelerator nodes alone.
If it might, the rule is a doubt, and the pod gets a soft fence.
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
_MOST_DOMAINS = 32  # of one topology key; a key with more is a doubt without a closer look


class Doubt(NamedTuple):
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
            ports = host_ports(spec)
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


def doubts_about(neighbours: Neighbours, offer: CpuOffer, policy: Policy, snapshot: Snapshot) -> Iterator[Doubt]:
    if neighbours.affinity:
        yield Doubt(_AFFINITY_FIELD, "the pods that it must be near may be where there are only accelerator nodes")

    if neighbours.host_ports and not _can_launch_with_free_ports(neighbours.host_ports, offer):
        ports = listed(map(str, sorted(neighbours.host_ports)))
        yield Doubt("spec.containers", f"its host port {ports} may be taken on every CPU node")

    if neighbours.anti_affinity and not offer.launching:
        yield Doubt(_ANTI_AFFINITY_FIELD, "its anti-affinity may need more CPU nodes than there can be")
    for key in _topology_keys(neighbours.anti_affinity):
        if key == HOSTNAME:
            continue
        if domains := _domains_without_cpu_place(key, offer, policy, snapshot):
            yield Doubt(_ANTI_AFFINITY_FIELD, f"its anti-affinity may need {_only_on_accelerators(key, domains)}")
        elif domain := _unseen_domain(key, offer, policy):
            yield Doubt(_ANTI_AFFINITY_FIELD, f"its anti-affinity may need {domain}")

    for spread in neighbours.spreads:
        if (spread.get("minDomains") or 1) > 1:
            yield Doubt(_SPREAD_FIELD, "CPU nodes may be in fewer domains than its spread's minDomains")
        if spread.get("nodeAffinityPolicy") == "Ignore":
            yield Doubt(_SPREAD_FIELD, "its spread has nodeAffinityPolicy: Ignore, and so counts accelerator nodes")
    for key in _topology_keys(neighbours.spreads) if policy.inventory.seen else ():
        if need := _unmet_spread(key, offer, policy, snapshot):
            yield Doubt(_SPREAD_FIELD, need)


def _topology_keys(terms: list[Json]) -> list[str]:
    return list(dict.fromkeys(str(term.get("topologyKey")) for term in terms))


def _can_launch_with_free_ports(ports: frozenset[int], offer: CpuOffer) -> bool:
    return any(ports.isdisjoint(nodepool.daemons.host_ports) for nodepool in offer.launching)


def _unmet_spread(key: str, offer: CpuOffer, policy: Policy, snapshot: Snapshot) -> str:
    """Say why a hard spread over this key might stop a fenced pod, if it might.

    A domain that counts, and that the pod can't enter, stays empty. That caps every other domain at maxSkew pods.
    """
    if key == HOSTNAME:
        if offer.launching or not _has_a_closed_cpu_node(offer.needs, policy, snapshot):
            return ""
        return "its spread counts CPU nodes that can't take it, and so may need accelerator nodes"

    if not _is_offered(Requirement(key, "Exists"), offer):
        return f"no CPU node that takes it is known to have the label {brief(key)} of its spread"
    domains = _domains_without_cpu_place(key, offer, policy, snapshot)
    # The scheduler counts only the nodes that pass the fence. Karpenter counts the domains of every NodePool.
    if not policy.inventory.karpenter:
        domains = [domain for domain in domains if _has_a_cpu_node(key, domain, policy, snapshot)]
    domain = _only_on_accelerators(key, domains) if domains else _unseen_domain(key, offer, policy)
    return f"its spread may need {domain}" if domain else ""


def _unseen_domain(key: str, offer: CpuOffer, policy: Policy) -> str:
    """Describe a domain that only an accelerator NodePool may offer, and that no node has shown yet.

    A NodePool that doesn't list its zones launches nodes in any that has its types, and that may have no CPU type.
    """
    if is_custom_label(key):  # a NodePool lists the values of these
        return ""
    nodepools = [place for place in policy.inventory.places if place.accelerator and place.karpenter]
    unlisted = [pool.name for pool in nodepools if not _listed_values(key, pool.requirements.get(canonical(key), ()))]
    if not unlisted:
        return ""

    own_choices = [_listed_values(key, term) for term in offer.needs.terms]
    if all(own_choices):
        selected = (Requirement(key, "In", (value,)) for values in own_choices for value in values)
        if all(_is_offered(need, offer) for need in selected):
            return ""
    return f"a value of {brief(key)} that only the NodePool {brief(unlisted[0], 40)} offers, as that lists none"


def _listed_values(key: str, term: Term) -> list[str]:
    on_the_key = [need for need in term if canonical(need.key) == canonical(key)]
    return [value for need in on_the_key if need.operator == "In" for value in need.values]


def _only_on_accelerators(key: str, domains: list[str]) -> str:
    return f"{brief(key)}={listed(domains, 2)}, where only accelerator nodes are known to take it"


def _has_a_closed_cpu_node(needs: Needs, policy: Policy, snapshot: Snapshot) -> bool:
    """Whether the pod selects a CPU node that is tainted against it, too small for it, or cordoned."""
    if any(fit(needs, place).code in (Why.TAINT, Why.TOO_LARGE) for place in policy.cpu_places):
        return True
    return any(node.is_cordoned and not policy.accelerator_of(node) for node in snapshot.nodes())


def _has_a_cpu_node(key: str, domain: str, policy: Policy, snapshot: Snapshot) -> bool:
    nodes = (node for node in snapshot.nodes() if node.labels.get(key) == domain)
    return any(not policy.accelerator_of(node) for node in nodes)


def _domains_without_cpu_place(key: str, offer: CpuOffer, policy: Policy, snapshot: Snapshot) -> list[str]:
    """Return the values of a topology key that accelerator nodes have, and no CPU place that takes the pod."""
    if offer.needs.budget and not offer.needs.budget.spend(len(snapshot.karpenter_samples()) + _STEPS_A_KEY):
        return []  # the spent budget is the doubt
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
    for place in policy.inventory.places:
        for need in place.requirements.get(canonical(key), ()):
            if place.accelerator and need.operator == "In":
                domains.update(need.values)
    for node in snapshot.karpenter_samples():
        if node.labels.get(key) not in domains and policy.accelerator_of(node):
            domains.add(node.labels.get(key))
    return sorted(filter(None, domains))


def _is_selectable(need: Requirement, needs: Needs) -> bool:
    """Whether the pod's own choice of nodes leaves any that meet this requirement."""
    return any(can_all_hold([need, *(own for own in term if own.key == need.key)]) for term in needs.terms)


def _is_offered(need: Requirement, offer: CpuOffer) -> bool:
    """Whether a CPU place that takes the pod also meets this requirement."""
    selection = offer.needs.selection
    narrowed = offer.needs._replace(selection=Selection([*selection.selector, need], selection.terms))
    return any(fit(narrowed, place).is_sure_but_for_room for place in offer.places)
