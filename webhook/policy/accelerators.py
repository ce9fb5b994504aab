"""Kinds of device, and how to recognise one in a resource name, a label or an instance type."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files

from webhook.documents.reader import read_documents
from webhook.kube import Json
from webhook.kube.taints import Taint
from webhook.policy.instances import (
    CATEGORY_KEYS,
    FAMILY_KEYS,
    HYPERPOD_PREFIX,
    TYPE_KEYS,
    find_instance,
    instance_table,
    is_ec2_type,
)

# EFA is a network add-on, not an accelerator: CPU instances have it too.
EFA = "vpc.amazonaws.com/efa"
EFA_TAINT_KEYS = (EFA, "aws.amazon.com/efa")
NEURON_CORE = "aws.amazon.com/neuroncore"
MIG_PREFIX = "nvidia.com/mig-"
DEVICE_CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"

_OFF = frozenset({"false", "0", "none", "no"})


def is_on(value: str) -> bool:
    """`nvidia.com/gpu.present=false` marks a node without the device."""
    return value.lower() not in _OFF


def matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    expression = "|".join(map(fnmatch.translate, patterns))
    return re.compile(expression or "(?!)").match


@cache
def builtin_accelerators() -> dict[str, Json]:
    data = files(__package__).joinpath("accelerators.yaml").read_bytes()
    return dict(read_documents(data, "accelerators.yaml")[0].value)


class Accelerator:
    def __init__(self, name: str, data: Json) -> None:
        self.name = name
        self.resources: list[str] = data.get("resources", [])
        self.annotations: list[str] = data.get("annotations", [])
        self.taint_keys: list[str] = data.get("taintKeys", [])
        self.taints = [Taint(key, None) for key in self.taint_keys]
        self.marker_labels: list[str] = data.get("markerLabels", [])
        self.count_annotation: str = data.get("countAnnotation", "")
        self.resource = next((resource for resource in self.resources if "*" not in resource), "")
        self.instance_types: list[str] = data.get(
            "instanceTypes", [row.name for row in instance_table().values() if row.vendor == data.get("vendor")]
        )
        classes = data.get("deviceClasses", [])
        self.is_resource = matcher([*self.resources, *(DEVICE_CLASS_RESOURCE + name for name in classes)])
        self.is_device_class = matcher(classes)
        self.is_label = matcher([*self.marker_labels, *data.get("otherLabels", [])])
        self.is_family = matcher([] if "instanceTypes" in data else data.get("families", []))
        self.is_plugin = matcher(data.get("plugins", []))


class Accelerators:
    """The built-in accelerators with a policy's changes."""

    def __init__(self, changes: dict[str, Json]) -> None:
        builtin = builtin_accelerators()
        merged = {name: builtin.get(name, {}) | changes.get(name, {}) for name in builtin | changes}
        self.by_name = {name: Accelerator(name, data) for name, data in merged.items()}
        self.all = list(self.by_name.values())
        self.by_taint_key = {key: kind for kind in self.all for key in kind.taint_keys}
        self.by_annotation = {key: kind for kind in self.all for key in kind.annotations}
        self.by_count_annotation = {
            kind.count_annotation: kind for kind in self.all if kind.count_annotation and kind.resource
        }
        self._by_resource = {name: kind for kind in self.all for name in kind.resources}
        self._by_type = {name: kind for kind in self.all for name in kind.instance_types}
        self._by_family = {name.partition(".")[0]: kind for name, kind in self._by_type.items()}
        self._by_category = {re.split(r"[0-9]", name)[0]: kind for name, kind in reversed(self._by_type.items())}
        self._is_label = matcher(
            pattern
            for data in merged.values()
            for key in ("markerLabels", "otherLabels")
            for pattern in data.get(key, [])
        )

    def of_resource(self, name: str) -> Accelerator | None:
        return self._by_resource.get(name) or next((kind for kind in self.all if kind.is_resource(name)), None)

    def of_device_class(self, name: str) -> Accelerator | None:
        return next((kind for kind in self.all if kind.is_device_class(name)), None)

    def of_label(self, key: str) -> Accelerator | None:
        return next(kind for kind in self.all if kind.is_label(key)) if self._is_label(key) else None

    def of_instance_type(self, name: str) -> Accelerator | None:
        plain = name.removeprefix(HYPERPOD_PREFIX)
        if plain in self._by_type or find_instance(name):
            return self._by_type.get(plain)
        return self._by_type.get(name) or next((kind for kind in self.all if kind.is_family(plain)), None)

    def of_hardware(self, key: str, value: str) -> Accelerator | None:
        """The accelerator that an instance type, family or category label stands for."""
        if key in TYPE_KEYS:
            return self.of_instance_type(value)
        if key in FAMILY_KEYS:
            return self._by_family.get(value) or self.of_instance_type(f"{value}.any")
        if key in CATEGORY_KEYS:
            return self._by_category.get(value)
        return None

    def is_cpu_hardware(self, key: str, value: str) -> bool:
        """Whether such a label proves that a node has no accelerator. Other clouds attach GPUs to plain types."""
        return (key not in TYPE_KEYS or is_ec2_type(value)) and self.of_hardware(key, value) is None
