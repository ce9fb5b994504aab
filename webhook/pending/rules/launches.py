"""Causes in the autoscaler's own records: a new node fails to start, is on its way, or was refused.

The cause quotes the error. The two tables here only choose the advice that goes with it.
"""

import re
from collections.abc import Mapping

from webhook.capacity.fit import shortage
from webhook.capacity.needs import Needs
from webhook.fixes import Fix, advice
from webhook.kube.selectors import Requirement, can_all_hold, canonical
from webhook.pending.autoscaler_message import events_of
from webhook.pending.cause import Cause
from webhook.pending.pending_pod import PendingPod
from webhook.pending.rules.devices import MEND_THE_PLUGIN
from webhook.state.autoscaler_records import LAUNCH_FAILURES, Event, NodeClaim, Stage
from webhook.state.cluster_state import ClusterState
from webhook.text import brief

_WIDEN = "Allow more instance types, zones or capacity types, or wait for capacity."
_HELP_IT_JOIN = "Check the node class's AMI, user data and IAM role, and that its nodes can reach the API server."

# In both tables, the first pattern that is found in the error counts.
_FIX_BY_LAUNCH_ERROR = {
    r"(?i)vcpu.?limit|quota|CountExceeded|InstanceLimitExceeded": "Raise the account's quota for these instance types.",
    r"InsufficientFreeAddresses": "Give its nodes a subnet that has free addresses.",
    r"(?i)node.?class": "Mend the NodePool's node class; its status says what is wrong.",
    r"(?i)unauthorized|not authorized|AccessDenied": "Give the autoscaler's IAM role the permission that is named.",
    r"(?i)capacity|OutOfResource": _WIDEN,
    r"(?i)register": _HELP_IT_JOIN,
}
_FIX_BY_REFUSAL = {
    r"max node group size reached|max (cluster|total nodes)|exceeded quota": "Raise that maximum.",
    r"backoff after failed scale-up": "See why the group's last launch failed; a quota or a lack of capacity is usual.",
    r"volume|(?i:pvc)": "Let a pool launch in the zone of the pod's volume, or mend its claim.",
    r"topology constraint": "Loosen the pod's affinity or spread, or let a pool launch in more zones.",
    r"exceed limits|limits have been exhausted": "If that NodePool is the pod's, raise its limits.",
    r"required offering": _WIDEN,
    r"Insufficient [a-z.]+/": "If a group has this device, give it the node-template tag for the resource.",
    r"is restricted": "Take that label out of the pod's selector or affinity.",
}
# By the reason of a NodeClaim's Initialized condition.
_FIX_BY_UNINITIALIZED_REASON = {
    "ResourceNotRegistered": MEND_THE_PLUGIN,
    "StartupTaintsExist": "Start the agent that removes this startup taint, or take it off the NodePool.",
}
_MOST_GROUPS_NAMED = 4


def failed_launch(pending: PendingPod) -> Cause | None:
    """Karpenter tries to launch a node for the pod, and the node fails to launch, join or start."""
    state, autoscaler = pending.state, pending.autoscaler
    if autoscaler and autoscaler.is_refusal and not autoscaler.is_about_launching:
        return None  # whatever fails there is some other pod's node

    if nominated := _nominated_nodeclaim(pending):
        if cause := _stuck_nodeclaim(nominated, state):
            return cause
        return _failing_nodepool({nominated.nodepool} & pending.nodepools_below_limit, state)

    # No Event names the pod's NodeClaim, so any that would suit it counts.
    claims = [claim for claim in state.nodeclaims.values() if _could_be_for(pending, claim)]
    for claim in claims:
        if cause := _stuck_nodeclaim(claim, state):
            return cause

    # An earlier failure is past once the pod has a new instance.
    has_an_instance = any(claim.is_starting for claim in claims)
    earlier_failure = None if has_an_instance else _earlier_failure(pending)
    if earlier_failure:
        return earlier_failure
    return _failing_nodepool(pending.nodepools_below_limit, state)


def node_on_its_way(pending: PendingPod) -> Cause | None:
    """The autoscaler has promised a node, which hasn't had the time to start."""
    if pending.autoscaler is None or pending.autoscaler.is_refusal:
        return None
    claim = _nominated_nodeclaim(pending)
    if claim and claim.awaits is None:  # the node has come, and the pod still waits
        return None
    asked_for_at = claim.created if claim else pending.pod.created_at
    if pending.state.is_past_startup(asked_for_at):
        return None
    return Cause(f"a node is on its way. {pending.autoscaler.in_words()}", advice("Wait for it to start."))


def autoscaler_refuses(pending: PendingPod) -> Cause | None:
    """The autoscaler says that it adds no node for the pod, and why."""
    if pending.autoscaler is None or not pending.autoscaler.is_refusal:
        return None
    refusal = pending.autoscaler.only_about(pending.nodepools)
    failed_groups = []
    if refusal.reports_backoff:
        failed_groups = [group for group in pending.state.node_groups if group.failure]

    message = f"its autoscaler adds no node for it. {refusal.in_words()}"
    for group in failed_groups[:_MOST_GROUPS_NAMED]:
        message += f". The last launch of {group.name} failed: {brief(group.failure, 300)}"

    if len(failed_groups) == 1:  # of several, nothing shows which is the pod's
        fix = _look_up_fix(_FIX_BY_LAUNCH_ERROR, failed_groups[0].failure, otherwise="Mend what is named.")
    else:
        fix = _look_up_fix(_FIX_BY_REFUSAL, refusal.text, otherwise="Change the pod, or a pool, so that they match.")
    return Cause(message, fix)


