"""Reads a pod's controllers from the API server."""

import contextlib
from urllib.parse import quote

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, metadata_of

_CALL_SECONDS = 10
_BASES = {
    "Deployment": "/apis/apps/v1",
    "ReplicaSet": "/apis/apps/v1",
    "StatefulSet": "/apis/apps/v1",
    "ReplicationController": "/api/v1",
    "Job": "/apis/batch/v1",
}
# These are often made by another workload, such as a Deployment or a CronJob, which is the one that the author wrote.
_OFTEN_OWNED = (("apps/v1", "ReplicaSet"), ("batch/v1", "Job"))


def reference_to(owner: object, namespace: str) -> Json:
    """Return an ownerReference in the form in which an Event names its object."""
    return {key: dig(owner, key) for key in ("apiVersion", "kind", "name", "uid")} | {"namespace": namespace}


def read_controller(cluster: Cluster, namespace: str, reference: object) -> Json | None:
    """An ownerReference can say anything, so the object must exist and have that UID."""
    kind, name = dig(reference, "kind"), dig(reference, "name")
    if kind not in _BASES or not name:
        return None
    path = f"{_BASES[kind]}/namespaces/{quote(namespace, safe='')}/{kind.lower()}s/{quote(name, safe='')}"
    found = cluster.get(path, _CALL_SECONDS)
    return found if found and dig(found, "metadata", "uid") == dig(reference, "uid") else None


def workload_above(cluster: Cluster, controller: Json) -> Json:
    """Return a reference to the workload that a controller belongs to, or else the given one.

    `kubectl describe` finds Events by their object's UID, and a pod shows only its own controller's.
    """
    if (controller["apiVersion"], controller["kind"]) in _OFTEN_OWNED:
        with contextlib.suppress(ClusterError):
            found = read_controller(cluster, controller["namespace"], controller)
            if found and (above := controller_of(metadata_of(found))):
                return reference_to(above, controller["namespace"])
    return controller


def wanted_pods(controller: Json | None) -> int:
    """0 for a controller that is gone, or is being deleted."""
    return 0 if dig(controller, "metadata", "deletionTimestamp") else int(dig(controller, "spec", "replicas") or 0)
