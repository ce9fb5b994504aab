"""Watches, which keep a store up to date, and controllers, which act when a watched object changes.

The client's own informer has no back-off, and can't say when it has listed.
"""

import random
import threading
import time
from collections.abc import Callable

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube.store import Kind, Store
from webhook.log import log

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 15.0
_FIRST_LOOK, _LONGEST_LOOK = 3.0, 60.0  # between looks for a kind that the cluster may get later
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0  # after a controller has failed
_POLL_SECONDS = 3  # for a controller that may not watch its objects
RESYNC_SECONDS = 3600.0


class Watch(threading.Thread):
    def __init__(self, cluster: Cluster, kind: Kind, store: Store, stop: threading.Event) -> None:
        super().__init__(name=f"watch {kind.name}", daemon=True)
        self.kind = kind
        self.heard_at = time.monotonic()
        self.ready = False
        self.in_step = False  # whether the store has what the cluster has now
        self.failure: int | None = None  # the status of the last try, if it failed
        self.changes = 0  # counts the lists and the events
        self._cluster, self._store, self._stopping = cluster, store, stop
        self._path = self._version = self._last_said = ""

    def run(self) -> None:
        delay = _FIRST_DELAY
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                self._follow()
            except Exception as error:  # whatever went wrong, the last snapshot stays in use and we try again
                status = error.status if isinstance(error, ClusterError) else 500
                self.in_step, self.failure = False, status
                if status:  # 410 above all: the version is too old, so list again
                    self._version = ""
                if status != 410:
                    self._say_once("warning", "watch-failed", str(status), error=str(error))
                # We can do without the kinds that not every cluster has, but not without a core one such as Node.
                self.ready |= bool(status and (self.kind.group or self.kind.is_optional))
            if time.monotonic() - started > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            else:
                self._stopping.wait(delay * random.uniform(0.5, 1))
                delay = min(2 * delay, _LONGEST_DELAY)

    def _follow(self) -> None:
        if not self._version:
            # A custom kind is often installed together with us. A built-in one comes only with a cluster upgrade.
            pause = _LONGEST_LOOK if self.kind.group.endswith(".k8s.io") else _FIRST_LOOK
            while not (path := self._cluster.path_of(self.kind)):
                self._store.served.discard(self.kind.name)
                self._store.replace(self.kind.name, {})
                self._say_once("info", "kind-absent", "")
                self.ready, self.in_step, self.failure = True, True, None
                if self._stopping.wait(pause):
                    return
                pause = min(2 * pause, _LONGEST_LOOK)
            self._path = path
            self._store.served.add(self.kind.name)
            self._list()
        for event in self._cluster.events(self._path, self._version, **self.kind.selectors):
            if event["type"] == "DELETED":
                self._store.drop(self.kind.name, event["object"])
            elif event["type"] != "BOOKMARK":
                self._store.put(self.kind.name, event["object"])
            self.changes += event["type"] != "BOOKMARK"
            self._version = event["object"]["metadata"]["resourceVersion"]
            self.heard_at, self.in_step, self.failure = time.monotonic(), True, None
        self.heard_at, self._last_said = time.monotonic(), ""

    def _say_once(self, level: str, event: str, detail: str, **fields: str) -> None:
        if self._last_said != event + detail:
            self._last_said = event + detail
            log(level, event, kind=self.kind.name, **fields)

    def _list(self) -> None:
        summaries, version = {}, ""
        for page in self._cluster.pages(self._path, self.kind.page_size, **self.kind.selectors):
            for raw in page["items"] or ():
                key, summary = self.kind.key(raw), self.kind.summarise(raw)
                known = self._store.get(self.kind.name, key)
                summaries[key] = known if known == summary else summary  # or a new list would double the memory
            version = page["metadata"]["resourceVersion"]
        self._store.replace(self.kind.name, summaries)
        self._version, self.heard_at, self.ready = version, time.monotonic(), True
        self.changes += 1
        log("info", "listed", kind=self.kind.name, count=len(summaries))


def start_watches(cluster: Cluster, store: Store, stop: threading.Event) -> dict[str, Watch]:
    watches = {name: Watch(cluster, kind, store, stop) for name, kind in store.kinds.items() if not kind.on_demand}
    for watch in watches.values():
        watch.start()
    return watches


def watch_object(cluster: Cluster, path: str, stop: threading.Event) -> Watch:
    """Only counts its changes. It selects the object by name, which a role with `resourceNames` allows."""
    *prefix, plural, name = path.split("/")
    group = prefix[2] if prefix[1] == "apis" else ""
    namespace = prefix[-1] if prefix[-2] == "namespaces" else ""
    kind = Kind(plural, group, plural, lambda _raw: None, only_in=namespace, only_named=name)
    return start_watches(cluster, Store([kind]), stop)[plural]


class Controller:
    """Decides when to reconcile: after a change, when asked to come back, and after a failure, with back-off."""

    def __init__(self, watches: list[Watch]) -> None:
        self.failing = False
        self._watches = watches
        self._last_seen: object = None
        self._due_at, self._retry_delay = 0.0, _FIRST_RETRY

    def run_if_due(self, reconcile: Callable[[], float], wanted: object = None) -> None:
        """`reconcile` returns the seconds until it must run again, even if no object changes and `wanted` doesn't."""
        now = time.monotonic()
        changes = [now // _POLL_SECONDS if watch.failure == 403 else watch.changes for watch in self._watches]
        seen = changes, wanted
        if seen == self._last_seen and now < self._due_at:
            return
        self._last_seen = seen
        try:
            seconds = min(reconcile(), RESYNC_SECONDS)
        except Exception:
            self.failing, self._due_at = True, now + self._retry_delay
            self._retry_delay = min(2 * self._retry_delay, _LONGEST_RETRY)
            raise
        self.failing, self._due_at, self._retry_delay = False, now + seconds, _FIRST_RETRY
