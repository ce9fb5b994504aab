"""The policy that the chart installed."""

from typing import NamedTuple

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import Json, dig


class InstalledPolicy(NamedTuple):
    source: str
    namespace: str
    text: bytes


def our_webhooks(registration: Json) -> list[Json]:
    return [it for it in registration.get("webhooks") or () if (it.get("name") or "").endswith(".accelgate.io")]


def installed_policy(cluster: Cluster, webhooks: list[Json]) -> InstalledPolicy | None:
    """Its ConfigMap has the name of the webhooks' Service. None if there is none, or if we may not read it."""
    service = next(filter(None, (dig(each, "clientConfig", "service") for each in webhooks)), None)
    if not service:
        return None
    namespace, name = service["namespace"], service["name"]
    try:
        text = dig(cluster.get(f"/api/v1/namespaces/{namespace}/configmaps/{name}"), "data", "policy.yaml")
    except ClusterError as error:
        if error.status != 403:
            raise
        return None
    return None if text is None else InstalledPolicy(f"ConfigMap {namespace}/{name}", namespace, text.encode())
