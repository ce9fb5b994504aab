"""What a report shows of a pod that was read from a cluster: only the fields that say where it runs.

Passwords turn up in env, args, probes, volumes' options and annotations, so a field is shown only if it is listed here.
"""

from collections.abc import Iterable

from webhook.kube import Json

_OWN_PREFIX = "accelgate.io/"
_METADATA = ("name", "generateName", "namespace", "labels", "ownerReferences")
_CONTAINER = ("name", "image", "resources", "ports", "restartPolicy")
_VOLUME = ("name", "persistentVolumeClaim")
_SPEC = (
    "affinity",
    "nodeName",
    "nodeSelector",
    "overhead",
    "priority",
    "priorityClassName",
    "resourceClaims",
    "resources",
    "runtimeClassName",
    "schedulerName",
    "schedulingGates",
    "serviceAccountName",
    "tolerations",
    "topologySpreadConstraints",
)


def redacted(pod: Json) -> Json:
    metadata = _only(pod.get("metadata") or {}, _METADATA)
    annotations = (pod.get("metadata") or {}).get("annotations") or {}
    metadata["annotations"] = {key: value for key, value in annotations.items() if key.startswith(_OWN_PREFIX)}

    spec = _only(pod["spec"], _SPEC)
    for field, shown in (("initContainers", _CONTAINER), ("containers", _CONTAINER), ("volumes", _VOLUME)):
        if items := pod["spec"].get(field):
            spec[field] = [_only(item, shown) for item in items]
    return _only(pod, ("apiVersion", "kind")) | {"metadata": metadata, "spec": spec}


def _only(mapping: Json, keys: Iterable[str]) -> Json:
    return {key: mapping[key] for key in keys if key in mapping}
