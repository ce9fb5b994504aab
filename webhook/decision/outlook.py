"""Which fence a pod can bear: does it have a place on CPU nodes, and how sure is that?

A required affinity can't be taken off a pod. So the firm fence is only for a pod that surely fits a CPU place, or would
but for room. A pod with a need that no CPU place is known to meet gets the soft fence, which is only a preference.
A pod that fits no CPU place by its nature gets none.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from webhook.capacity.fit import Answer, Fit, Why, fit, running_node_for
from webhook.capacity.instances import COUNTED
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate, Source
from webhook.capacity.volumes import PodVolume, volumes_of, with_volumes
from webhook.decision.demand import Demand
from webhook.decision.fence import cpu_places_within
from webhook.decision.guard import pinned_nodes
from webhook.decision.neighbours import CpuOffer, Doubt, Neighbours, doubts_about
from webhook.decision.record import Affinity
from webhook.decision.result import Code, Reason
from webhook.decision.view import PodView
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.pods import is_surely_of_a_service
from webhook.kube.selectors import LOCATION_KEYS, ZONE, Requirement, Selection, Term, canonical
from webhook.kube.snapshot import Node, Snapshot
from webhook.policy.model import Policy
from webhook.text import brief, listed, quoted

Place = Node | NodeTemplate


class Strength(Enum):
    FIRM = auto()
    SOFT = auto()
    NONE = auto()


class Outlook(NamedTuple):
    fence: Strength
    warning: Reason | None = None  # only a firm fence may come without one


class _Miss(NamedTuple):
    """The CPU place that comes nearest to taking a pod."""

    place: Place
    fit: Fit

    def __str__(self) -> str:
        return f"{brief(self.place.name, 40)}: {self.fit.message}"


_FIRM = Outlook(Strength.FIRM)


def in_doubt(doubt: Doubt) -> Outlook:
    cause = f"{doubt.need}, so the pod only prefers CPU nodes"
    return Outlook(Strength.SOFT, Reason(Code.SOFT, doubt.field, cause, "It may still keep an accelerator node up."))


def cpu_outlook(pod: PodView, demand: Demand, fence: Affinity, policy: Policy, snapshot: Snapshot) -> Outlook:
    if pod.has_room_for(fence) and pod.is_worth_fitting():
        outlook = _worked_out(pod, demand, fence, policy, snapshot)
        if not pod.budget.is_spent:
            return outlook
    return in_doubt(Doubt("spec", "it is too much work to tell where it fits"))


def _worked_out(pod: PodView, demand: Demand, fence: Affinity, policy: Policy, snapshot: Snapshot) -> Outlook:
    volumes = list(volumes_of(pod.spec, pod.namespace, snapshot))
    neighbours = Neighbours.of(pod.spec)

    # Most pods are replicas of one that was judged a moment ago, with nothing but their size and selector to go by.
    is_usual = not volumes and not any(neighbours) and not pod.selection.names_nodes
    likeness = pod.likeness(fence.signature, *demand.counts)
    if is_usual and policy.likely_pools.has_one_for(likeness, snapshot):
        return _FIRM

    needs = with_volumes(pod.needs((count.resource, count.number) for count in demand.counts), volumes)
    if needs is None:
        return in_doubt(Doubt("spec.volumes", "its volumes and its affinity have too many terms to work through"))
    places: list[Place] = list(policy.derived(_cpu_places_as_seen, fence))
    places += [node for node in named_nodes(needs, snapshot) if not policy.accelerator_of(node)]

    if not any(neighbours) and (place := _first_with_room(needs, places, snapshot)):
        # cluster-autoscaler may lose a remembered group without a new policy.
        if is_usual and isinstance(place, NodeTemplate) and place.source is not Source.REMEMBERED:
            policy.likely_pools.keep(likeness, place.name, snapshot)
        doubt = _unknown_volume(volumes)
        return in_doubt(doubt) if doubt else _FIRM

    outlook, takers = _by_its_nature(pod, needs, places, policy, snapshot)
    if outlook.fence is not Strength.FIRM:
        return outlook
    offer = CpuOffer(needs, takers, _launching(needs, takers, snapshot))
    doubt = _unknown_volume(volumes) or next(doubts_about(neighbours, offer, policy, snapshot), None)
    return in_doubt(doubt) if doubt else outlook


def _by_its_nature(
    pod: PodView, needs: Needs, places: list[Place], policy: Policy, snapshot: Snapshot
) -> tuple[Outlook, list[Place]]:
    """Return the outlook for the pod without its neighbours, and the places that would take it."""
    if not policy.inventory.seen:  # as for `check` without nodes, where the usual cluster is assumed
        return _FIRM, []
    fits = [(place, fit(needs, place)) for place in places]
    takers = [place for place, found in fits if found.is_sure_but_for_room]

    if existing := [place for place in takers if is_known_to_exist(place, snapshot)]:
        if _first_with_room(needs, existing, snapshot):
            return _FIRM, existing
        return _may_stay_pending(_Miss(existing[0], _fit_now(needs, existing[0], snapshot))), existing

    nearest = min((_Miss(place, found) for place, found in fits), key=lambda miss: miss.fit.rank, default=None)
    # A node shows what its NodePool's description can't: a large disk, a new type, a label that an agent adds.
    if node := running_node_for(needs, snapshot, lambda node: not policy.accelerator_of(node)):
        if _may_be_launched_again(node, fits):
            return _FIRM, [node]
        need = f"only the CPU node {brief(node.name, 40)} is known to take it, and Karpenter may launch no other"
        return in_doubt(Doubt("spec", need)), []

    if takers:  # all are remembered groups, which may have been deleted
        if snapshot.can_rescue and is_surely_of_a_service(pod.metadata):
            return _may_stay_pending(_Miss(takers[0], Fit(Why.REMEMBERED))), takers
        need = f"only the CPU group {brief(takers[0].name, 40)} takes it, which has no node now and may be gone"
        return in_doubt(Doubt("spec", need)), []

    if zones := _unseen_zones(needs, places):
        return in_doubt(Doubt("spec", f"it needs {listed(zones, 2)}, where no CPU node that takes it is known")), []
    if nearest and nearest.fit.answer is Answer.MAYBE:
        return in_doubt(Doubt("spec", f"no CPU pool is sure to take it ({nearest})")), []
    cause = "no known CPU pool or node can take the pod, so it was not fenced" + (f" ({nearest})" if nearest else "")
    fix = "It may keep an accelerator node up; add CPU nodes that fit it."
    return Outlook(Strength.NONE, Reason(Code.NO_CPU_NODES, "spec", cause, fix)), []


def _may_be_launched_again(node: Node, fits: list[tuple[Place, Fit]]) -> bool:
    """Whether the node's NodePool may launch another for the fenced pod, once this one is full or gone.

    The node may have been launched for a pod with no fence, or before its NodePool changed. One that is still
    starting may also lack its NodePool's taints.
    """
    of_its_nodepool = [found for place, found in fits if place.name == node.labels[NODEPOOL_LABEL]]
    return any(found.is_worth_waiting_for and found.code is not Why.MIN_VALUES for found in of_its_nodepool)


def is_known_to_exist(place: Place, snapshot: Snapshot) -> bool:
    """A group that is only remembered may have been deleted, unless an autoscaler still has it."""
    if isinstance(place, Node) or place.source is not Source.REMEMBERED:
        return True
    return place.name in snapshot.autoscaled_groups or snapshot.get("NodePool", place.name) is not None


def _may_stay_pending(nearest: _Miss) -> Outlook:
    cause = f"no CPU pool is sure to take the pod ({nearest})"
    fix = "It stays Pending until one can; see to that pool, or ask for less."
    return Outlook(Strength.FIRM, Reason(Code.MAY_STAY_PENDING, "spec", cause, fix))


def _fit_now(needs: Needs, place: Place, snapshot: Snapshot) -> Fit:
    """How the pod fits within what is left of a NodePool's limits. Nodes count as empty."""
    if isinstance(place, NodeTemplate) and place.karpenter:
        return fit(needs, place, snapshot.usage(place.name))
    return fit(needs, place)


