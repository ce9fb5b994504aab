"""What the autoscalers write down about their own work: Events and NodeClaims."""

from collections.abc import Mapping
from typing import NamedTuple

from webhook.kube import Json, dig
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.quantity import parse_amounts
from webhook.kube.selectors import Requirement, Term
from webhook.kube.times import timestamp

# The reasons of Karpenter's Events on a pod and on a NodeClaim, and of cluster-autoscaler's on a pod.
NOMINATED, NO_LAUNCH = "Nominated", "FailedScheduling"
LAUNCH_FAILED = ("InsufficientCapacityError", "NodeClassNotReady")
SCALE_UP, NO_SCALE_UP = "TriggeredScaleUp", "NotTriggerScaleUp"
# A field selector can't name several reasons, so this leaves out the busiest writers instead.
FEWER_EVENTS = "source!=kubelet,source!=default-scheduler,reason!=SuccessfulCreate,reason!=SuccessfulDelete"

_KARPENTERS_OPENING = "Failed to schedule pod, "  # the scheduler uses the same reason
_STAGES = ("Launched", "Registered", "Initialized")
_LONGEST_MESSAGE = 2000


class Event(NamedTuple):
    about: str  # namespace/name for a pod, and the name for a NodeClaim
    uid: str
    reason: str
    message: str
    at: float | None


class NodeClaim(NamedTuple):
    name: str
    nodepool: str
    node: str
    created: float | None
    last_pod_event: float | None
    requests: Mapping[str, float]  # of its pods
    allowed: Term  # those of its requirements that list a label's values
    awaits: str  # the first of its conditions that isn't true yet
    reason: str  # of that condition
    message: str


def read_event(raw: Json) -> Event | None:
    """None for an Event that says nothing of a pod's new node."""
    about, reason, message = raw.get("involvedObject") or {}, raw.get("reason"), raw.get("message") or ""
    if about.get("kind") == "NodeClaim" and reason in LAUNCH_FAILED:
        name = about.get("name") or ""
    elif about.get("kind") == "Pod" and (
        reason in (NOMINATED, SCALE_UP, NO_SCALE_UP)
        or (reason == NO_LAUNCH and message.startswith(_KARPENTERS_OPENING))
    ):
        name = f"{about.get('namespace') or dig(raw, 'metadata', 'namespace') or 'default'}/{about.get('name')}"
    else:
        return None
    times = [raw.get("lastTimestamp"), raw.get("eventTime"), dig(raw, "series", "lastObservedTime")]
    at = max(filter(None, map(timestamp, times)), default=None)
    message = message.removeprefix(_KARPENTERS_OPENING).removeprefix(f"NodeClaim {name} event: ")
    return Event(name, about.get("uid") or "", str(reason), message[:_LONGEST_MESSAGE], at)


def read_nodeclaim(raw: Json) -> NodeClaim:
    metadata, status = raw.get("metadata") or {}, raw.get("status") or {}
    conditions = {each.get("type"): each for each in status.get("conditions") or ()}
    awaits = next((stage for stage in _STAGES if dig(conditions, stage, "status") not in ("True", None)), "")
    spec = raw.get("spec") if awaits else None  # most NodeClaims have their node, and may be thousands
    return NodeClaim(
        metadata.get("name") or "",
        dig(metadata, "labels", NODEPOOL_LABEL) or "",
        status.get("nodeName") or "",
        timestamp(metadata.get("creationTimestamp")),
        timestamp(status.get("lastPodEventTime")),
        parse_amounts(dig(spec, "resources", "requests")),
        [Requirement.of(each) for each in dig(spec, "requirements") or () if each.get("operator") == "In"],
        awaits,
        str(dig(conditions, awaits, "reason") or ""),
        str(dig(conditions, awaits, "message") or ""),
    )
