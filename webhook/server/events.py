"""Tells authors of the warnings that their controllers get. Admission only queues an Event, and a thread writes it."""

import queue
import time
from typing import NamedTuple

from webhook import limits
from webhook.cluster.client import Cluster
from webhook.cluster.events import EVENT_LIFETIME_SECONDS, EventWriter
from webhook.cluster.owners import workload_above
from webhook.decision.result import WARN, Decision, Verdict
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, metadata_of
from webhook.review import warnings_for

_REFERENCE = ("apiVersion", "kind", "name", "uid")


class _Notice(NamedTuple):
    owner: Json
    reason: str
    message: str
    occasion: str


class AuthorEvents:
    """One Event an hour for each workload and cause. What doesn't fit in the queue is dropped."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._writer = cluster, EventWriter(cluster, "accelgate")
        self._waiting = queue.Queue[_Notice](limits.EVENTS_WAITING)
        self._hour, self._told = 0.0, set[object]()

    def tell(self, pod: Json, namespace: str, decision: Decision, mode: str) -> None:
        """Never waits. Whoever creates a pod that has no controller sees the warning itself."""
        owner, codes = controller_of(metadata_of(pod)), ",".join([it.code for it in decision.reasons if it.fix])
        if not (owner and codes):
            return
        if (hour := time.time() // EVENT_LIFETIME_SECONDS) != self._hour:
            self._hour, self._told = hour, set()
        reference = {key: str(dig(owner, key))[:253] for key in _REFERENCE} | {"namespace": namespace}
        if (key := (namespace, reference["uid"], mode, codes)) not in self._told and not self._waiting.full():
            self._told.add(key)
            message = "\n".join(each.removeprefix("accelgate: ") for each in warnings_for(decision, mode))
            self._waiting.put_nowait(_Notice(reference, _reason(decision.verdict, mode), message, f"{codes} {hour}"))

    def run(self) -> None:
        while True:
            owner, reason, message, occasion = self._waiting.get()
            about = workload_above(self._cluster, owner)
            self._writer.warn(about, reason, message, once_for=f"{about['uid']} {occasion}")
            time.sleep(1 / limits.EVENTS_A_SECOND)


def _reason(verdict: Verdict, mode: str) -> str:
    if verdict is Verdict.FENCED:
        return "PodWouldBeFenced" if mode == WARN else "PodFenced"
    return {Verdict.REJECTED: "PodWouldBeDenied", Verdict.REDIRECTED: "PodRedirected"}.get(verdict, "PodWarning")
