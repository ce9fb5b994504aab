"""How the watches of a process are doing, as metrics and in words."""

import time
from collections.abc import Iterable, Iterator
from typing import Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from webhook.kube.store import Kind
from webhook.text import listed

_PASSING_SECONDS = 10  # a watch that is behind for less than this is only reconnecting


class WatchHealth(Protocol):
    """What a watch shows of how it is doing."""

    kind: Kind
    errors: int
    failure: int | None  # the HTTP status of its last failure

    @property
    def age(self) -> float: ...

    @property
    def behind_since(self) -> float | None: ...


class WatchMetrics(Collector):
    def __init__(self, watches: list[WatchHealth]) -> None:
        """The list may grow later."""
        self._watches = watches

    def collect(self) -> Iterator[Metric]:
        by_resource: dict[str, list[WatchHealth]] = {}
        for watch in self._watches:
            by_resource.setdefault(watch.kind.resource, []).append(watch)

        text = "Since a watch last heard from the API server."
        ages = GaugeMetricFamily("accelgate_watch_age_seconds", text, labels=["resource"])
        errors = CounterMetricFamily("accelgate_watch_errors", "Lists and watches that failed.", labels=["resource"])
        for resource, watches in by_resource.items():
            ages.add_metric([resource], max(watch.age for watch in watches))
            errors.add_metric([resource], sum(watch.errors for watch in watches))
        yield ages
        yield errors


def unseen(watches: Iterable[WatchHealth]) -> str:
    """Name the resources whose watches have been behind for a while, each with the cause. Empty if there is none."""
    names = []
    for watch in watches:
        since = watch.behind_since
        if since is not None and time.monotonic() - since > _PASSING_SECONDS:
            names.append(f"{watch.kind.resource} ({failure_in_words(watch.failure)})")
    return listed(names, 3)


def failure_in_words(status: int | None) -> str:
    return f"HTTP {status}" if status else "no answer"
