"""The accelerators, and how to recognise one in a resource name, a label or an instance type.

accelerators.yaml describes the built-in ones. A policy can add others, or replace single keys of a built-in one.
`Accelerators` holds the result, with a look-up for each kind of name.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files

from webhook.capacity.instances import (
    CATEGORY_KEYS,
    EFA,
    FAMILY_KEYS,
    HYPERPOD_PREFIX,
    NEURON_CORE,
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

_MATCHES_NOTHING = "(?!)"


def is_on(value: str) -> bool:
    """Return whether a label's value says yes. `nvidia.com/gpu.present=false` marks a node without the device."""
    return value.lower() not in OFF


def matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """Return a function that tells whether a name matches any of these shell-style patterns."""
    expression = "|".join(map(fnmatch.translate, patterns))
    return re.compile(expression or _MATCHES_NOTHING).match


@cache
def _built_in() -> dict[str, Json]:
    data = files(__package__).joinpath("accelerators.yaml").read_bytes()
    return dict(read_documents(data, "accelerators.yaml")[0].value)


class Accelerator:
    """One kind of accelerator, such as NVIDIA's GPUs, with all the names that pods and nodes use for it."""

    def __init__(self, name: str, changes: Json) -> None:
        """`changes` has the keys that a policy gives, as they are written there."""
        described = _built_in().get(name, {}) | changes

        def list_under(key: str) -> tuple[str, ...]:
            return tuple(described.get(key, ()))

        self.name = name

        # How a pod asks for it.
        self.resources = list_under("resources")
        without_wildcard = [resource for resource in self.resources if "*" not in resource]
        self.resource = without_wildcard[0] if without_wildcard else ""  # the one that counts whole devices
        self.device_classes = list_under("deviceClasses")
        of_device_classes = [DEVICE_CLASS_RESOURCE + device_class for device_class in self.device_classes]
        self.resource_patterns = (*self.resources, *of_device_classes)
        self.possible_resources = list_under("possibleResources")
        self.annotations = list_under("annotations")
        self.count_annotation: str = described.get("countAnnotation", "")

        # How its nodes are marked.
        self.taint_keys = list_under("taintKeys")
        self.taints = tuple(Taint(key, None) for key in self.taint_keys)
        self.marker_labels = list_under("markerLabels")
        self.label_patterns = (*self.marker_labels, *list_under("otherLabels"))

        # Which instance types have it.
        if "instanceTypes" in changes:
            self.instance_types = list_under("instanceTypes")
            self.families: tuple[str, ...] = ()
            self.has_known_types = False
        else:
            vendor = described.get("vendor")
            self.instance_types = tuple(row.name for row in instance_table().values() if row.vendor == vendor)
            self.families = list_under("families")
            self.has_known_types = bool(self.instance_types)  # no other type in the table has it
        self.types = types_meeting(Requirement(INSTANCE_TYPE, "In", self.instance_types))

        self.is_resource = matcher(self.resource_patterns)
        self.is_device_class = matcher(self.device_classes)
        self.is_label = matcher(self.label_patterns)
        self.is_family = matcher(self.families)
        self.is_plugin = matcher(list_under("plugins"))

    def owns(self, taint: Taint) -> bool:
        """Return whether the taint only says that a node has this accelerator, or EFA. Others reserve a pool."""
        return taint.key in self.taint_keys or taint.key in EFA_TAINT_KEYS

    def as_tolerated(self, taint: Taint) -> Taint:
        """Return the taint as pods are made to tolerate it: with any value, if it is the accelerator's own.

        Values under its own keys differ between clusters, and drift from what a policy says.
        """
        return taint._replace(value=None) if self.owns(taint) else taint


def type_capacity(accelerator: Accelerator, instance_type: str) -> dict[str, int]:
    """Return the devices that the table gives an instance type with this accelerator, by resource name."""
    row = find_instance(instance_type)
    if row is None:
        return {}
    # EC2 counts a fractional GPU (g6f) as none, while its node advertises one.
    figures = {accelerator.resource: row.devices or None, NEURON_CORE: row.neuron_cores, EFA: row.efa_interfaces}
    return {resource: figure for resource, figure in figures.items() if figure is not None}


