"""When a dump was made. Nothing in it says so, but the newest time in it is close.

A kubelet reports at least every five minutes, so that is how early the answer can be. Times that may lie ahead, such as
a pod's deletionTimestamp, don't count.
"""

from collections.abc import Iterator

from webhook.kube import Json, dig
from webhook.kube.times import timestamp

_CLOCKS_DIFFER_SECONDS = 60


class DumpClock:
    def __init__(self, now: float) -> None:
        self.newest: float | None = None
        self._newest_text = ""
        self._latest_possible = now + _CLOCKS_DIFFER_SECONDS  # one node's wrong clock must not age the whole dump

    def note(self, raw: Json) -> None:
        for text in _times_in(raw):
            # Kubernetes writes every time in UTC, so they sort as text, and few need to be parsed.
            if not isinstance(text, str) or text <= self._newest_text:
                continue
            moment = timestamp(text)
            if moment and (self.newest or 0) < moment <= self._latest_possible:
                self.newest = moment
                self._newest_text = text


def _times_in(raw: Json) -> Iterator[object]:
    yield dig(raw, "metadata", "creationTimestamp")
    if raw.get("kind") == "Event":
        yield raw.get("lastTimestamp")
        yield raw.get("eventTime")
        yield dig(raw, "series", "lastObservedTime")
    status = raw.get("status")
    if not isinstance(status, dict):
        return
    yield status.get("lastPodEventTime")
    conditions = status.get("conditions")
    for condition in conditions if isinstance(conditions, list) else ():
        if isinstance(condition, dict):
            yield condition.get("lastHeartbeatTime")
            yield condition.get("lastTransitionTime")
