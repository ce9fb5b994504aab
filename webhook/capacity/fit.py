"""Can this pod run in this place? A place is a node, or a pool that can launch one.

`yes` and `no` are promises that the scheduler and Karpenter keep. What isn't modelled here is `maybe`.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from webhook.capacity import karpenter
from webhook.capacity.answers import FITS, Answer, Fit, Why, amount_in_words, for_amount, for_requirement, worst
from webhook.capacity.budget import Budget
from webhook.capacity.instances import COUNTED, DEVICES, EFA, InstanceType, Match, Types, types_with_at_least
from webhook.capacity.needs import Needs
from webhook.capacity.pools import DaemonShare, NodeTemplate, Source
from webhook.kube.nodepools import NodePool
from webhook.kube.selectors import HOSTNAME, NODE_NAME, OS, Requirement, Term, can_all_hold, canonical
from webhook.kube.snapshot import SIZE_STEP, Node, Snapshot
from webhook.text import brief, listed

__all__ = [
    "Answer",
    "Fit",
    "LikelyPools",
    "Why",
    "best_fit",
    "fit",
    "running_node_for",
    "shortage",
    "with_daemon_share",
]

Amounts = Mapping[str, float]

_NOTHING: Amounts = {}
_MOST_KEPT = 1024
_STEPS_A_PLACE = 15
_DISK, _SAFE_DISK = "ephemeral-storage", 10 * 2**30  # an EKS node's root volume has 20 GiB unless it is set
_NOT_ALWAYS_LISTED = ("cpu", "memory", "pods", _DISK)  # by a Node that was written by hand
_is_from_the_cni = re.compile(r"vpc\.amazonaws\.com/(?!efa$)").match


def fit(needs: Needs, place: Node | NodeTemplate, used: Amounts = _NOTHING) -> Fit:
    """`used` is what a node's pods request, or what counts against a NodePool's limits."""
    if not _is_affordable(needs):
        return Fit(Why.TOO_LONG)
    if not (terms := needs.terms):
        return Fit(Why.SELECTOR, "no node at all")
    if isinstance(place, Node):
        return _on_node(needs, terms, place, used)
    launch = karpenter.can_launch(place.karpenter, needs.selection) if place.karpenter else FITS
    if len(terms) == 1:
        return _in_pool(needs, terms[0], place, used, launch)
    by_term = (_in_pool(needs, term, place, used, launch) for term in terms)
    return min(by_term, key=lambda found: (found.answer is Answer.NO, found.rank))


def _is_affordable(needs: Needs) -> bool:
    """Without a budget of the pod's own, each place gets a new one."""
    budget = needs.budget or Budget()
    return not budget.is_spent and budget.spend(_STEPS_A_PLACE + needs.steps)


def best_fit(needs: Needs, places: Iterable[Node | NodeTemplate], snapshot: Snapshot) -> tuple[str, Fit] | None:
    """The name of the first place that is likely to take the pod, or else of the nearest miss. Nodes count as empty."""
    best = None
    for place in places:
        found = fit(
            needs,
            place,
            snapshot.usage(place.name) if isinstance(place, NodeTemplate) and place.karpenter else _NOTHING,
        )
        if found.is_likely:
            return place.name, found
        if best is None or found.rank < best[1].rank:
            best = place.name, found
    return best


class LikelyPools:
    """Most pods are replicas of another. The pool that was likely to take one stays so until its usage changes."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[str, Amounts]] = {}

    def has_one_for(self, likeness: int, snapshot: Snapshot) -> bool:
        found = self._found.get(likeness)
        return found is not None and snapshot.usage(found[0]) == found[1]

    def keep(self, likeness: int, pool: str, snapshot: Snapshot) -> None:
        if len(self._found) >= _MOST_KEPT:
            self.clear()
        self._found[likeness] = pool, snapshot.usage(pool)

    def clear(self) -> None:
        self._found.clear()


def running_node_for(needs: Needs, snapshot: Snapshot, is_wanted: Callable[[Node], object]) -> Node | None:
    """A NodePool's node can offer more than Karpenter counts on: time slices, hugepages, labels that agents add."""
    for node in snapshot.karpenter_samples():
        found = fit(needs, node)
        if (found.is_likely or found.for_now) and is_wanted(node):
            return node
    return None


