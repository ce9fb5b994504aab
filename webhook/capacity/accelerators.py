"""The accelerators, and how to recognise one in a resource name, a label or an instance type."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from importlib.resources import files
from operator import or_

from webhook.capacity.instances import (
    CATEGORY_KEYS,
    EFA,
    FAMILY_KEYS,
    HYPERPOD_PREFIX,
    TYPE_KEYS,
    all_types,
    find_instance,
    instance_table,
    is_ec2_type,
    types_meeting,
)
from webhook.documents.reader import read_documents
from webhook.kube import Json
from webhook.kube.selectors import INSTANCE_TYPE, Requirement
from webhook.kube.taints import Taint

EFA_TAINT_KEYS = (EFA, "aws.amazon.com/efa")
MIG_PREFIX = "nvidia.com/mig-"
DEVICE_CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"
NO_DEVICE = ("nvidia.com/priority",)  # a setting of HAMi's
OFF = frozenset({"false", "0", "none", "no"})


def is_on(value: str) -> bool:
    """`nvidia.com/gpu.present=false` marks a node without the device."""
    return value.lower() not in OFF


def matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    expression = "|".join(map(fnmatch.translate, patterns))
    return re.compile(expression or "(?!)").match


@cache
def _built_in() -> dict[str, Json]:
    data = files(__package__).joinpath("accelerators.yaml").read_bytes()
    return dict(read_documents(data, "accelerators.yaml")[0].value)


class Accelerator:
    def __init__(self, name: str, changes: Json) -> None:
        """`changes` has the keys that a policy gives, as they are written there."""
        described = _built_in().get(name, {}) | changes

        def under(key: str) -> tuple[str, ...]:
            return tuple(described.get(key, ()))

        self.name = name
        self.resources = under("resources")
        self.resource = next((resource for resource in self.resources if "*" not in resource), "")
        self.device_classes = under("deviceClasses")
        self.resource_patterns = (*self.resources, *(DEVICE_CLASS_RESOURCE + each for each in self.device_classes))
        self.possible_resources = under("possibleResources")
        self.annotations = under("annotations")
        self.count_annotation: str = described.get("countAnnotation", "")
        self.taint_keys = under("taintKeys")
        self.taints = tuple(Taint(key, None) for key in self.taint_keys)
        self.marker_labels = under("markerLabels")
        self.label_patterns = (*self.marker_labels, *under("otherLabels"))
        own_types = "instanceTypes" in changes
        in_table = tuple(row.name for row in instance_table().values() if row.vendor == described.get("vendor"))
        self.families = () if own_types else under("families")
        self.instance_types = under("instanceTypes") if own_types else in_table
        self.types = types_meeting(Requirement(INSTANCE_TYPE, "In", self.instance_types))
        self.has_known_types = bool(in_table) and not own_types  # no other type in the table has it
        self.is_resource = matcher(self.resource_patterns)
        self.is_device_class = matcher(self.device_classes)
        self.is_label = matcher(self.label_patterns)
        self.is_family = matcher(self.families)
        self.is_plugin = matcher(under("plugins"))

    def owns(self, taint: Taint) -> bool:
        """Whether the taint only says that a node has this accelerator, or EFA. Others reserve a discovered pool."""
        return taint.key in self.taint_keys or taint.key in EFA_TAINT_KEYS

    def as_tolerated(self, taint: Taint) -> Taint:
        """Values under its own keys differ between clusters, and drift from what a policy says, so any will do."""
        return taint._replace(value=None) if self.owns(taint) else taint


class Accelerators:
    """The built-in accelerators with a policy's changes."""

    def __init__(self, changes: Mapping[str, Json]) -> None:
        names = [*_built_in(), *changes]
        self.by_name = {name: Accelerator(name, changes.get(name) or {}) for name in names}
        self.all = list(self.by_name.values())
        self.by_taint_key = {key: each for each in self.all for key in each.taint_keys}
        self.by_annotation = {key: each for each in self.all for key in each.annotations}
        self.by_count_annotation = {
            each.count_annotation: each for each in self.all if each.count_annotation and each.resource
        }
        self._by_resource = {name: each for each in self.all for name in each.resources}
        self.by_type = {name: each for each in self.all for name in each.instance_types}
        self.by_family = {name.partition(".")[0]: each for name, each in self.by_type.items()}
        self.by_category = {re.split(r"[0-9]", name)[0]: each for name, each in reversed(self.by_type.items())}
        self.cpu_types = all_types() & ~reduce(or_, (each.types for each in self.all))
        self._is_label = matcher(pattern for each in self.all for pattern in each.label_patterns)
        # Every resource that is, or may be, a device of one of them.
        self.resource_patterns = (
            f"{DEVICE_CLASS_RESOURCE}*",
            *(pattern for each in self.all for pattern in (*each.resources, *each.possible_resources)),
        )
        self._may_be_device = matcher(self.resource_patterns)

    def may_be_device(self, resource: str) -> bool:
        return bool(self._may_be_device(resource)) and resource not in NO_DEVICE

    def of_resource(self, name: str) -> Accelerator | None:
        return self._by_resource.get(name) or next((each for each in self.all if each.is_resource(name)), None)

    def of_device_class(self, name: str) -> Accelerator | None:
        return next((each for each in self.all if each.is_device_class(name)), None)

    def of_label(self, key: str) -> Accelerator | None:
        return next(each for each in self.all if each.is_label(key)) if self._is_label(key) else None

    def of_instance_type(self, name: str) -> Accelerator | None:
        plain = name.removeprefix(HYPERPOD_PREFIX)
        if plain in self.by_type or find_instance(name):
            return self.by_type.get(plain)
        return self.by_type.get(name) or next((each for each in self.all if each.is_family(plain)), None)

    def of_hardware(self, key: str, value: str) -> Accelerator | None:
        """The accelerator that an instance type, family or category label stands for."""
        if key in TYPE_KEYS:
            return self.of_instance_type(value)
        if key in FAMILY_KEYS:
            return self.by_family.get(value) or self.of_instance_type(f"{value}.any")
        if key in CATEGORY_KEYS:
            return self.by_category.get(value)
        return None

    def is_cpu_hardware(self, key: str, value: str) -> bool:
        """Whether such a label proves that a node has no accelerator. Other clouds attach GPUs to plain types."""
        return (key not in TYPE_KEYS or is_ec2_type(value)) and self.of_hardware(key, value) is None
