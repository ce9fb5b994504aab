"""What is kept of a pod. A cluster may have 150,000, so the parts that replicas share are kept once, as bytes."""

from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from webhook.decision.advice import elastic_inference
from webhook.decision.result import Reason
from webhook.kube import Json, dig
from webhook.kube.device_signs import exposes_devices
from webhook.kube.pods import pod_requests, slim_spec
from webhook.kube.schema import METADATA, SCHEDULED_SPEC, conform
from webhook.kube.selectors import REQUIRED
from webhook.kube.times import timestamp
from webhook.kube.wire import PodSpec

_STATES = [{"name": str, "restartCount": int, "state": {"waiting": {"reason": str}, "terminated": {"exitCode": int}}}]
_STATUS = {
    "conditions": [{"type": str, "status": str, "message": str}],
    "containerStatuses": _STATES,
    "initContainerStatuses": _STATES,
}
SCHEMA = {"metadata": METADATA, "spec": SCHEDULED_SPEC, "status": _STATUS}

_OWN_TO_EACH_POD = ("cni.projectcalico.org/", "k8s.v1.cni.cncf.io/", "kubectl.kubernetes.io/", "vpc.amazonaws.com/")
_READ_IN_FULL = ("accelgate.io/", "cluster-autoscaler.kubernetes.io/")
_LONGEST_ANNOTATION = 128
_RESTARTS_OF_A_LOOP = 5
_MOST_SHARED = 4096


class Spec(NamedTuple):
    packed: bytes  # without nodeName
    requests: tuple[tuple[str, float], ...]
    retired: Reason | None
    repels: bytes  # its required pod anti-affinity, which binds other pods too
    priority: int


class Trouble(NamedTuple):
    unready_since: float | None = None
    # The next three are about the containers that have its devices.
    stalled_since: float | None = None
    crash_loops: bool = False
    is_finished: bool = False
    scheduler_says: str = ""
    ended: bool = False
    ended_at: float | None = None
    terminating: bool = False
    nominated: str = ""  # the node on which the scheduler has preempted for it


class PodSummary(NamedTuple):
    uid: str
    node: str
    metadata: bytes
    spec: Spec
    created: float | None
    started: float | None
    trouble: Trouble

    @property
    def is_active(self) -> bool:
        return not (self.trouble.ended or self.trouble.terminating)


_NO_TROUBLE = Trouble()


def summarise_pod(raw: Json) -> PodSummary:
    metadata, spec, status = raw.get("metadata") or {}, raw.get("spec") or {}, raw.get("status") or {}
    created, started = timestamp(metadata.get("creationTimestamp")), timestamp(status.get("startTime"))
    return PodSummary(
        str(metadata.get("uid") or ""),
        _shared_name(spec.get("nodeName") or ""),
        _shared_metadata(orjson.dumps(_slim_metadata(metadata))),
        _shared_spec(orjson.dumps(_with_device_variables(slim_spec(spec), spec))),
        created,
        started,
        _trouble(status, spec, started or created, bool(metadata.get("deletionTimestamp"))),
    )


def has_persistent_volumes(spec: PodSpec) -> bool:
    return any("persistentVolumeClaim" in volume or "ephemeral" in volume for volume in spec.get("volumes") or ())


def _slim_metadata(metadata: Json) -> Json:
    kept: Json = {key: metadata[key] for key in ("labels", "ownerReferences") if key in metadata}
    if annotations := metadata.get("annotations"):
        kept["annotations"] = {
            key: value[:_LONGEST_ANNOTATION] if isinstance(value, str) and not key.startswith(_READ_IN_FULL) else value
            for key, value in annotations.items()
            if not key.startswith(_OWN_TO_EACH_POD)
        }
    return kept


def _with_device_variables(slim: Json, spec: Json) -> Json:
    """They are a sign of using a device, and all that is kept of a container's environment."""
    for group in ("initContainers", "containers"):
        for kept, container in zip(slim.get(group) or (), spec.get(group) or (), strict=True):
            if variables := list(filter(exposes_devices, container.get("env") or ())):
                kept["env"] = variables
    return slim


def _checked(packed: bytes, schema: Json, field: str) -> Any:
    return conform(orjson.loads(packed), schema, field, unquoted=lambda _field: None)


@lru_cache(maxsize=2 * _MOST_SHARED)
def _shared_name(name: object) -> str:
    return str(name)


@lru_cache(maxsize=_MOST_SHARED)
def _shared_metadata(packed: bytes) -> bytes:
    return _tight(_checked(packed, METADATA, "metadata"))


@lru_cache(maxsize=_MOST_SHARED)
def _shared_spec(packed: bytes) -> Spec:
    spec = _checked(packed, SCHEDULED_SPEC, "spec")
    repels = dig(spec, "affinity", "podAntiAffinity", REQUIRED)
    packed_terms = _tight(repels) if repels else b""
    requests = tuple(pod_requests(spec).items())
    return Spec(_tight(spec), requests, elastic_inference({"spec": spec}), packed_terms, spec.get("priority") or 0)


def _tight(value: object) -> bytes:
    """orjson's own result holds on to a buffer several times its size."""
    return bytes(memoryview(orjson.dumps(value)))


def _trouble(status: Json, spec: Json, began: float | None, terminating: bool) -> Trouble:
    states = status.get("containerStatuses") or []
    if status.get("phase") in ("Succeeded", "Failed"):
        return Trouble(ended=True, ended_at=_last_end(states))
    conditions = {each.get("type"): each for each in status.get("conditions") or ()}
    ready = conditions.get("Ready") or {}
    if ready.get("status") == "True":
        return _NO_TROUBLE._replace(terminating=True) if terminating else _NO_TROUBLE
    is_unready = ready or status.get("phase") == "Pending"
    unready_since = (timestamp(ready.get("lastTransitionTime")) or began) if is_unready else None
    # A pod isn't Ready while a helper fails or is done, though the containers that have its devices work on.
    holders = {each.get("name") for each in spec.get("containers") or () if _may_hold_a_device(each)}
    own = [each for each in states if each.get("name") in holders]
    works_on = any(each.get("ready") for each in own) if own else any(map(_is_done, states))
    is_finished = bool(own) and all(map(_is_done, own))
    blocking = [] if works_on else status.get("initContainerStatuses") or []
    return Trouble(
        unready_since,
        None if works_on else (is_finished and _last_end(own)) or unready_since,
        any(map(_crash_loops, [*(own or states), *blocking])),
        is_finished,
        str(dig(conditions, "PodScheduled", "message") or ""),
        terminating=terminating,
        nominated=str(status.get("nominatedNodeName") or ""),
    )


def _may_hold_a_device(container: Json) -> bool:
    resources = container.get("resources") or {}
    return bool(resources.get("claims")) or any("/" in name for name in resources.get("limits") or ())


def _is_done(container: Json) -> bool:
    return bool(dig(container, "state", "terminated", "exitCode") == 0)


def _last_end(containers: list[Json]) -> float | None:
    ends = [timestamp(dig(each, "state", "terminated", "finishedAt")) for each in containers]
    return max(filter(None, ends), default=None)


def _crash_loops(container: Json) -> bool:
    """Between two back-offs the container shows as having failed."""
    failed = dig(container, "state", "terminated", "exitCode") not in (None, 0)
    backs_off = dig(container, "state", "waiting", "reason") == "CrashLoopBackOff"
    return backs_off or (failed and (container.get("restartCount") or 0) >= _RESTARTS_OF_A_LOOP)
