"""Kubernetes Events, where `kubectl describe` shows them to a workload's owner."""

import hashlib
import time
from collections.abc import Iterator
from itertools import islice

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import Json, dig, pods
from webhook.kube.times import written
from webhook.log import log
from webhook.monitor.conditions import controller_of
from webhook.scan.facts import Facts
from webhook.scan.findings import Finding
from webhook.scan.prices import rate
from webhook.scan.report import Report, fix_text
from webhook.scan.workloads import ScannedPod, Workload
from webhook.text import listed, printable

_LIFETIME_SECONDS = 3600  # the API server's default, after which an Event must be written anew
_MOST_A_TURN = 20
_LONGEST_MESSAGE = 2000


class Events:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._told_at: dict[Workload | str, float] = {}

    def tell_holders(self, report: Report, facts: Facts) -> None:
        """Once an hour, on each workload that holds a node, and on each node that its own settings hold."""
        self._told_at = {key: at for key, at in self._told_at.items() if facts.now - at < _LIFETIME_SECONDS}
        for holder, findings in islice(self._untold(report), _MOST_A_TURN):
            self._told_at[holder] = facts.now
            first, hour = findings[0], f"{holder} {facts.now // _LIFETIME_SECONDS}"
            each, message = facts.accelerator_nodes[first.node or ""], _held_message(findings)
            if pod := next((pod for pod in each.pods if pod.id == first.pod), None):
                self.about_workload(pod, "HoldsIdleNode", message, once_for=hour)
            else:
                node = {"apiVersion": "v1", "kind": "Node", "name": each.name, "uid": each.name}  # as a kubelet does
                self._create("default", node, "IdleNodeHeld", message, hour)

    def _untold(self, report: Report) -> Iterator[tuple[Workload | str, list[Finding]]]:
        by_holder: dict[Workload | str, list[Finding]] = {}
        for finding in report.findings:
            if finding.code == "scale-down-blocked":
                by_holder.setdefault(finding.workload or finding.node or "", []).append(finding)
        return ((holder, findings) for holder, findings in by_holder.items() if holder not in self._told_at)

    def about_workload(self, pod: ScannedPod, reason: str, message: str, once_for: str) -> None:
        self._create(pod.namespace, self._reference(pod), reason, message, once_for)

    def _reference(self, pod: ScannedPod) -> Json:
        owner: object = pod.owner or {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.summary.uid}
        if pod.workload.kind == "Deployment":
            try:  # `kubectl describe` goes by the UID, which only the ReplicaSet has
                owner = pods.controller_of(pods.metadata_of(controller_of(self._cluster, pod) or {})) or owner
            except ClusterError as error:
                log("warning", "event-owner-unread", workload=str(pod.workload), error=str(error))
        return {key: dig(owner, key) for key in ("apiVersion", "kind", "name", "uid")} | {"namespace": pod.namespace}

    def _create(self, namespace: str, about: Json, reason: str, message: str, once_for: str) -> None:
        # A name that follows from the occasion lets the API server refuse a second monitor's copy.
        name, now = (
            f"accelgate.{hashlib.sha256(f'{reason} {once_for}'.encode()).hexdigest()[:32]}",
            written(time.time()),
        )
        event = {
            "metadata": {"name": name},
            "involvedObject": about,
            "type": "Warning",
            "reason": reason,
            "message": _shortened(message),
            "source": {"component": "accelgate-monitor"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self._cluster.call("POST", f"/api/v1/namespaces/{namespace}/events", event, 10)
        except ClusterError as error:
            if error.status != 409:
                log("warning", "event-failed", reason=reason, error=str(error))


def _held_message(findings: list[Finding]) -> str:
    costs = {it.node or "": it.hourly_cost for it in findings}
    known = [cost for cost in costs.values() if cost is not None]
    cost = "with no known price" if not known else f"at {'' if len(known) == len(costs) else 'over '}{rate(sum(known))}"
    first = findings[0]
    return f"Keeps {listed(costs, 3)} up and idle, {cost}. {printable(first.message)}.\n{fix_text(first.fix)}"


def _shortened(message: str) -> str:
    """By whole lines, since half a command is another command."""
    lines = list(map(printable, message.split("\n")))
    while len(lines) > 1 and sum(map(len, lines)) > _LONGEST_MESSAGE:
        lines.pop()
    return "\n".join(lines)[: 2 * _LONGEST_MESSAGE].rstrip()
