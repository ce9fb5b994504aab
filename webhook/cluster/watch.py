"""Watches, which keep a store up to date, and controllers, which act when a watched object changes.

The client's own informer has no back-off, and can't say when it has listed.
"""

import random
import threading
import time
from collections.abc import Callable

from webhook.cluster.client import ANSWER_SECONDS, Cluster, ClusterError, is_built_in
from webhook.kube.store import Kind, Store
from webhook.log import log

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 15.0
_FIRST_LOOK, _LONGEST_LOOK = 3.0, 60.0  # between looks for a kind that the cluster may get later
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0  # after a controller has failed
_REFUSAL_SECONDS = 15.0  # an API server that is starting also answers 403, but not for this long
_CHECK_SECONDS = 1  # the shortest watch that the API server offers
_DELIVERY_SECONDS = 3.0  # for a change that one request has shown to arrive on another
RESYNC_SECONDS = 3600.0


class Watch(threading.Thread):
    def __init__(self, cluster: Cluster, kind: Kind, store: Store, stop: threading.Event) -> None:
        super().__init__(name=f"watch {kind.name}", daemon=True)
        self.kind = kind
        self.heard_at = time.monotonic()
        self.ready = False  # whether its kind has been listed, is absent, or is done without; it stays true
        self.was_refused = False  # whether it has ever had a 403
        self.is_done_without = False  # while the cluster keeps refusing an optional kind
        self.behind_since: float | None = self.heard_at  # None while the store has what the cluster has
        self.failure: int | None = None  # the status of the last try, if it failed
        self.errors = 0  # counts the tries that failed
        self.changes = 0  # counts the lists and the events
        self._cluster, self._store, self._stopping = cluster, store, stop
        self._path = self._version = self._last_said = ""
        self._refused_since: float | None = None

    @property
    def in_step(self) -> bool:
        return self.behind_since is None

    @property
    def age(self) -> float:
        """Return the seconds since it last heard from the API server."""
        return time.monotonic() - self.heard_at

    def start(self) -> None:
        self.heard_at = self.behind_since = time.monotonic()
        self._cluster.watches.append(self)
        super().start()

    def run(self) -> None:
        delay = _FIRST_DELAY
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                self._follow()
            except ClusterError as error:
                self._note_failure(error.status, str(error))
            except Exception as error:  # our own bug, whose text could quote an object
                self._note_failure(500, f"internal error: {type(error).__name__}")
            if time.monotonic() - started > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            else:
                self._stopping.wait(delay * random.uniform(0.5, 1))
                delay = min(2 * delay, _LONGEST_DELAY)

    def check(self) -> None:
        """Ask on another connection whether this watch has missed a change, and raise a ClusterError if so.

        Nothing else tells a dead connection from a quiet one before the watch times out. This takes a second.
        """
        changes, version = self.changes, self._version
        if not version:  # its kind is absent, or is being listed
            return
        try:
            events = self._cluster.events(self._path, version, _CHECK_SECONDS, **self.kind.selectors)
            if any(event["type"] != "BOOKMARK" for event in events) and not self._hears_more_than(changes):
                raise ClusterError(f"watch {self._path}: its connection is dead")
        except ClusterError as error:
            self.errors += error.status != 410
            raise

    def _hears_more_than(self, changes: int) -> bool:
        deadline = time.monotonic() + _DELIVERY_SECONDS
        while self.changes == changes and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.changes != changes

    def _follow(self) -> None:
        if not self._version:
            # A custom kind is often installed together with us. A built-in one comes only with a cluster upgrade.
            pause = _LONGEST_LOOK if is_built_in(self.kind.group) else _FIRST_LOOK
            while not (path := self._cluster.path_of(self.kind)):
                self._store.served.discard(self.kind.name)
                self._store.replace(self.kind.name, {})
                self._say_once("info", "kind-absent", "")
                self.ready = True
                self._note_success()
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
            self._version = event["object"]["metadata"]["resourceVersion"]
            self.changes += event["type"] != "BOOKMARK"
            self._note_success()
        self.heard_at, self._last_said = time.monotonic(), ""

    def _note_success(self) -> None:
        self.heard_at = time.monotonic()
        self.behind_since = self.failure = self._refused_since = None
        self.is_done_without = False

    def _note_failure(self, status: int, message: str) -> None:
        """The last snapshot stays in use, and the watch tries again."""
        if self.behind_since is None:
            self.behind_since = time.monotonic()
        self.failure = status
        # A lost connection or a busy server leaves the version good, and a new list would only add to the load.
        if status not in (0, 429):
            self._version = ""
        if status != 410:  # which is routine: the version is too old
            self.errors += 1
            self._say_once("warning", "watch-failed", str(status), error=message)
        if status == 403:
            self._note_refusal()
        else:
            self._refused_since = None

    def _note_refusal(self) -> None:
        self.was_refused = True
        if self._refused_since is None:
            self._refused_since = time.monotonic()
        if self.kind.is_optional and time.monotonic() - self._refused_since >= _REFUSAL_SECONDS:
            # Its readers doubt an object that they can't find, but they would trust a stale one.
            self._store.served.add(self.kind.name)
            self._store.replace(self.kind.name, {})
            self.ready = self.is_done_without = True

    def _say_once(self, level: str, event: str, detail: str, **fields: str) -> None:
        if self._last_said != event + detail and not self._stopping.is_set():
            self._last_said = event + detail
            log(level, event, kind=self.kind.name, **fields)

    def _list(self) -> None:
        summaries, version = {}, ""
        for page in self._cluster.pages(self._path, self.kind.page_size, seconds=ANSWER_SECONDS, **self.kind.selectors):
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
        seen = [watch.changes for watch in self._watches], wanted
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
