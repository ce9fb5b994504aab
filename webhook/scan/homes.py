"""Where else a pod could run: on a node that stays and has room, or on one that Karpenter would launch."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import orjson

from webhook.capacity.instances import PROVISIONER_DOMAINS, TYPE_KEYS
from webhook.capacity.karpenter import cpu_pool, nodepool_group
from webhook.capacity.pools import OS, CpuPool
from webhook.decision.existing import Running
from webhook.kube import Json, dig
from webhook.kube.pods import containers
from webhook.kube.selectors import HOSTNAME, NODE_NAME, REQUIRED, Requirement, Term, label_selector_matches
from webhook.kube.wire import PodSpec
from webhook.scan.facts import Facts
from webhook.scan.kinds import NodeSummary
from webhook.scan.workloads import Constraints

Requests = tuple[tuple[str, float], ...]

CAPACITY_TYPE = "karpenter.sh/capacity-type"
_SIZE_KEYS = (*TYPE_KEYS, *(f"{domain}/instance-size" for domain in PROVISIONER_DOMAINS))
_GIB_A_CPU = {"c": 2.625, "m": 4, "t": 4, "r": 8}  # at most
# Karpenter launches no CPU node for any other resource.
_IS_COUNTED = re.compile(r"cpu|memory|pods|ephemeral-storage|vpc\.amazonaws\.com/.*").fullmatch
_NOT_ALWAYS_LISTED = ("cpu", "memory", "pods", "ephemeral-storage")  # by a Node that was written by hand


class Launch(NamedTuple):
    pool: CpuPool
    has_cpu_types: bool
    headroom: dict[str, float]

    @property
    def may_be_spot(self) -> bool:
        return self.pool.could_meet([Requirement(CAPACITY_TYPE, "In", ("spot",))])


class Homes:
    """Room that one pod takes is gone for the next, as in the autoscalers' own simulations."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._nodes: list[NodeSummary] = []
        self._taken: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        # These keep the work in proportion to the cluster: the pods of a workload are alike, and may be thousands.
        self._admits: dict[bytes, dict[str, bool]] = defaultdict(dict)
        self._first_open: dict[tuple[bytes, Requests], int] = {}
        self._repelling: list[Json] = [term for packed in facts.repelling for term in orjson.loads(packed)]
        self._repelled: dict[object, list[Json]] = {}  # by a pod's labels
        self.add(each for name, each in facts.nodes.items() if name not in facts.accelerator_nodes)
        by_weight = sorted(facts.nodepools.values(), key=lambda it: (it.weight, it.nodepool.name), reverse=True)
        self._launches = [
            Launch(
                cpu_pool(it.nodepool),
                nodepool_group(it.nodepool, facts.policy.accelerators).has_cpu_types,
                dict(it.headroom),
            )
            for it in by_weight
            if it.can_launch
        ]

    def add(self, nodes: Iterable[NodeSummary]) -> None:
        self._nodes += (each for each in nodes if each.takes_pods)

    def take(self, spec: PodSpec, requests: Requests) -> str | None:
        """Reserves room on the first node that the pod can run on, and returns its name."""
        key = orjson.dumps([spec.get("nodeSelector"), spec.get("tolerations"), dig(spec, "affinity", "nodeAffinity")])
        admits, constraints = self._admits[key], Constraints.of(spec)
        for position in range(self._first_open.get((key, requests), 0), len(self._nodes)):
            node = self._nodes[position].node
            if admits.get(node.name) is False or not self._has_room(self._nodes[position], requests):
                continue
            if node.name not in admits:
                admits[node.name] = constraints.selects(node) and not constraints.stopped_by(node.taints)
            if admits[node.name]:
                self._first_open[key, requests] = position
                for resource, amount in requests:
                    self._taken[node.name][resource] += amount
                return node.name
        self._first_open[key, requests] = len(self._nodes)
        return None

    def give_back(self, node: str, requests: Requests) -> None:
        for resource, amount in requests:
            self._taken[node][resource] -= amount
        self._first_open.clear()

    def _has_room(self, each: NodeSummary, requests: Requests) -> bool:
        requested, taken = self._facts.requested[each.node.name], self._taken[each.node.name]
        for resource, amount in requests:
            if (offered := each.allocatable.get(resource)) is None and resource in _NOT_ALWAYS_LISTED:
                continue
            if requested[resource] + taken[resource] + amount > (offered or 0) * (1 + 1e-9):
                return False
        return True

    def launch_for(self, pod: Running, requests: Requests) -> Launch | None:
        """Karpenter takes the first NodePool that fits, by weight and then by name, whatever its price."""
        return next(self._fitting(pod, requests), None)

    def fit_one_launch(self, pods: list[tuple[Running, Requests]]) -> bool:
        """To consolidate a node, Karpenter launches one other at most."""
        together: dict[str, float] = defaultdict(float)
        for resource, amount in (each for _, requests in pods for each in requests):
            together[resource] += amount
        fitting = [self._fitting(pod, tuple(together.items())) for pod, _ in pods]
        return bool(set.intersection(*({it.pool.name for it in each if it.has_cpu_types} for each in fitting)))

    def launch_cpu_node(self, pod: Running, requests: Requests, *, reserve: bool) -> bool:
        launch = next((each for each in self._fitting(pod, requests) if each.has_cpu_types), None)
        if launch and reserve:
            asked = dict(requests)
            launch.headroom.update({name: left - asked.get(name, 0) for name, left in launch.headroom.items()})
        return launch is not None

    def unfollowed_ties(self, pod: Running, on_a_new_node: bool) -> list[str]:
        """What else decides where it can run, and isn't worked out here."""
        spec, labels = pod.view.spec, pod.view.metadata.get("labels") or {}
        if (key := frozenset(labels.items())) not in self._repelled:
            self._repelled[key] = [
                it for it in self._repelling if label_selector_matches(it.get("labelSelector"), labels)
            ]
        spread = dig(spec, "topologySpreadConstraints") or ()

        def bind(terms: Iterable[Json]) -> bool:  # a new node has no pods on it, but its zone may
            return any(not on_a_new_node or term.get("topologyKey") != HOSTNAME for term in terms)

        ties = {
            "volume": any("persistentVolumeClaim" in volume for volume in dig(spec, "volumes") or ()),
            "pod affinity": dig(spec, "affinity", "podAffinity", REQUIRED),
            "pod anti-affinity": bind(
                [*(dig(spec, "affinity", "podAntiAffinity", REQUIRED) or ()), *self._repelled[key]]
            ),
            "topology spread": bind(each for each in spread if each.get("whenUnsatisfiable") != "ScheduleAnyway"),
            "host port": not on_a_new_node
            and any(port.get("hostPort") for it in containers(spec) for port in dig(it.raw, "ports") or ()),
            "scheduler": dig(spec, "schedulerName") not in (None, "default-scheduler"),
        }
        return [name for name, present in ties.items() if present]

    def _fitting(self, pod: Running, requests: Requests) -> Iterator[Launch]:
        (selector, terms), tolerations = Constraints.of(pod.view.spec)
        for launch in self._launches if all(_IS_COUNTED(resource) for resource, amount in requests if amount) else ():
            pool = launch.pool
            if any(amount > launch.headroom.get(resource, math.inf) for resource, amount in requests):
                continue
            if (pool.is_windows and OS not in (pod.view.spec.get("nodeSelector") or ())) or _is_too_small(
                pool, requests
            ):
                continue
            if not tolerations.stopped_by(pool.taints) and any(_could_launch(pool, [*selector, *it]) for it in terms):
                yield launch


