"""Finds the latest Event that Karpenter or cluster-autoscaler put on a pod, and parses its message.

An Event either promises a node or refuses one. Karpenter's refusal has a clause for each NodePool, with "; " between
them, and most of those NodePools were never meant for the pod. cluster-autoscaler's counts groups by reason.
"""

import re
from enum import Enum
from typing import NamedTuple, Self

from webhook.state.autoscaler_records import PROMISES, REFUSALS, Event, EventReason
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import brief

_BETWEEN_CLAUSES = "; "
_ABOUT_LAUNCHING = re.compile(r"offering|filtered out|limits")
_GROUP_PASSED_OVER = re.compile(r"not ready for scale-up|max (cluster|total nodes)|exceeded quota")
_NAMED_NODEPOOL = re.compile(r'(?:NodePool=|incompatible with nodepool ")([a-z0-9.-]+)')
_MISMATCHES = ("incompatible requirements", "did not tolerate", "no instance type has enough resources")


class Skip(Enum):
    """Why cluster-autoscaler skips a node group, in its own words."""

    BACKOFF = "in backoff after failed scale-up"
    MAXIMUM = "max node group size reached"


class Clause(NamedTuple):
    text: str
    nodepool: str | None  # the one that it names
    is_mismatch: bool  # it says that some NodePool doesn't suit the pod
    finds_no_type: bool  # it says that none of a NodePool's instance types will do
    blames_pod_affinity: bool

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
    passes_over_a_group: bool  # for a reason that isn't a `Skip`, and doesn't count against the pod either
    skipped: dict[Skip, int]  # how many node groups
    at: float | None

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
    def points_to_a_group(self) -> bool:
        """Whether cluster-autoscaler has found a group for the pod, or has passed over one that may suit it."""
        if self.reason is EventReason.NOT_TRIGGER_SCALE_UP:
            return self.passes_over_a_group or Skip.BACKOFF in self.skipped
        return self.reason is EventReason.TRIGGERED_SCALE_UP

    def may_hide_a_failed_launch(self, nodepools: set[str]) -> bool:
        """Return whether Karpenter might say this if it held the right types of these NodePools to be unavailable.

        It then judges the pod by the types that are left, and leaves out a NodePool that has none.
        """
        relevant = [clause for clause in self.clauses if clause.may_be_about(nodepools)]
        return self.is_from_karpenter and all(clause.finds_no_type for clause in relevant)

    def without(self, reasons: list[Skip]) -> Self:
        """Return it as if no group had been skipped for these reasons. Its text stays whole."""
        return self._replace(skipped={reason: count for reason, count in self.skipped.items() if reason not in reasons})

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
        passes_over_a_group=_GROUP_PASSED_OVER.search(event.message) is not None,
        skipped=_count_skipped_groups(event.message),
        at=event.at,
    )


def _parse_clause(text: str) -> Clause:
    named = _NAMED_NODEPOOL.search(text)
    return Clause(
        text=text,
        nodepool=named[1] if named else None,
        is_mismatch=text.startswith(_MISMATCHES),
        finds_no_type="no instance type" in text,
        blames_pod_affinity="pod affinity" in text,
    )


def _count_skipped_groups(message: str) -> dict[Skip, int]:
    counts = {}
    for reason in Skip:
        if match := re.search(f"([0-9]{{1,9}}) {reason.value}", message):
            counts[reason] = int(match[1])
    return counts
