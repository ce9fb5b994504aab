"""What controllers and the API server do to a pod before any webhook sees it."""

from collections.abc import Iterator
from typing import Any

import orjson

from webhook.decision import kueue
from webhook.decision.result import Code, Reason
from webhook.documents.values import mappings
from webhook.kube import Json, dig
from webhook.kube.pods import CONTROLLERS, containers, extended_asks
from webhook.kube.quantity import differ
from webhook.kube.taints import Taint
from webhook.kube.wire import PodSpec, Toleration
from webhook.text import brief

# The kind that owns the pods of each built-in workload.
_OWNERS = {"Deployment": "ReplicaSet", "CronJob": "Job"}
# Kueue charges these kinds for their templates, before they have a pod.
_QUEUED_WHOLE = ("Job", "JobSet", "StatefulSet", "LeaderWorkerSet", "RayCluster", "RayService", "AppWrapper")
_NODE_FAILURES = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_NODE_CONDITIONS = ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")


def clone(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))


def own(pod: Json, kind: str, name: str) -> None:
    """Names the workload itself, and not a ReplicaSet or a Job in between, whose name isn't known yet."""
    pod["metadata"]["ownerReferences"] = [{"kind": kind, "name": name, "controller": True}]


def submit_as_controller(pod: Json, kind: str, name: str) -> str:
    """Make the pod a built-in workload's own. Returns the requester."""
    owner = _OWNERS.get(kind, kind)
    if owner in CONTROLLERS:
        own(pod, kind, name)
    if kind == "DaemonSet":
        conditions = _NODE_CONDITIONS + (("network-unavailable",) if pod["spec"].get("hostNetwork") else ())
        for key in _NODE_FAILURES:
            _tolerate(pod["spec"], key, "NoExecute")
        for condition in conditions:
            _tolerate(pod["spec"], f"node.kubernetes.io/{condition}", "NoSchedule")
    return CONTROLLERS.get(owner, "")


def submit_through_kueue(pod: Json, workload: Json) -> bool:
    """Whether its workload names a queue. If so, the pod is marked as Kueue would. Its flavor isn't predicted."""
    queued = dig(workload, "spec", "jobTemplate") if workload["kind"] == "CronJob" else workload
    if dig(queued, "metadata", "labels", kueue.QUEUE_LABEL) and workload["kind"].endswith(_QUEUED_WHOLE):
        pod["metadata"]["labels"] = {kueue.PODSET_LABEL: "main"} | (pod["metadata"].get("labels") or {})
        return True
    return False


def was_created_with_its_node(pod: Json) -> bool:
    """Such a nodeName has a field manager. One from the scheduler's binding has none."""
    entries = mappings(dig(pod, "metadata", "managedFields"))
    return any(dig(each, "fieldsV1", "f:spec", "f:nodeName") is not None for each in entries)


def apply_defaults(pod: Json, toleration_plugin: bool) -> None:
    spec = pod["spec"]
    for container in containers(spec):
        for amounts in (container.amounts("requests"), container.amounts("limits")):
            amounts.update({name: _as_text(amount) for name, amount in amounts.items()})
        if limits := container.amounts("limits"):
            container.raw["resources"]["requests"] = limits | container.amounts("requests")
    for key in _NODE_FAILURES:
        if not any(
            it.get("key") in (key, "", None) and it.get("effect") in ("NoExecute", "", None)
            for it in spec.get("tolerations") or ()
        ):
            _tolerate(spec, key, "NoExecute", seconds=300)
    if toleration_plugin:
        apply_toleration_plugin(spec)


def _as_text(amount: object) -> str:
    return str(int(amount) if isinstance(amount, float) and amount.is_integer() else amount or 0)


def _is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def apply_toleration_plugin(spec: PodSpec) -> None:
    """ExtendedResourceToleration, which EKS enables: a toleration for each extended resource, whatever its amount."""
    present = {it.get("key") for it in spec.get("tolerations") or () if _is_exactly(it, "NoSchedule")}
    missing = sorted({ask.resource for ask in extended_asks(spec) if _is_extended(ask.resource)} - present)
    if missing:
        added = [Taint(key, None).toleration() for key in missing]
        spec["tolerations"] = [*(spec.get("tolerations") or ()), *added]


def _is_exactly(toleration: Toleration, effect: str) -> bool:
    return toleration.get("operator") == "Exists" and toleration.get("effect") == effect


def _tolerate(spec: PodSpec, key: str, effect: str, seconds: int = 0) -> None:
    tolerations = spec["tolerations"] = spec.get("tolerations") or []
    if not any(it.get("key") == key and _is_exactly(it, effect) for it in tolerations):
        tolerations.append(Taint(key, None, effect).toleration() | ({"tolerationSeconds": seconds} if seconds else {}))


def refusals(spec: PodSpec, when: str) -> Iterator[Reason]:
    """The API server's rules for extended resources."""
    for container, resource, amount in extended_asks(spec):
        requests, limits = container.amounts("requests"), container.amounts("limits")
        if not _is_extended(resource):
            continue
        if resource not in limits:
            fault, fix = "has a request and no limit", "Add a limit of the same amount."
        elif resource in requests and differ(requests[resource], limits[resource]):
            fault, fix = "has a request that differs from its limit", "Make them equal."
        elif amount < 0 or not float(amount).is_integer():
            fault, fix = "is not a whole number of devices", "Ask for whole devices."
        else:
            continue
        yield Reason(
            Code.API_SERVER_REFUSES,
            f"{container.field}.resources",
            f"{brief(resource)} {fault}, so the API server refuses {when}",
            fix,
        )