def _on_node(needs: Needs, terms: list[Term], node: Node, used: Amounts) -> Fit:
    unmet = [next((need for need in term if not need.accepts(node.value_of(need.key))), None) for term in terms]
    if unmet[0] and all(unmet):
        return for_requirement(Why.SELECTOR, unmet[0], unmet[0].key)
    if lacking := shortage(needs.requests, node.allocatable):
        return for_amount(Why.TOO_LARGE, lacking, needs.requests[lacking])
    stopping = needs.tolerations.stopped_by(node.taints)
    if lasting := [str(taint) for taint in stopping if not taint.is_transient]:
        return Fit(Why.TAINT, listed(lasting))
    if stopping:
        return Fit(Why.NOT_READY, f"it has the taint {listed(map(str, stopping))}")
    if _is_for_another_os(needs, node.labels.get(OS) == "windows"):
        return Fit(Why.OPERATING_SYSTEM)
    if used and (lacking := shortage(needs.requests, node.allocatable, used)):
        return for_amount(Why.PREEMPTION if needs.priority > 0 else Why.FULL, lacking, needs.requests[lacking])
    if not node.takes_pods:  # the pod tolerates that, or the taints have yet to follow
        return Fit(Why.UNMODELLED, "node being cordoned or not Ready")
    return _unless_unmodelled(needs.unmodelled_on_a_node)


def shortage(requests: Amounts, allocatable: Amounts, used: Amounts = _NOTHING) -> str:
    """The first resource that a node has too little of."""
    for resource, amount in requests.items():
        offered = allocatable.get(resource, math.inf if resource in _NOT_ALWAYS_LISTED else 0)
        if used.get(resource, 0) + amount > offered * (1 + 1e-12):
            return resource
    return ""


def _is_for_another_os(needs: Needs, is_windows: bool) -> bool:
    """The scheduler places such a pod, and then it doesn't start. A pod that says nothing is for Linux."""
    if needs.os:
        return is_windows != (needs.os == "windows")
    return is_windows and all(canonical(need.key) != OS for need in needs.selection.requirements)


def _unless_unmodelled(names: Iterable[str]) -> Fit:
    return Fit(Why.UNMODELLED, f"pod's {listed(names)}") if names else FITS


def _in_pool(needs: Needs, term: Term, pool: NodeTemplate, used: Amounts, launch: Fit) -> Fit:
    """`launch` is what holds for any node that a NodePool might launch for the pod."""
    types, found = _select(term, pool)
    if found.code is Why.SELECTOR:
        return found
    if stopping := needs.tolerations.stopped_by(pool.taints):
        found = worst(found, Fit(Why.TAINT, listed(map(str, stopping))))
    if _is_for_another_os(needs, pool.is_windows):
        found = worst(found, Fit(Why.OPERATING_SYSTEM))
    if not (nodepool := pool.karpenter):
        return worst(found, _in_group(needs, types, pool))
    if not needs.host_ports.isdisjoint(pool.daemons.host_ports):
        found = worst(found, Fit(Why.UNMODELLED, "host port that a DaemonSet uses too"))
    found = worst(worst(found, launch), _unless_unmodelled(needs.unmodelled))
    return worst(found, _on_new_node(needs, term, types, pool, nodepool, used))


def _select(term: Term, pool: NodeTemplate) -> tuple[Types, Fit]:
    """The pool's types that are left, and whether its nodes can have the labels."""
    by_key: dict[str, list[Requirement]] = {}
    for need in term:
        by_key.setdefault(canonical(need.key), []).append(need)
    types, found = pool.types, FITS
    for key, asked in by_key.items():
        own = pool.requirements.get(key, ())
        if not can_all_hold([*own, *asked]):
            why = Why.SELECTOR
        elif pool.karpenter:
            why = karpenter.can_give_label(key, asked, own, pool.karpenter)
        elif own or pool.source is Source.POLICY:  # a policy lists only some of a pool's labels
            why = Why.FITS
        elif key in (HOSTNAME, NODE_NAME):  # a node that the pod names is a place of its own
            why = Why.SELECTOR if any(need.operator == "In" for need in asked) else Why.FITS
        else:
            why = Why.FITS if all(need.accepts(None) for need in asked) else Why.SELECTOR
        if why is not Why.FITS:
            found = worst(found, for_requirement(why, asked[0], key))
        types = karpenter.narrowed(types, key, asked, pool.karpenter)
    return types, found


