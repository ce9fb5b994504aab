"""Signs that a pod uses a device without requesting one. An image can set the same variables, which we can't see."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from webhook.kube import dig
from webhook.kube.pods import containers
from webhook.kube.wire import PodSpec
from webhook.text import brief

# The vendors' container runtimes give a container the devices that these name.
_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES", "AWS_NEURON_VISIBLE_DEVICES", "HABANA_VISIBLE_DEVICES")
_NO_DEVICE = (None, "", "void", "none")  # the MPI operator sets an empty value to keep its launcher off the GPUs
_RUNTIME_CLASS = re.compile(r"nvidia|habana")
_DEVICE_PATH = re.compile(r"/dev(/(nvidia|neuron|kfd|dri|accel|vfio).*)?|.*/nvidia[-/]mps(/.*)?")


class DeviceSign(NamedTuple):
    field: str
    what: str  # completes "the pod has ..."


def device_sign(spec: PodSpec) -> DeviceSign | None:
    """Return the first sign that the pod shows, if any."""
    return _runtime_sign(spec) or _variable_sign(spec) or _host_path_sign(spec)


def exposes_devices(variable: Any) -> bool:
    """Whether this entry of a container's `env` asks the runtime for a device."""
    if not isinstance(variable, dict) or variable.get("name") not in _VARIABLES:
        return False
    return variable.get("value") not in _NO_DEVICE or bool(variable.get("valueFrom"))


def _runtime_sign(spec: PodSpec) -> DeviceSign | None:
    runtime = spec.get("runtimeClassName")
    if runtime and _RUNTIME_CLASS.search(runtime):
        return DeviceSign("spec.runtimeClassName", f"the runtime class {brief(runtime)}")
    return None


def _variable_sign(spec: PodSpec) -> DeviceSign | None:
    for container in containers(spec):
        for position, variable in _entries(container.raw.get("env")):
            # Every fenced pod's variables pass through here, so the name is looked at first.
            if isinstance(variable, dict) and variable.get("name") in _VARIABLES and exposes_devices(variable):
                return DeviceSign(f"{container.field}.env[{position}]", f"the variable {variable['name']}")
    return None


def _host_path_sign(spec: PodSpec) -> DeviceSign | None:
    for position, volume in _entries(spec.get("volumes")):
        if isinstance(volume, dict) and "hostPath" in volume:
            path = posixpath.normpath(str(dig(volume, "hostPath", "path")))
            if _DEVICE_PATH.fullmatch(path):
                return DeviceSign(f"spec.volumes[{position}].hostPath", f"the host path {brief(path)}")
    return None


def _entries(field: object) -> Iterator[tuple[int, Any]]:
    """Number a list's entries. Nothing has checked these fields' types, and a file may hold anything in them."""
    return enumerate(field if isinstance(field, list) else ())