class Accelerators:
    """The built-in accelerators with a policy's changes."""

    def __init__(self, changes: Mapping[str, Json]) -> None:
        names = [*_built_in(), *changes]
        self.by_name = {name: Accelerator(name, changes.get(name) or {}) for name in names}
        self.all = list(self.by_name.values())

        # Where two accelerators have the same name for something, the later one wins, so a policy's own does.
        self.by_taint_key: dict[str, Accelerator] = {}
        self.by_annotation: dict[str, Accelerator] = {}
        self.by_count_annotation: dict[str, Accelerator] = {}
        self.by_type: dict[str, Accelerator] = {}
        self._by_resource: dict[str, Accelerator] = {}
        for accelerator in self.all:
            self.by_taint_key |= dict.fromkeys(accelerator.taint_keys, accelerator)
            self.by_annotation |= dict.fromkeys(accelerator.annotations, accelerator)
            if accelerator.count_annotation and accelerator.resource:
                self.by_count_annotation[accelerator.count_annotation] = accelerator
            self.by_type |= dict.fromkeys(accelerator.instance_types, accelerator)
            self._by_resource |= dict.fromkeys(accelerator.resources, accelerator)

        self.by_family = {_family(name): accelerator for name, accelerator in self.by_type.items()}
        # Several vendors can share a category, as in g5 and g4ad. Here the first one wins.
        self.by_category = {_category(name): accelerator for name, accelerator in reversed(self.by_type.items())}

        self.cpu_types = all_types()
        label_patterns: list[str] = []
        resource_patterns = [f"{DEVICE_CLASS_RESOURCE}*"]
        for accelerator in self.all:
            self.cpu_types &= ~accelerator.types
            label_patterns += accelerator.label_patterns
            resource_patterns += accelerator.resources + accelerator.possible_resources
        self.resource_patterns = tuple(resource_patterns)  # every resource that is, or may be, a device of one of them
        self._may_be_device = matcher(resource_patterns)
        self._is_label = matcher(label_patterns)

    def may_be_device(self, resource: str) -> bool:
        return bool(self._may_be_device(resource)) and resource not in NO_DEVICE

    def of_resource(self, name: str) -> Accelerator | None:
        if name in self._by_resource:
            return self._by_resource[name]
        for accelerator in self.all:
            if accelerator.is_resource(name):
                return accelerator
        return None

    def of_device_class(self, name: str) -> Accelerator | None:
        for accelerator in self.all:
            if accelerator.is_device_class(name):
                return accelerator
        return None

    def of_label(self, key: str) -> Accelerator | None:
        if not self._is_label(key):  # most labels, ruled out in one match
            return None
        return next(accelerator for accelerator in self.all if accelerator.is_label(key))

    def of_labels(self, labels: Mapping[str, str]) -> Accelerator | None:
        """Return the first accelerator that one of these labels says is present."""
        for key, value in labels.items():
            accelerator = self.of_label(key)
            if accelerator and is_on(value):
                return accelerator
        return None

    def of_instance_type(self, name: str) -> Accelerator | None:
        """Return the accelerator of an instance type. One that the table lacks is known by its family."""
        ec2_name = name.removeprefix(HYPERPOD_PREFIX)
        if ec2_name in self.by_type:
            return self.by_type[ec2_name]
        if find_instance(name):
            return None
        if name in self.by_type:  # a policy may give HyperPod's spelling
            return self.by_type[name]
        for accelerator in self.all:
            if accelerator.is_family(ec2_name):
                return accelerator
        return None

    def are_accelerator_types(self, instance_types: Sequence[str]) -> bool:
        """Return whether there is an instance type, and every one has an accelerator."""
        return bool(instance_types) and all(map(self.of_instance_type, instance_types))

    def of_hardware(self, key: str, value: str) -> Accelerator | None:
        """Return the accelerator that an instance type, family or category label stands for."""
        if key in TYPE_KEYS:
            return self.of_instance_type(value)
        if key in FAMILY_KEYS:
            return self.by_family.get(value) or self.of_instance_type(f"{value}.any")
        if key in CATEGORY_KEYS:
            return self.by_category.get(value)
        return None

    def is_cpu_hardware(self, key: str, value: str) -> bool:
        """Return whether an instance type, family or category label proves that a node has no accelerator."""
        if key in TYPE_KEYS and not is_ec2_type(value):  # other clouds attach GPUs to plain types
            return False
        return self.of_hardware(key, value) is None


def _family(instance_type: str) -> str:
    """Return g5 for g5.xlarge."""
    return instance_type.partition(".")[0]


def _category(instance_type: str) -> str:
    """Return g for g5.xlarge."""
    return re.split(r"[0-9]", instance_type)[0]
