"""Causes in the cluster's capacity: no node or node template suits the pod, or those that do can't take it now."""

from webhook.capacity.fit import Answer, Why
from webhook.decision.exemptions import ALLOW
from webhook.decision.record import FENCE
from webhook.fixes import advice
from webhook.pending.candidates import Candidate, CandidateKind
from webhook.pending.cause import Cause
from webhook.pending.obstacles import fix_for, obstacles, reasons_in_words
from webhook.pending.other_vendor import naming_another_vendor
from webhook.pending.pending_pod import PendingPod
from webhook.pending.scheduler_message import SchedulingConstraint
from webhook.text import listed

# `fit` answers `maybe` to these. Once the autoscaler has had its time, they are the cause.
_UP_TO_THE_AUTOSCALER = (Why.UNCOUNTED, Why.NO_KNOWN_TYPE, Why.MIN_VALUES)
# Resources that their device plugin no longer advertises: the release that dropped each, and its successor.
_RENAMED_RESOURCES = {"aws.amazon.com/neurondevice": ("Neuron 2.20", "aws.amazon.com/neuron")}


def renamed_resource(pending: PendingPod) -> Cause | None:
    """The pod requests a device by a former name, and no node still has a plugin that knows it."""
    for resource, (release, successor) in _RENAMED_RESOURCES.items():
        if not pending.needs.requests.get(resource):
            continue
        if any(sort.largest.allocatable.get(resource) for sort in pending.lookups.node_sorts(())):
            continue
        message = f"it requests {resource}, which no known node advertises: {release} replaced it with {successor}"
        return Cause(message, advice(f"Request {successor} instead."))
    return None


def accelerator_not_offered(pending: PendingPod) -> Cause | None:
    """No node and no node template has the pod's accelerator."""
    state = pending.state
    accelerators = [accelerator.name for accelerator in pending.pod.demand.accelerators]
    if pending.candidates or not accelerators:
        return None
    # cluster-autoscaler knows of groups that have never had a node, so its refusal says more.
    if _may_have_unseen_capacity(pending) or pending.was_refused_by_cluster_autoscaler:
        return None
    # A dump doesn't show a node group at zero, and the scheduler may never have looked at the pod.
    pools_would_show = state.collected.live or state.policy.inventory.has_karpenter
    if not pools_would_show or pending.scheduler.is_silent:
        return None

    message = f"no node has the accelerator {listed(accelerators)}, and no known pool launches one"
    fix = "Add a NodePool or node group that has it."
    if not _autoscaler_has_had_its_time(pending):
        fix += " One that has never had a node may yet start."
    return naming_another_vendor(Cause(message, advice(fix)), pending)


def nothing_suits(pending: PendingPod) -> Cause | None:
    """Every candidate is ruled out by its nature, such as its labels, taints or size."""
    candidates = pending.candidates
    if not candidates or _may_have_unseen_capacity(pending):
        return None
    if any(_may_still_take_it(candidate, pending) for candidate in candidates):
        return None

    message = obstacles(pending.pod, candidates, pending.state)
    if pending.autoscaler and pending.was_refused_by_cluster_autoscaler:
        message += f". {pending.autoscaler.in_words()}"
    cause = Cause(message, fix_for(candidates), is_lasting=_no_new_group_would_help(pending))
    return naming_another_vendor(cause, pending)


def _may_have_unseen_capacity(pending: PendingPod) -> bool:
    """Return whether some capacity couldn't be read, or cluster-autoscaler hints at a group that suits the pod."""
    if not pending.state.sees_all_capacity:
        return True
    return pending.relevant_message is not None and pending.relevant_message.points_to_a_group


def _autoscaler_has_had_its_time(pending: PendingPod) -> bool:
    return pending.is_late or pending.was_refused


def _may_still_take_it(candidate: Candidate, pending: PendingPod) -> bool:
    if candidate.fit.code in _UP_TO_THE_AUTOSCALER and _autoscaler_has_had_its_time(pending):
        return False
    return candidate.is_possible


