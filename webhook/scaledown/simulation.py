"""Where else pods could run: on nodes that stay and have room, or on those that Karpenter would launch.

`fit` answers for one pod. This keeps the books for several.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import orjson

from webhook.capacity.fit import Answer, Fit, fit, shortage
from webhook.capacity.instances import Types, find_instance, names_of
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.kube import Json
from webhook.kube.selectors import ARCH, label_selector_matches
from webhook.kube.snapshot import Node
from webhook.scaledown.new_nodes import karpenters_attempts
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod


class Home(NamedTuple):
    place: Node | NodeTemplate
    fit: Fit  # `yes` or `maybe`


class Homes:
    """Room that one pod takes is gone for the next, as in the autoscalers' own simulations."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._nodes: list[Node] = []
        self._nodepools = [place for place in state.policy.inventory.places if place.karpenter]
        self._requested = defaultdict(Counter[str], {name: Counter(it) for name, it in state.requested.items()})
        self._used = {name: Counter(nodepool.used) for name, nodepool in state.nodepools.items()}
        self._repelling: list[Json] = state.anti_affinity_terms
        # These keep the work in proportion to the cluster: the pods of a workload are alike, and may be thousands.
        self._needs: dict[object, Needs] = {}
        self._first_open: dict[int, int] = {}  # by the id of a pod's needs
        self._foreign: dict[tuple[int, str], str] = {}
        self.add(node for name, node in state.nodes.items() if name not in state.accelerator_nodes)
        for pod in state.pending:  # they were first
            if not (pod.uses_device or pod.spec.get("schedulingGates")):
                needs = self.needs_of(pod)
                if not self.take(needs):
                    self.launch_cpu_node(needs, reserve=True)

    def add(self, nodes: Iterable[Node]) -> None:
        self._nodes += (node for node in nodes if node.takes_pods)

    def needs_of(self, pod: Pod, arch: str = "") -> Needs:
        spec, labels = pod.spec, pod.metadata.get("labels") or {}
        repelled_by = [term for term in self._repelling if label_selector_matches(term.get("labelSelector"), labels)]
        if (key := hash(orjson.dumps([{**spec, "nodeName": ""}, repelled_by, arch]))) not in self._needs:
            self._needs[key] = Needs.of(spec, repelled_by)._replace(arch=arch)
        return self._needs[key]

    def take(self, needs: Needs) -> Home | None:
        """Reserves room on the first node that is likely to take the pod. `needs` are from `needs_of`."""
        for position in range(self._first_open.get(id(needs), 0), len(self._nodes)):
            node = self._nodes[position]
            requested = self._requested[node.name]
            if not shortage(needs.requests, node.allocatable, requested) and (found := fit(needs, node)).is_likely:
                self._first_open[id(needs)] = position
                requested.update(needs.requests)
                return Home(node, found)
        self._first_open[id(needs)] = len(self._nodes)
        return None

    def give_back(self, node: str, needs: Needs) -> None:
        self._requested[node].subtract(needs.requests)
        self._first_open.clear()

    def launch_for(self, needs: Needs) -> Home | None:
        """Karpenter takes the first NodePool that fits, by weight and then by name, whatever its price."""
        return next(self._launches(needs, self._nodepools), None)

    def first_launch(self, needs: Needs, pod: Pod) -> tuple[Needs, Home | None]:
        """Like `launch_for`, but it heeds the pod's preferences. Also returns the needs that the node would meet."""
        for attempt in karpenters_attempts(needs, pod.spec):
            if home := self.launch_for(attempt):
                return attempt, home
        return needs, None

    def used_of(self, nodepool: NodeTemplate) -> Counter[str]:
        """Return what counts against its limits, with the launches so far."""
        return self._used[nodepool.name]

    def fit_one_launch(self, pods: list[Needs]) -> bool:
        """To consolidate a node, Karpenter launches one other at most."""
        together = sum((Counter(needs.requests) for needs in pods), Counter[str]())
        launches = [self._cpu_launches(needs._replace(requests=together)) for needs in pods]
        return bool(set.intersection(*({home.place.name for home in homes} for homes in launches)))

    def launch_cpu_node(self, needs: Needs, *, reserve: bool) -> Home | None:
        home = next(self._cpu_launches(needs), None)
        if home and reserve and isinstance(home.place, NodeTemplate):
            self._used[home.place.name].update(_smallest_node(needs, home.place))
        return home

    def other_architecture(self, pod: Pod, arch: str) -> str:
        """A place of another architecture that the pod may be sent to. Nothing says what its images are built for."""
        needs = self.needs_of(pod)
        if (key := (id(needs), arch)) not in self._foreign:
            foreign = (node for node in self._nodes if node.labels.get(ARCH, arch) != arch)
            self._foreign[key] = next(
                (f"node {node.name}" for node in foreign if fit(needs, node).answer is not Answer.NO), ""
            )
        launch = next(self._cpu_launches(needs), None)
        others = (self.needs_of(pod, other) for other in ("amd64", "arm64") if other != arch)
        if launch and any(fit(elsewhere, launch.place).is_likely for elsewhere in others):
            return f"NodePool {launch.place.name}"
        return self._foreign[key]

    def _cpu_launches(self, needs: Needs) -> Iterator[Home]:
        return self._launches(needs, [pool for pool in self._nodepools if not pool.accelerator])

    def _launches(self, needs: Needs, pools: list[NodeTemplate]) -> Iterator[Home]:
        homes = (Home(pool, fit(needs, pool, self._used[pool.name])) for pool in pools)
        return (home for home in homes if home.fit.answer is not Answer.NO and home.fit.is_worth_waiting_for)


def _smallest_node(needs: Needs, pool: NodeTemplate) -> dict[str, float]:
    """What a launch takes of a NodePool's limits: a whole node, however little the pod requests."""
    cpus, memory = needs.requests.get("cpu", 0), needs.requests.get("memory", 0)
    sizes = [size for size in _sizes(pool.types) if size[0] > cpus and size[1] > memory]
    return {"nodes": 1, **dict(zip(("cpu", "memory"), min(sizes, default=(cpus, memory)), strict=True))}


@lru_cache(maxsize=256)
def _sizes(types: Types) -> set[tuple[float, float]]:
    """CPUs and bytes of memory."""
    rows = filter(None, map(find_instance, names_of(types)))
    return {(row.cpus, (row.memory_mib or 0) * 2**20) for row in rows}
