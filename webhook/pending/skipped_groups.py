"""Works out whether the node groups that cluster-autoscaler skipped could have taken the pod.

It skips a group that is at its maximum or in back-off before it tries the pod there, and its Event only counts such
groups. So the Event alone may blame a CPU group for a GPU pod's wait. The status ConfigMap says which groups they are.
"""

from typing import NamedTuple

from webhook.capacity.autoscaler_status import NodeGroup
from webhook.capacity.groups import group_name
from webhook.pending.autoscaler_message import AutoscalerMessage, Skip
from webhook.pending.candidates import Candidate, CandidateKind


class SkippedGroups(NamedTuple):
    """The groups that were skipped for one reason."""

    number: int  # as the Event has it
    suited: list[NodeGroup]  # those in the status that may suit the pod
    unsuited: list[NodeGroup]  # those whose nodes are known not to

    @property
    def are_unrelated(self) -> bool:
        return not self.suited and len(self.unsuited) >= self.number


def skipped_groups(
    message: AutoscalerMessage, groups: list[NodeGroup], candidates: list[Candidate]
) -> dict[Skip, SkippedGroups]:
    """Return the skipped groups by reason. `candidates` must include those without the pod's accelerator."""
    unsuited_names = _unsuited_names(candidates)
    by_reason = {}
    for reason, count in message.skipped.items():
        skipped = SkippedGroups(count, suited=[], unsuited=[])
        for group in groups:
            if _reason_to_skip(group) is not reason:
                continue
            if unsuited_names.isdisjoint(group.label_values):
                skipped.suited.append(group)
            else:
                skipped.unsuited.append(group)
        by_reason[reason] = skipped
    return by_reason


def _reason_to_skip(group: NodeGroup) -> Skip | None:
    """Return why cluster-autoscaler would skip the group. It looks at back-off first."""
    if group.failure:
        return Skip.BACKOFF
    return Skip.MAXIMUM if group.size >= group.maximum else None


def _unsuited_names(candidates: list[Candidate]) -> set[str]:
    """Return the groups of which every node and node template is ruled out."""
    possible: set[str] = set()
    ruled_out: set[str] = set()
    for candidate in candidates:
        names = possible if candidate.is_possible else ruled_out
        names.update(group_name(node) for node in candidate.samples)
        if candidate.kind is CandidateKind.NODE_GROUP:
            names.add(candidate.name)
    return ruled_out - possible