def _is_too_small(pool: CpuPool, requests: Requests) -> bool:
    """As far as its requirements show. A node never offers all that its type has."""
    cpus, mib = int(dict(requests).get("cpu", 0)), int(dict(requests).get("memory", 0) / 2**20)
    more = [
        Requirement(f"{domain}/instance-{fact}", "Gt", (str(amount),))
        for domain in PROVISIONER_DOMAINS
        for fact, amount in (("cpu", cpus), ("memory", mib))
    ]
    named = [need.values for key in _SIZE_KEYS for need in pool.labels.get(key, ()) if need.operator == "In"]
    too_small = (all(_most_cpus(name) <= cpus or _most_mib(name) <= mib for name in names) for names in named)
    return not pool.could_meet(more) or any(too_small)


def _most_mib(type_or_size: str) -> float:
    match = re.match(r"([cmrt])[5-9].*\.|(t)[234].*\.", type_or_size)
    return _most_cpus(type_or_size) * _GIB_A_CPU[match[1] or match[2]] * 1024 if match else math.inf


def _most_cpus(type_or_size: str) -> float:
    """On EC2 an xlarge has four vCPUs, or fewer."""
    match = re.fullmatch(r"([0-9]{0,3})xlarge|large|medium", type_or_size.rpartition(".")[2])
    return math.inf if not match else 2 if match[1] is None else 4 * int(match[1] or 1)


def _could_launch(pool: CpuPool, term: Term) -> bool:
    names_a_node = any(need.key in (HOSTNAME, NODE_NAME) and need.operator == "In" for need in term)
    return not names_a_node and pool.could_meet(term)
