"""Busy nodes whose pods would fit on the other nodes, or on a cheaper new one, and the steps that move them."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import NamedTuple

from webhook.capacity.fit import Answer, Why, fit, shortage
from webhook.capacity.instances import COUNTED, InstanceType, find_instance
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.cost.saving import Saving
from webhook.decision.result import FENCING_MODES, Verdict
from webhook.fixes import Fix, advice, on_owner, rolling_owner
from webhook.kube.device_signs import device_sign
from webhook.kube.nodepools import CAPACITY_TYPE
from webhook.kube.pods import REPLACING_KINDS
from webhook.kube.selectors import ARCH, HOSTNAME
from webhook.kube.snapshot import Node
from webhook.kube.taints import CORDON
from webhook.scaledown.cluster_autoscaler import SAFE_TO_EVICT, unsafe_local_volumes
from webhook.scaledown.karpenter import forbids_disruption
from webhook.scaledown.new_nodes import cheapest_node
from webhook.scaledown.simulation import Homes
from webhook.scaledown.verdicts import Departures
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import device_share, gives_as_much
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import counted, listed

_MOST_TRIED = 250  # nodes of one accelerator, which bounds the work and the length of the fix
_ARCHITECTURES = frozenset({"amd64", "arm64"})
_LEAST_SAVING = 0.01  # dollars an hour
_ROUNDING = 1e-9


class _Launch(NamedTuple):
    pool: NodeTemplate
    instance: InstanceType
    hourly_cost: float
    may_be_spot: bool


class _Move(NamedTuple):
    """Where the pods of one node would go."""

    source: AcceleratorNode
    onto: dict[Pod, AcceleratorNode]  # for the pods with devices
    launches: list[_Launch]

    @property
    def hourly_saving(self) -> float:
        return (self.source.hourly_cost or 0) - sum(launch.hourly_cost for launch in self.launches)


def repacks(state: ClusterState, departures: Departures, leaving: Collection[str]) -> Iterator[Saving]:
    """One for each accelerator, as its moves count on each other. The nodes in `leaving` are in other savings."""
    by_accelerator: dict[str, list[AcceleratorNode]] = {}
    for each in state.accelerator_nodes.values():
        by_accelerator.setdefault(each.accelerator.name, []).append(each)
    planner = _Planner(state, departures)
    for nodes in by_accelerator.values():
        # Reserved capacity costs the same when it is idle, so it is as good a home as a busy node.
        in_use = {each.name: each for each in nodes if (each.busy or each.is_prepaid) and each.name not in leaving}
        if moves := planner.plan(list(in_use.values())):
            idle = [each.node for each in nodes if each.name not in in_use]
            yield _saving(moves, planner.would_attract(idle, moves))
    if workloads := sorted(planner.without_architecture):
        message = f"{listed(map(str, workloads), 3)} may fit on less, but could land on another CPU architecture"
        yield Saving(
            "repack", [], workloads, 0, message, advice(f"Give each a nodeSelector for {ARCH}, and scan again.")
        )


class _Planner:
    def __init__(self, state: ClusterState, departures: Departures) -> None:
        self._state, self._departures = state, departures
        self._taken: dict[str, Counter[str]] = {}  # of each node with room
        self._spare: dict[str, float] = {}  # the share of each node's devices that no pod has
        self._launched = {name: Counter(nodepool.used) for name, nodepool in state.nodepools.items()}
        self._by_architecture: dict[str, list[Node]] = {}
        for node in state.nodes.values():
            self._by_architecture.setdefault(_architecture(node), []).append(node)
        self._is_unpinned: dict[tuple[int, str], bool] = {}  # by the id of a pod's needs, and its node's architecture
        self.without_architecture: set[Workload] = set()  # whose moves were given up for that

    @property
    def _homes(self) -> Homes:
        return self._departures.homes

    def plan(self, nodes: list[AcceleratorNode]) -> list[_Move]:
        """It empties the nodes that waste most, into the fullest. A node that takes a pod stays."""
        spare = self._spare
        spare |= {each.name: 1 - sum(device_share(pod, each) or 0 for pod in each.users) for each in nodes}
        with_room = {it.name: it for it in sorted(nodes, key=lambda it: spare[it.name]) if spare[it.name] > 0}
        self._taken |= {name: Counter(self._state.requested[name]) for name in with_room}
        priced = [each for each in nodes if each.hourly_cost and not each.is_prepaid]
        priced.sort(key=lambda it: (-spare[it.name] * (it.hourly_cost or 0), -(it.hourly_cost or 0)))
        moves, staying = [], set[str]()
        candidates = (each for each in priced if each.name not in staying and self._can_be_drained(each))
        for each in islice(candidates, _MOST_TRIED):
            if move := self._try(each, [other for other in with_room.values() if other is not each]):
                moves.append(move)
                staying.update(other.name for other in move.onto.values())
                with_room.pop(each.name, None)
        return moves

    def _can_be_drained(self, each: AcceleratorNode) -> bool:
        return (
            each.node.is_ready  # or its pods would never finish terminating
            and not self._state.is_forbidden("PodDisruptionBudget")
            and all(self._can_move(pod, each.node) for pod in each.users)
            and all(self._can_move(pod, each.node) and not device_sign(pod.spec) for pod in each.strays)
            and self._departures.could_go(_drained(each))
        )

    def _can_move(self, pod: Pod, node: Node) -> bool:
        """Its controller replaces it with no work lost, it is healthy, and nobody has asked that it stay."""
        state, budgets = self._state, self._state.budgets_of(pod)
        return (
            pod.owner.get("kind") in REPLACING_KINDS
            and not (pod.status.unready_since or pod.status.crash_loops)
            and not forbids_disruption(pod, state.now)
            and pod.annotations.get(SAFE_TO_EVICT) not in ("false", "on-completion")
            and not _would_lose_host_data(pod)
            and pod.workload not in state.rescued
            and len(budgets) <= 1
            and all(budget.allowed > 0 for budget in budgets)
            and not (self._is_fenced(pod) and pod.replacement.decision.verdict is Verdict.REJECTED)
            and not self._ignores_a_cordon(pod, node)
        )

    def _ignores_a_cordon(self, pod: Pod, node: Node) -> bool:
        return pod.tolerations.tolerate(CORDON) and (not self._is_fenced(pod) or pod.could_return_to(node))

    def _is_fenced(self, pod: Pod) -> bool:
        return self._state.mode_of(pod.namespace) in FENCING_MODES

    def _replacement(self, pod: Pod) -> Pod:
        return pod.patched_replacement if self._is_fenced(pod) else pod

    def _needs(self, pod: Pod) -> Needs:
        return self._homes.needs_of(self._replacement(pod))

    def _try(self, each: AcceleratorNode, others: list[AcceleratorNode]) -> _Move | None:
        """Keeps the room for the move if it saves money, and otherwise gives it back."""
        largest_first = sorted(each.users, key=lambda pod: -(device_share(pod, each) or 0))
        onto = {pod: other for pod in largest_first if (other := self._take(pod, each, others))}
        left = [pod for pod in largest_first if pod not in onto]
        move, homes = self._move(each, onto, left), {}
        if move and each.strays:
            homes = {pod: home for pod in each.strays if (home := self._homes.take(self._needs(pod)))}
            unsure = [pod for pod in each.strays if pod not in homes or homes[pod].fit.answer is not Answer.YES]
            move = self._move(each, onto, left + unsure)
        if move and self._keeps_its_architecture(each) and self._departures.goes(_drained(each)):
            for launch in move.launches:
                self._launched[launch.pool.name].update(_counted_against_limits(launch.instance, launch.pool))
            return move
        for pod, other in onto.items():
            self._taken[other.name].subtract(self._needs(pod).requests)
            self._spare[other.name] += device_share(pod, other) or 0
        for pod, home in homes.items():
            self._homes.give_back(home.place.name, self._needs(pod))
        return None

    def _keeps_its_architecture(self, each: AcceleratorNode) -> bool:
        """Nothing says what a pod's images are built for, and Graviton types are often the cheapest."""
        own = _architecture(each.node)
        pods = [pod for pod in (*each.users, *each.strays) if own and self._may_leave(own, self._needs(pod))]
        self.without_architecture.update(pod.workload for pod in pods)
        return not pods

    def _may_leave(self, architecture: str, needs: Needs) -> bool:
        """For a node that is there, or one that its first NodePool could launch."""
        if (key := (id(needs), architecture)) not in self._is_unpinned:
            others, launch = _ARCHITECTURES - {architecture}, self._homes.launch_for(needs)
            fits = chain(
                (fit(needs._replace(arch=other), launch.place) for other in others if launch),
                (fit(needs, node) for other in others for node in self._by_architecture.get(other, ())),
            )
            self._is_unpinned[key] = any(it.is_worth_waiting_for and it.code is not Why.NO_KNOWN_TYPE for it in fits)
        return self._is_unpinned[key]

    def _take(self, pod: Pod, source: AcceleratorNode, others: list[AcceleratorNode]) -> AcceleratorNode | None:
        needs = self._needs(pod)
        for other in others:
            taken = self._taken[other.name]
            if shortage(needs.requests, other.node.allocatable, taken) or not gives_as_much(other, source):
                continue
            # Neuron's devices and cores are two resources, and the same hardware.
            share = device_share(pod, other) or 0
            if share <= self._spare[other.name] + _ROUNDING and fit(needs, other.node).answer is Answer.YES:
                taken.update(needs.requests)
                self._spare[other.name] -= share
                return other
        return None

    def _move(self, each: AcceleratorNode, onto: dict[Pod, AcceleratorNode], left: list[Pod]) -> _Move | None:
        """Only Karpenter is known to launch the cheapest type, and a spot node's real price may be below that."""
        if left and (each.nodepool is None or each.is_spot):
            return None
        by_pool: dict[int, tuple[NodeTemplate, list[Needs]]] = {}
        for pod in left:
            needs, home = self._homes.first_launch(self._needs(pod), self._replacement(pod))
            if not (home and home.fit.answer is Answer.YES and isinstance(home.place, NodeTemplate)):
                return None
            by_pool.setdefault(id(home.place), (home.place, []))[1].append(needs)
        launches = [self._cheapest(pool, pods, each.hourly_cost or 0) for pool, pods in by_pool.values()]
        move = _Move(each, onto, list(filter(None, launches)))
        return move if all(launches) and move.hourly_saving >= _LEAST_SAVING else None

    def _cheapest(self, pool: NodeTemplate, pods: list[Needs], below: float) -> _Launch | None:
        """Karpenter puts pods that wait together on one node, even where several small ones would cost less."""
        node = cheapest_node(pool, pods, self._launched[pool.name])
        if node is None:
            return None
        cost = self._state.prices.hourly.get(node.instance.name, below)
        return _Launch(pool, node.instance, cost, _may_get_spot(pods, pool)) if cost < below else None

    def would_attract(self, idle: list[Node], moves: list[_Move]) -> list[Node]:
        """The scheduler prefers an empty node, and a pod that landed on one would keep it up."""
        moved = {id(needs): needs for move in moves for needs in map(self._needs, move.source.users)}.values()
        return [it for it in idle if it.takes_pods and any(fit(needs, it).answer is not Answer.NO for needs in moved)]