def _in_group(needs: Needs, types: Types, pool: NodeTemplate) -> Fit:
    """Nothing shows whether a node group can grow, so the best that it gets is `maybe`."""
    requests = {name: amount for name, amount in needs.requests.items() if not _is_from_the_cni(name)}
    if pool.source is Source.POLICY:
        return _in_declared_pool(requests, types, pool)
    if lacking := shortage(requests, pool.resources, pool.daemons.least):
        return for_amount(Why.TOO_LARGE, lacking, requests[lacking])
    # A group's memory is known only to the next step, and not every DaemonSet is known to run there.
    least = {**pool.resources, "memory": pool.resources.get("memory", math.inf) - SIZE_STEP}
    if tight := shortage(requests, least, pool.daemons.most):
        return for_amount(Why.TIGHT, tight, requests[tight])
    return Fit(Why.REMEMBERED if pool.source is Source.REMEMBERED else Why.NODE_GROUP)


def _in_declared_pool(requests: Amounts, types: Types, pool: NodeTemplate) -> Fit:
    """What it states of its resources wins over the table."""
    if pool.types and not types:
        return Fit(Why.NO_TYPE, "the pod's choice of nodes")
    if lacking := shortage({name: requests[name] for name in pool.resources if name in requests}, pool.resources):
        return for_amount(Why.TOO_LARGE, lacking, requests[lacking])
    unstated = {name: amount for name, amount in requests.items() if name not in pool.resources}
    if types and not _holding(types, unstated, pool.daemons).possibly:
        return _too_large(types, unstated, pool.daemons)
    return Fit(Why.NODE_GROUP)


def _holding(types: Types, requests: Amounts, daemons: DaemonShare) -> Match:
    """The types that have room for the pod beside the DaemonSets."""
    surely = possibly = types
    for resource in COUNTED.intersection(requests.keys() | daemons.most.keys()):
        amount = requests.get(resource, 0)
        surely &= _offering(resource, amount + daemons.most.get(resource, 0)).surely
        possibly &= _offering(resource, amount + daemons.least.get(resource, 0)).possibly
    return Match(surely, possibly)


@lru_cache(maxsize=1024)  # pods ask for the same few amounts
def _offering(resource: str, amount: float) -> Match:
    return types_with_at_least(InstanceType.allocatable, resource, amount)


def _too_large(types: Types, requests: Amounts, daemons: DaemonShare) -> Fit:
    """Names a request that is too large by itself, or else the whole pod."""
    for resource, amount in requests.items():
        if resource in COUNTED and not types & _offering(resource, amount).possibly:
            return for_amount(Why.TOO_LARGE, resource, amount)
    return Fit(Why.TOO_LARGE, _in_words(requests) + (" beside its DaemonSets" if daemons.least else ""))


def _in_words(requests: Amounts) -> str:
    amounts = [amount_in_words(name, amount) for name, amount in requests.items() if name != "pods"]
    return " and ".join(amounts[:4]) or "one more pod"


def _on_new_node(needs: Needs, term: Term, types: Types, pool: NodeTemplate, nodepool: NodePool, used: Amounts) -> Fit:
    requests = needs.requests
    surely, possibly = holding = _holding(types, requests, pool.daemons)
    if not possibly:
        found = _beyond_the_table(needs, term, types, pool, nodepool)
    else:
        found = _within_limits(holding, requests, nodepool, used)
        found = worst(found, karpenter.has_enough_choice(nodepool, surely))
    found = worst(found, _limit_on_any_node(requests, nodepool, used))
    for resource, amount in requests.items():
        if resource == _DISK:
            is_safe = amount + pool.daemons.most.get(_DISK, 0) <= _SAFE_DISK
            found = worst(found, FITS if is_safe else for_amount(Why.DISK, _DISK, amount))
        elif _is_from_the_cni(resource):
            found = worst(found, Fit(Why.UNMODELLED, f"pod's {brief(resource)}"))
        elif resource not in COUNTED or (resource == EFA and not surely) or _is_fractional(resource, possibly):
            found = worst(found, Fit(Why.UNCOUNTED, brief(resource), resource))
    return found


