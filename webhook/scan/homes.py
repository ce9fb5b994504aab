"""Where else a pod could run: on a node that stays and has room, or on one that Karpenter would launch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import orjson

from webhook.decision.running import Running
from webhook.discovery.karpenter import cpu_pool, nodepool_group
from webhook.kube import dig
from webhook.kube.pods import containers
from webhook.kube.selectors import HOSTNAME, NODE_NAME, REQUIRED, Requirement, Term
from webhook.kube.wire import PodSpec
from webhook.policy.inventory import CpuPool
from webhook.scan.facts import Facts
from webhook.scan.kinds import NodeSummary
from webhook.scan.workloads import Constraints, ScannedPod

Requests = tuple[tuple[str, float], ...]

CAPACITY_TYPE = "karpenter.sh/capacity-type"
_NOT_ALWAYS_LISTED = ("cpu", "memory", "pods", "ephemeral-storage")  # by a Node that was written by hand


class Launch(NamedTuple):
    pool: CpuPool
    has_cpu_types: bool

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
        self.add(each for name, each in facts.nodes.items() if name not in facts.accelerator_nodes)
        by_weight = sorted(facts.nodepools.values(), key=lambda it: (it.weight, it.nodepool.name), reverse=True)
        self._launches = [
            Launch(cpu_pool(it.nodepool), nodepool_group(it.nodepool, facts.policy.accelerators).has_cpu_types)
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

    def launch_for(self, pod: Running) -> Launch | None:
        """Karpenter takes the first NodePool that fits, by weight and then by name, whatever its price."""
        constraints = Constraints.of(pod.view.spec)
        selector, terms = constraints.selection
        is_aimed = pod.selects_accelerators(self._facts.policy, self._facts.snapshot)
        for pool, has_cpu_types in self._launches:
            if not constraints.stopped_by(pool.taints) and any(_could_launch(pool, [*selector, *it]) for it in terms):
                return Launch(pool, has_cpu_types and not is_aimed)
        return None


def _could_launch(pool: CpuPool, term: Term) -> bool:
    names_a_node = any(need.key in (HOSTNAME, NODE_NAME) and need.operator == "In" for need in term)
    return not names_a_node and pool.could_meet(term)


def unfollowed_ties(pod: ScannedPod, on_a_new_node: bool) -> list[str]:
    """What else decides where it can run, and isn't worked out here. A new node has no neighbours to avoid."""
    spec = pod.spec
    ties = {
        "volume": any("persistentVolumeClaim" in volume for volume in pod.volumes),
        "pod affinity": dig(spec, "affinity", "podAffinity", REQUIRED),
    }
    if not on_a_new_node:
        spread = dig(spec, "topologySpreadConstraints") or ()
        ties |= {
            "pod anti-affinity": dig(spec, "affinity", "podAntiAffinity", REQUIRED),
            "topology spread": any(each.get("whenUnsatisfiable") != "ScheduleAnyway" for each in spread),
            "host port": any(port.get("hostPort") for it in containers(spec) for port in dig(it.raw, "ports") or ()),
        }
    return [name for name, present in ties.items() if present]