def _architecture(node: Node) -> str:
    row = find_instance(node.instance_type)
    return node.labels.get(ARCH) or (row.arch if row else "")


def _may_get_spot(pods: list[Needs], pool: NodeTemplate) -> bool:
    asked = (need for needs in pods for need in needs.selection.requirements if need.key == CAPACITY_TYPE)
    return pool.allows_spot and all(need.accepts("spot") for need in asked)


def _would_lose_host_data(pod: Pod) -> bool:
    on_the_host = {volume.get("name") for volume in pod.volumes if "hostPath" in volume}
    return pod.annotations.get(SAFE_TO_EVICT) != "true" and not on_the_host.isdisjoint(unsafe_local_volumes(pod))


def _drained(each: AcceleratorNode) -> AcceleratorNode:
    return each.without([*each.users, *each.strays])


def _counted_against_limits(instance: InstanceType, pool: NodeTemplate) -> dict[str, float]:
    limited = COUNTED.intersection(pool.karpenter.limits if pool.karpenter else ())
    return {"nodes": 1, **{resource: instance.capacity(resource).most for resource in limited}}


def _saving(moves: list[_Move], idle: list[Node]) -> Saving:
    names = [move.source.name for move in moves]
    kept = {other.name for move in moves for other in move.onto.values()}
    new = Counter(launch.instance.name for move in moves for launch in move.launches)
    places = [listed(sorted(kept), 3), listed(counted(count, f"new {name} node") for name, count in new.items())]
    message = f"the pods on {listed(names, 3)} would fit on {' and '.join(filter(None, places))}"
    if any(map(_changes_the_model, moves)):
        message += ". Some would get another model of device, as nothing in their spec rules that out"
    if any(map(_moves_to_spot, moves)):
        message += ". Some could get a spot node, which can be interrupted"
    workloads = sorted({pod.workload for move in moves for pod in (*move.source.users, *move.source.strays)})
    fix = advice("Keep new pods off them:", "kubectl", "cordon", *(f"node/{name}" for name in names))
    # A selector, since an idle node may be gone by then.
    hosts = f"--selector={HOSTNAME} in ({','.join(node.labels.get(HOSTNAME, node.name) for node in idle)})"
    fix += advice("And off the idle nodes, which should go too:", "kubectl", "cordon", hosts) if idle else ()
    fix += tuple(step for move in moves for step in _drain(move.source))
    fix += advice("Open the idle nodes that are left:", "kubectl", "uncordon", hosts) if idle else ()
    return Saving("repack", names, workloads, sum(move.hourly_saving for move in moves), message, fix)


