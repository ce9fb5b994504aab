"""What controllers and the API server do to a pod before any webhook sees it."""

from collections.abc import Iterator
from typing import Any

import orjson

from webhook.decision.result import Reason
from webhook.kube import Json
from webhook.kube.pods import MIRROR_ANNOTATION, containers, controller_of, extended_asks
from webhook.kube.quantity import differ
from webhook.text import brief

REFUSED = "api-server-refuses"

# The kind that owns the pods of each built-in workload, and that kind's controller.
_OWNERS = {"Deployment": "ReplicaSet", "CronJob": "Job"}
_CONTROLLERS = {
    "ReplicaSet": "replicaset",
    "ReplicationController": "replication",
    "StatefulSet": "statefulset",
    "DaemonSet": "daemon-set",
    "Job": "job",
}
_NODE_FAILURES = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_NODE_CONDITIONS = ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")


def clone(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))


def _controller_name(kind: object) -> str:
    return f"system:serviceaccount:kube-system:{_CONTROLLERS[kind]}-controller" if kind in _CONTROLLERS else ""


def submit_as_controller(pod: Json, kind: str, name: str) -> str:
    """Make the pod a built-in workload's own. Returns the requester."""
    owner = _OWNERS.get(kind, kind)
    if owner in _CONTROLLERS:
        pod["metadata"]["ownerReferences"] = [{"kind": owner, "name": name, "controller": True}]
    if kind == "DaemonSet":
        conditions = _NODE_CONDITIONS + (("network-unavailable",) if pod["spec"].get("hostNetwork") else ())
        for key in _NODE_FAILURES:
            _tolerate(pod["spec"], key, "NoExecute")
        for condition in conditions:
            _tolerate(pod["spec"], f"node.kubernetes.io/{condition}", "NoSchedule")
    return _controller_name(owner)


def resubmit(pod: Json) -> tuple[Json, str]:
    """A pod from a cluster as its replacement would be submitted, and by whom."""
    metadata, spec = pod.get("metadata") or {}, pod.get("spec") or {}
    if MIRROR_ANNOTATION in (metadata.get("annotations") or {}):
        return pod, f"system:node:{spec.get('nodeName')}"
    owner = controller_of(metadata) or {}
    # The scheduler wrote nodeName. The node helpers that write their own are known by it.
    if owner or not str(metadata.get("name")).startswith("node-debugger-"):
        pod = pod | {"spec": {key: value for key, value in spec.items() if key != "nodeName"}}
    return pod, _controller_name(owner.get("kind"))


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
            _tolerate(spec, key, "NoExecute", tolerationSeconds=300)
    if toleration_plugin:
        apply_toleration_plugin(spec)


def _as_text(amount: object) -> str:
    return str(int(amount) if isinstance(amount, float) and amount.is_integer() else amount or 0)


def _is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def apply_toleration_plugin(spec: Json) -> None:
    """ExtendedResourceToleration, which EKS enables: a toleration for each extended resource, whatever its amount."""
    present = {it.get("key") for it in spec.get("tolerations") or () if _is_exactly(it, "NoSchedule")}
    missing = sorted({ask.resource for ask in extended_asks(spec) if _is_extended(ask.resource)} - present)
    if missing:
        added = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in missing]
        spec["tolerations"] = [*(spec.get("tolerations") or ()), *added]


def _is_exactly(toleration: Json, effect: str) -> bool:
    return toleration.get("operator") == "Exists" and toleration.get("effect") == effect


def _tolerate(spec: Json, key: str, effect: str, **more: int) -> None:
    tolerations = spec["tolerations"] = spec.get("tolerations") or []
    if not any(it.get("key") == key and _is_exactly(it, effect) for it in tolerations):
        tolerations.append({"key": key, "operator": "Exists", "effect": effect, **more})


def refusals(spec: Json, when: str) -> Iterator[Reason]:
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
            REFUSED, f"{container.field}.resources", f"{brief(resource)} {fault}, so the API server refuses {when}", fix
        )