def _first_with_room(needs: Needs, places: list[Place], snapshot: Snapshot) -> Place | None:
    for place in places:
        found = _fit_now(needs, place, snapshot)
        if found.is_sure_but_for_room and not found.for_now and is_known_to_exist(place, snapshot):
            return place
    return None


def _launching(needs: Needs, places: list[Place], snapshot: Snapshot) -> list[NodeTemplate]:
    """Return those of the places that take the pod which are NodePools with room for one more node."""
    nodepools = [place for place in places if isinstance(place, NodeTemplate) and place.karpenter]
    return [nodepool for nodepool in nodepools if _has_room(needs, nodepool, snapshot)]


def _has_room(needs: Needs, nodepool: NodeTemplate, snapshot: Snapshot) -> bool:
    has_limits = nodepool.karpenter is not None and bool(nodepool.karpenter.limits)
    return not has_limits or _fit_now(needs, nodepool, snapshot).answer is Answer.YES


def named_nodes(needs: Needs, snapshot: Snapshot) -> list[Node]:
    """Return the nodes that the pod or one of its volumes names, as far as they exist and aren't cordoned."""
    pinned = [node for need in needs.selection.requirements for node in pinned_nodes(need, snapshot) or ()]
    return [node for node in pinned if node and not node.is_cordoned]


