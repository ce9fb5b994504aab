"""Keeps a store of the cluster up to date with watches, and hands it out only while none of them is behind."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.health import failure_in_words
from webhook.cluster.watch import Watch, start_watches
from webhook.errors import InputError
from webhook.installation.record import installed_record
from webhook.kube.store import Store
from webhook.state.collect import Collected
from webhook.state.kinds import KINDS

_ESSENTIAL = ("Node", "Pod")
_ANSWER_SECONDS = 10
_FRESH_SECONDS = 5  # for which a watch is trusted after it was heard or checked


class Watching:
    def __init__(self, cluster: Cluster, stop: threading.Event) -> None:
        self.store = Store(kind._replace(is_optional=kind.name not in _ESSENTIAL) for kind in KINDS)
        cluster.read_seconds = _ANSWER_SECONDS  # a cycle that hangs in a read would still count as readable
        self._cluster = cluster
        self._checked_at = time.monotonic()
        self._watches = start_watches(cluster, self.store, stop)

    @property
    def is_starting(self) -> bool:
        """Whether some watch has neither listed its kind nor failed yet."""
        return any(not watch.in_step and watch.failure is None for watch in self._watches.values())

    def collected(self) -> Collected:
        """Return the cluster as it is now. Raise an InputError rather than return what may be stale."""
        self._cluster.call("GET", "/version")
        self._check_quiet_watches()
        collected = Collected(self._cluster.name, self.store, live=True, remembered=installed_record(self._cluster))
        for name, watch in self._watches.items():
            if watch.in_step:
                collected.known.add(name)
            elif _is_forbidden_and_empty(watch):
                collected.forbidden.add(name)
            else:
                raise InputError(f"the watch of {name}s is behind: {failure_in_words(watch.failure)}")
        return collected

    def _check_quiet_watches(self) -> None:
        """Ask about each watch that has been silent, since a dead connection looks just like that."""
        if time.monotonic() - self._checked_at < _FRESH_SECONDS:
            return
        quiet = [watch for watch in self._watches.values() if watch.in_step and watch.age >= _FRESH_SECONDS]
        with ThreadPoolExecutor(len(self._watches)) as threads:
            list(threads.map(_check, quiet))
        self._checked_at = time.monotonic()


def _is_forbidden_and_empty(watch: Watch) -> bool:
    """Return whether the watch is refused, and the store has nothing stale of its kind."""
    was_never_listed = watch.kind.is_optional and not watch.ready
    return watch.failure == 403 and (watch.is_done_without or was_never_listed)


def _check(watch: Watch) -> None:
    try:
        watch.check()
    except ClusterError as error:
        # The API server sends no bookmarks for Events, so even a live watch of them gets too old to ask about.
        if (watch.kind.name, error.status) != ("Event", 410):
            raise
