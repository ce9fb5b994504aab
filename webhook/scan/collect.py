"""Gathers the facts from a dump or a live cluster, keeping only the pods that a rule needs."""

from collections.abc import Callable, Iterable

from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.advice import elastic_inference
from webhook.discovery.inventory import with_discovery
from webhook.kube import Json, dig
from webhook.kube.schema import EXPRESSIONS, METADATA, POD, SNAPSHOT_KINDS, STRINGS
from webhook.kube.snapshot import NODE
from webhook.kube.wire import Metadata, PodSpec
from webhook.manifests.objects import Object
from webhook.scan.facts import AcceleratorNode, Facts, ScannedPod, Scheduled, timestamp

Progress = Callable[[str, int], None]

# NodePools and Nodes come first, because they decide which pods are kept.
PATHS = {
    "NodePool": "/apis/karpenter.sh/v1/nodepools",
    "Node": "/api/v1/nodes",
    "DaemonSet": "/apis/apps/v1/daemonsets",
    "PodDisruptionBudget": "/apis/policy/v1/poddisruptionbudgets",
    "Pod": "/api/v1/pods",
}
_CONDITIONS = {"conditions": [{"type": str, "status": str}]}
_SCHEMAS: dict[str, Json] = {
    "Node": SNAPSHOT_KINDS["Node"] | {"status": SNAPSHOT_KINDS["Node"]["status"] | _CONDITIONS},
    "NodePool": {"metadata": METADATA},
    "DaemonSet": {"metadata": METADATA, "spec": {"template": POD}},
    "PodDisruptionBudget": {
        "metadata": METADATA,
        "spec": {"selector": {"matchLabels": STRINGS, "matchExpressions": EXPRESSIONS}},
        "status": {"disruptionsAllowed": int},
    },
    "Pod": {
        "metadata": METADATA,
        "spec": POD["spec"] | {"volumes": [{"name": str, "emptyDir": {"medium": str}}]},
        "status": _CONDITIONS,
    },
}
_REPORT_EVERY = 500


def collect_dump(facts: Facts, objects: list[Object], progress: Progress) -> None:
    for kind in PATHS:
        _collect(facts, kind, (each for each in objects if each.kind == kind), progress)


def collect_live(facts: Facts, cluster: Cluster, progress: Progress) -> None:
    for kind, path in PATHS.items():
        try:
            _collect(facts, kind, (Object(path, 1, raw | {"kind": kind}) for raw in cluster.items(path)), progress)
        except ClusterError as error:
            if error.status == 403:
                facts.forbidden.add(kind)
            elif (kind, error.status) != ("NodePool", 404):
                raise


def _collect(facts: Facts, kind: str, objects: Iterable[Object], progress: Progress) -> None:
    nodes: list[Json] = []
    for count, each in enumerate(objects):
        if count % _REPORT_EVERY == 0:
            facts.seen.add(kind)
            progress(kind, count)
        if kind == "Pod" and not _may_matter(each, facts):
            continue
        each.conform(_SCHEMAS[kind])
        metadata: Metadata = each.raw.get("metadata") or {}
        if kind in ("Node", "NodePool"):
            facts.snapshot.put(kind, each.raw)
            if kind == "Node":
                nodes.append({"metadata": metadata, "status": {"conditions": dig(each.raw, "status", "conditions")}})
        elif kind == "Pod":
            _add_pod(facts, ScannedPod(each.raw, facts.policy, facts.snapshot))
        elif kind == "DaemonSet":
            facts.daemonsets.append(Scheduled(metadata, dig(each.raw, "spec", "template", "spec") or PodSpec()))
        else:
            facts.budgets.setdefault(metadata.get("namespace") or "default", []).append(each.raw)
    if kind == "Node":
        facts.policy = with_discovery(facts.policy, facts.snapshot)
        for raw in nodes:
            _add_node(facts, raw)


def _may_matter(each: Object, facts: Facts) -> bool:
    pod = each.raw
    if dig(pod, "status", "phase") in ("Succeeded", "Failed") or dig(pod, "metadata", "deletionTimestamp"):
        return False
    try:
        node = dig(pod, "spec", "nodeName")
        return not node or node in facts.accelerator_nodes or elastic_inference(pod) is not None
    except (AttributeError, TypeError):
        return True  # so that the schema names the field


def _add_node(facts: Facts, raw: Json) -> None:
    node = facts.snapshot.node(NODE.key(raw))
    if node and (accelerator := facts.policy.accelerator_of(node)):
        ready = [
            it.get("lastTransitionTime") for it in dig(raw, "status", "conditions") or () if it.get("type") == "Ready"
        ]
        moments = filter(None, map(timestamp, [dig(raw, "metadata", "creationTimestamp"), *ready]))
        annotations = dig(raw, "metadata", "annotations") or {}
        pool = facts.policy.pool_of(node)
        facts.accelerator_nodes[node.name] = AcceleratorNode(
            node, accelerator, pool, annotations, min(moments, default=None)
        )


def _add_pod(facts: Facts, pod: ScannedPod) -> None:
    node = pod.spec.get("nodeName")
    if node in facts.accelerator_nodes:
        facts.accelerator_nodes[node].pods.append(pod)
    elif (
        not node
        and pod.running.demand.accelerators
        and not pod.running.view.from_daemonset
        and not pod.spec.get("schedulingGates")
    ):
        facts.pending.append(pod)
    if elastic_inference(pod.raw):
        facts.retired.append(pod)
