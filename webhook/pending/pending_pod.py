"""The evidence on one pod that has no node, which every rule gets.

Each piece is worked out when a rule first asks for it, and then kept. So a pod that waits for a scheduling gate is
never held against the nodes.
"""

from functools import cached_property

from webhook.capacity.fit import Why
from webhook.capacity.needs import Needs
from webhook.pending.autoscaler_message import latest_autoscaler_message
from webhook.pending.candidates import Candidate, CandidateKind, candidates_for
from webhook.pending.fence_cause import is_held_by_its_fence
from webhook.pending.scheduler_message import parse_scheduler_message
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod


class PendingPod:
    def __init__(self, pod: Pod, state: ClusterState) -> None:
        self.pod = pod
        self.state = state
        self.is_late = state.is_past_startup(pod.created_at)  # a new node has had the time to start
        self.scheduler = parse_scheduler_message(pod.status.scheduler_message)
        self.autoscaler = latest_autoscaler_message(pod, state)

    # What its autoscaler last said

    @property
    def was_refused(self) -> bool:
        """Whether its autoscaler's latest word is that it adds no node."""
        return self.autoscaler is not None and self.autoscaler.is_refusal

    @property
    def was_refused_by_cluster_autoscaler(self) -> bool:
        return self.autoscaler is not None and self.autoscaler.is_refusal and not self.autoscaler.is_from_karpenter

    # Where it could run

    @cached_property
    def needs(self) -> Needs:
        return Needs.of(self.pod.spec)

    @cached_property
    def is_held_by_its_fence(self) -> bool:
        return is_held_by_its_fence(self.pod, self.state)

    @cached_property
    def _all_candidates(self) -> list[Candidate]:
        if not self.state.sees_all_capacity:
            return []
        return self.candidates_with(self.needs)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """How it fits the nodes and node templates, the best first. Empty if some of them couldn't be read."""
        if self.is_held_by_its_fence:  # the accelerated candidates would only repeat the fence
            return [candidate for candidate in self._all_candidates if not candidate.is_accelerated(self.state)]
        return self._all_candidates

    def candidates_with(self, needs: Needs) -> list[Candidate]:
        """Return how it would fit if it had these needs."""
        return candidates_for(self.pod, needs, self.scheduler, self.state)

    @property
    def has_hope(self) -> bool:
        """Whether some candidate is still likely to take it."""
        for candidate in self.candidates:
            # As far as `fit` knows, a node group may always grow. One that has had its time is not going to.
            has_not_grown = self.is_late and candidate.fit.code is Why.NODE_GROUP
            if candidate.fit.is_likely and not has_not_grown:
                return True
        return False

    @cached_property
    def nodepools(self) -> set[str]:
        """The NodePools that could launch a node for it, now or later."""
        return {
            candidate.name
            for candidate in self._all_candidates
            if candidate.kind is CandidateKind.NODEPOOL and candidate.is_possible
        }

    @cached_property
    def nodepools_below_limit(self) -> set[str]:
        at_limit = {candidate.name for candidate in self._all_candidates if candidate.fit.code is Why.AT_LIMIT}
        return self.nodepools - at_limit
