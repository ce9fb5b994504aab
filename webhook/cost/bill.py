"""Splits a node's cost into causes and owners, which add up to the whole."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from webhook.scaledown.verdicts import Judged, NodeState
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import device_share, is_stuck, largest_share
from webhook.state.pod import Pod

NOBODY = ""

_ROUNDING = 1e-9


class CostCause(StrEnum):
    REQUESTED = "requested"
    UNUSED = "unused"
    STUCK = "stuck"
    UNALLOCATED = "unallocated"
    HELD = "held"
    WAITING = "waiting"
    UNKNOWN = "unknown"


class Charge(NamedTuple):
    cause: CostCause
    namespace: str
    owner: str
    hourly_cost: float


# A cause, the pod that pays for it if any does, and its part of the node.
_Part = tuple[CostCause, Pod | None, float]


def charges(judged: Judged, state: ClusterState, unused: Collection[str], group_by: str) -> list[Charge]:
    """`unused` has the ids of the pods whose devices show no activity. A node with no price has no charges."""
    if (price := judged.each.hourly_cost) is None:
        return []
    costs: dict[tuple[CostCause, str, str], float] = defaultdict(float)
    for cause, pod, share in _parts(judged, state, unused, group_by):
        namespace, owner = (pod.namespace, _owner(pod, state, group_by)) if pod else (NOBODY, NOBODY)
        costs[cause, namespace, owner] += share * price
    return [Charge(*key, cost) for key, cost in costs.items()]


def by_cause(charged: Iterable[Charge]) -> dict[CostCause, float]:
    costs = dict.fromkeys(CostCause, 0.0)
    for charge in charged:
        costs[charge.cause] += charge.hourly_cost
    return {cause: cost for cause, cost in costs.items() if cost}


def by_owner(charged: Iterable[Charge]) -> dict[str, dict[CostCause, float]]:
    """The dearest first."""
    owned: dict[str, list[Charge]] = defaultdict(list)
    for charge in charged:
        owned[charge.owner].append(charge)
    costs = [(owner, by_cause(own)) for owner, own in owned.items()]
    return dict(sorted(costs, key=lambda item: (-sum(item[1].values()), item[0])))


def _owner(pod: Pod, state: ClusterState, group_by: str) -> str:
    if not group_by:
        return pod.namespace
    labels = pod.metadata.get("labels") or {}
    return labels.get(group_by) or state.labels_of(pod.namespace).get(group_by) or pod.namespace


def _parts(judged: Judged, state: ClusterState, unused: Collection[str], group_by: str) -> Iterator[_Part]:
    match judged.state:
        case NodeState.BUSY:
            yield from _of_a_busy_node(judged.each, state, unused)
        case NodeState.HELD:
            yield from _of_a_held_node(judged, state, group_by)
        case NodeState.FREE:
            yield CostCause.WAITING, None, 1
        case NodeState.UNKNOWN:
            yield CostCause.UNKNOWN, None, 1


def _of_a_held_node(judged: Judged, state: ClusterState, group_by: str) -> Iterator[_Part]:
    """Evenly between the namespaces that hold it, and between the owners in each."""
    holders: dict[str, dict[str, Pod]] = defaultdict(dict)
    for pod in filter(None, (blocker.pod for blocker in judged.outlook.blockers)):
        holders[pod.namespace][_owner(pod, state, group_by)] = pod
    if not holders:
        yield CostCause.HELD, None, 1
    for by_owner in holders.values():
        yield from ((CostCause.HELD, pod, 1 / len(holders) / len(by_owner)) for pod in by_owner.values())


def _of_a_busy_node(each: AcceleratorNode, state: ClusterState, unused: Collection[str]) -> Iterator[_Part]:
    shares = _shares(each, state)
    taken = sum(shares.values())
    for pod, share in shares.items():
        cause = CostCause.UNUSED if pod.id in unused else CostCause.REQUESTED
        yield CostCause.STUCK if is_stuck(pod, state) else cause, pod, share / max(1, taken)
        if taken < 1 - _ROUNDING:
            yield CostCause.UNALLOCATED, pod, (1 - taken) * share / taken


def _shares(each: AcceleratorNode, state: ClusterState) -> dict[Pod, float]:
    """A pod whose share isn't known gets the most that it could have, so no device is called unallocated on a guess."""
    known = {pod: share for pod in each.users if (share := device_share(pod, each)) is not None}
    largest = {pod: largest_share(pod, each, state.snapshot) for pod in each.users if pod not in known}
    left = max(0, 1 - sum(known.values()))
    return known | {pod: share * min(1, left / sum(largest.values())) for pod, share in largest.items()}
