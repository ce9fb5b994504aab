"""Prometheus metrics. Every label comes from a fixed set, never from a pod."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from webhook.decision.result import Decision

_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0)
_ERRORS = ("bad-request", "over-limit", "internal", "certificate", "registration")


class Admissions(Collector):
    """Plain numbers in place of the library's locked ones: only the event loop counts, and only it is scraped."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, str, str], int] = defaultdict(int)
        self._reasons: dict[tuple[str, str, str], int] = defaultdict(int)
        self._seconds: dict[str, float] = defaultdict(float)
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BUCKETS) + 1))

    def count(self, webhook: str, mode: str, decision: Decision, seconds: float) -> None:
        self._verdicts[webhook, mode, decision.verdict] += 1
        for reason in decision.reasons:
            self._reasons[webhook, mode, reason.code] += 1
        self._seconds[webhook] += seconds
        self._buckets[webhook][bisect_left(_BUCKETS, seconds)] += 1

    def collect(self) -> Iterator[Metric]:
        for name, text, label, counts in (
            ("admissions", "Verdicts on pods.", "verdict", self._verdicts),
            ("reasons", "Reasons given for verdicts.", "code", self._reasons),
        ):
            counter = CounterMetricFamily(f"accelgate_{name}", text, labels=("webhook", "mode", label))
            for labels, count in counts.items():
                counter.add_metric(labels, count)
            yield counter
        seconds = HistogramMetricFamily("accelgate_admission_seconds", "Time to answer a review.", labels=["webhook"])
        for webhook, buckets in self._buckets.items():
            cumulative = list(zip([*map(str, _BUCKETS), "+Inf"], accumulate(buckets), strict=True))
            seconds.add_metric([webhook], cumulative, self._seconds[webhook])
        yield seconds


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.admissions = Admissions()
        registry.register(self.admissions)
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"accelgate_{name}", text, labels, registry=registry)

        self.dry_runs = counter("dry_runs", "Verdicts that changed nothing.", "source", "verdict")
        self.workloads = counter("workloads", "Workloads whose template was looked at.", "mode", "result")
        self.errors = counter("errors", "Refused requests and failed background work.", "kind")
        self.policy_reloads = counter("policy_reloads", "Changes of the policy file.", "result")
        self.log_lines_dropped = counter("log_lines_dropped", "Lines that standard output did not take.")
        # An alert on increase() misses the first event of a series that starts with it.
        for kind in _ERRORS:
            self.errors.labels(kind)
        for result in ("success", "failure"):
            self.policy_reloads.labels(result)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"accelgate_{name}", text, registry=self.registry).set_function(read)
