"""Keeps the scan's store up to date, and says when it isn't."""

import threading

from webhook.cluster.client import Cluster
from webhook.cluster.watch import start_watches
from webhook.errors import InputError
from webhook.kube.store import Store
from webhook.scan.collect import Collected
from webhook.scan.kinds import KINDS

_ESSENTIAL = ("Node", "Pod")
_ANSWER_SECONDS = 10


class Watching:
    def __init__(self, cluster: Cluster, stop: threading.Event) -> None:
        self.store, self._cluster = Store(KINDS), cluster
        self._watches = start_watches(cluster, self.store, stop)

    @property
    def is_starting(self) -> bool:
        return any(not watch.in_step and watch.failure is None for watch in self._watches.values())

    def collected(self) -> Collected:
        """Raises rather than return what may be stale."""
        self._cluster.call(
            "GET", "/version", None, _ANSWER_SECONDS
        )  # a watch on a dead connection looks like a quiet one
        found = Collected(self._cluster.name, self.store, live=True)
        for name, watch in self._watches.items():
            if watch.in_step or (watch.failure == 404 and watch.kind.group):
                found.known.add(name)
            elif watch.failure == 403 and name not in _ESSENTIAL:
                found.forbidden.add(name)
            else:
                raise InputError(
                    f"the watch of {name}s is behind" + (f": HTTP {watch.failure}" if watch.failure else "")
                )
        return found
