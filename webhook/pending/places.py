"""How a pod fits each pool and sort of node. It reads no other pod: the scheduler has said if nodes are full."""

import re
from typing import NamedTuple

from webhook.capacity.answers import amount_in_words
from webhook.capacity.fit import Answer, Fit, Why, fit, shortage
from webhook.capacity.needs import Needs, Unmodelled
from webhook.capacity.pools import UNGROUPED, NodeTemplate, Source
from webhook.capacity.volumes import with_volumes
from webhook.kube.snapshot import Node
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import listed

_VOLUME = "its volume"  # in place of a label's key, where the node affinity of a volume is to blame
# The scheduler's words for a node that it ruled out by something that `fit` doesn't model, and our own for that.
_TIES = {
    "volume node affinity conflict": "the zone of its volume",
    "PersistentVolume's node affinity": "the zone of its volume",
    "no available volume zone": "the zone of its volume",
    "available persistent volumes": "the lack of a volume for its claim",
    "exceed max volume count": "their number of volumes",
    "ReadWriteOncePod": "a ReadWriteOncePod volume that another pod has",
    "no available disk": "a disk that another pod has",
    "enough free storage": "a lack of storage for its volume",
    "anti-affinity rules": "pod anti-affinity",
    "pod affinity rules": "its pod affinity",
    "topology spread constraints": "its topology spread",
    "free ports": "its host port",
    "cannot allocate all claims": "the lack of a free device for its claim",
}
_CLAUSE = re.compile(r"[:,.] [0-9]+ ([^,]*)")
# The scheduler tries these first, so a node that fails on anything else has room.
_UP_TO_ROOM = re.compile(r"Insufficient|Too many pods|taint|affinity/selector|unschedulable|node name|NodeAffinity")


class Place(NamedTuple):
    """A pool, or the nodes of one type that give the same answer."""

    members: list[Node] | list[NodeTemplate]
    fit: Fit

    @property
    def nodes(self) -> list[Node]:
        return [member for member in self.members if isinstance(member, Node)]

    @property
    def volume_needs(self) -> str:
        """The requirement of the pod's volume that rules the place out, if one does."""
        return self.fit.detail.partition("needs ")[2] if self.fit.about == _VOLUME else ""

    def is_accelerated(self, state: ClusterState) -> bool:
        first = self.members[0]
        return first.name in state.accelerator_nodes if isinstance(first, Node) else bool(first.accelerator)

    @property
    def kind(self) -> str:
        if isinstance(first := self.members[0], Node):
            return "node"
        return "NodePool" if first.karpenter else "pool" if first.source is Source.POLICY else "node group"

    @property
    def name(self) -> str:
        return self.members[0].name

    def __str__(self) -> str:
        if len(nodes := self.nodes) > 1:
            return " ".join(filter(None, [f"each of {len(nodes)}", nodes[0].instance_type, "nodes"]))
        is_unnamed = (self.kind, self.name) == ("node group", UNGROUPED)
        return "the unnamed group of CPU nodes" if is_unnamed else f"{self.kind} {self.name}"


def ties_of(pod: Pod) -> list[str]:
    """What ruled out nodes besides their labels, taints and room, as the scheduler says."""
    said = _before_preemption(pod)
    ties = list(dict.fromkeys(ours for theirs, ours in _TIES.items() if theirs in said))
    # Ports are checked before room, so the node with the port in use may be one that wouldn't suit the pod anyway.
    return [*ties, "or a lack of room"] if "free ports" in said and "Insufficient" in said else ties


def _before_preemption(pod: Pod) -> str:
    return pod.status.scheduler_message.partition("preemption:")[0]


def _are_nodes_full(pod: Pod, needs: Needs) -> bool:
    """Whether the scheduler found no room on any node that suits the pod."""
    said = _before_preemption(pod)
    out_of_room = ["Too many pods", *(f"Insufficient {resource}" for resource in needs.requests)]
    return (
        any(words in said for words in out_of_room)
        and all(map(_UP_TO_ROOM.search, _CLAUSE.findall(said)))
        and not ties_of(pod)
        and Unmodelled.SCHEDULER not in needs.unmodelled  # another one may speak of the pod's whole gang
    )


def _on_a_full_node(pod: Pod, needs: Needs, node: Node, state: ClusterState) -> Fit:
    """Waiting helps only if the pod fits beside the pods that never leave."""
    staying = {} if pod.from_daemonset else state.daemon_requests(node)
    if lacking := shortage(needs.requests, node.allocatable, staying):
        return Fit(Why.TOO_LARGE, f"{amount_in_words(lacking, needs.requests[lacking])} beside its DaemonSets")
    return Fit(Why.FULL, "the pod")


def _fit_with_volumes(needs: Needs, mounting: Needs, place: Node | NodeTemplate, state: ClusterState) -> Fit:
    """`mounting` are the pod's needs together with its volumes' node affinity."""
    used = state.snapshot.usage(place.name) if isinstance(place, NodeTemplate) else {}
    found = fit(needs, place, used)
    if mounting == needs or (found.answer is Answer.NO and not found.for_now):
        return found
    found = fit(mounting, place, used)
    return Fit(Why.SELECTOR, f"volume, which needs {found.detail}", _VOLUME) if found.code is Why.SELECTOR else found


def places_for(pod: Pod, needs: Needs, state: ClusterState, *, everywhere: bool = False) -> list[Place]:
    """The best first. Unless `everywhere`, a pod that requests a device gets only the places with its accelerator."""
    wanted = [accelerator.name for accelerator in pod.demand.accelerators]
    are_full = _are_nodes_full(pod, needs)
    mounting = with_volumes(needs, state.volumes_of(pod)) or needs

    def judged(place: Node | NodeTemplate, accelerator: str) -> Fit | None:
        has_the_device = not wanted or accelerator in wanted
        if not (has_the_device or everywhere):
            return None
        found = _fit_with_volumes(needs, mounting, place, state)
        if found.answer is Answer.NO:
            return found
        if not has_the_device:  # `fit` sees no device in an annotation or a claim
            return Fit(Why.TOO_LARGE, f"a pod that needs {listed(wanted)}")
        if are_full and isinstance(place, Node) and place.takes_pods:
            return _on_a_full_node(pod, needs, place, state)
        return found

    pools: dict[str, Place] = {}  # a NodePool is a place for each accelerator that it can launch
    for pool in state.policy.inventory.places:
        if (found := judged(pool, pool.accelerator)) and (
            pool.name not in pools or found.rank < pools[pool.name].fit.rank
        ):
            pools[pool.name] = Place([pool], found)
    alike: dict[tuple[str, Fit], list[Node]] = {}
    for name, node in state.nodes.items():
        each = state.accelerator_nodes.get(name)
        if found := judged(node, each.accelerator.name if each else ""):
            alike.setdefault((node.instance_type, found), []).append(node)
    places = [*pools.values(), *(Place(nodes, found) for (_, found), nodes in alike.items())]
    return sorted(places, key=lambda place: (place.fit.rank, not place.volume_needs))