def _no_new_group_would_help(pending: PendingPod) -> bool:
    """Return whether a group that has never had a node, and so isn't seen, can be left out of account.

    Such a group would have the same taint as the other groups with its accelerator, or be declared as they are.
    """
    if not pending.pod.demand.accelerators or pending.pod.from_daemonset:
        return False
    if pending.candidates[0].fit.code is Why.TAINT:
        return True
    return any(candidate.kind is CandidateKind.DECLARED_POOL for candidate in pending.candidates)


def tied_to_a_pod(pending: PendingPod) -> Cause | None:
    """The pod would have somewhere to run, but not beside the pod that its affinity ties it to."""
    if not any(candidate.fit.is_likely for candidate in pending.candidates):
        return None
    for tie in pending.ties:
        requirement = tie.as_requirement(pending.state)
        if requirement is None:
            continue
        selection = pending.needs.selection
        beside_the_partner = selection._replace(selector=[*selection.selector, requirement])
        candidates = pending.candidates_with(pending.needs._replace(selection=beside_the_partner))
        if any(candidate.fit.answer is not Answer.NO for candidate in candidates):
            continue

        if any(candidate.fit.for_now for candidate in candidates):
            message = f"{tie.in_words()}, where it can't run now"
            return Cause(message, advice("Wait for room there, or loosen the affinity."))
        fix = "Loosen the affinity, or run that pod where this one can run too."
        if FENCE in tie.partners[0].record:
            fix += (
                f" accelgate fenced that pod off accelerator nodes; the annotation {ALLOW} in its template lifts that."
            )
        return Cause(f"{tie.in_words()}, where no known pool or node can take it", advice(fix))
    return None


def ruled_out_by_constraints(pending: PendingPod) -> Cause | None:
    """The scheduler ruled out the nodes by something that `fit` doesn't model, and no NodePool is sure to add one."""
    if not pending.scheduler.constraints:
        return None
    if pending.was_refused_by_cluster_autoscaler:  # its refusal says why the group doesn't grow
        return None
    nodepools = _likely_nodepools(pending)
    if nodepools and pending.was_refused:  # Karpenter's refusal says why they launch nothing
        return None
    if any(nodepool.fit.answer is Answer.YES for nodepool in nodepools):
        return None

    constraints = listed(pending.scheduler.constraints_in_words())
    clauses = [f"the nodes that suit it are ruled out by {constraints}"]
    if SchedulingConstraint.POD_AFFINITY in pending.scheduler.constraints:
        clauses += [tie.in_words() for tie in pending.ties]
    clauses += reasons_in_words(_blocked_for_now(pending))
    return Cause("; ".join(clauses), advice("Loosen that, or add a node that meets it."))


def no_room_now(pending: PendingPod) -> Cause | None:
    """The candidates that suit the pod are full, not Ready or at their limit."""
    if pending.scheduler.constraints:  # room alone might not help
        return None
    if pending.was_refused_by_cluster_autoscaler:  # its refusal says why the group doesn't grow
        return None
    blocked = _blocked_for_now(pending)
    if not blocked or _likely_nodepools(pending):
        return None
    if any(candidate.kind is CandidateKind.NODE and candidate.fit.is_likely for candidate in pending.candidates):
        return None
    # The last is a NodePool at its limit, if there is one. Raising that helps sooner than waiting for a full node.
    return Cause(obstacles(pending.pod, pending.candidates, pending.state), fix_for([blocked[-1]]))


def _likely_nodepools(pending: PendingPod) -> list[Candidate]:
    nodepools = [candidate for candidate in pending.candidates if candidate.kind is CandidateKind.NODEPOOL]
    return [nodepool for nodepool in nodepools if nodepool.fit.is_likely]


def _blocked_for_now(pending: PendingPod) -> list[Candidate]:
    return [candidate for candidate in pending.candidates if candidate.fit.for_now]
