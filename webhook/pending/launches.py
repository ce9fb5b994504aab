"""Why no new node has come for a pod, as its autoscaler's own records say."""

import re
from collections.abc import Mapping

from webhook.capacity.fit import shortage
from webhook.capacity.needs import Needs
from webhook.fixes import Fix, advice
from webhook.kube.selectors import Requirement, can_all_hold, canonical
from webhook.pending.cause import Cause
from webhook.state.autoscaler_records import (
    LAUNCH_FAILED,
    NO_LAUNCH,
    NO_SCALE_UP,
    NOMINATED,
    SCALE_UP,
    Event,
    NodeClaim,
)
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import brief

DECLARE_IT = (
    "Ask for what the instance type is known to have, or declare the resource to the autoscaler: "
    "in a NodeOverlay for Karpenter, or a node-template tag for cluster-autoscaler."
)
MEND_THE_PLUGIN = "Get the device plugin running on that node; accelgate scan says what keeps it off."

_WIDEN = "Allow more instance types, zones or capacity types, or wait for capacity."
# Each has a fix for the messages that a pattern is found in. The first that is found counts.
_AFTER_A_FAILED_LAUNCH = {
    r"(?i)vcpu.?limit|quota|CountExceeded|InstanceLimitExceeded": "Raise the account's quota for these instance types.",
    r"InsufficientFreeAddresses": "Give its nodes a subnet that has free addresses.",
    r"(?i)node.?class": "Mend the NodePool's node class; its status says what is wrong.",
    r"(?i)unauthorized|not authorized|AccessDenied": "Give the autoscaler's IAM role the permission that is named.",
    r"(?i)capacity|OutOfResource": _WIDEN,
    r"(?i)register": "Check the node class's AMI, user data and IAM role, and that its nodes can reach the API server.",
}
_AFTER_A_REFUSAL = {
    r"max node group size reached|max (cluster|total nodes)|exceeded quota": "Raise that maximum.",
    r"backoff after failed scale-up": "See why the group's last launch failed; a quota or a lack of capacity is usual.",
    r"volume|(?i:pvc)": "Let a pool launch in the zone of the pod's volume, or mend its claim.",
    r"topology constraint": "Loosen the pod's affinity or spread, or let a pool launch in more zones.",
    r"exceed limits|limits have been exhausted": "If that NodePool is the pod's, raise its limits.",
    r"required offering": _WIDEN,
    r"Insufficient [a-z.]+/": "If a group has this device, give it the node-template tag for the resource.",
    r"is restricted": "Take that label out of the pod's selector or affinity.",
}
_ABOUT_LAUNCHING = re.compile(r"offering|filtered out|limits")  # refusals that a failed launch itself brings about
_PASSED_OVER = re.compile(r"backoff|not ready for scale-up|max (cluster|total nodes)|exceeded quota")
_NAMED_NODEPOOL = re.compile(r'(?:NodePool=|incompatible with nodepool ")([a-z0-9.-]+)')
_NAMED_CLAIM = re.compile(r"nodeclaim/([a-z0-9.-]+)")


def last_word(pod: Pod, state: ClusterState) -> Event | None:
    """The latest thing that an autoscaler has said of the pod."""
    own = _events_of(pod, state)
    return max(own, key=lambda event: (event.at or 0, event.reason in (NOMINATED, SCALE_UP)), default=None)


def _events_of(pod: Pod, state: ClusterState) -> list[Event]:
    """A StatefulSet's earlier pod had the same name."""
    uid = pod.uid
    return [event for event in state.events.get(pod.id, ()) if event.uid == uid or not (uid and event.uid)]


def points_to_another_group(event: Event | None) -> bool:
    """cluster-autoscaler has found a group for the pod, or has passed over one without holding it against the pod."""
    if event and event.reason == NO_SCALE_UP:
        return bool(_PASSED_OVER.search(event.message))
    return event is not None and event.reason == SCALE_UP


def is_refusal(event: Event | None) -> bool:
    return event is not None and event.reason in (NO_LAUNCH, NO_SCALE_UP)


def in_its_words(event: Event) -> str:
    who = "Karpenter" if event.reason in (NOMINATED, NO_LAUNCH) else "cluster-autoscaler"
    return f"{who} says: {brief(event.message, 600)}"


def refusal(event: Event, nodepools: set[str], state: ClusterState) -> Cause:
    """Karpenter gives a reason for every NodePool. Where we know which suit the pod, the others' are left out."""
    clauses = event.message.split("; ")
    if nodepools and (telling := [it for it in clauses if not _is_about_another(it, nodepools)]):
        event = event._replace(message="; ".join(telling))
    message = f"its autoscaler adds no node for it. {in_its_words(event)}"
    failed = [group for group in state.node_groups if group.failure]
    if failed and "backoff" in event.message:
        message += "".join(f". The last launch of {it.name} failed: {brief(it.failure, 300)}" for it in failed[:4])
    if len(failed) == 1 and "backoff" in event.message:  # of several, nothing shows which is the pod's
        return Cause(message, _fix(_AFTER_A_FAILED_LAUNCH, failed[0].failure, "Mend what is named."))
    return Cause(message, _fix(_AFTER_A_REFUSAL, event.message, "Change the pod, or a pool, so that they match."))


