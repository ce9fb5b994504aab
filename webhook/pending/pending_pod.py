"""The evidence on one pod that has no node, which every rule gets.

Each piece is worked out when a rule first asks for it, and then kept. So a pod that waits for a scheduling gate is
never held against the nodes.
"""

from functools import cached_property

from webhook.capacity.fit import Why
from webhook.capacity.needs import Needs
from webhook.pending.autoscaler_message import AutoscalerMessage, Skip, latest_autoscaler_message
from webhook.pending.candidates import Candidate, CandidateKind, candidates_for
from webhook.pending.fence_cause import is_held_by_its_fence
from webhook.pending.lookups import Lookups
from webhook.pending.scheduler_message import parse_scheduler_message
from webhook.pending.skipped_groups import SkippedGroups, skipped_groups
from webhook.pending.ties import Tie, ties_of
from webhook.state.pod import Pod


class PendingPod:
    def __init__(self, pod: Pod, lookups: Lookups) -> None:
        state = lookups.state
        self.pod = pod
        self.state = state
        self.lookups = lookups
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

    @cached_property
    def skipped_groups(self) -> dict[Skip, SkippedGroups]:
        """The node groups that cluster-autoscaler passed over without trying the pod, by its reason."""
        if self.autoscaler is None or not self.autoscaler.skipped:
            return {}
        candidates = self.candidates_with(self.needs, everywhere=True)
        return skipped_groups(self.autoscaler, self.state.node_groups, candidates)

    @cached_property
    def relevant_message(self) -> AutoscalerMessage | None:
        """What its autoscaler last said, without the skipped groups that wouldn't have suited it anyway."""
        if self.autoscaler is None:
            return None
        unrelated = [reason for reason, groups in self.skipped_groups.items() if groups.are_unrelated]
        return self.autoscaler.without(unrelated)

    # Where it could run

    @cached_property
    def needs(self) -> Needs:
        return Needs.of(self.pod.spec)

    @cached_property
    def is_held_by_its_fence(self) -> bool:
        return is_held_by_its_fence(self.pod, self.lookups)

    @cached_property
    def ties(self) -> list[Tie]:
        return ties_of(self.pod, self.lookups)

    @cached_property
    def _all_candidates(self) -> list[Candidate]:
        if not self.state.sees_all_capacity:
            return []
        return self.candidates_with(self.needs)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """How it fits the nodes and node templates, the best first. Empty if some of them couldn't be read."""
        if self.is_held_by_its_fence:  # the accelerated candidates would only repeat the fence
            return [candidate for candidate in self._all_candidates if not candidate.accelerator(self.state)]
        return self._all_candidates

    def candidates_with(self, needs: Needs, *, everywhere: bool = False) -> list[Candidate]:
        """Return how it would fit if it had these needs. `everywhere` adds the candidates without its accelerator."""
        return candidates_for(self.pod, needs, self.scheduler, self.lookups, everywhere=everywhere)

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
    def sure_nodepools(self) -> set[str]:
        """The NodePools that would launch a node for it now, as long as EC2 has one."""
        return {
            candidate.name
            for candidate in self._all_candidates
            if candidate.kind is CandidateKind.NODEPOOL and candidate.fit.code is Why.FITS
        }

    @cached_property
    def nodepools_below_limit(self) -> set[str]:
        at_limit = {candidate.name for candidate in self._all_candidates if candidate.fit.code is Why.AT_LIMIT}
        return self.nodepools - at_limit
