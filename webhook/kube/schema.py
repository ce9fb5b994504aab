"""The types of the fields that accelgate reads, to name the one that is wrong. Other fields are not looked at.

A schema is `str`, `int`, `QUANTITY`, a one-item list, or a dict in which the key "*" stands for every key.
"""

from collections.abc import Callable
from typing import Any

from webhook.errors import InputError
from webhook.kube.quantity import parse_quantity
from webhook.kube.selectors import PREFERRED, REQUIRED
from webhook.text import brief

QUANTITY = "quantity"
STRINGS = {"*": str}
AMOUNTS = {"*": QUANTITY}
EXPRESSIONS = [{"key": str, "operator": str, "values": [str]}]
TAINTS = [{"key": str, "value": str, "effect": str}]
_TERM = {"matchExpressions": EXPRESSIONS, "matchFields": EXPRESSIONS}
_POD_TERM = {"topologyKey": str, "labelSelector": {"matchLabels": STRINGS, "matchExpressions": EXPRESSIONS}}
_CLAIM_SOURCE = {"resourceClaimName": str, "resourceClaimTemplateName": str}
_DEVICE_REQUEST = {"deviceClassName": str}
_CLAIM = {
    "devices": {"requests": [{**_DEVICE_REQUEST, "exactly": _DEVICE_REQUEST, "firstAvailable": [_DEVICE_REQUEST]}]}
}

_RESOURCES = {"requests": AMOUNTS, "limits": AMOUNTS}
_PORTS = [{"hostPort": int, "containerPort": int}]
CONTAINER = {"name": str, "image": str, "restartPolicy": str, "resources": _RESOURCES, "ports": _PORTS}
_VOLUME_CLAIM = {"volumeName": str, "storageClassName": str, "accessModes": [str]}
_VOLUME = {
    "name": str,
    "emptyDir": {"medium": str},
    "persistentVolumeClaim": {"claimName": str},
    "ephemeral": {"volumeClaimTemplate": {"spec": _VOLUME_CLAIM}},
}
METADATA = {
    "name": str,
    "generateName": str,
    "namespace": str,
    "labels": STRINGS,
    "annotations": STRINGS,
    "ownerReferences": [{"kind": str, "name": str}],
}
POD_SPEC = {
    "containers": [CONTAINER],
    "initContainers": [CONTAINER],
    "resources": _RESOURCES,
    "overhead": AMOUNTS,
    "nodeName": str,
    "nodeSelector": STRINGS,
    "serviceAccountName": str,
    "serviceAccount": str,
    "tolerations": [{"key": str, "operator": str, "value": str, "effect": str}],
    "runtimeClassName": str,
    "affinity": {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [_TERM]}, PREFERRED: [{"weight": int, "preference": _TERM}]},
        "podAffinity": {REQUIRED: [_POD_TERM], PREFERRED: [{"podAffinityTerm": _POD_TERM}]},
        "podAntiAffinity": {REQUIRED: [_POD_TERM]},
    },
    "resourceClaims": [{"name": str, **_CLAIM_SOURCE, "source": _CLAIM_SOURCE}],
    "volumes": [_VOLUME],
    "topologySpreadConstraints": [{"whenUnsatisfiable": str, "topologyKey": str, "minDomains": int}],
}
POD = {"metadata": METADATA, "spec": POD_SPEC}
# Admission reads less of a pod than it takes to say where one can run.
SCHEDULED_SPEC = POD_SPEC | {"priority": int, "schedulingGates": [{"name": str}]}
CONDITIONS = {"conditions": [{"type": str, "status": str}]}
SNAPSHOT_KINDS: dict[str, Any] = {
    "Node": {"metadata": METADATA, "spec": {"taints": TAINTS}, "status": CONDITIONS | {"allocatable": AMOUNTS}},
    "DaemonSet": {"metadata": METADATA, "spec": {"template": {"spec": SCHEDULED_SPEC}}},
    "ResourceClaim": {"metadata": METADATA, "spec": _CLAIM},
    "ResourceClaimTemplate": {"metadata": METADATA, "spec": {"spec": _CLAIM}},
    "ResourceQuota": {
        "metadata": {"namespace": str},
        "spec": {"scopes": [str], "scopeSelector": {"matchExpressions": [{"scopeName": str}]}},
    },
    "PersistentVolumeClaim": {"metadata": METADATA, "spec": _VOLUME_CLAIM},
    "PersistentVolume": {"metadata": METADATA, "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [_TERM]}}}},
    "StorageClass": {"metadata": METADATA, "allowedTopologies": [{"matchLabelExpressions": EXPRESSIONS}]},
    "DeviceClass": {
        "metadata": METADATA,
        "spec": {"extendedResourceName": str, "selectors": [{"cel": {"expression": str}}]},
    },
}


def conform(value: Any, schema: Any, field: str = "", unquoted: Callable[[str], None] | None = None) -> Any:
    """Return the value, or raise an InputError that names the field of the wrong type.

    With `unquoted`, a number or boolean where text belongs is reported to it and rewritten in place as text.
    """
    if value is None:
        return None
    if isinstance(schema, dict):
        _expect(isinstance(value, dict), field, "a mapping", value)
        for key in value if "*" in schema else [key for key in schema if key in value]:
            inner = f"{field}[{brief(key)}]" if "*" in schema else f"{field}.{key}".lstrip(".")
            value[key] = conform(value[key], schema.get("*") or schema[key], inner, unquoted)
    elif isinstance(schema, list):
        _expect(isinstance(value, list), field, "a list", value)
        for position, item in enumerate(value):
            _expect(item is not None, f"{field}[{position}]", "filled in or removed", item)
            value[position] = conform(item, schema[0], f"{field}[{position}]", unquoted)
    elif schema is QUANTITY:
        try:
            parse_quantity(value)
        except InputError as error:
            raise InputError(f"{field}: {error}") from None
    elif schema is str and unquoted and isinstance(value, int | float):
        unquoted(field)
        return str(value).lower()
    else:
        _expect(isinstance(value, schema), field, "text" if schema is str else "a whole number", value)
    return value


def _expect(holds: bool, field: str, wanted: str, value: object) -> None:
    if not holds:
        kinds = {dict: "a mapping", list: "a list", str: "text", bool: "a boolean", type(None): "empty"}
        raise InputError(f"{field or 'the object'} must be {wanted}, but is {kinds.get(type(value), 'a number')}")