def _is_about_another(clause: str, nodepools: set[str]) -> bool:
    if named := _NAMED_NODEPOOL.search(clause):
        return named[1] not in nodepools
    return clause.startswith(("incompatible requirements", "did not tolerate", "no instance type has enough resources"))


def failed_launch(
    pod: Pod, needs: Needs, nodepools: set[str], at_their_limit: set[str], state: ClusterState
) -> Cause | None:
    """`nodepools` are those that could launch a node for the pod."""
    said = last_word(pod, state)
    if said and is_refusal(said) and not _ABOUT_LAUNCHING.search(said.message):
        return None  # whatever fails there is some other pod's node
    if own := state.nodeclaims.get(_named_claim(said)):
        return _trouble_of(own, state) or _unhealthy({own.nodepool} & nodepools - at_their_limit, state)
    claims = [it for it in state.nodeclaims.values() if it.nodepool in nodepools and _could_be_for(needs, it, state)]
    if cause := next(filter(None, (_trouble_of(claim, state) for claim in claims)), None):
        return cause
    # A failure is past once the pod has a new instance, or the NodePool has filled up.
    has_an_instance = any(claim.awaits in ("Registered", "Initialized") for claim in claims)
    earlier = None if has_an_instance else _earlier_failure(pod, nodepools - at_their_limit, state)
    return earlier or _unhealthy(nodepools - at_their_limit, state)


def _earlier_failure(pod: Pod, nodepools: set[str], state: ClusterState) -> Cause | None:
    """Karpenter deletes a NodeClaim that can't be launched, and tries again. Only the NodeClaim's Event is left."""
    own = set(map(_named_claim, _events_of(pod, state))) - {""}
    failures = [
        event
        for name, events in state.events.items()
        if name.rpartition("-")[0] in nodepools and (name in own or not own)
        for event in events
        if event.reason in LAUNCH_FAILED and (event.at or state.now) >= (pod.created_at or 0)
    ]
    if not (latest := max(failures, key=lambda event: event.at or 0, default=None)):
        return None
    whose = "its node" if own else "a node in its NodePool"
    return _launch_fails(f"NodeClaim {latest.about}", latest.message, whose)


def _unhealthy(nodepools: set[str], state: ClusterState) -> Cause | None:
    failing = (state.nodepools[name] for name in sorted(nodepools) if state.nodepools[name].launch_failure)
    return next((_launch_fails(f"NodePool {it.name}", it.launch_failure) for it in failing), None)


def node_on_its_way(pod: Pod, state: ClusterState) -> Cause | None:
    said = last_word(pod, state)
    if not said or is_refusal(said):
        return None
    claim = state.nodeclaims.get(_named_claim(said))
    if claim and not claim.awaits:
        return None
    if state.is_past_startup(claim.created if claim else pod.created_at):
        return None
    return Cause(f"a node is on its way. {in_its_words(said)}", advice("Wait for it to start."))


def _named_claim(event: Event | None) -> str:
    match = _NAMED_CLAIM.search(event.message) if event and event.reason == NOMINATED else None
    return match[1] if match else ""


def _could_be_for(needs: Needs, claim: NodeClaim, state: ClusterState) -> bool:
    """It is under way, for the pod's kind of device and no fewer, and for a node that the pod selects."""
    of_resource = state.policy.accelerators.of_resource
    devices = {name: amount for name, amount in needs.requests.items() if of_resource(name)}
    has_them = bool(devices) == any(map(of_resource, claim.requests)) and not shortage(devices, claim.requests)
    is_selected = any(all(_can_hold_in(claim, need) for need in term) for term in needs.terms)
    return bool(claim.awaits) and (has_them or not claim.requests) and is_selected


def _can_hold_in(claim: NodeClaim, need: Requirement) -> bool:
    return can_all_hold([need, *(it for it in claim.allowed if canonical(it.key) == canonical(need.key))])


def _trouble_of(claim: NodeClaim, state: ClusterState) -> Cause | None:
    what = f"NodeClaim {claim.name}"
    if claim.awaits == "Launched" and claim.reason not in ("", "AwaitingReconciliation"):
        return _launch_fails(what, f"{claim.reason}: {claim.message}")
    if claim.awaits not in ("Registered", "Initialized") or not state.is_past_startup(claim.created):
        return None
    if claim.awaits == "Registered":
        message = f"an instance was launched for it, and has not joined the cluster ({what})"
        return Cause(message, _fix(_AFTER_A_FAILED_LAUNCH, "register", ""))
    fixes = {
        "ResourceNotRegistered": MEND_THE_PLUGIN,
        "StartupTaintsExist": "Start the agent that removes this startup taint, or take it off the NodePool.",
    }
    message = f"the node {claim.node} was launched for it, and has not finished starting. {what} says: "
    return Cause(message + brief(claim.message, 300), _fix(fixes, claim.reason, "Read that node's conditions."))


def _launch_fails(witness: str, error: str, whose: str = "its node") -> Cause:
    message = f"the launch of {whose} fails. {witness} says: {brief(error, 600)}"
    return Cause(
        message, _fix(_AFTER_A_FAILED_LAUNCH, error, "Mend what is named; Karpenter's log has the whole error.")
    )


def _fix(fixes: Mapping[str, str], message: str, otherwise: str) -> Fix:
    return advice(next((fix for pattern, fix in fixes.items() if re.search(pattern, message)), otherwise))
