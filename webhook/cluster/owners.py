"""Reads a pod's controllers from the API server."""

import contextlib
import re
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
# The owners that a review can get an Event written on. The chart's role may get exactly these.
EVENT_OWNERS = {
    ("v1", "ReplicationController"): "replicationcontrollers",
    ("apps/v1", "DaemonSet"): "daemonsets",
    ("apps/v1", "Deployment"): "deployments",
    ("apps/v1", "ReplicaSet"): "replicasets",
    ("apps/v1", "StatefulSet"): "statefulsets",
    ("batch/v1", "CronJob"): "cronjobs",
    ("batch/v1", "Job"): "jobs",
    ("argoproj.io/v1alpha1", "Workflow"): "workflows",
}
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")  # a UID has this form too


def reference_to(owner: object, namespace: str) -> Json:
    """Return an ownerReference in the form in which an Event names its object."""
    return {key: dig(owner, key) for key in ("apiVersion", "kind", "name", "uid")} | {"namespace": namespace}


def read_controller(cluster: Cluster, namespace: str, reference: object) -> Json | None:
    """An ownerReference can say anything, so the object must exist and have that UID."""
    kind, name = dig(reference, "kind"), dig(reference, "name")
    if kind not in _BASES or not name:
        return None
    path = f"{_BASES[kind]}/namespaces/{quote(namespace, safe='')}/{kind.lower()}s/{quote(name, safe='')}"
    return _read_with_uid(cluster, path, dig(reference, "uid"))


def is_known_owner(reference: Json) -> bool:
    """Whether a result of `reference_to`, which may be made up, could name an object of a kind in EVENT_OWNERS."""
    if not all(isinstance(value, str) for value in reference.values()):
        return False
    is_well_formed = all(_NAME.fullmatch(reference[key]) for key in ("namespace", "name", "uid"))
    return is_well_formed and (reference["apiVersion"], reference["kind"]) in EVENT_OWNERS


def read_owner(cluster: Cluster, reference: Json) -> Json | None:
    """Return the object that a result of `reference_to` names, if it is of a known kind and has that UID."""
    if not is_known_owner(reference):
        return None
    version = reference["apiVersion"]
    base = "/api/v1" if version == "v1" else f"/apis/{version}"
    plural = EVENT_OWNERS[version, reference["kind"]]
    path = f"{base}/namespaces/{reference['namespace']}/{plural}/{reference['name']}"
    return _read_with_uid(cluster, path, reference["uid"])


def _read_with_uid(cluster: Cluster, path: str, uid: object) -> Json | None:
    found = cluster.get(path, _CALL_SECONDS)
    return found if found and dig(found, "metadata", "uid") == uid else None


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
