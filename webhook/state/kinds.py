"""The kinds that the scan reads, and what it keeps of each.

A dump, a list and a watch all fill the same store from `KINDS`. Each kind has a function that turns an object into
the summary that is kept, or into None if it is of no use. `SCHEMAS` has the types that a dump's objects must have.
"""

from typing import NamedTuple

from webhook.capacity.autoscaler_status import STATUS
from webhook.kube import Json, dig, snapshot
from webhook.kube.schema import AMOUNTS, CONDITIONS, EXPRESSIONS, METADATA, SNAPSHOT_KINDS, STRINGS
from webhook.kube.store import Kind
from webhook.registration import objects
from webhook.state import pod_summary
from webhook.state.autoscaler_records import FEWER_EVENTS, read_event, read_nodeclaim

REGISTRATION = objects.REGISTRATION.name

_SELECTOR = {"matchLabels": STRINGS, "matchExpressions": EXPRESSIONS}
_BUDGETS = [{"nodes": str, "reasons": [str], "schedule": str, "duration": str}]
SCHEMAS: dict[str, Json] = SNAPSHOT_KINDS | {
    "NodePool": {
        "metadata": METADATA,
        "spec": {
            "disruption": {"consolidationPolicy": str, "consolidateAfter": str, "budgets": _BUDGETS},
            "limits": AMOUNTS,
            "replicas": int,
            "weight": int,
        },
        "status": CONDITIONS | {"resources": AMOUNTS},
    },
    "NodeClaim": {
        "metadata": METADATA,
        "spec": {"resources": {"requests": AMOUNTS}, "requirements": EXPRESSIONS},
        "status": CONDITIONS | {"nodeName": str},
    },
    "Event": {"metadata": METADATA, "involvedObject": {"kind": str, "name": str}, "reason": str, "message": str},
    "PodDisruptionBudget": {
        "metadata": METADATA,
        "spec": {"selector": _SELECTOR},
        "status": {"disruptionsAllowed": int},
    },
    "ConfigMap": {"metadata": METADATA, "data": STRINGS},
    REGISTRATION: {"metadata": METADATA, "webhooks": [{"name": str, "namespaceSelector": _SELECTOR}]},
    "Pod": pod_summary.SCHEMA,
}


def plural_of(kind: str) -> str:
    return f"{kind}es" if kind.endswith("s") else f"{kind}s"


class Budget(NamedTuple):
    """A PodDisruptionBudget."""

    name: str
    selector: Json | None
    allowed: int  # how many of its pods may be disrupted now
    lets_unready_go: bool


def _read_budget(raw: Json) -> Budget:
    return Budget(
        name=dig(raw, "metadata", "name") or "",
        selector=dig(raw, "spec", "selector"),
        allowed=dig(raw, "status", "disruptionsAllowed") or 0,
        lets_unready_go=dig(raw, "spec", "unhealthyPodEvictionPolicy") == "AlwaysAllow",
    )


def _read_capacity_buffer(raw: Json) -> bool | None:
    """Return True for a buffer that may keep nodes up. One with no replicas is not kept."""
    if dig(raw, "status", "replicas") == 0:
        return None
    return True


def _read_labels(raw: Json) -> Json:
    return dig(raw, "metadata", "labels") or {}


POD_KIND = Kind("Pod", "", "pods", pod_summary.summarise_pod, namespaced=True, page_size=250)
KINDS = (
    *snapshot.KINDS,
    Kind("NodeClaim", "karpenter.sh", "nodeclaims", read_nodeclaim),
    Kind("Namespace", "", "namespaces", _read_labels),
    Kind("PodDisruptionBudget", "policy", "poddisruptionbudgets", _read_budget, namespaced=True),
    STATUS,
    Kind("CapacityBuffer", "autoscaling.x-k8s.io", "capacitybuffers", _read_capacity_buffer, namespaced=True),
    Kind("Event", "", "events", read_event, namespaced=True, page_size=500, fields=FEWER_EVENTS),
    objects.REGISTRATION,
    POD_KIND,
)
