"""Follows controller references up to the object that a person made."""

from urllib.parse import quote

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, metadata_of


def owner_of(raw: Json) -> Json | None:
    owner = controller_of(metadata_of(raw))
    return dict(owner) if owner else None


class Owners:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._above: dict[str, Json | None] = {}  # by uid
        self._listed: set[tuple[str, str, str]] = set()
        self._resources: dict[str, list[Json]] = {}

    def add(self, raw: Json) -> None:
        self._above[raw["metadata"]["uid"]] = owner_of(raw)

    def top(self, raw: Json) -> Json:
        """A reference: its kind, name and uid. It is the highest that we may read."""
        metadata = raw["metadata"]
        top, seen = {"kind": raw["kind"], "name": metadata["name"], "uid": metadata["uid"]}, set()
        while top["uid"] not in seen and (above := self._above.get(top["uid"])):
            if (above["apiVersion"], above["kind"]) == ("v1", "Node"):  # of a mirror pod
                break
            seen.add(top["uid"])
            top = above
            if top["uid"] not in self._above:
                self._list(top["apiVersion"], top["kind"], metadata["namespace"])
        return top

    def _list(self, version: str, kind: str, namespace: str) -> None:
        """An operator's objects, such as the Workflows of a CronWorkflow. They only group the report."""
        if "." not in version or (version, kind, namespace) in self._listed:
            return
        self._listed.add((version, kind, namespace))
        base = f"/apis/{quote(version)}"
        try:
            if version not in self._resources:
                self._resources[version] = dig(self._cluster.get(base), "resources") or []
            for resource in self._resources[version]:
                if resource["kind"] == kind and "/" not in resource["name"]:
                    scope = f"/namespaces/{namespace}" if resource["namespaced"] else ""
                    for each in self._cluster.items(f"{base}{scope}/{resource['name']}"):
                        self.add(each)
        except ClusterError as error:
            if not error.status:
                raise
