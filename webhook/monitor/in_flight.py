"""The one eviction that is under way: its record in the cluster, and whether its replacement has arrived.

The record is a Lease. So two monitors never evict at once, and one that restarts follows up on its last eviction.
"""

from typing import NamedTuple

import pydantic

from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.owners import read_controller, wanted_pods
from webhook.decision.result import Verdict
from webhook.errors import InputError
from webhook.installation.find import find_installation
from webhook.kube import Json, condition, dig
from webhook.monitor.controllers import why_not_whole
from webhook.pending.diagnosis import cause_of, unknown_cause
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import brief

LEASE = "accelgate-eviction"

_ANNOTATION = "accelgate.io/eviction"
_EVICTION_SECONDS = 120  # longer than a monitor takes from writing the record to the end of its call


class Eviction(pydantic.BaseModel):
    """Later releases read this from the Lease, so its fields may only be added to."""

    workload: Workload
    controller: dict[str, str]  # a reference to that workload
    pod: str
    uid: str
    at: float
    strays: set[str]  # the UIDs of the workload's pods that were on accelerator nodes then


class HeldLease(NamedTuple):
    eviction: Eviction
    lease_uid: str


class EvictionLease:
    """It exists from just before an eviction until the workload is whole. Only one monitor can create it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._namespace = ""

    def _path(self) -> str:
        """In the webhook's namespace, which every monitor agrees on wherever it runs."""
        if not self._namespace:
            service = find_installation(self._cluster).service
            self._namespace = service.namespace if service else ""
        if not self._namespace:
            raise InputError("accelgate's webhook is not installed")
        return f"/apis/coordination.k8s.io/v1/namespaces/{self._namespace}/leases"

    def read(self) -> HeldLease | None:
        lease = self._cluster.get(f"{self._path()}/{LEASE}")
        if lease is None:
            return None
        try:
            eviction = Eviction.model_validate_json(dig(lease, "metadata", "annotations", _ANNOTATION) or "")
        except pydantic.ValidationError:
            raise InputError(f"the Lease {self._namespace}/{LEASE} is damaged; delete it to go on") from None
        return HeldLease(eviction, lease["metadata"]["uid"])

    def acquire(self, eviction: Eviction) -> HeldLease | None:
        """Create the Lease. Return None if another monitor was first."""
        metadata = {"name": LEASE, "annotations": {_ANNOTATION: eviction.model_dump_json()}}
        lease = {"metadata": metadata, "spec": {"holderIdentity": str(eviction.workload)}}
        try:
            return HeldLease(eviction, self._cluster.call("POST", self._path(), lease)["metadata"]["uid"])
        except ClusterError as error:
            if error.status != 409:
                raise
            return None

    def release(self, held: HeldLease) -> None:
        try:
            self._cluster.call("DELETE", f"{self._path()}/{LEASE}", {"preconditions": {"uid": held.lease_uid}})
        except ClusterError as error:
            if error.status not in (404, 409):  # another monitor has released it, and may hold the next
                raise


def still_missing(cluster: Cluster, eviction: Eviction, state: ClusterState) -> str | None:
    """Return what the workload lacks since the eviction, or None once it is whole or gone, even after a rescue.

    It reads the pods anew, since the watch may still show them as they were before.
    """
    workload = read_controller(cluster, eviction.workload.namespace, eviction.controller)
    if not (workload and wanted_pods(workload)):
        return None

    pods = _active_pods(cluster, eviction.workload, workload, state)
    if any(pod.uid == eviction.uid for pod in pods):
        # Once the time is over, its monitor has stopped between writing the record and evicting.
        is_under_way = state.now - eviction.at < _EVICTION_SECONDS
        return "the pod has not been evicted yet" if is_under_way else None
    for pod, raw in pods.items():
        if why := _why_not_settled(pod, raw, eviction, state):
            return f"{pod.name} {why}"
    if len(pods) < wanted_pods(workload):
        failure = condition(workload, "ReplicaFailure").get("message")
        return "its controller has made no new pod" + (f": {brief(failure, 300)}" if failure else "")
    return why_not_whole(workload)


def _active_pods(cluster: Cluster, name: Workload, workload: Json, state: ClusterState) -> dict[Pod, Json]:
    """Return the workload's pods, each with the object that the API server gave."""
    pods = {}
    for raw in cluster.items(f"/api/v1/namespaces/{name.namespace}/pods", labelSelector=_label_selector(workload)):
        pod = state.read_pod(raw)
        if pod.workload == name and pod.is_active:
            pods[pod] = raw
    return pods


def _label_selector(workload: Json) -> str:
    """Return a selector for at least the workload's own pods. A ReplicationController's is a plain map."""
    selector = workload["spec"]["selector"]
    labels = selector if workload["kind"] == "ReplicationController" else selector.get("matchLabels") or {}
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _why_not_settled(pod: Pod, raw: Json, eviction: Eviction, state: ClusterState) -> str | None:
    node = pod.node_name
    if not node:
        cause = cause_of(pod, state)
        return f"has no node: {cause.message if cause else unknown_cause(pod, state)}"
    if node not in state.nodes:
        return f"is on the node {node}, which the monitor has not seen"
    is_new_stray = node in state.accelerator_nodes and pod.is_stray and pod.uid not in eviction.strays
    if is_new_stray and not pod.was_rescued and pod.replacement.decision.verdict is not Verdict.EXEMPT:
        return f"came back to the accelerator node {node}"
    if condition(raw, "Ready").get("status") != "True":
        return f"is on the node {node}, and is not Ready"
    return None
