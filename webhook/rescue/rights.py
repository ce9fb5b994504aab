"""Asks the API server whether this account may do all that a rescue takes."""

from webhook.cluster.client import Cluster
from webhook.kube import Json, dig

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_CALL_SECONDS = 10


def missing_rights(cluster: Cluster, namespace: str, record: str) -> list[str]:
    """Return each in words, such as "delete pods". A watch that lacks its rights shows that by itself."""
    needed: list[Json] = [
        {"verb": "delete", "resource": "pods"},
        {"verb": "patch", "resource": "pods"},
        {"verb": "patch", "resource": "configmaps", "namespace": namespace, "name": record},
        {"verb": "get", "resource": "deployments", "group": "apps"},
        {"verb": "get", "resource": "replicasets", "group": "apps"},
        {"verb": "get", "resource": "statefulsets", "group": "apps"},
        {"verb": "get", "resource": "replicationcontrollers"},
    ]
    return [f"{right['verb']} {right['resource']}" for right in needed if not _is_allowed(cluster, right)]


def _is_allowed(cluster: Cluster, right: Json) -> bool:
    answer = cluster.call("POST", _REVIEWS, {"spec": {"resourceAttributes": right}}, _CALL_SECONDS)
    return dig(answer, "status", "allowed") is True
