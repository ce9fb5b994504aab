"""Finds a scanned pod's workload, and says whether it is whole."""

from webhook.cluster.client import Cluster
from webhook.cluster.owners import read_controller, reference_to, wanted_pods
from webhook.kube import Json, pods
from webhook.state.pod import Pod


def workload_reference(cluster: Cluster, pod: Pod) -> Json:
    """The pod's Deployment, or else its controller, or else the pod itself."""
    owner: object = pod.owner or {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    if pod.workload.kind == "Deployment":  # only the ReplicaSet has its UID
        owner = pods.controller_of(pods.metadata_of(read_controller(cluster, pod.namespace, owner) or {})) or owner
    return reference_to(owner, pod.namespace)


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
