"""Keeps the snapshot up to date. The client's own informer has no back-off and can't say when it has listed."""

import random
import threading
import time

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import dig
from webhook.kube.snapshot import Snapshot, key_of, summarise
from webhook.log import log

_DRA_GROUP = "/apis/resource.k8s.io"
_DRA_KINDS = {
    "ResourceClaim": "resourceclaims",
    "ResourceClaimTemplate": "resourceclaimtemplates",
    "DeviceClass": "deviceclasses",
}
_PAGE = 50  # a node can be 20 KB, and a page is held in memory whole
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 15.0
_LOOK_FOR_DRA_SECONDS = 300


class Watch(threading.Thread):
    def __init__(self, cluster: Cluster, kind: str, snapshot: Snapshot, stop: threading.Event) -> None:
        super().__init__(name=f"watch {kind}", daemon=True)
        self.kind = kind
        self.heard_at = time.monotonic()
        self.ready = False
        self._cluster, self._snapshot, self._stopping = cluster, snapshot, stop
        self._path = self._version = ""

    def run(self) -> None:
        delay = _FIRST_DELAY
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                self._follow()
            except Exception as error:  # whatever went wrong, the last snapshot stays in use and we try again
                status = error.status if isinstance(error, ClusterError) else 500
                if status:  # 410 above all: the version is too old, so list again
                    self._version = ""
                if status != 410:
                    log("warning", "watch-failed", kind=self.kind, error=str(error))
                # Without claims a DRA pod is `unknown`, which harms nothing. Without nodes we aren't ready.
                self.ready |= self.kind != "Node" and status != 0
            if time.monotonic() - started > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            else:
                self._stopping.wait(delay * random.uniform(0.5, 1))
                delay = min(2 * delay, _LONGEST_DELAY)

    def _follow(self) -> None:
        if not self._version:
            self._path = self._find_path()
            if not self._path:
                self.ready = True
                self._stopping.wait(_LOOK_FOR_DRA_SECONDS)
                return
            self._list()
        for event in self._cluster.events(self._path, self._version):
            if event["type"] == "DELETED":
                self._snapshot.drop(self.kind, event["object"])
            elif event["type"] != "BOOKMARK":
                self._snapshot.put(self.kind, event["object"])
            self._version = event["object"]["metadata"]["resourceVersion"]
            self.heard_at = time.monotonic()
        self.heard_at = time.monotonic()

    def _find_path(self) -> str:
        if self.kind == "Node":
            return "/api/v1/nodes"
        version = dig(self._cluster.get(_DRA_GROUP), "preferredVersion", "version")
        # The alpha versions described claims differently.
        return f"{_DRA_GROUP}/{version}/{_DRA_KINDS[self.kind]}" if version and "alpha" not in version else ""

    def _list(self) -> None:
        summaries, version = {}, ""
        for page in self._cluster.pages(self._path, _PAGE):
            summaries.update({key_of(self.kind, raw): summarise(self.kind, raw) for raw in page["items"] or ()})
            version = page["metadata"]["resourceVersion"]
        self._snapshot.replace(self.kind, summaries)
        self._version, self.heard_at, self.ready = version, time.monotonic(), True
        log("info", "listed", kind=self.kind, count=len(summaries))


def start_watches(cluster: Cluster, snapshot: Snapshot, stop: threading.Event) -> list[Watch]:
    """The node watch comes first."""
    watches = [Watch(cluster, kind, snapshot, stop) for kind in ("Node", *_DRA_KINDS)]
    for watch in watches:
        watch.start()
    return watches