def _nominated_nodeclaim(pending: PendingPod) -> NodeClaim | None:
    """Return the NodeClaim that Karpenter's latest Event names for the pod, if it still exists."""
    if pending.autoscaler is None or pending.autoscaler.nominated_nodeclaim is None:
        return None
    return pending.state.nodeclaims.get(pending.autoscaler.nominated_nodeclaim)


def _could_be_for(pending: PendingPod, claim: NodeClaim) -> bool:
    """Return whether the NodeClaim is under way, and its node would suit the pod."""
    if claim.awaits is None or claim.nodepool not in pending.nodepools:
        return False
    if claim.requests and not _requests_the_devices(claim, pending.needs, pending.state):
        return False
    return any(all(_can_meet(claim, requirement) for requirement in term) for term in pending.needs.terms)


def _requests_the_devices(claim: NodeClaim, needs: Needs, state: ClusterState) -> bool:
    """Return whether the NodeClaim requests at least the pod's devices, or none if the pod needs none."""
    accelerators = state.policy.accelerators
    devices = {resource: amount for resource, amount in needs.requests.items() if accelerators.of_resource(resource)}
    claim_has_devices = any(accelerators.of_resource(resource) for resource in claim.requests)
    if not devices:
        return not claim_has_devices
    return claim_has_devices and not shortage(devices, claim.requests)


def _can_meet(claim: NodeClaim, requirement: Requirement) -> bool:
    key = canonical(requirement.key)
    on_the_same_label = [allowed for allowed in claim.allowed if canonical(allowed.key) == key]
    return can_all_hold([requirement, *on_the_same_label])


def _stuck_nodeclaim(claim: NodeClaim, state: ClusterState) -> Cause | None:
    """Return a cause if the NodeClaim's launch has failed, or its instance has taken too long to become a node."""
    source = f"NodeClaim {claim.name}"
    if claim.has_failed_to_launch:
        return _launch_fails(source, f"{claim.reason}: {claim.message}")
    if not claim.is_starting or not state.is_past_startup(claim.created):
        return None

    if claim.awaits is Stage.REGISTERED:
        message = f"an instance was launched for it, and has not joined the cluster ({source})"
        return Cause(message, advice(_HELP_IT_JOIN))
    message = f"the node {claim.node} was launched for it, and has not finished starting"
    message += f". {source} says: {brief(claim.message, 300)}"
    return Cause(message, advice(_FIX_BY_UNINITIALIZED_REASON.get(claim.reason, "Read that node's conditions.")))


def _earlier_failure(pending: PendingPod) -> Cause | None:
    """Return the latest failed launch since the pod was created, if it may have been for the pod.

    Karpenter deletes a NodeClaim that can't be launched, and tries again. Only the NodeClaim's Event is left.
    """
    pod, state = pending.pod, pending.state
    own_claims = {event.nominated_nodeclaim for event in events_of(pod, state) if event.nominated_nodeclaim}
    nodepools = pending.nodepools_below_limit  # a failure is past once its NodePool has filled up

    failures: list[Event] = []
    for name, events in state.events.items():
        nodepool, _, _ = name.rpartition("-")  # a NodeClaim is named after its NodePool
        if nodepool not in nodepools or (own_claims and name not in own_claims):
            continue
        for event in events:
            is_since_the_pod = (event.at or state.now) >= (pod.created_at or 0)
            if event.reason in LAUNCH_FAILURES and is_since_the_pod:
                failures.append(event)
    if not failures:
        return None

    latest = max(failures, key=lambda event: event.at or 0)
    which_node = "its node" if own_claims else "a node in its NodePool"
    return _launch_fails(f"NodeClaim {latest.about}", latest.message, which_node)


def _failing_nodepool(names: set[str], state: ClusterState) -> Cause | None:
    """Return a cause if one of these NodePools says in its status that its launches fail."""
    for name in sorted(names):
        nodepool = state.nodepools[name]
        if nodepool.launch_failure:
            return _launch_fails(f"NodePool {nodepool.name}", nodepool.launch_failure)
    return None


def _launch_fails(source: str, error: str, which_node: str = "its node") -> Cause:
    message = f"the launch of {which_node} fails. {source} says: {brief(error, 600)}"
    otherwise = "Mend what is named; Karpenter's log has the whole error."
    return Cause(message, _look_up_fix(_FIX_BY_LAUNCH_ERROR, error, otherwise))


def _look_up_fix(fix_by_pattern: Mapping[str, str], error: str, otherwise: str) -> Fix:
    for pattern, fix in fix_by_pattern.items():
        if re.search(pattern, error):
            return advice(fix)
    return advice(otherwise)
