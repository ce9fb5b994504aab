"""Finds the latest Event that Karpenter or cluster-autoscaler put on a pod, and parses its message.

An Event either promises a node or refuses one. Karpenter's refusal has a clause for each NodePool, with "; " between
them, and most of those NodePools were never meant for the pod.
"""

import re
from typing import NamedTuple, Self

from webhook.state.autoscaler_records import PROMISES, REFUSALS, Event, EventReason
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import brief

_BETWEEN_CLAUSES = "; "
_ABOUT_LAUNCHING = re.compile(r"offering|filtered out|limits")
_GROUP_PASSED_OVER = re.compile(r"backoff|not ready for scale-up|max (cluster|total nodes)|exceeded quota")
_NAMED_NODEPOOL = re.compile(r'(?:NodePool=|incompatible with nodepool ")([a-z0-9.-]+)')
_MISMATCHES = ("incompatible requirements", "did not tolerate", "no instance type has enough resources")


class Clause(NamedTuple):
    text: str
    nodepool: str | None  # the one that it names
    is_mismatch: bool  # it says that some NodePool doesn't suit the pod
    is_backoff: bool  # it says that a node group rests after a failed launch

    def may_be_about(self, nodepools: set[str]) -> bool:
        """Return whether it may be about one of these NodePools, which are known to suit the pod."""
        if self.nodepool is not None:
            return self.nodepool in nodepools
        return not self.is_mismatch


class AutoscalerMessage(NamedTuple):
    reason: EventReason
    clauses: list[Clause]
    nominated_nodeclaim: str | None
    is_about_launching: bool  # a failed launch can itself bring about such a refusal
    # cluster-autoscaler has found a group for the pod, or has passed over one without holding it against the pod.
    points_to_a_group: bool

    @property
    def text(self) -> str:
        return _BETWEEN_CLAUSES.join(clause.text for clause in self.clauses)

    @property
    def is_refusal(self) -> bool:
        return self.reason in REFUSALS

    @property
    def is_from_karpenter(self) -> bool:
        return self.reason in (EventReason.NOMINATED, EventReason.FAILED_SCHEDULING)

    @property
    def reports_backoff(self) -> bool:
        return any(clause.is_backoff for clause in self.clauses)

    def only_about(self, nodepools: set[str]) -> Self:
        """Return it without the clauses about other NodePools, unless none is known or no clause would be left."""
        relevant = [clause for clause in self.clauses if clause.may_be_about(nodepools)]
        if nodepools and relevant:
            return self._replace(clauses=relevant)
        return self

    def in_words(self) -> str:
        autoscaler = "Karpenter" if self.is_from_karpenter else "cluster-autoscaler"
        return f"{autoscaler} says: {brief(self.text, 600)}"


def events_of(pod: Pod, state: ClusterState) -> list[Event]:
    """Return the autoscalers' Events on the pod, without those of a StatefulSet's earlier pod of the same name."""
    events = state.events.get(pod.id, [])
    uid = pod.uid
    if not uid:
        return events
    return [event for event in events if not event.uid or event.uid == uid]


def latest_event(pod: Pod, state: ClusterState) -> Event | None:
    """Return the autoscalers' latest Event on the pod. Of two at the same time, a promise counts as the later."""
    return max(events_of(pod, state), key=lambda event: (event.at or 0, event.reason in PROMISES), default=None)


def latest_autoscaler_message(pod: Pod, state: ClusterState) -> AutoscalerMessage | None:
    event = latest_event(pod, state)
    if event is None:
        return None
    return AutoscalerMessage(
        reason=event.reason,
        clauses=[_parse_clause(text) for text in event.message.split(_BETWEEN_CLAUSES)],
        nominated_nodeclaim=event.nominated_nodeclaim,
        is_about_launching=_ABOUT_LAUNCHING.search(event.message) is not None,
        points_to_a_group=_points_to_a_group(event),
    )


def _parse_clause(text: str) -> Clause:
    named = _NAMED_NODEPOOL.search(text)
    return Clause(
        text=text,
        nodepool=named[1] if named else None,
        is_mismatch=text.startswith(_MISMATCHES),
        is_backoff="backoff" in text,
    )


def _points_to_a_group(event: Event) -> bool:
    if event.reason is EventReason.NOT_TRIGGER_SCALE_UP:
        return _GROUP_PASSED_OVER.search(event.message) is not None
    return event.reason is EventReason.TRIGGERED_SCALE_UP
