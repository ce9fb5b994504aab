"""The node groups in cluster-autoscaler's status ConfigMap, which shows a group even while it has no node."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from webhook.documents.reader import read_documents
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.schema import conform
from webhook.kube.store import Kind
from webhook.kube.times import timestamp

AUTOSCALER_STATUS = "cluster-autoscaler-status"

_STALE_SECONDS = 900  # cluster-autoscaler writes its status every ten seconds
# The names that EKS and eksctl give the Auto Scaling group of a node group.
_GROUP_IN_ASG = re.compile(
    r"eks-(.+)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|eksctl-.+-nodegroup-(.+)-NodeGroup-\w+"
)
_GROUP = {
    "name": str,
    "health": {"cloudProviderTarget": int, "minSize": int, "maxSize": int},
    "scaleUp": {"status": str, "backoffInfo": {"errorCode": str, "errorMessage": str}},
}


class NodeGroup(NamedTuple):
    name: str  # as the cloud provider has it
    size: int
    minimum: int
    maximum: int
    is_growing: bool
    failure: str  # of its last scale-up, while it backs off
    probed_at: float | None

    @property
    def label_values(self) -> set[str]:
        """The names by which its nodes' labels may call it."""
        match = _GROUP_IN_ASG.fullmatch(self.name)
        inner_names = filter(None, match.groups()) if match else ()
        return {self.name, *inner_names}

    def is_stale(self, now: float) -> bool:
        return now - (self.probed_at or now) >= _STALE_SECONDS


def read_node_groups(raw: Json) -> tuple[NodeGroup, ...] | None:
    """None for a status that isn't the YAML of cluster-autoscaler 1.30 and later."""
    try:
        documents = read_documents((dig(raw, "data", "status") or "").encode(), AUTOSCALER_STATUS)
        groups = dig(conform(documents[0].value, {"nodeGroups": [_GROUP]}), "nodeGroups") if documents else None
    except InputError:
        return None
    return tuple(map(_node_group, groups)) if groups else None


def _node_group(raw: Json) -> NodeGroup:
    health, backoff = raw.get("health") or {}, dig(raw, "scaleUp", "backoffInfo") or {}
    return NodeGroup(
        name=raw.get("name") or "",
        size=health.get("cloudProviderTarget") or 0,
        minimum=health.get("minSize") or 0,
        maximum=health.get("maxSize") or 0,
        is_growing=dig(raw, "scaleUp", "status") == "InProgress",
        failure=": ".join(filter(None, [backoff.get("errorCode"), backoff.get("errorMessage")])),
        probed_at=timestamp(health.get("lastProbeTime")),
    )


def names_of_groups(groups: Iterable[NodeGroup]) -> frozenset[str]:
    return frozenset(name for group in groups for name in group.label_values)


STATUS = Kind("ConfigMap", "", "configmaps", read_node_groups, namespaced=True, only_named=AUTOSCALER_STATUS)
