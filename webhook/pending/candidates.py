"""How a pod fits each node template and each sort of node.

`candidates_for` asks `fit` about all of them, with the node affinity of the pod's volumes added. Nodes of one instance
type that give the same answer become one `Candidate`. No other pod is read: the scheduler has said if nodes are full.
One node stands for its whole sort (see `lookups.py`), so a larger cluster costs a pod hardly more.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from webhook.capacity.answers import amount_in_words
from webhook.capacity.fit import Answer, Fit, Why, fit, shortage
from webhook.capacity.needs import Needs, Unmodelled
from webhook.capacity.pools import UNGROUPED, NodeTemplate, Source
from webhook.capacity.volumes import with_volumes
from webhook.kube.snapshot import Node
from webhook.pending.lookups import Lookups, NodeSort
from webhook.pending.scheduler_message import SchedulerMessage
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import listed


class CandidateKind(Enum):
    NODE = auto()
    NODEPOOL = auto()
    DECLARED_POOL = auto()
    NODE_GROUP = auto()


_KIND_IN_WORDS = {
    CandidateKind.NODE: "node",
    CandidateKind.NODEPOOL: "NodePool",
    CandidateKind.DECLARED_POOL: "pool",
    CandidateKind.NODE_GROUP: "node group",
}


class Candidate(NamedTuple):
    """One node template, or the nodes of one instance type that give the same answer."""

    members: list[Node] | list[NodeTemplate]
    fit: Fit
    volume_requirement: str | None = None  # what the pod's volume needs and the candidate lacks, if that rules it out
    samples: Sequence[Node] = ()  # the largest node of each sort among the members

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def kind(self) -> CandidateKind:
        first = self.members[0]
        if isinstance(first, Node):
            return CandidateKind.NODE
        if first.karpenter:
            return CandidateKind.NODEPOOL
        if first.source is Source.POLICY:
            return CandidateKind.DECLARED_POOL
        return CandidateKind.NODE_GROUP

    @property
    def kind_in_words(self) -> str:
        return _KIND_IN_WORDS[self.kind]

    @property
    def is_possible(self) -> bool:
        """Whether it may take the pod, now or later."""
        return not _is_ruled_out(self.fit)

    def accelerator(self, state: ClusterState) -> str:
        """Return the name of its accelerator, or "" if it has none."""
        first = self.members[0]
        return _accelerator_of(first, state) if isinstance(first, Node) else first.accelerator

    def __str__(self) -> str:
        if len(self.members) > 1:
            instance_type = self.samples[0].instance_type
            noun = f"{instance_type} nodes" if instance_type else "nodes"
            return f"each of {len(self.members)} {noun}"
        if self.kind is CandidateKind.NODE_GROUP and self.name == UNGROUPED:
            return "the unnamed group of CPU nodes"
        return f"{self.kind_in_words} {self.name}"


def candidates_for(
    pod: Pod, needs: Needs, scheduler: SchedulerMessage, lookups: Lookups, *, everywhere: bool = False
) -> list[Candidate]:
    """Return how a pod with these needs fits the cluster, the best candidate first.

    Unless `everywhere`, a pod that requests a device gets only the candidates that have its accelerator.
    """
    state = lookups.state
    judge = _Judge(pod, needs, scheduler, state)
    candidates = _template_candidates(judge, state, everywhere) + _node_candidates(judge, lookups, everywhere)
    # Of those that fail on a label, the ones that only the volume rules out come nearest.
    return sorted(candidates, key=lambda candidate: (candidate.fit.rank, candidate.volume_requirement is None))


class _Judgement(NamedTuple):
    fit: Fit
    volume_requirement: str | None = None


class _Judge:
    """Holds one pod against many nodes and node templates. What depends on the pod alone is worked out once."""

    def __init__(self, pod: Pod, needs: Needs, scheduler: SchedulerMessage, state: ClusterState) -> None:
        self._pod = pod
        self._needs = needs
        self._state = state
        self._accelerators = [accelerator.name for accelerator in pod.demand.accelerators]
        self._needs_with_volumes = with_volumes(needs, state.volumes_of(pod)) or needs
        self.requirements = [*needs.selection.requirements, *self._needs_with_volumes.selection.requirements]
        self._volumes_narrow_it = self._needs_with_volumes != needs
        # Another scheduler may speak of the pod's whole gang.
        has_default_scheduler = Unmodelled.SCHEDULER not in needs.unmodelled
        self._nodes_are_full = has_default_scheduler and scheduler.found_no_room_for(needs.requests)

    def accepts(self, accelerator: str) -> bool:
        """Return whether the pod requests this accelerator, or none at all."""
        return not self._accelerators or accelerator in self._accelerators

    def judge(self, target: Node | NodeTemplate, accelerator: str) -> _Judgement:
        used = self._state.snapshot.usage(target.name) if isinstance(target, NodeTemplate) else {}
        found = fit(self._needs, target, used)
        if self._volumes_narrow_it and not _is_ruled_out(found):
            found = fit(self._needs_with_volumes, target, used)
            if found.code is Why.SELECTOR:
                blaming_the_volume = Fit(Why.SELECTOR, f"volume, which needs {found.detail}")
                return _Judgement(blaming_the_volume, volume_requirement=found.detail)

        if found.answer is Answer.NO:
            return _Judgement(found)
        if not self.accepts(accelerator):  # `fit` sees no device in an annotation or a claim
            return _Judgement(Fit(Why.TOO_LARGE, f"a pod that needs {listed(self._accelerators)}"))
        if self._nodes_are_full and isinstance(target, Node) and target.takes_pods:
            return _Judgement(self._fit_on_a_full_node(target))
        return _Judgement(found)

    def _fit_on_a_full_node(self, node: Node) -> Fit:
        """Return whether waiting helps. It does only if the pod fits beside the pods that never leave."""
        requests = self._needs.requests
        staying = {} if self._pod.from_daemonset else self._state.daemon_requests(node)
        if lacking := shortage(requests, node.allocatable, staying):
            return Fit(Why.TOO_LARGE, f"{amount_in_words(lacking, requests[lacking])} beside its DaemonSets")
        return Fit(Why.FULL, "the pod")


def _template_candidates(judge: _Judge, state: ClusterState, everywhere: bool) -> list[Candidate]:
    """Return each pool's best template. A NodePool has one for each accelerator that it can launch."""
    best: dict[str, Candidate] = {}
    for template in state.policy.inventory.templates:
        if not (everywhere or judge.accepts(template.accelerator)):
            continue
        judgement = judge.judge(template, template.accelerator)
        if template.name not in best or judgement.fit.rank < best[template.name].fit.rank:
            best[template.name] = Candidate([template], judgement.fit, judgement.volume_requirement)
    return list(best.values())