def _moves_to_spot(move: _Move) -> bool:
    is_offered = any(other.is_spot for other in move.onto.values()) or any(it.may_be_spot for it in move.launches)
    return is_offered and not move.source.is_spot


def _changes_the_model(move: _Move) -> bool:
    types = [each.node.instance_type for each in (move.source, *move.onto.values())]
    rows = [*map(find_instance, types), *(launch.instance for launch in move.launches)]
    return len({row.model for row in rows if row and row.model}) > 1


def _drain(each: AcceleratorNode) -> Fix:
    node, volumes = f"node/{each.name}", [it for pod in (*each.users, *each.strays) for it in pod.volumes]
    text, flags = "Move its pods, which restarts them:", ["--ignore-daemonsets"]
    if any("emptyDir" in volume for volume in volumes):
        text, flags = "Move its pods, which restarts them with empty emptyDirs:", [*flags, "--delete-emptydir-data"]
    fix = advice(text, "kubectl", "drain", node, *flags)
    for owner in dict.fromkeys(filter(None, map(rolling_owner, each.users))):
        fix += on_owner("Wait until they are Ready:", owner, "rollout", "status")
    if each.nodepool is None:
        return fix
    return fix + advice("Have Karpenter end the instance:", "kubectl", "delete", node, "--ignore-not-found")
