"""The volumes and the waiting pods of a large cluster, on a real API server with no controllers."""

from benchmarks.scan import synthetic_node
from benchmarks.workloads import SPECS
from devcluster.plane import Plane
from webhook.kube import Json

_ZONE = "topology.kubernetes.io/zone"
_ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")
_DRIVER = "ebs.csi.aws.com"
_STORAGE = {"accessModes": ["ReadWriteOnce"], "storageClassName": "gp3"}
_PODS_A_WORKLOAD = 4
_UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "0/5000 nodes are available: 1000 node(s) didn't match Pod's node affinity, 4000 Insufficient cpu.",
}


def add_ready_nodes(plane: Plane, count: int) -> None:
    for number in range(count):
        node = synthetic_node(number)
        node["metadata"]["labels"][_ZONE] = _ZONES[number % len(_ZONES)]
        node["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
        plane.call("POST", "/api/v1/nodes", node)


def add_bound_volumes(plane: Plane, namespace: str, count: int) -> None:
    """Add EBS volumes, each with the claim that is bound to it."""
    for number in range(count):
        volume_name = f"pvc-{number:08}-0000-4000-8000-000000000000"
        claim = {
            "metadata": {"name": _claim_name(number), "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": _STORAGE | {"resources": {"requests": {"storage": "10Gi"}}, "volumeName": volume_name},
        }
        in_its_zone = {"key": _ZONE, "operator": "In", "values": [_ZONES[number % len(_ZONES)]]}
        volume = {
            "capacity": {"storage": "10Gi"},
            "csi": {"driver": _DRIVER, "volumeHandle": f"vol-{number:017x}", "fsType": "ext4"},
            "claimRef": {"namespace": namespace, "name": _claim_name(number)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_its_zone]}]}},
        }
        plane.call("POST", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", claim)
        plane.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": volume_name}, "spec": _STORAGE | volume})


def _claim_name(number: int) -> str:
    return f"data-database-{number}"


def add_waiting_pods(plane: Plane, namespace: str, count: int) -> None:
    """Add pods that get a fence, each with a claim, and mark them as the scheduler would in a full cluster.

    Their ReplicaSets have a Ready pod, so rescue reports these pods and deletes none.
    """
    pods = f"/api/v1/namespaces/{namespace}/pods"
    for number in range(count):
        if number % _PODS_A_WORKLOAD == 0:
            owner = _add_replica_set(plane, namespace, f"app-{number // _PODS_A_WORKLOAD}")
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": _claim_name(number)}}]
        metadata = {"name": f"{owner['name']}-{number}", "labels": {"app": owner["name"]}, "ownerReferences": [owner]}
        plane.call("POST", pods, {"metadata": metadata, "spec": SPECS["fenced"] | {"volumes": volumes}})
        plane.call("PATCH", f"{pods}/{metadata['name']}/status", {"status": {"conditions": [_UNSCHEDULABLE]}})


def _add_replica_set(plane: Plane, namespace: str, name: str) -> Json:
    """Return the owner reference for its pods."""
    path, labels, replicas = f"/apis/apps/v1/namespaces/{namespace}/replicasets", {"app": name}, _PODS_A_WORKLOAD + 1
    template = {"metadata": {"labels": labels}, "spec": SPECS["fenced"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    made = plane.call("POST", path, {"metadata": {"name": name}, "spec": spec})
    plane.call("PATCH", f"{path}/{name}/status", {"status": {"replicas": replicas, "readyReplicas": 1}})
    uid = made["metadata"]["uid"]
    return {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": uid, "controller": True}
