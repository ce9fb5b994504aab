"""Reads a pod's controllers from the API server, and says whether their workload is whole."""

from urllib.parse import quote

from webhook.cluster.client import Cluster
from webhook.kube import Json, dig, pods
from webhook.scan.workloads import ScannedPod

_BASES = dict.fromkeys(("Deployment", "ReplicaSet", "StatefulSet"), "/apis/apps/v1") | {
    "ReplicationController": "/api/v1"
}


def read_controller(cluster: Cluster, namespace: str, reference: object) -> Json | None:
    """An ownerReference can say anything, so the object must exist and have that UID."""
    kind, name = dig(reference, "kind"), dig(reference, "name")
    if kind not in _BASES or not name:
        return None
    found = cluster.get(f"{_BASES[kind]}/namespaces/{namespace}/{kind.lower()}s/{quote(name, safe='')}")
    return found if found and dig(found, "metadata", "uid") == dig(reference, "uid") else None


def workload_reference(cluster: Cluster, pod: ScannedPod) -> Json:
    """The pod's Deployment, or else its controller, or else the pod itself."""
    owner: object = pod.owner or {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.summary.uid}
    if pod.workload.kind == "Deployment":  # only the ReplicaSet has its UID
        owner = pods.controller_of(pods.metadata_of(read_controller(cluster, pod.namespace, owner) or {})) or owner
    return {key: dig(owner, key) for key in ("apiVersion", "kind", "name", "uid")} | {"namespace": pod.namespace}


def wanted_pods(controller: Json | None) -> int:
    """0 for a controller that is gone, or is being deleted."""
    return 0 if dig(controller, "metadata", "deletionTimestamp") else int(dig(controller, "spec", "replicas") or 0)


def why_not_whole(workload: Json) -> str:
    """Empty if it has all its pods, each is Ready, and no change is on its way."""
    wanted, status = wanted_pods(workload), workload.get("status") or {}
    if (ready := status.get("availableReplicas", 0)) < wanted:
        return f"only {ready} of its {wanted} pods are Ready"
    if (
        status.get("observedGeneration", 0) < workload["metadata"].get("generation", 0)
        or status.get("replicas") != wanted
        or (workload["kind"] == "Deployment" and status.get("updatedReplicas") != wanted)
    ):
        return "it is being rolled out or scaled"
    return ""
