"""Whether the pods that a fence would move off accelerator nodes would find room on CPU nodes.

Admission doesn't know how full the nodes are, so a firm fence lets a pod wait for room. The preflight can know.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jsonpatch

from webhook.capacity.autoscaler_status import NodeGroup
from webhook.capacity.fit import Answer, fit, shortage
from webhook.capacity.instances import InstanceType, instance_table, names_of
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.capacity.volumes import volumes_of, with_volumes
from webhook.check.live_reader import Reader
from webhook.check.live_workloads import owner_of
from webhook.check.report import Assumptions
from webhook.decision.existing import read_running
from webhook.decision.neighbours import Neighbours
from webhook.decision.result import Code
from webhook.kube import Json, dig
from webhook.kube.pods import pod_requests, slim_spec
from webhook.kube.snapshot import Node

Amounts = Mapping[str, float]


@dataclass
class Occupancy:
    """What runs where now, and which node groups could grow."""

    groups: list[NodeGroup]
    on_accelerator_nodes: list[Json] = field(default_factory=list)  # pods
    # What their pods request, for the CPU nodes that take pods. It is empty if we may not see every namespace's pods.
    requested: dict[str, Counter[str]] = field(default_factory=dict)


class _Mover(NamedTuple):
    """A pod on an accelerator node whose replacement would be fenced."""

    uid: str
    owner_uid: str  # its own, if it has no controller
    needs: Needs
    neighbours: Neighbours
    is_firm: bool


def read_occupancy(reader: Reader, assume: Assumptions, groups: list[NodeGroup]) -> Occupancy:
    occupancy, nodes = Occupancy(groups), assume.snapshot.nodes()
    accelerator_nodes = {node.name for node in nodes if assume.policy.accelerator_of(node)}
    if not accelerator_nodes:
        return occupancy

    if reader.may_list_all_pods():
        pods = reader.cluster.items("/api/v1/pods")
        cpu_nodes = [node for node in nodes if node.name not in accelerator_nodes]
        occupancy.requested = {node.name: Counter() for node in cpu_nodes if node.takes_pods and not node.is_fargate}
    else:
        pods = reader.items("/api/v1", "pods")

    for pod in pods:
        node_name = pod["spec"].get("nodeName")
        if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
            continue
        if node_name in occupancy.requested:
            occupancy.requested[node_name].update(pod_requests(pod["spec"]))
        elif node_name in accelerator_nodes and not pod["metadata"].get("deletionTimestamp"):
            pod["metadata"].pop("managedFields", None)
            spec = slim_spec(pod["spec"]) | {"nodeName": node_name}
            occupancy.on_accelerator_nodes.append({"metadata": pod["metadata"], "spec": spec})
    return occupancy


def without_room(occupancy: Occupancy, assume: Assumptions) -> set[str]:
    """Return the UIDs of the firmly fenced pods that may find no room, and those of their controllers.

    Softly fenced pods take room too. All namespaces are taken to switch, since each that is called safe may.
    """
    movers = [mover for pod in occupancy.on_accelerator_nodes if (mover := _as_mover(pod, assume))]
    movers.sort(key=lambda mover: _size(mover.needs.requests))

    # The order isn't known. Small pods can scatter and leave no gap for a large one, or a large one can take it all.
    uids = set[str]()
    for order in (movers, movers[::-1]):
        room = _Room(occupancy, assume)
        for mover in order:
            if not room.take(mover) and mover.is_firm:
                uids |= {mover.uid, mover.owner_uid}
    return uids


def _as_mover(pod: Json, assume: Assumptions) -> _Mover | None:
    namespace, uid = pod["metadata"]["namespace"], pod["metadata"]["uid"]
    running = read_running(pod, namespace, assume.policy, assume.snapshot)
    decision = running.replacement(assume.policy, assume.snapshot, assume.mode, assume.now)
    if not decision.verdict.is_fenced:
        return None
    # A redirected pod loses a part of its selector, so its needs are those of the patched pod.
    spec = jsonpatch.apply_patch(pod, decision.patch)["spec"]
    needs = with_volumes(Needs.of(spec), list(volumes_of(spec, namespace, assume.snapshot)))
    if needs is None:
        return None
    is_firm = all(reason.code is not Code.SOFT for reason in decision.reasons)
    # The rest of what `fit` doesn't model is either a reason for a soft fence, or is seen to here.
    needs = needs._replace(unmodelled=(), unmodelled_on_a_node=())
    return _Mover(uid, dig(owner_of(pod), "uid") or uid, needs, Neighbours.of(spec), is_firm)


def _size(amounts: Amounts) -> tuple[float, float]:
    return amounts.get("cpu", 0), amounts.get("memory", 0)


class _Room:
    """What is left on CPU nodes, and of the pools' growth. Room that one pod takes is gone for the next."""

    def __init__(self, occupancy: Occupancy, assume: Assumptions) -> None:
        self._requested = {name: Counter(amounts) for name, amounts in occupancy.requested.items()}
        self._nodes = [node for node in assume.snapshot.nodes() if node.name in self._requested]
        self._pools = assume.policy.cpu_templates
        self._used = {pool.name: Counter(assume.snapshot.usage(pool.name)) for pool in self._pools}
        self._spare_nodes = {group: group.maximum - group.size for group in occupancy.groups if not group.failure}
        self._turns = Counter[str]()  # for each controller, how many of its pods have been placed

    def take(self, mover: _Mover) -> bool:
        """Reserve room for the pod. Returns whether there was any."""
        unlimited = (pool for pool in self._pools if pool.karpenter and not pool.karpenter.limits)
        if any(fit(mover.needs, pool).answer is Answer.YES for pool in unlimited):
            return True
        return self._take_on_a_node(mover) or any(self._take_a_new_node(mover, pool) for pool in self._pools)

    def _take_on_a_node(self, mover: _Mover) -> bool:
        if mover.is_firm and (mover.neighbours.anti_affinity or mover.neighbours.host_ports):
            return False  # its fence is firm only because a NodePool can launch a node for it

        # A hard spread may send the pod to any of its domains, so each must have room. Other pods have one domain.
        keys = [spread["topologyKey"] for spread in mover.neighbours.spreads]
        domains: dict[tuple[str | None, ...], list[Node]] = defaultdict(list)
        for node in self._nodes:
            if fit(mover.needs, node).answer is Answer.YES:
                domains[tuple(map(node.labels.get, keys))].append(node)
        choices = [self._emptiest(nodes, mover.needs.requests) for nodes in domains.values()]
        chosen = [node for node in choices if node]
        if not chosen or len(chosen) < len(choices):
            return False

        node = chosen[self._turns[mover.owner_uid] % len(chosen)]
        self._turns[mover.owner_uid] += 1
        self._requested[node.name].update(mover.needs.requests)
        return True

    def _emptiest(self, nodes: list[Node], requests: Amounts) -> Node | None:
        """Of the nodes that have room, return the one with the most free CPUs, much as the scheduler would."""
        with_room = [node for node in nodes if not shortage(requests, node.allocatable, self._requested[node.name])]

        def free_cpus(node: Node) -> float:
            return node.allocatable.get("cpu", 0) - self._requested[node.name]["cpu"]

        return max(with_room, key=free_cpus, default=None)

    def _take_a_new_node(self, mover: _Mover, pool: NodeTemplate) -> bool:
        """Each pod is given a whole node, which is the most that it can take of a pool's growth."""
        if pool.karpenter:
            instance_type = _cheapest_type(mover.needs.requests, pool)
            if instance_type is None or fit(mover.needs, pool, self._used[pool.name]).answer is not Answer.YES:
                return False
            self._used[pool.name].update({name: instance_type.capacity(name).most for name in ("cpu", "memory")})
            self._used[pool.name]["nodes"] += 1
            return True

        # The group that can grow may be in another domain than the one that a spread needs.
        if mover.neighbours.spreads or not fit(mover.needs, pool).is_sure_but_for_room:
            return False
        for group, spare in self._spare_nodes.items():
            if spare > 0 and pool.name in group.label_values:
                self._spare_nodes[group] -= 1
                return True
        return False


def _cheapest_type(requests: Amounts, pool: NodeTemplate) -> InstanceType | None:
    """Return the instance type that Karpenter would most likely launch for the pod alone."""
    wanted = Counter(pool.daemons.most) + Counter(requests)
    rows = [instance_table()[name] for name in names_of(pool.types)]
    holding = [row for row in rows if all(row.allocatable(name).least >= wanted[name] for name in ("cpu", "memory"))]
    return min(holding, key=lambda row: row.usd_per_hour or math.inf, default=None)
