"""Evicts one stray at a time, and no other until its workload is whole again."""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.capacity.prices import rate
from webhook.cluster.client import Answer, Cluster, ClusterError
from webhook.decision.record import RESCUED
from webhook.errors import InputError
from webhook.kube import Json
from webhook.log import log
from webhook.monitor import last_checks
from webhook.monitor.controllers import workload_reference
from webhook.monitor.events import Events
from webhook.monitor.in_flight import Eviction, EvictionLease, still_missing
from webhook.monitor.metrics import Metrics
from webhook.monitor.move import Move, largest_first
from webhook.scaledown.simulation import Homes
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import brief

_TRIES_A_TURN = 3
_WATCHED_SECONDS = 24 * 3600  # for a workload's return


class Due(NamedTuple):
    """A node that eviction would free, and that has been idle for long enough."""

    node: AcceleratorNode
    idle_since: float


class _Refusal(NamedTuple):
    why: str
    until: float


_NO_REFUSAL = _Refusal("", 0)


class Evictor:
    def __init__(self, cluster: Cluster, events: Events, metrics: Metrics, pause_seconds: float) -> None:
        self._cluster, self._events, self._metrics, self._pause_seconds = cluster, events, metrics, pause_seconds
        self._lease = EvictionLease(cluster)
        self.returned: dict[Workload, str] = {}  # with the node
        self._recent: dict[Workload, Eviction] = {}
        self._refusals: dict[str, _Refusal] = {}
        self._halted_by = ""  # the UID of the evicted pod whose replacement is stuck

    def notice_returns(self, state: ClusterState) -> None:
        self._recent = {key: it for key, it in self._recent.items() if state.now - it.at < _WATCHED_SECONDS}
        for pod in _strays(state) if self._recent else ():
            eviction = self._recent.get(pod.workload)
            # A rescued pod was let back on purpose, and its own record keeps eviction away for a day.
            has_returned = eviction and pod.uid not in eviction.strays and RESCUED not in pod.record
            if has_returned and pod.workload not in self.returned:
                self.returned[pod.workload] = node = pod.node_name
                self._metrics.count_eviction("returned")
                log("warning", "stray-returned", workload=str(pod.workload), pod=pod.id, node=node)
                message = f"After an eviction, {pod.name} is on the accelerator node {node}. It is evicted no more."
                self._events.about_workload(pod, "StrayReturned", message, once_for=pod.uid)

    def follow_up(self, state: ClusterState) -> str:
        """Checks on the last eviction, whichever monitor made it. Returns why there may be no other yet."""
        try:
            if held := self._lease.read():
                eviction = self._recent[held.eviction.workload] = held.eviction
                if missing := still_missing(self._cluster, eviction, state):
                    if state.is_past_startup(eviction.at):
                        self._halt(eviction, missing, state)
                    return f"eviction waits for {eviction.workload}: {missing}"
                self._lease.release(held)
                self._tell_of_its_end(eviction, state)
        except InputError as error:  # such as a missing right, which is no reason to stop counting
            self._metrics.eviction_halted.set(1)
            return f"the last eviction could not be checked: {error}"
        self._halted_by = ""
        self._metrics.eviction_halted.set(0)
        return ""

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

    def evict_one(self, due: list[Due], state: ClusterState) -> dict[str, str]:
        """From the first of these nodes that passes the last checks. Returns why it left nodes alone."""
        names = {each.node.name for each in due}
        self._refusals = {name: refusal for name, refusal in self._refusals.items() if name in names}

        def rests_until(each: Due) -> float:
            return self._refusals.get(each.node.name, _NO_REFUSAL).until

        rested = sorted((each for each in due if rests_until(each) <= state.now), key=rests_until)
        for each in rested[:_TRIES_A_TURN]:
            name = each.node.name
            try:
                why = self._try(each, state)
            except ClusterError as error:
                why = f"it could not be checked: {error}"
            if not why:
                self._refusals.pop(name, None)
                break
            if why != self._refusals.get(name, _NO_REFUSAL).why:
                log("warning", "eviction-refused", node=name, reason=why)
            self._metrics.count_eviction("refused")
            self._refusals[name] = _Refusal(why, state.now + self._pause_seconds)
        return {name: refusal.why for name, refusal in self._refusals.items()}

    def _try(self, due: Due, state: ClusterState) -> str:
        """Evicts one of the node's strays, if all of them could go. Returns why not."""
        node = due.node
        pod = largest_first(node.strays)[0]
        if why := next(filter(None, self._objections(node, state)), ""):
            return why
        eviction = Eviction(
            workload=pod.workload,
            controller=workload_reference(self._cluster, pod),
            pod=pod.name,
            uid=pod.uid,
            at=state.now,
            strays={stray.uid for stray in _strays(state) if stray.workload == pod.workload},
        )
        pods_now = last_checks.pods_now_on(self._cluster, node.name)  # last, to leave a GPU pod the least time
        if why := last_checks.node_has_changed(node, pods_now, state):
            return why
        # The record comes first, so that a monitor that dies now leaves no eviction that nobody follows.
        if not (held := self._lease.acquire(eviction)):
            return ""  # another monitor has just begun one
        answer = self._evict(pod, {"resourceVersion": pods_now[pod.id]["metadata"]["resourceVersion"]})
        if answer.status < 400:
            self._tell_of(eviction, due, state)
        elif answer.status < 500:  # after a server's error the pod may be gone all the same
            self._lease.release(held)
        return _refusal(pod, answer)

    def _objections(self, node: AcceleratorNode, state: ClusterState) -> Iterator[str]:
        move = Move(node, Homes(state), state)  # the replacements compete for the same room
        for pod in {(pod.namespace, str(pod.owner)): pod for pod in largest_first(node.strays)}.values():
            why = last_checks.replacement_fails(self._cluster, pod, node, state, move)
            yield why and f"{pod.workload}: {why}"
        for pod in node.strays:
            yield _refusal(pod, self._evict(pod, {}, dryRun="All"))

    def _evict(self, pod: Pod, preconditions: Json, **query: str) -> Answer:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid, **preconditions}},
        }
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction"
        return self._cluster.send("POST", path, eviction, 30, **query)

    def _tell_of(self, eviction: Eviction, due: Due, state: ClusterState) -> None:
        node, workload = due.node, eviction.workload
        self._recent[workload] = eviction
        self._metrics.count_eviction("evicted")
        cost = "" if node.hourly_cost is None else f" ({rate(node.hourly_cost)})"
        minutes = (state.now - due.idle_since) / 60
        reason = f"it requests no accelerator, and node {node.name}{cost} has used no device for {minutes:.0f} min"
        pod = f"{workload.namespace}/{eviction.pod}"
        log("info", "evicted", pod=pod, workload=str(workload), node=node.name, reason=reason)
        self._events.hourly(
            eviction.controller, "StrayEvicted", f"Evicted {eviction.pod}: {reason}.", eviction.uid, state.now
        )


def _strays(state: ClusterState) -> Iterator[Pod]:
    return (pod for node in state.accelerator_nodes.values() for pod in node.strays)


def _refusal(pod: Pod, answer: Answer) -> str:
    if answer.status < 400:
        return ""
    return f"{pod.workload}: its eviction is refused: {brief(answer.body.get('message'), 200)}"
