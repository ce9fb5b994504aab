"""One turn of the monitor: scan what is watched, count, tell, and evict if asked."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from webhook.capacity.prices import Prices
from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.health import WatchMetrics, cause_of
from webhook.cluster.watch import Watch, start_watches
from webhook.cost.activity import PROMETHEUS
from webhook.errors import InputError
from webhook.installation.policy import choose_policy
from webhook.installation.record import installed_record
from webhook.kube.store import Store
from webhook.kube.times import written
from webhook.log import log
from webhook.monitor.conditions import hindrances
from webhook.monitor.events import Events
from webhook.monitor.evictor import Due, Evictor
from webhook.monitor.idle import IdleClock
from webhook.monitor.metrics import Metrics
from webhook.scan.report import Billing, Report, build_report
from webhook.state.cluster_state import STARTUP_SECONDS, ClusterState
from webhook.state.collect import Collected
from webhook.state.kinds import KINDS
from webhook.state.pod_cache import CycleMemory

_ESSENTIAL = ("Node", "Pod")
_ANSWER_SECONDS = 10
_FRESH_SECONDS = 5  # for which a watch is trusted after it was heard or checked

_TURNS_AFTER_A_REFUSAL = 5


class Watching:
    def __init__(self, cluster: Cluster, stop: threading.Event) -> None:
        self.store = Store(kind._replace(is_optional=kind.name not in _ESSENTIAL) for kind in KINDS)
        cluster.read_seconds = _ANSWER_SECONDS  # a turn that hangs in a read would still count as readable
        self._cluster, self._checked_at = cluster, time.monotonic()
        self._watches = start_watches(cluster, self.store, stop)

    @property
    def is_starting(self) -> bool:
        return any(not watch.in_step and watch.failure is None for watch in self._watches.values())

    def collected(self) -> Collected:
        """Raises rather than return what may be stale."""
        self._cluster.call("GET", "/version")
        self._check_quiet_watches()
        found = Collected(self._cluster.name, self.store, live=True, remembered=installed_record(self._cluster))
        for name, watch in self._watches.items():
            was_never_listed = watch.kind.is_optional and not watch.ready
            if watch.in_step:
                found.known.add(name)
            elif watch.failure == 403 and (watch.is_done_without or was_never_listed):  # so none of it is in the store
                found.forbidden.add(name)
            else:
                raise InputError(f"the watch of {name}s is behind: {cause_of(watch.failure)}")
        return found

    def _check_quiet_watches(self) -> None:
        if time.monotonic() - self._checked_at < _FRESH_SECONDS:
            return
        quiet = [watch for watch in self._watches.values() if watch.in_step and watch.age >= _FRESH_SECONDS]
        with ThreadPoolExecutor(len(self._watches)) as threads:
            list(threads.map(self._check, quiet))
        self._checked_at = time.monotonic()

    @staticmethod
    def _check(watch: Watch) -> None:
        try:
            watch.check()
        except ClusterError as error:
            # The API server sends no bookmarks for Events, so even a live watch of them gets too old to ask about.
            if (watch.kind.name, error.status) != ("Event", 410):
                raise


class Settings(NamedTuple):
    policy: str | None
    prices: Prices
    interval: float
    evict_after: float | None
    startup_seconds: float = STARTUP_SECONDS
    billing: Billing = Billing()


class Outcome(NamedTuple):
    report: Report
    hindrances: dict[str, str]  # by node; empty where eviction would free it


class Monitor:
    def __init__(self, cluster: Cluster, settings: Settings, stop: threading.Event) -> None:
        self.metrics, self.settings = Metrics(), settings
        self.latest: Outcome | str = "the cluster has not been read yet"
        self.watching = Watching(cluster, stop)
        self.metrics.registry.register(WatchMetrics(cluster.watches))
        self._cluster, self._clock, self._events = cluster, IdleClock(), Events(cluster)
        pause = _TURNS_AFTER_A_REFUSAL * settings.interval
        self._evictor = Evictor(cluster, self._events, self.metrics, pause)
        self._counted_until: float | None = None
        self._memory, self._prometheus_problem = CycleMemory(), ""
        self.watching.store.listeners.append(self._clock.note)

    def turn(self) -> None:
        try:
            self._turn()
        except Exception as error:  # our own bug too: the next turn may do better, and the metric shows it meanwhile
            problem = str(error) if isinstance(error, InputError) else f"internal error: {error!r}"
            if problem != self.latest:
                log("error", "turn-failed", error=problem, effect="nothing is counted or evicted meanwhile")
            self.latest, self._counted_until = problem, None
            self._clock.forget()
            self.metrics.show(None)

    def _turn(self) -> None:
        found, started = self.watching.collected(), time.monotonic()
        policy, source = choose_policy(self.settings.policy, self._cluster)
        state = ClusterState(
            found, policy, self.settings.prices, time.time(), self.settings.startup_seconds, self._memory
        )
        self._clock.observe(state)
        report = build_report(state, source, self.settings.billing)
        rows = [row._replace(idle_since=row.idle_since or self._clock.since(row.name)) for row in report.rows]
        report = report._replace(rows=rows)

        self.metrics.accrue(report, 0 if self._counted_until is None else started - self._counted_until)
        self._counted_until = started
        self.metrics.show(report)
        self._log_prometheus_problem(report)

        self._evictor.notice_returns(state)
        why_not = hindrances(state, self._evictor.returned)
        if self.settings.policy is None and not policy.own_namespace:  # the default stands in, without its exemptions
            why_not = {name: why or "the installed policy can't be read" for name, why in why_not.items()}
        if self.settings.evict_after is not None:
            why_not |= self._evict([name for name, why in why_not.items() if not why], self.settings.evict_after, state)
        if isinstance(self.latest, str):
            log("info", "reading", cluster=report.cluster, policy=source, nodes=len(rows))
        self.latest = Outcome(report, why_not)
        self._events.tell_holders(report, state)
        self._events.tell_of_unused_devices(report, state)

    def _log_prometheus_problem(self, report: Report) -> None:
        problem = next((gap.message for gap in report.unchecked if gap.kind == PROMETHEUS), "")
        if problem and problem != self._prometheus_problem:
            log("warning", "prometheus-failed", error=problem, effect="no device counts as unused meanwhile")
        self._prometheus_problem = problem

    def _evict(self, names: list[str], after: float, state: ClusterState) -> dict[str, str]:
        """The dearest node first. Returns why it left nodes alone."""
        if waiting := self._evictor.follow_up(state):
            return dict.fromkeys(names, waiting)
        due, why_not = [], {}
        for each in sorted(map(state.accelerator_nodes.__getitem__, names), key=lambda it: -(it.hourly_cost or 0)):
            if (since := self._clock.since(each.name)) is None:
                why_not[each.name] = "a pod that uses a device is still stopping"
            elif state.now - since < after:
                why_not[each.name] = f"it has not been idle for long enough: not before {written(since + after)}"
            else:
                due.append(Due(each, since))
        return why_not | self._evictor.evict_one(due, state)
