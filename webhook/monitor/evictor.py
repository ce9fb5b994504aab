"""Evicts one stray at a time, and no other until its workload is whole again.

In each cycle the monitor first calls `follow_up`, which waits for the last eviction's replacement, and then
`evict_one`. A node that fails the last checks rests for a few cycles. A workload that comes back is evicted no more.
"""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.capacity.prices import rate
from webhook.cluster.client import Answer, Cluster, ClusterError
from webhook.errors import InputError
from webhook.kube import Json
from webhook.log import log
from webhook.monitor import last_checks
from webhook.monitor.blockers import Blocked, EvictionBlocker
from webhook.monitor.controllers import workload_reference
from webhook.monitor.events import Events
from webhook.monitor.in_flight import Eviction, EvictionLease, still_missing
from webhook.monitor.metrics import Metrics
from webhook.scaledown.move import Move, largest_first
from webhook.scaledown.simulation import Simulation
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import brief

_TRIES_A_CYCLE = 3
_WATCHED_SECONDS = 24 * 3600  # for a workload's return


class DueNode(NamedTuple):
    """A node that eviction would free, and that has been idle for long enough."""

    node: AcceleratorNode
    idle_since: float


class _Refusal(NamedTuple):
    why: str
    rests_until: float


class Evictor:
    def __init__(self, cluster: Cluster, events: Events, metrics: Metrics, pause_seconds: float) -> None:
        self._cluster = cluster
        self._events = events
        self._metrics = metrics
        self._pause_seconds = pause_seconds
        self._lease = EvictionLease(cluster)
        self.returned: set[Workload] = set()  # that came back to an accelerator node after an eviction
        self._recent: dict[Workload, Eviction] = {}
        self._refusals: dict[str, _Refusal] = {}  # by node
        self._halted_by: str | None = None  # the UID of the evicted pod whose replacement is stuck

    def notice_returns(self, state: ClusterState) -> None:
        """Note each workload that has a new stray, though it was evicted in the last day."""
        self._recent = {
            workload: eviction
            for workload, eviction in self._recent.items()
            if state.now - eviction.at < _WATCHED_SECONDS
        }
        if not self._recent:
            return
        for pod in _strays(state):
            eviction = self._recent.get(pod.workload)
            if eviction is None or pod.uid in eviction.strays or pod.workload in self.returned:
                continue
            # A rescued pod was let back on purpose, and its own record keeps eviction away for a day.
            if not pod.was_rescued:
                self._note_return(pod)

    def _note_return(self, pod: Pod) -> None:
        self.returned.add(pod.workload)
        self._metrics.count_eviction("returned")
        log("warning", "stray-returned", workload=str(pod.workload), pod=pod.id, node=pod.node_name)
        message = f"After an eviction, {pod.name} is on the accelerator node {pod.node_name}. It is evicted no more."
        self._events.about_workload(pod, "StrayReturned", message, once_for=pod.uid)

    def follow_up(self, state: ClusterState) -> EvictionBlocker | None:
        """Check on the last eviction, whichever monitor made it. Return why there may be no other yet."""
        try:
            waiting_for = self._finish_last_eviction(state)
        except InputError as error:  # such as a missing right, which is no reason to stop counting
            self._metrics.eviction_halted.set(1)
            return EvictionBlocker(Blocked.EARLIER_EVICTION, f"the last eviction could not be checked: {error}")
        if waiting_for:
            return EvictionBlocker(Blocked.EARLIER_EVICTION, f"eviction waits for {waiting_for}")
        self._halted_by = None
        self._metrics.eviction_halted.set(0)
        return None

    def _finish_last_eviction(self, state: ClusterState) -> str | None:
        """Release the Lease if its workload is whole. Otherwise return what it waits for."""
        held = self._lease.read()
        if held is None:
            return None
        eviction = held.eviction
        self._recent[eviction.workload] = eviction
        if missing := still_missing(self._cluster, eviction, state):
            if state.is_past_startup(eviction.at):
                self._halt(eviction, missing, state)
            return f"{eviction.workload}: {missing}"
        self._lease.release(held)
        self._tell_of_its_end(eviction, state)
        return None

    def _tell_of_its_end(self, eviction: Eviction, state: ClusterState) -> None:
        if eviction.workload in state.rescued:
            self._metrics.count_eviction("rescued")
            log("warning", "eviction-undone", workload=str(eviction.workload), pod=eviction.pod)
        else:
            log("info", "eviction-finished", workload=str(eviction.workload), pod=eviction.pod)

    def _halt(self, eviction: Eviction, missing: str, state: ClusterState) -> None:
        self._metrics.eviction_halted.set(1)
        if self._halted_by != eviction.uid:
            self._halted_by = eviction.uid
            self._metrics.count_eviction("failed")
            log("error", "eviction-halted", workload=str(eviction.workload), pod=eviction.pod, cause=missing)
        message = (
            f"accelgate evicted {eviction.pod} {(state.now - eviction.at) / 60:.0f} min ago, and {missing}.\n"
            "It evicts nothing more until this workload is whole or gone."
        )
        self._events.hourly(eviction.controller, "ReplacementStuck", message, eviction.uid, state.now)

    def evict_one(self, due: list[DueNode], state: ClusterState) -> dict[str, EvictionBlocker]:
        """Evict from the first of these nodes that passes the last checks. Return why nodes were left alone."""
        names = {candidate.node.name for candidate in due}
        self._refusals = {name: refusal for name, refusal in self._refusals.items() if name in names}

        # Nodes that were never refused come first, so that those that always are can't crowd them out.
        rested = [candidate for candidate in due if self._rests_until(candidate) <= state.now]
        for candidate in sorted(rested, key=self._rests_until)[:_TRIES_A_CYCLE]:
            try:
                why_not = self._try_to_evict(candidate, state)
            except ClusterError as error:
                why_not = f"it could not be checked: {error}"
            if why_not is None:
                self._refusals.pop(candidate.node.name, None)
                break
            self._note_refusal(candidate.node.name, why_not, state.now)
        return {name: EvictionBlocker(Blocked.LAST_CHECK, refusal.why) for name, refusal in self._refusals.items()}

    def _rests_until(self, candidate: DueNode) -> float:
        refusal = self._refusals.get(candidate.node.name)
        return refusal.rests_until if refusal else 0

    def _note_refusal(self, node_name: str, why: str, now: float) -> None:
        earlier = self._refusals.get(node_name)
        if earlier is None or earlier.why != why:
            log("warning", "eviction-refused", node=node_name, reason=why)
        self._metrics.count_eviction("refused")
        self._refusals[node_name] = _Refusal(why, now + self._pause_seconds)

    def _try_to_evict(self, due: DueNode, state: ClusterState) -> str | None:
        """Evict the node's largest stray, if all of its strays could go. Otherwise return why not."""
        node = due.node
        if objection := self._first_objection(node, state):
            return objection

        pod = largest_first(node.strays)[0]
        eviction = Eviction(
            workload=pod.workload,
            controller=workload_reference(self._cluster, pod),
            pod=pod.name,
            uid=pod.uid,
            at=state.now,
            strays={stray.uid for stray in _strays(state) if stray.workload == pod.workload},
        )
        pods_now = last_checks.pods_now_on(self._cluster, node.name)  # last, to leave a GPU pod the least time
        if change := last_checks.node_has_changed(node, pods_now, state):
            return change

        # The record comes first, so that a monitor that dies now leaves no eviction that nobody follows.
        held = self._lease.acquire(eviction)
        if held is None:
            return None  # another monitor has just begun one
        answer = self._evict(pod, {"resourceVersion": pods_now[pod.id]["metadata"]["resourceVersion"]})
        if answer.status < 400:
            self._tell_of(eviction, due, state)
        elif answer.status < 500:  # after a server's error the pod may be gone all the same
            self._lease.release(held)
        return _refusal(pod, answer)

    def _first_objection(self, node: AcceleratorNode, state: ClusterState) -> str | None:
        """Try each controller's replacement and each stray's eviction as dry runs."""
        move = Move(node, Simulation(state), state)  # the replacements compete for the same room
        one_for_each_controller = {(pod.namespace, str(pod.owner)): pod for pod in largest_first(node.strays)}
        for pod in one_for_each_controller.values():
            if why := last_checks.replacement_fails(self._cluster, pod, node, state, move):
                return f"{pod.workload}: {why}"
        for pod in node.strays:
            if refusal := _refusal(pod, self._evict(pod, {}, dryRun="All")):
                return refusal
        return None

    def _evict(self, pod: Pod, preconditions: Json, **query: str) -> Answer:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid, **preconditions}},
        }
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction"
        return self._cluster.send("POST", path, eviction, 30, **query)

    def _tell_of(self, eviction: Eviction, due: DueNode, state: ClusterState) -> None:
        node, workload = due.node, eviction.workload
        self._recent[workload] = eviction
        self._metrics.count_eviction("evicted")
        cost = "" if node.hourly_cost is None else f" ({rate(node.hourly_cost)})"
        minutes = (state.now - due.idle_since) / 60
        reason = f"it requests no accelerator, and node {node.name}{cost} has used no device for {minutes:.0f} min"
        pod = f"{workload.namespace}/{eviction.pod}"
        log("info", "evicted", pod=pod, workload=str(workload), node=node.name, reason=reason)
        message = f"Evicted {eviction.pod}: {reason}."
        self._events.hourly(eviction.controller, "StrayEvicted", message, eviction.uid, state.now)


def _strays(state: ClusterState) -> Iterator[Pod]:
    return (pod for node in state.accelerator_nodes.values() for pod in node.strays)


def _refusal(pod: Pod, answer: Answer) -> str | None:
    if answer.status < 400:
        return None
    return f"{pod.workload}: its eviction is refused: {brief(answer.body.get('message'), 200)}"
