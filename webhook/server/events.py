"""Tells authors of the warnings that their controllers get. Admission only queues an Event, and a thread writes it.

Anyone who reaches the webhook can make up a review. So the owner that it names must exist with that UID, and no text
of the review goes into the Event: the details come from the owner's own pod template.
"""

import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from webhook import limits
from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.events import EVENT_LIFETIME_SECONDS, EventWriter
from webhook.cluster.owners import is_known_owner, read_owner, reference_to
from webhook.decision.result import WARN, Code, Decision, Verdict
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, metadata_of
from webhook.log import log
from webhook.review import warnings_for

_OUTCOMES = {
    "PodFenced": "A pod was kept off accelerator nodes",
    "PodWouldBeFenced": "A pod would be kept off accelerator nodes in enforce mode",
    "PodWouldBeDenied": "A pod would be denied in enforce mode",
    "PodRedirected": "A pod was redirected to CPU nodes",
    "PodWarning": "A pod was admitted with a warning",
}

Judge = Callable[[Json, str, str], Decision]  # takes a pod, its namespace and the mode


class _Notice(NamedTuple):
    """Only `owner` is the sender's text. All else is from fixed sets."""

    owner: Json
    mode: str
    verdict: Verdict
    codes: tuple[Code, ...]
    hour: float


class AuthorEvents:
    """One Event an hour for each workload and cause. What doesn't fit in the queue is dropped."""

    def __init__(self, cluster: Cluster, judge: Judge) -> None:
        self._cluster, self._judge = cluster, judge
        self._writer = EventWriter(cluster, "accelgate")
        self._waiting = queue.Queue[_Notice](limits.EVENTS_WAITING)
        self._hour, self._told = 0.0, set[object]()

    def tell(self, pod: Json, namespace: str, decision: Decision, mode: str) -> None:
        """Never waits. Whoever creates a pod that has no controller sees the warning itself."""
        codes = _warning_codes(decision)
        if not codes:
            return
        owner = reference_to(controller_of(metadata_of(pod)), namespace)
        if not is_known_owner(owner):
            return

        hour = time.time() // EVENT_LIFETIME_SECONDS
        if hour != self._hour:
            self._hour, self._told = hour, set()
        key = (*owner.values(), mode, decision.verdict, codes)
        if key not in self._told and not self._waiting.full():
            self._told.add(key)
            self._waiting.put_nowait(_Notice(owner, mode, decision.verdict, codes, hour))

    def run(self, on_bug: Callable[[Exception], None]) -> None:
        while True:
            notice = self._waiting.get()
            try:
                self._write(notice)
            except ClusterError as error:
                log("warning", "event-failed", reason=_reason(notice.verdict, notice.mode), error=str(error))
            except Exception as error:  # one odd template must not end all Events
                on_bug(error)
            time.sleep(1 / limits.EVENTS_A_SECOND)

    def _write(self, notice: _Notice) -> None:
        controller = read_owner(self._cluster, notice.owner)
        if controller is None:
            return

        # The author wrote the Deployment or the CronJob, and looks for Events there.
        above = reference_to(controller_of(metadata_of(controller)), notice.owner["namespace"])
        about = above if read_owner(self._cluster, above) else notice.owner

        reason, details = _reason(notice.verdict, notice.mode), self._details(notice, controller)
        # Codes that no template bears out may be made up, so they don't earn an Event each.
        cause = ",".join(notice.codes) if details else ""
        message = details or _summary(reason, notice.codes)
        self._writer.warn(about, reason, message, once_for=f"{about['uid']} {cause} {notice.hour}")

    def _details(self, notice: _Notice, controller: Json) -> str:
        """Return the warnings for the controller's own template, if it has one that is judged as the pod was."""
        template = dig(controller, "spec", "template")
        if not dig(template, "spec"):
            return ""
        metadata = metadata_of(template) | {"ownerReferences": [notice.owner | {"controller": True}]}
        decision = self._judge(template | {"metadata": metadata}, notice.owner["namespace"], notice.mode)
        if (decision.verdict, _warning_codes(decision)) != (notice.verdict, notice.codes):
            return ""
        return "\n".join(warning.removeprefix("accelgate: ") for warning in warnings_for(decision, notice.mode))


def _warning_codes(decision: Decision) -> tuple[Code, ...]:
    return tuple(dict.fromkeys(reason.code for reason in decision.reasons if reason.fix))


def _summary(reason: str, codes: tuple[Code, ...]) -> str:
    return f"{_OUTCOMES[reason]} ({', '.join(codes)}). For the fields at fault, run accelgate check on its manifest."


def _reason(verdict: Verdict, mode: str) -> str:
    if verdict is Verdict.FENCED:
        return "PodWouldBeFenced" if mode == WARN else "PodFenced"
    return {Verdict.REJECTED: "PodWouldBeDenied", Verdict.REDIRECTED: "PodRedirected"}.get(verdict, "PodWarning")