def _is_fractional(resource: str, types: Types) -> bool:
    """Whether these types have such a device, but no count of it."""
    return resource in DEVICES and bool(types) and not types & _offering(resource, 1).surely


def _beyond_the_table(needs: Needs, term: Term, types: Types, pool: NodeTemplate, nodepool: NodePool) -> Fit:
    """No type in the table will do. The answer is `no` only if no newer type could."""
    whose = "its requirements" + (" and the pod's choice of nodes" if pool.types else "")
    no = _too_large(types, needs.requests, pool.daemons) if types else Fit(Why.NO_TYPE, whose)
    wants_a_device = not DEVICES.isdisjoint(needs.requests) or any(map(karpenter.requires_a_device, term))
    asked = [*karpenter.label_requirements(nodepool), *term]
    if (wants_a_device and not pool.accelerator) or not karpenter.allows_newer_types(asked):
        return no
    if any(needs.requests.get(resource, 0) >= most for resource, most in karpenter.most_of_any_type(asked).items()):
        return no
    if (alike := karpenter.types_of_the_same_size(asked)) and not _holding(
        alike, needs.requests, pool.daemons
    ).possibly:
        return no
    if karpenter.names_hardware(asked) or not nodepool.on_ec2:
        return Fit(Why.UNKNOWN_TYPE)
    return Fit(Why.NO_KNOWN_TYPE, f"can hold {no.detail} there" if types else f"meets {whose}", no.about)


def _limit_on_any_node(requests: Amounts, nodepool: NodePool, used: Amounts) -> Fit:
    """A limit that leaves less than the pod itself requests stops a node of any type."""
    found = FITS
    for resource, limit in nodepool.limits.items():
        amount = 1 if resource == "nodes" else requests.get(resource, 0)
        if amount + used.get(resource, 0) > limit:
            found = worst(found, for_amount(Why.OVER_LIMIT if amount > limit else Why.AT_LIMIT, resource, limit))
    return found


def _within_limits(holding: Match, requests: Amounts, nodepool: NodePool, used: Amounts) -> Fit:
    """Karpenter passes over each type whose whole capacity would take the NodePool beyond a limit."""
    found, surely, now, when_empty = FITS, holding.surely, holding.possibly, holding.possibly
    for resource, limit in nodepool.limits.items():
        if resource in COUNTED:
            over = _taking_more_than(resource, limit - used.get(resource, 0))
            surely, now = surely & ~over.possibly, now & ~over.surely
            when_empty &= ~_taking_more_than(resource, limit).surely
            if not now:
                found = worst(found, for_amount(Why.AT_LIMIT if when_empty else Why.OVER_LIMIT, resource, limit))
        elif resource != "nodes":
            found = worst(found, Fit(Why.UNMODELLED, f"NodePool's limit on {brief(resource)}"))
    return found if surely else worst(found, Fit(Why.TIGHT, _in_words(requests)))


def _taking_more_than(resource: str, amount: float) -> Match:
    return types_with_at_least(InstanceType.capacity, resource, math.nextafter(amount, math.inf))


def with_daemon_share(pool: NodeTemplate, daemonsets: Iterable[Needs]) -> NodeTemplate:
    """A DaemonSet that runs on only some of a pool's nodes counts towards the most, and not the least."""
    least, most, ports = Counter[str](), Counter[str](), set[int]()
    for daemonset in daemonsets:
        if daemonset.tolerations.stopped_by(pool.taints):
            continue
        selected = [_select(term, pool) for term in daemonset.terms]
        if any(found.code is not Why.SELECTOR and (types or not pool.types) for types, found in selected):
            most.update(daemonset.requests)
            ports |= daemonset.host_ports
        if pool.source is not Source.POLICY and (pool.types, FITS) in selected:
            least.update(daemonset.requests)
    return replace(pool, daemons=DaemonShare(dict(least), dict(most), frozenset(ports)))
