"""What the store keeps of a pod.

A cluster may have 150,000 pods, and most are replicas of each other. So a pod is cut down to the fields that the
rules read, and its metadata and spec are packed as JSON bytes, which all its replicas share. The spec is compressed
too, for the cluster whose pods all differ. Rules never see this form: `state.pod.Pod` unpacks it for them.
"""

import zlib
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
from webhook.state.pod_status import PodStatus, read_status

_STATES = [{"name": str, "restartCount": int, "state": {"waiting": {"reason": str}, "terminated": {"exitCode": int}}}]
_STATUS = {
    "conditions": [{"type": str, "status": str, "message": str}],
    "containerStatuses": _STATES,
    "initContainerStatuses": _STATES,
}
SCHEMA = {"metadata": METADATA, "spec": SCHEDULED_SPEC, "status": _STATUS}

# Annotations with these prefixes differ between replicas, and no rule reads them.
_DROPPED_ANNOTATIONS = ("cni.projectcalico.org/", "k8s.v1.cni.cncf.io/", "kubectl.kubernetes.io/", "vpc.amazonaws.com/")
_WHOLE_ANNOTATIONS = ("accelgate.io/", "cluster-autoscaler.kubernetes.io/")
_LONGEST_ANNOTATION = 128  # any other is cut to this
_MOST_SHARED = 4096
# One spec is too short to compress well by itself, so zlib is primed with what most specs say.
_USUAL_SPEC = (
    b'{"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{'
    b'"matchExpressions":[{"key":"node.kubernetes.io/instance-type","operator":"NotIn","values":["'
    b'{"containers":[{"name":"","image":"","resources":{"limits":{"cpu":"","memory":"","nvidia.com/gpu":"1"},'
    b'"requests":{"cpu":"","memory":""}},"ports":[{"containerPort":80,"protocol":"TCP"}]}],"restartPolicy":"Always",'
    b'"terminationGracePeriodSeconds":30,"dnsPolicy":"ClusterFirst","nodeSelector":{"serviceAccountName":"default",'
    b'"serviceAccount":"default","securityContext":{},"schedulerName":"default-scheduler","tolerations":[{'
    b'"key":"node.kubernetes.io/not-ready","operator":"Exists","effect":"NoExecute","tolerationSeconds":300},{'
    b'"key":"node.kubernetes.io/unreachable","operator":"Exists","effect":"NoSchedule"}],"priority":0,'
    b'"enableServiceLinks":true,"preemptionPolicy":"PreemptLowerPriority","volumes":[]}'
)
_WINDOW_BITS = -12  # 4 KiB, and no header. A small compressor is much quicker to set up.


class PackedSpec(NamedTuple):
    """A spec without its nodeName, and the few things that are asked of every pod in the cluster."""

    packed: bytes  # `spec_json` unpacks it
    requests: dict[str, float]
    retired_hardware: Reason | None
    anti_affinity: bytes  # its required terms, which bind other pods too
    priority: int


class PodSummary(NamedTuple):
    uid: str
    namespace: str
    node_name: str
    metadata: bytes
    spec: PackedSpec
    created_at: float | None
    started_at: float | None
    status: PodStatus


def summarise_pod(raw: Json) -> PodSummary:
    metadata = raw.get("metadata") or {}
    spec = raw.get("spec") or {}
    status = raw.get("status") or {}
    created_at = timestamp(metadata.get("creationTimestamp"))
    started_at = timestamp(status.get("startTime"))
    is_terminating = bool(metadata.get("deletionTimestamp"))
    return PodSummary(
        uid=str(metadata.get("uid") or ""),
        namespace=_shared_name(metadata.get("namespace") or "default"),
        node_name=_shared_name(spec.get("nodeName") or ""),
        metadata=_shared_metadata(pack(_slim_metadata(metadata))),
        spec=_shared_spec(pack(_slim_spec(spec))),
        created_at=created_at,
        started_at=started_at,
        status=read_status(status, spec, began_at=started_at or created_at, is_terminating=is_terminating),
    )


def pack(value: object) -> bytes:
    """Return JSON that is fit to keep. orjson's own result holds on to a buffer several times its size."""
    return bytes(memoryview(orjson.dumps(value)))


def spec_json(packed_spec: bytes) -> bytes:
    return zlib.decompressobj(_WINDOW_BITS, zdict=_USUAL_SPEC).decompress(packed_spec)


def _compressed(json: bytes) -> bytes:
    compressor = zlib.compressobj(wbits=_WINDOW_BITS, memLevel=4, zdict=_USUAL_SPEC)
    return compressor.compress(json) + compressor.flush()


def _slim_metadata(metadata: Json) -> Json:
    kept: Json = {key: metadata[key] for key in ("labels", "ownerReferences") if key in metadata}
    if annotations := metadata.get("annotations"):
        kept["annotations"] = _slim_annotations(annotations)
    return kept


def _slim_annotations(annotations: Json) -> Json:
    kept = {}
    for key, value in annotations.items():
        if key.startswith(_DROPPED_ANNOTATIONS):
            continue
        is_cut = isinstance(value, str) and not key.startswith(_WHOLE_ANNOTATIONS)
        kept[key] = value[:_LONGEST_ANNOTATION] if is_cut else value
    return kept


def _slim_spec(spec: Json) -> Json:
    """Return what scheduling reads, and of each container's environment only the variables that expose a device."""
    slim = slim_spec(spec)
    for group in ("initContainers", "containers"):
        for kept, container in zip(slim.get(group) or (), spec.get(group) or (), strict=True):
            if variables := list(filter(exposes_devices, container.get("env") or ())):
                kept["env"] = variables
    return slim


# The next four return the same object for equal input, so that pods share it and it is checked only once.


@lru_cache(maxsize=2 * _MOST_SHARED)
def _shared_name(name: object) -> str:
    return str(name)


@lru_cache(maxsize=_MOST_SHARED)
def _shared_metadata(packed: bytes) -> bytes:
    return pack(_checked(packed, METADATA, "metadata"))


@lru_cache(maxsize=_MOST_SHARED)
def _shared_spec(packed: bytes) -> PackedSpec:
    spec = _checked(packed, SCHEDULED_SPEC, "spec")
    anti_affinity = dig(spec, "affinity", "podAntiAffinity", REQUIRED)
    return PackedSpec(
        packed=_compressed(orjson.dumps(spec)),
        requests=_shared_requests(tuple(pod_requests(spec).items())),
        retired_hardware=elastic_inference({"spec": spec}),
        anti_affinity=pack(anti_affinity) if anti_affinity else b"",
        priority=spec.get("priority") or 0,
    )


@lru_cache(maxsize=_MOST_SHARED)
def _shared_requests(requests: tuple[tuple[str, float], ...]) -> dict[str, float]:
    return dict(requests)


def _checked(packed: bytes, schema: Json, field: str) -> Any:
    return conform(orjson.loads(packed), schema, field, unquoted=lambda _field: None)