def _node_candidates(judge: _Judge, lookups: Lookups, everywhere: bool) -> list[Candidate]:
    like_sorts: dict[tuple[str, _Judgement], list[NodeSort]] = {}
    for whole_sort in lookups.node_sorts(judge.requirements):
        accelerator = _accelerator_of(whole_sort.largest, lookups.state)
        if not (everywhere or judge.accepts(accelerator)):
            continue
        for sort, judgement in _judge_sort(judge, whole_sort, accelerator):
            like_sorts.setdefault((sort.largest.instance_type, judgement), []).append(sort)

    candidates = []
    for (_, judgement), sorts in like_sorts.items():
        nodes: list[Node] = []
        for sort in sorts:
            nodes += sort.nodes
        samples = [sort.largest for sort in sorts]
        candidates.append(Candidate(nodes, judgement.fit, judgement.volume_requirement, samples))
    return candidates


def _judge_sort(judge: _Judge, sort: NodeSort, accelerator: str) -> Iterator[tuple[NodeSort, _Judgement]]:
    """Yield the sort with its judgement, or each of its nodes if the pod's size falls between theirs."""
    judgement = judge.judge(sort.largest, accelerator)
    are_of_one_size = sort.smallest.allocatable == sort.largest.allocatable
    if are_of_one_size or judgement.fit.code is Why.SELECTOR or judge.judge(sort.smallest, accelerator) == judgement:
        yield sort, judgement
        return
    for node in sort.nodes:
        yield NodeSort.of([node]), judge.judge(node, accelerator)


def _accelerator_of(node: Node, state: ClusterState) -> str:
    gpu_node = state.accelerator_nodes.get(node.name)
    return gpu_node.accelerator.name if gpu_node else ""


def _is_ruled_out(found: Fit) -> bool:
    """Return whether it is a `no` that doesn't end by itself."""
    return found.answer is Answer.NO and not found.for_now
