"""The kinds that the scan reads, and what it keeps of each. A dump, a list and a watch all fill the same store."""

from typing import NamedTuple

from webhook.documents.reader import read_documents
from webhook.errors import InputError
from webhook.kube import Json, dig, snapshot
from webhook.kube.schema import AMOUNTS, CONDITIONS, EXPRESSIONS, METADATA, SNAPSHOT_KINDS, STRINGS, conform
from webhook.kube.store import Kind
from webhook.kube.times import timestamp
from webhook.registration.objects import our_webhooks
from webhook.scan import pod_summary

REGISTRATION = "MutatingWebhookConfiguration"
AUTOSCALER_STATUS = "cluster-autoscaler-status"

_SELECTOR = {"matchLabels": STRINGS, "matchExpressions": EXPRESSIONS}
_BUDGETS = [{"nodes": str, "reasons": [str], "schedule": str, "duration": str}]
_GROUPS = {"nodeGroups": [{"name": str, "health": {"cloudProviderTarget": int, "minSize": int}}]}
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
    "NodeClaim": {"metadata": METADATA, "status": {"nodeName": str}},
    "PodDisruptionBudget": {
        "metadata": METADATA,
        "spec": {"selector": _SELECTOR},
        "status": {"disruptionsAllowed": int},
    },
    "ConfigMap": {"metadata": METADATA, "data": STRINGS},
    REGISTRATION: {"metadata": METADATA, "webhooks": [{"name": str, "namespaceSelector": _SELECTOR}]},
    "Pod": pod_summary.SCHEMA,
}


class Budget(NamedTuple):
    name: str
    selector: Json | None
    allowed: int
    lets_unready_go: bool


class NodeGroup(NamedTuple):
    name: str
    size: int
    minimum: int


def _nodeclaim(raw: Json) -> tuple[str, float | None]:
    """Its node, and when a pod last came to it or left it."""
    return dig(raw, "status", "nodeName") or "", timestamp(dig(raw, "status", "lastPodEventTime"))


def _budget(raw: Json) -> Budget:
    return Budget(
        dig(raw, "metadata", "name") or "",
        dig(raw, "spec", "selector"),
        dig(raw, "status", "disruptionsAllowed") or 0,
        dig(raw, "spec", "unhealthyPodEvictionPolicy") == "AlwaysAllow",
    )


def _node_groups(raw: Json) -> tuple[NodeGroup, ...] | None:
    """None for a status that isn't the YAML of cluster-autoscaler 1.30 and later."""
    try:
        documents = read_documents((dig(raw, "data", "status") or "").encode(), AUTOSCALER_STATUS)
        groups = dig(conform(documents[0].value, _GROUPS), "nodeGroups") if documents else None
    except InputError:
        return None
    return groups and tuple(
        NodeGroup(
            it.get("name") or "", dig(it, "health", "cloudProviderTarget") or 0, dig(it, "health", "minSize") or 0
        )
        for it in groups
    )


def _modes(raw: Json) -> list[tuple[str, Json]] | None:
    """Each of accelgate's modes, with the namespaces that are in it."""
    return [(it["name"].partition(".")[0], it.get("namespaceSelector") or {}) for it in our_webhooks(raw)] or None


POD_KIND = Kind("Pod", "", "pods", pod_summary.summarise_pod, namespaced=True, page_size=250)
KINDS = (
    *snapshot.KINDS,
    Kind("NodeClaim", "karpenter.sh", "nodeclaims", _nodeclaim),
    Kind("Namespace", "", "namespaces", lambda raw: dig(raw, "metadata", "labels") or {}),
    Kind("PodDisruptionBudget", "policy", "poddisruptionbudgets", _budget, namespaced=True),
    Kind("ConfigMap", "", "configmaps", _node_groups, True, only_in="kube-system", only_named=AUTOSCALER_STATUS),
    Kind(REGISTRATION, "admissionregistration.k8s.io", "mutatingwebhookconfigurations", _modes),
    POD_KIND,
)
