"""Causes in which accelgate has a part: it fenced the pod, steered it, or didn't give it the patch that it needs.

To tell, a rule fits the pod again with today's patch, or with none, and looks for a candidate that opens.
"""

from webhook.capacity.fit import Why
from webhook.capacity.needs import Needs
from webhook.decision.record import FENCE, MODEL, RECORD
from webhook.fixes import advice, opt_in
from webhook.pending.candidates import Candidate
from webhook.pending.cause import Cause
from webhook.pending.obstacles import fix_for, obstacles
from webhook.pending.pending_pod import PendingPod
from webhook.text import brief


def fenced_without_cpu_capacity(pending: PendingPod) -> Cause | None:
    """The firm fence leaves the pod only CPU nodes, and none of them takes it."""
    if not pending.is_held_by_its_fence:
        return None
    if not pending.state.sees_all_capacity or pending.has_hope:
        return None
    unlikely = [candidate for candidate in pending.candidates if not candidate.fit.is_likely]
    lacks_only_room = not unlikely or unlikely[0].fit.code in (Why.FULL, Why.REMEMBERED)
    fix = advice("Add CPU capacity that fits it.") if lacks_only_room else fix_for(unlikely)
    return Cause(obstacles(pending.pod, pending.candidates, pending.state), fix)


def missing_or_outdated_patch(pending: PendingPod) -> Cause | None:
    """A new pod, patched as the webhook would do it now, would have somewhere to run."""
    if not _may_be_due_to_the_patch(pending):
        return None
    pod, state = pending.pod, pending.state
    opened = _first_opened(pending, _needs_when_patched(pending))
    if opened is None:
        return None

    if RECORD in pod.annotations:
        message = "what accelgate added to it is out of date, as the policy or the pools have changed since"
        message += f". A new pod could run on {opened}"
        return Cause(message, fix=(), needs_a_new_pod=True, is_lasting=_is_shut_out(pending))

    message = obstacles(pod, pending.candidates, state)
    message += ". It wasn't patched: the webhook was down, or its namespace has not opted in"
    fix = opt_in(pod.namespace, state, up_to="warn")  # warn patches such pods too
    fix += advice("Check that the webhook is called:", "accelgate", "verify", "-n", pod.namespace)
    return Cause(message, fix, needs_a_new_pod=True, is_lasting=_is_shut_out(pending))


def steered_away(pending: PendingPod) -> Cause | None:
    """The pod would have somewhere to run without the node affinity that accelgate added."""
    pod, state = pending.pod, pending.state
    if FENCE in pod.record or not _may_be_due_to_the_patch(pending):
        return None
    opened = _first_opened(pending, pending.needs._replace(selection=pod.authors_selection))
    if opened is None:
        return None

    if model := pod.record.get(MODEL):
        steering = f"keeps it to the model {brief(model)}, as its annotation asks, and so off {opened}"
        fix = "Change accelgate.io/model, or add capacity with that model."
    elif state.policy.steering == "declared":
        steering = f"steered it to the declared pools, and so off {opened}"
        fix = "Declare it, or set steering: open."
    else:
        steering = f"keeps it off {opened}, which is reserved for others"
        fix = "Ask for a share of it, or add other capacity."
    message = f"accelgate {steering}; {obstacles(pod, pending.candidates, state)}"
    return Cause(message, advice(fix), needs_a_new_pod=True, is_lasting=_is_shut_out(pending))


def _may_be_due_to_the_patch(pending: PendingPod) -> bool:
    """Return whether the pod has candidates and no hope of them, and no fence explains that."""
    if pending.is_held_by_its_fence or pending.pod.from_daemonset:
        return False
    return bool(pending.candidates) and not pending.has_hope


def _needs_when_patched(pending: PendingPod) -> Needs:
    """Return the needs of the pod's replacement. They are equal to its own if the patch changes none of them."""
    spec = pending.pod.replacement.spec
    needs = Needs.of(spec)
    if spec.get("tolerations") == pending.pod.spec.get("tolerations"):
        return needs._replace(tolerations=pending.needs.tolerations)  # these compare by identity
    return needs


def _first_opened(pending: PendingPod, other_needs: Needs) -> Candidate | None:
    """Return the best candidate that is ruled out now, and would be worth waiting for with these other needs."""
    if other_needs == pending.needs:
        return None
    ruled_out: set[int] = set()  # by identity, since the templates of one NodePool share a name
    for candidate in pending.candidates:
        if not candidate.is_possible:
            ruled_out.update(map(id, candidate.members))

    for candidate in pending.candidates_with(other_needs):
        if candidate.fit.is_worth_waiting_for and id(candidate.members[0]) in ruled_out:
            return candidate
    return None


def _is_shut_out(pending: PendingPod) -> bool:
    return not any(candidate.is_possible for candidate in pending.candidates)
