"""Which Events the monitor writes, and on which objects."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from webhook.capacity.prices import rate
from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.events import EVENT_LIFETIME_SECONDS, EventWriter
from webhook.fixes import Finding, fix_text
from webhook.kube import Json
from webhook.log import log
from webhook.monitor.controllers import workload_reference
from webhook.scan.report import Report
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import listed, printable

_MOST_A_TURN = 20  # of one sort

Key = TypeVar("Key")


class Events:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._writer = cluster, EventWriter(cluster, "accelgate-monitor")
        self._told_at: dict[Workload | str, float] = {}
        self._told_of_unused_at: dict[Workload, float] = {}
        self._last_hourly: dict[str, str] = {}  # by reason

    def tell_holders(self, report: Report, state: ClusterState) -> None:
        """Once an hour, on each workload that holds a node, and on each node that its own settings hold."""
        self._told_at = _within_the_hour(self._told_at, state.now)
        for holder, findings in islice(self._untold(report), _MOST_A_TURN):
            self._told_at[holder] = state.now
            first, hour = findings[0], f"{holder} {state.now // EVENT_LIFETIME_SECONDS}"
            each, message = state.accelerator_nodes[first.node or ""], _held_message(findings)
            if pod := next((pod for pod in each.pods if pod.id == first.pod), None):
                self.about_workload(pod, "HoldsIdleNode", message, once_for=hour)
            else:
                node = {"apiVersion": "v1", "kind": "Node", "name": each.name, "uid": each.name}  # as a kubelet does
                self._writer.warn(node, "IdleNodeHeld", message, hour)

    def _untold(self, report: Report) -> Iterator[tuple[Workload | str, list[Finding]]]:
        by_holder: dict[Workload | str, list[Finding]] = {}
        for finding in report.findings:
            if finding.code == "scale-down-blocked":
                by_holder.setdefault(finding.workload or finding.node or "", []).append(finding)
        return ((holder, findings) for holder, findings in by_holder.items() if holder not in self._told_at)

    def tell_of_unused_devices(self, report: Report, state: ClusterState) -> None:
        """Once an hour, on each workload."""
        told_at = self._told_of_unused_at = _within_the_hour(self._told_of_unused_at, state.now)
        for unused in islice((it for it in report.unused if it.workload not in told_at), _MOST_A_TURN):
            told_at[unused.workload] = state.now
            pod = next(pod for pod in state.accelerator_nodes[unused.node].users if pod.id == unused.pod)
            message = f"{printable(unused.message)}.\n{fix_text(unused.fix)}"
            self.about_workload(
                pod, "DeviceUnused", message, f"{unused.workload} {state.now // EVENT_LIFETIME_SECONDS}"
            )

    def about_workload(self, pod: Pod, reason: str, message: str, once_for: str) -> None:
        try:
            self._writer.warn(workload_reference(self._cluster, pod), reason, message, once_for)
        except ClusterError as error:
            log("warning", "event-owner-unread", workload=str(pod.workload), error=str(error))

    def hourly(self, about: Json, reason: str, message: str, occasion: str, now: float) -> None:
        """Writes it once in each hour for as long as it is repeated."""
        once_for = f"{occasion} {now // EVENT_LIFETIME_SECONDS}"
        if self._last_hourly.get(reason) != once_for:
            self._last_hourly[reason] = once_for
            self._writer.warn(about, reason, message, once_for)


def _within_the_hour(told_at: dict[Key, float], now: float) -> dict[Key, float]:
    return {key: at for key, at in told_at.items() if now - at < EVENT_LIFETIME_SECONDS}


def _held_message(findings: list[Finding]) -> str:
    costs = {it.node or "": it.hourly_cost for it in findings}
    known = [cost for cost in costs.values() if cost is not None]
    cost = "with no known price" if not known else f"at {'' if len(known) == len(costs) else 'over '}{rate(sum(known))}"
    first = findings[0]
    return f"Keeps {listed(costs, 3)} up and idle, {cost}. {printable(first.message)}.\n{fix_text(first.fix)}"
