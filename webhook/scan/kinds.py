"""The kinds that the scan reads, and what it keeps of each. A dump, a list and a watch all fill the same store."""

from typing import Any, NamedTuple

from webhook.documents.reader import read_documents
from webhook.errors import InputError
from webhook.kube import Json, dig, snapshot
from webhook.kube.nodepools import NodePool, read_nodepool
from webhook.kube.quantity import parse_quantity
from webhook.kube.schema import AMOUNTS, EXPRESSIONS, METADATA, POD, SNAPSHOT_KINDS, STRINGS, conform
from webhook.kube.snapshot import Node
from webhook.kube.store import Kind
from webhook.kube.times import timestamp
from webhook.registration.objects import our_webhooks
from webhook.scan import pod_summary

REGISTRATION = "MutatingWebhookConfiguration"
AUTOSCALER_STATUS = "cluster-autoscaler-status"

_AUTOSCALERS = ("cluster-autoscaler.kubernetes.io/", "karpenter.sh/")
_CONDITIONS = {"conditions": [{"type": str, "status": str}]}
_SELECTOR = {"matchLabels": STRINGS, "matchExpressions": EXPRESSIONS}
_BUDGETS = [{"nodes": str, "reasons": [str], "schedule": str, "duration": str}]
_GROUPS = {"nodeGroups": [{"name": str, "health": {"cloudProviderTarget": int, "minSize": int}}]}
SCHEMAS: dict[str, Json] = SNAPSHOT_KINDS | {
    "Node": SNAPSHOT_KINDS["Node"] | {"status": SNAPSHOT_KINDS["Node"]["status"] | _CONDITIONS},
    "NodePool": {
        "metadata": METADATA,
        "spec": {
            "disruption": {"consolidationPolicy": str, "consolidateAfter": str, "budgets": _BUDGETS},
            "limits": AMOUNTS,
            "replicas": int,
            "weight": int,
        },
        "status": _CONDITIONS | {"resources": AMOUNTS},
    },
    "NodeClaim": {"metadata": METADATA, "status": {"nodeName": str}},
    "DaemonSet": {"metadata": METADATA, "spec": {"template": POD}},
    "PodDisruptionBudget": {
        "metadata": METADATA,
        "spec": {"selector": _SELECTOR},
        "status": {"disruptionsAllowed": int},
    },
    "ConfigMap": {"metadata": METADATA, "data": STRINGS},
    REGISTRATION: {"metadata": METADATA, "webhooks": [{"name": str, "namespaceSelector": _SELECTOR}]},
    "Pod": pod_summary.SCHEMA,
}


class NodeSummary(NamedTuple):
    node: Node
    annotations: Json
    started_at: float | None
    allocatable: dict[str, float]
    takes_pods: bool
    is_ready: bool


class NodePoolSummary(NamedTuple):
    nodepool: NodePool
    disruption: Json
    replicas: int | None  # a static NodePool keeps this many nodes
    weight: int
    can_launch: bool
    headroom: dict[str, float]  # what its limits leave


class Budget(NamedTuple):
    name: str
    selector: Json | None
    allowed: int
    lets_unready_go: bool


class NodeGroup(NamedTuple):
    name: str
    size: int
    minimum: int


def _conditions(raw: Json) -> dict[str, Json]:
    return {each.get("type"): each for each in dig(raw, "status", "conditions") or ()}


def _node(raw: Json) -> NodeSummary:
    metadata, ready = raw.get("metadata") or {}, _conditions(raw).get("Ready") or {}
    moments = filter(None, map(timestamp, [metadata.get("creationTimestamp"), ready.get("lastTransitionTime")]))
    closed = metadata.get("deletionTimestamp") or dig(raw, "spec", "unschedulable")
    is_ready = ready.get("status", "True") == "True"
    return NodeSummary(
        Node.of(raw),
        {key: value for key, value in (metadata.get("annotations") or {}).items() if key.startswith(_AUTOSCALERS)},
        min(moments, default=None),
        {name: parse_quantity(amount) for name, amount in (dig(raw, "status", "allocatable") or {}).items()},
        not closed and is_ready,
        is_ready,
    )


def _nodepool(raw: Json) -> NodePoolSummary:
    spec, used, nodepool = raw.get("spec") or {}, dig(raw, "status", "resources") or {}, read_nodepool(raw)
    headroom = {key: parse_quantity(most) - parse_quantity(used.get(key)) for key, most in _size_limits(spec)}
    full = any(left <= 0 for left in headroom.values())
    can_launch = not (full or nodepool.problem or nodepool.switched_off) and spec.get("replicas") is None
    return NodePoolSummary(
        nodepool, spec.get("disruption") or {}, spec.get("replicas"), spec.get("weight") or 0, can_launch, headroom
    )


def _size_limits(spec: Json) -> list[tuple[str, Any]]:
    return [(key, most) for key, most in (spec.get("limits") or {}).items() if key in ("cpu", "memory", "nodes")]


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


def _daemonset(raw: Json) -> Json:
    return pod_summary.slim_spec(dig(raw, "spec", "template", "spec") or {})


def _modes(raw: Json) -> list[tuple[str, Json]] | None:
    """Each of accelgate's modes, with the namespaces that are in it."""
    return [(it["name"].partition(".")[0], it.get("namespaceSelector") or {}) for it in our_webhooks(raw)] or None


POD_KIND = Kind("Pod", "", "pods", pod_summary.summarise_pod, namespaced=True, page_size=250)
_OWN = (
    snapshot.NODE._replace(summarise=_node),
    Kind("NodePool", "karpenter.sh", "nodepools", _nodepool),
    Kind("NodeClaim", "karpenter.sh", "nodeclaims", _nodeclaim),
    Kind("Namespace", "", "namespaces", lambda raw: dig(raw, "metadata", "labels") or {}),
    Kind("DaemonSet", "apps", "daemonsets", _daemonset, namespaced=True),
    Kind("PodDisruptionBudget", "policy", "poddisruptionbudgets", _budget, namespaced=True),
    Kind("ConfigMap", "", "configmaps", _node_groups, True, only_in="kube-system", only_named=AUTOSCALER_STATUS),
    Kind(REGISTRATION, "admissionregistration.k8s.io", "mutatingwebhookconfigurations", _modes),
    POD_KIND,
)
AS_IN_A_SNAPSHOT = tuple(kind for kind in snapshot.KINDS if kind.name not in {own.name for own in _OWN})
KINDS = (*_OWN, *AS_IN_A_SNAPSHOT)
