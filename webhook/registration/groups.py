"""The ConfigMap of remembered groups: the server keeps it up, and the commands read it."""

import threading

from webhook.capacity.remembered import Memory
from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.watch import Watch
from webhook.kube.store import Kind, Store
from webhook.log import log
from webhook.registration.objects import CALL_SECONDS
from webhook.text import listed

_RETRY_SECONDS = 60
_ECHO_SECONDS = 0.5  # for the watch to show our own write
_EFFECT = "node groups at zero nodes may be forgotten when this replica restarts"


def record_name(service: str) -> str:
    return f"{service}-groups"


def record_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps/{name}"


class RecordKeeper:
    """Each group has its own key, and a merge patch touches no other. So two writes at once lose nothing."""

    def __init__(self, cluster: Cluster, namespace: str, name: str, memory: Memory, stop: threading.Event) -> None:
        self._cluster, self._memory, self._path = cluster, memory, record_path(namespace, name)
        self._key, self._said, self._retry_at = f"{namespace}/{name}", set[str](), 0.0
        kind = Kind("ConfigMap", "", "configmaps", lambda raw: raw.get("data") or {}, True, namespace, name)
        self._store = Store([kind])
        self._store.listeners.append(lambda _kind, _old, data: memory.load(data or {}))
        self._watch = Watch(cluster, kind, self._store, stop)
        self._watch.start()

    @property
    def has_read(self) -> bool:
        """A record that turns out to be missing counts as read."""
        return self._watch.ready

    def keep_groups(self) -> None:
        if not self._watch.in_step:  # the watch has said why
            return
        if self._store.get("ConfigMap", self._key) is None:
            self._say_once("the ConfigMap is missing; upgrade the chart to get it back")
            return
        if damaged := self._memory.stored.damaged:
            self._say_once(f"can't read {listed(damaged)}; remove that key")
        now = self._cluster.now().timestamp()
        if now < self._retry_at:
            return
        changes = self._memory.changes(now)
        if self._memory.is_full:
            self._say_once("it is full, so groups are left out, those seen longest ago first")
        if not changes:
            return
        try:
            # The watch brings the result. The answer to this call could be older than what the watch has seen.
            self._cluster.call("PATCH", self._path, {"data": changes}, CALL_SECONDS)
            self._retry_at = now + _ECHO_SECONDS
        except ClusterError as error:
            self._retry_at = now + _RETRY_SECONDS
            self._say_once(f"can't write it: HTTP {error.status}" if error.status else "can't reach the cluster")

    def _say_once(self, problem: str) -> None:
        if problem not in self._said:
            self._said.add(problem)
            log("warning", "group-record-failed", record=self._key, error=problem, effect=_EFFECT)
