"""Evicts all of a node's strays or none, from one node a turn, and notices those that come back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from webhook.cluster.client import Answer, Cluster, ClusterError
from webhook.kube import Json
from webhook.log import log
from webhook.monitor import conditions
from webhook.monitor.events import Events
from webhook.scan.facts import AcceleratorNode, Facts
from webhook.scan.homes import Homes
from webhook.scan.prices import rate
from webhook.scan.workloads import ScannedPod, Workload
from webhook.text import brief

RESULTS = ("evicted", "refused", "failed", "returned")

_TRIES_A_TURN = 3
_WATCHED_SECONDS = 24 * 3600  # for a workload's return


class _Evicted(NamedTuple):
    at: float
    strays: frozenset[str]  # the UIDs of all its pods that were on accelerator nodes then


class _Refusal(NamedTuple):
    why: str
    until: float


class Evictor:
    def __init__(self, cluster: Cluster, events: Events, count: Callable[[str], None], pause_seconds: float) -> None:
        self._cluster, self._events, self._count, self._pause_seconds = cluster, events, count, pause_seconds
        self.returned: dict[Workload, str] = {}  # with the node
        self._evicted: dict[Workload, _Evicted] = {}
        self._refusals: dict[str, _Refusal] = {}

    def notice_returns(self, facts: Facts) -> None:
        self._evicted = {key: it for key, it in self._evicted.items() if facts.now - it.at < _WATCHED_SECONDS}
        for pod in _strays(facts) if self._evicted else ():
            evicted = self._evicted.get(pod.workload)
            if evicted and pod.summary.uid not in evicted.strays and pod.workload not in self.returned:
                self.returned[pod.workload] = node = pod.summary.node
                self._count("returned")
                log("warning", "stray-returned", workload=str(pod.workload), pod=pod.id, node=node)
                message = f"After an eviction, {pod.name} is on the accelerator node {node}. It is evicted no more."
                self._events.about_workload(pod, "StrayReturned", message, once_for=pod.summary.uid)

    def free_one(self, due: list[tuple[AcceleratorNode, float]], facts: Facts) -> dict[str, str]:
        """`due` has nodes with the time since which they are idle. Returns why some of them were left alone."""
        names = {each.name for each, _ in due}
        self._refusals = {name: refusal for name, refusal in self._refusals.items() if name in names}
        never = _Refusal("", 0)
        rested = [it for it in due if self._refusals.get(it[0].name, never).until <= facts.now]
        rested.sort(key=lambda it: self._refusals.get(it[0].name, never).until)  # so that every node gets its try
        for each, idle_since in rested[:_TRIES_A_TURN]:
            evicted, why = self._free(each, idle_since, facts)
            if why:
                if why != self._refusals.get(each.name, never).why:
                    log("warning", "eviction-refused", node=each.name, reason=why)
                self._count("failed" if evicted else "refused")
                self._refusals[each.name] = _Refusal(why, facts.now + self._pause_seconds)
            else:
                self._refusals.pop(each.name, None)
            if evicted:
                break
        return {name: refusal.why for name, refusal in self._refusals.items()}

    def _free(self, each: AcceleratorNode, idle_since: float, facts: Facts) -> tuple[list[ScannedPod], str]:
        try:
            why = next(filter(None, self._objections(each, facts)), "")
        except ClusterError as error:  # such as a missing right, which is no reason to stop counting
            why = f"it could not be checked: {error}"
        if why:
            return [], why
        pods_now = conditions.pods_now_on(self._cluster, each.name)  # last, to leave a GPU pod the least time
        if why := conditions.node_has_changed(each, pods_now, facts):
            return [], why
        evicted = []
        try:
            for pod in each.strays:
                # Of two monitors that overlap, only the first finds the pod at this version.
                version = pods_now[pod.id]["metadata"]["resourceVersion"]
                if why := _refusal(pod, self._evict(pod, {"resourceVersion": version})):
                    break
                evicted.append(pod)
        finally:
            self._record(evicted, each, idle_since, facts)
        return evicted, why

    def _objections(self, each: AcceleratorNode, facts: Facts) -> Iterator[str]:
        for namespace in sorted({pod.namespace for pod in each.strays}):
            yield conditions.webhook_is_silent(self._cluster, namespace)
        homes = Homes(facts)  # the replacements compete for the same room
        for pod in {(pod.namespace, str(pod.owner)): pod for pod in each.strays}.values():
            why = conditions.replacement_fails(self._cluster, pod, each, facts, homes, pod.workload in self._evicted)
            yield why and f"{pod.workload}: {why}"
        for pod in each.strays:
            yield _refusal(pod, self._evict(pod, {}, dryRun="All"))

    def _evict(self, pod: ScannedPod, preconditions: Json, **query: str) -> Answer:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.summary.uid, **preconditions}},
        }
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction"
        return self._cluster.send("POST", path, eviction, 30, **query)

    def _record(self, evicted: list[ScannedPod], each: AcceleratorNode, idle_since: float, facts: Facts) -> None:
        for workload in {pod.workload for pod in evicted}:
            uids = frozenset(pod.summary.uid for pod in _strays(facts) if pod.workload == workload)
            self._evicted[workload] = _Evicted(facts.now, uids)
        cost = "" if each.hourly_cost is None else f" ({rate(each.hourly_cost)})"
        minutes = (facts.now - idle_since) / 60
        reason = f"it requests no accelerator, and node {each.name}{cost} has used no device for {minutes:.0f} min"
        for pod in evicted:
            self._count("evicted")
            log("info", "evicted", pod=pod.id, workload=str(pod.workload), node=each.name, reason=reason)
            self._events.about_workload(pod, "StrayEvicted", f"Evicted {pod.name}: {reason}.", once_for=pod.summary.uid)


def _strays(facts: Facts) -> Iterator[ScannedPod]:
    return (pod for each in facts.accelerator_nodes.values() for pod in each.strays)


def _refusal(pod: ScannedPod, answer: Answer) -> str:
    return (
        f"{pod.workload}: its eviction is refused: {brief(answer.body.get('message'), 200)}"
        if answer.status >= 400
        else ""
    )