def _unknown_volume(volumes: list[PodVolume]) -> Doubt | None:
    for volume in volumes:
        if volume.topology is None:
            return Doubt(volume.field, f"it is not known which nodes can mount the claim {quoted(volume.name)}")
    return None


def _unseen_zones(needs: Needs, places: Sequence[Place]) -> list[str]:
    """Return the pod's requirements on its zone, if they are all that rules out a CPU place."""

    def is_on_location(need: Requirement) -> bool:
        return canonical(need.key) in LOCATION_KEYS

    def in_any_zone(term: Term) -> Term:
        return [need for need in term if not is_on_location(need)]

    zones = [str(need) for need in needs.selection.requirements if is_on_location(need)]
    selector, terms = needs.selection
    anywhere = needs._replace(selection=Selection(in_any_zone(selector), list(map(in_any_zone, terms))))
    return zones if zones and any(fit(anywhere, place).answer is not Answer.NO for place in places) else []


def _cpu_places_as_seen(policy: Policy, fence: Affinity) -> tuple[NodeTemplate, ...]:
    return tuple(_as_seen(place, policy) for place in cpu_places_within(policy, fence))


def _as_seen(place: NodeTemplate, policy: Policy) -> NodeTemplate:
    """Narrow a NodePool to the zones in which CPU nodes have been seen.

    Naming a zone proves nothing, since EC2 may offer only GPU types there. Limits that `fit` can't count are left
    out, because reaching one is only a lack of room.
    """
    if not place.karpenter:
        return place
    own_zones = place.requirements.get(ZONE, ())
    locations = [dict(labels) for labels in policy.inventory.cpu_locations]
    locations = [labels for labels in locations if all(need.accepts(labels.get(ZONE)) for need in own_zones)]

    requirements = dict(place.requirements)
    for key in LOCATION_KEYS:
        seen = sorted({labels[key] for labels in locations if key in labels})
        requirements[key] = (*requirements.get(key, ()), Requirement(key, "In", tuple(seen)))
    limits = {name: limit for name, limit in place.karpenter.limits.items() if name in COUNTED or name == "nodes"}
    return replace(place, requirements=requirements, karpenter=place.karpenter._replace(limits=limits))
