"""The monitor's metrics. Users name namespaces and pools, so only so many names become labels."""

from collections import Counter
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from webhook.scaledown.verdicts import NodeState
from webhook.scan.report import Report

OTHER = "(other)"  # no namespace or pool can have this name

_MOST_POOLS, _MOST_NAMESPACES, _MOST_PAIRS = 100, 200, 1000


class _Bounded:
    def __init__(self, most: int) -> None:
        self._most, self.known = most, set[object]()

    def admits(self, value: object) -> bool:
        if len(self.known) < self._most:
            self.known.add(value)
        return value in self.known

    def label(self, name: str) -> str:
        return name if not name or self.admits(name) else OTHER


class _Payers:
    """Each counter of dollars has its own, so that the many who request devices don't crowd out those who hold them."""

    def __init__(self, pools: _Bounded, namespaces: _Bounded) -> None:
        self._pools, self._namespaces, self._pairs = pools, namespaces, _Bounded(_MOST_PAIRS)

    def labels(self, pool: str | None, namespace: str) -> tuple[str, str]:
        labels = (self._pools.label(pool or ""), self._namespaces.label(namespace))
        return labels if self._pairs.admits(labels) else (labels[0], OTHER)


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = prometheus_client.CollectorRegistry()
        self._pools, self._namespaces = _Bounded(_MOST_POOLS), _Bounded(_MOST_NAMESPACES)
        self._holders = _Payers(self._pools, self._namespaces)
        self._billed = _Payers(self._pools, _Bounded(_MOST_NAMESPACES))
        self._pools_seen = set[str]()
        self._gauges: list[GaugeMetricFamily] = []

        def counter(name: str, text: str, *labels: str) -> prometheus_client.Counter:
            return prometheus_client.Counter(f"accelgate_{name}", text, labels, registry=registry)

        self._seconds = counter("held_seconds", "Time for which idle nodes were held.", "pool", "namespace")
        self._dollars = counter("held_cost_dollars", "What that time cost.", "pool", "namespace")
        self._bill = counter("cost_dollars", "What the accelerator nodes cost.", "pool", "namespace", "cause")
        self._evictions = counter("evictions", "Evictions by what came of them.", "result")
        for result in ("evicted", "refused", "failed", "returned", "rescued"):
            self._evictions.labels(result)
        self.eviction_halted = prometheus_client.Gauge(
            "accelgate_eviction_halted", "1 while an evicted pod's replacement is overdue.", registry=registry
        )
        self.show(None)
        registry.register(self)
        prometheus_client.ProcessCollector(registry=registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._gauges

    def count_eviction(self, result: str) -> None:
        self._evictions.labels(result).inc()

    def accrue(self, report: Report, seconds: float) -> None:
        for row in report.held:
            for namespace in row.namespaces:
                labels, share = self._holders.labels(row.pool, namespace), seconds / len(row.namespaces)
                self._seconds.labels(*labels).inc(share)
                if row.hourly_cost is not None:
                    self._dollars.labels(*labels).inc(row.hourly_cost * share / 3600)
        for row in report.rows:
            for cause, namespace, _, hourly_cost in row.charges:
                self._bill.labels(*self._billed.labels(row.pool, namespace), cause).inc(hourly_cost * seconds / 3600)

    def show(self, report: Report | None) -> None:
        """With no report, the gauges are absent rather than stale. A scrape never sees half of a turn."""
        readable = GaugeMetricFamily(
            "accelgate_monitor_cluster_readable",
            "0 while the monitor can't read the cluster.",
            float(report is not None),
        )
        nodes = GaugeMetricFamily("accelgate_nodes", "Accelerator nodes.", labels=("pool", "state"))
        findings = GaugeMetricFamily("accelgate_findings", "The scan's findings.", labels=("code", "namespace"))
        if report is not None:
            states = Counter((self._pools.label(row.pool or ""), row.state) for row in report.rows)
            self._pools_seen.update(pool for pool, _ in states)
            for labels in ((pool, state) for pool in sorted(self._pools_seen) for state in NodeState):
                nodes.add_metric(labels, states[labels])  # a pool that has scaled to zero shows as 0
            places = (
                (it.code, self._namespaces.label(it.workload.namespace if it.workload else ""))
                for it in report.findings
            )
            for place, count in Counter(places).items():
                findings.add_metric(place, count)
        self._gauges = [readable, nodes, findings]
