"""Which accelerator nodes could a pod reach? The answer takes a time that doesn't grow with the number of pools.

A shape is one instance type of one pool. There are also conventional shapes, which belong to no pool: each
accelerator's instance types and marker labels, since any cluster may have a group of those at zero nodes. A set of
shapes is an int with one bit for each. The index keeps such a set for every label value, taint and number of devices,
so a question about a pod is a few operations on bits.

The index is a coarse cache of `fit`: it rules out no shape that `fit` allows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple, TypeVar

from webhook.capacity.accelerators import MIG_PREFIX, Accelerator, Accelerators, type_capacity
from webhook.capacity.instances import (
    DEVICE_FACTS,
    FACT_OF,
    HARDWARE_KEYS,
    HYPERPOD_PREFIX,
    NAME_FACTS,
    TYPE_KEYS,
    Match,
    find_instance,
)
from webhook.capacity.pools import Pool, Source, is_restricted
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import ANYWHERE, ARCH, INSTANCE_TYPE, OS, Requirement, Selection, Term
from webhook.kube.taints import Taint, Tolerations

# A set of shapes: bit i stands for `ShapeIndex.shapes[i]`.
Shapes = int

_INDEXED_LABELS = {key: fact for key, fact in FACT_OF.items() if fact in (*NAME_FACTS, *DEVICE_FACTS)}
_MOST_TYPES = 2_000  # more than EC2 has, so a longer list is not worth reading
_MODELS_WITHOUT_MIG = frozenset({"k80", "v100", "t4", "t4g", "a10g", "l4", "l40s"})

K = TypeVar("K")


class _Drawback(IntEnum):
    """What speaks against a label in a fence, from the least to the most. A fence needs only one of a pool's labels."""

    NONE = auto()
    ANY_VALUE = auto()  # a marker is fenced whatever its value
    INVENTED = auto()  # NotIn makes Karpenter create a custom label on CPU nodes, with a random value
    RESTRICTED = auto()  # Karpenter or Auto Mode may ignore the pod


class Shape(NamedTuple):
    """One kind of accelerator node."""

    accelerator: Accelerator
    pool: Pool | None  # None for a conventional shape, which any cluster may have
    instance_type: str = ""  # empty where it isn't known
    marker: str = ""  # a conventional shape is known by its type or by this label

    @property
    def model(self) -> str:
        """Return the model of its devices, such as a10g, or "" if that isn't known."""
        row = find_instance(self.instance_type)
        return row.model if row else ""

    @property
    def capacity(self) -> Mapping[str, int]:
        """Return the devices of one node. What its pool states wins over the table."""
        capacity = type_capacity(self.accelerator, self.instance_type)
        if self.pool:
            capacity.update(self.pool.resources)
        return capacity

    def fence(self, accelerators: Accelerators, karpenter: bool) -> list[Requirement]:
        """Return requirements of which each keeps a pod off this shape, and off no CPU node.

        `karpenter` is whether the cluster has it.
        """
        off_type = Requirement(INSTANCE_TYPE, "NotIn", (self.instance_type,))
        pool = self.pool
        if pool is None:
            return [Requirement(self.marker, "DoesNotExist") if self.marker else off_type]
        if pool.source is Source.NODEPOOL and NODEPOOL_LABEL in pool.labels:
            return [Requirement(NODEPOOL_LABEL, "NotIn", (pool.nodepool,))]
        if not pool.labels:
            return [off_type] if self.instance_type else []

        best_key = min(pool.labels, key=lambda key: _drawback(key, accelerators))
        off_label = _off_label(best_key, pool, accelerators)
        # A pool may sit on a type that CPU groups use too; then only its labels tell it apart.
        if not self.instance_type or not accelerators.of_instance_type(self.instance_type):
            return [off_label]
        # The type is enough, so the label is added only where it does no harm.
        too_harmful = _Drawback.INVENTED if karpenter else _Drawback.RESTRICTED
        if _drawback(best_key, accelerators) < too_harmful:
            return [off_label, off_type]
        return [off_type]


def _drawback(key: str, accelerators: Accelerators) -> _Drawback:
    if key == NODEPOOL_LABEL:
        return _Drawback.NONE
    if is_restricted(key):
        return _Drawback.RESTRICTED
    if accelerators.of_label(key):
        return _Drawback.ANY_VALUE
    return _Drawback.INVENTED


def _off_label(key: str, pool: Pool, accelerators: Accelerators) -> Requirement:
    """Return the requirement that keeps a pod off the nodes with this label of the pool."""
    if accelerators.of_label(key):
        return Requirement(key, "DoesNotExist")
    return Requirement(key, "NotIn", (pool.labels[key],))  # CPU nodes may have the key with another value


def _all_shapes(accelerators: Accelerators, pools: tuple[Pool, ...]) -> list[Shape]:
    """Return the conventional shapes, and then those of the pools."""
    shapes = []
    for accelerator in accelerators.all:
        for key in accelerator.marker_labels:
            shapes.append(Shape(accelerator, pool=None, marker=key))
        for name in accelerator.instance_types:
            shapes.append(Shape(accelerator, pool=None, instance_type=name))
            shapes.append(Shape(accelerator, pool=None, instance_type=HYPERPOD_PREFIX + name))
    for pool in pools:
        accelerator = accelerators.by_name[pool.accelerator]
        for name in pool.instance_types or [""]:
            shapes.append(Shape(accelerator, pool, instance_type=name))
    return shapes


def _union(sets: Iterable[Shapes]) -> Shapes:
    union = 0
    for shapes in sets:
        union |= shapes
    return union


@dataclass
class _Label:
    """What is known of one label key, as sets of shapes."""

    present: Shapes = 0  # surely have the label
    known: Shapes = 0  # have a known value, if they have the label
    by_value: dict[str, Shapes] = field(default_factory=dict)

    def named_by(self, requirement: Requirement) -> Shapes:
        """Return the shapes with a value that In or NotIn lists, or that Gt or Lt accepts."""
        values: Iterable[str] = requirement.values
        if requirement.operator not in ("In", "NotIn"):
            values = filter(requirement.accepts, self.by_value)
        shapes = 0
        for value in values:
            shapes |= self.by_value.get(value, 0)
        return shapes


_UNKNOWN_LABEL = _Label()


class ShapeIndex:
    """All the shapes under one policy. It is built once, and then only read."""

    def __init__(self, accelerators: Accelerators, pools: tuple[Pool, ...]) -> None:
        self._accelerators = accelerators
        self._pools = pools
        self.shapes = _all_shapes(accelerators, pools)
        self._of_accelerator = self._group_by(lambda shape: shape.accelerator.name)
        self._of_pool = self._group_by(lambda shape: id(shape.pool))  # a pool has dicts, so it can't be a key
        of_type = self._group_by(lambda shape: shape.instance_type)
        without_type = of_type.pop("", 0)

        # The shapes by where they are known from.
        self.all = (1 << len(self.shapes)) - 1
        self.conventional = self._of_pool.get(id(None), 0)
        self.in_pools = self.all & ~self.conventional
        self.declared = self.of_pools(pool for pool in pools if pool.source is Source.POLICY)
        self.discovered = self.in_pools & ~self.declared
        self.remembered = self.of_pools(pool for pool in pools if pool.source is Source.REMEMBERED)

        # An accelerator with no resource, such as one attached over the network, can sit on any instance type.
        without_resource = [accelerator for accelerator in accelerators.all if not accelerator.resources]
        self._on_any_type = without_type & self.of(without_resource)
        # HyperPod's spellings count only for pods that name them, which halves the size of a fence.
        spelt_as_hyperpod = _union(shapes for name, shapes in of_type.items() if name.startswith(HYPERPOD_PREFIX))
        self._hyperpod = self.conventional & spelt_as_hyperpod
        self._anywhere = Match(surely=self.all, possibly=self.all & ~self._hyperpod)

        # The shapes by their taints, labels and devices.
        self.of_model: dict[str, Shapes] = {}
        self._labels: dict[str, _Label] = {}
        self._by_capacity: dict[str, dict[int, Shapes]] = {}  # by resource and amount
        self._by_taint: dict[Taint, Shapes] = defaultdict(int)
        self._by_reserved_taint: dict[Taint, Shapes] = defaultdict(int)
        self._conventional_by_taint_key: dict[str, Shapes] = {}
        # What a pool says of itself comes first, and so wins over what its instance type implies.
        for pool in pools:
            self._add_pool(pool)
        self._add_conventional_taints()
        self._add_markers()
        for name, shapes in of_type.items():
            self._add_type(name, shapes)
        self._add_labels({OS: "linux"}, self.all)

        self._conventional_with_taint = _union(self._conventional_by_taint_key.values())
        self._without_mig = _union(self.of_model.get(model, 0) for model in _MODELS_WITHOUT_MIG)

    # Building the index.

    def _group_by(self, key_of: Callable[[Shape], K]) -> dict[K, Shapes]:
        groups: dict[K, Shapes] = defaultdict(int)
        for position, shape in enumerate(self.shapes):
            groups[key_of(shape)] |= 1 << position
        return dict(groups)

    def _add_pool(self, pool: Pool) -> None:
        shapes = self.of_pools([pool])
        self._add_labels(pool.all_labels, shapes)
        self._add_capacity(pool.resources, shapes)
        for taint in pool.all_taints:
            if taint.blocks:
                self._by_taint[taint] |= shapes
        for taint in pool.reserved_taints:
            if taint.blocks:
                self._by_reserved_taint[taint] |= shapes

    def _add_conventional_taints(self) -> None:
        for key in self._accelerators.by_taint_key:
            with_key = [accelerator for accelerator in self._accelerators.all if key in accelerator.taint_keys]
            self._conventional_by_taint_key[key] = self.conventional & self.of(with_key)

    def _add_markers(self) -> None:
        for key, shapes in self._group_by(lambda shape: shape.marker).items():
            if key:
                value = "true" if key.endswith(".present") else None
                self._add_labels({key: value}, shapes)

    def _add_type(self, name: str, shapes: Shapes) -> None:
        """Add what follows from the instance type that these shapes have."""
        self._add_labels(dict.fromkeys(TYPE_KEYS, name), shapes)
        row = find_instance(name)
        if row is None:
            return
        self._add_labels({ARCH: row.arch}, shapes)
        facts = row.facts()
        labels = {key: facts[fact] for key, fact in _INDEXED_LABELS.items() if facts.get(fact)}
        self._add_labels(labels, shapes, optional=True)  # only on nodes that Karpenter or Auto Mode launched
        if row.model:
            self.of_model[row.model] = self.of_model.get(row.model, 0) | shapes
        for accelerator in self._accelerators.all:
            if own := shapes & self.of([accelerator]):
                self._add_capacity(type_capacity(accelerator, name), own)

    def _add_labels(self, labels: Mapping[str, str | None], shapes: Shapes, optional: bool = False) -> None:
        """Give labels to those of the shapes that don't have the key yet.

        None is a value that isn't known. An optional label may be absent, and has its value where it is present.
        """
        for key, value in labels.items():
            label = self._labels.setdefault(key, _Label())
            new = shapes & ~label.present
            if not optional:
                label.present |= new
            if new and value is not None:
                label.known |= new
                label.by_value[value] = label.by_value.get(value, 0) | new

    def _add_capacity(self, capacity: Mapping[str, int], shapes: Shapes) -> None:
        """Give amounts to those of the shapes that have none for the resource yet."""
        for resource, amount in capacity.items():
            by_amount = self._by_capacity.setdefault(resource, {})
            new = shapes & ~_union(by_amount.values())
            by_amount[amount] = by_amount.get(amount, 0) | new

    # Between sets of shapes and what they stand for.

    def of(self, accelerators: Iterable[Accelerator]) -> Shapes:
        shapes = 0
        for accelerator in accelerators:
            shapes |= self._of_accelerator.get(accelerator.name, 0)
        return shapes

    def of_pools(self, pools: Iterable[Pool]) -> Shapes:
        """Return the shapes of these pools, which must be the very objects that the index was built from."""
        return _union(self._of_pool[id(pool)] for pool in pools)

    def pools_in(self, shapes: Shapes) -> list[Pool]:
        """Return the pools that have any of these shapes."""
        return [pool for pool in self._pools if shapes & self._of_pool[id(pool)]]

    def members(self, shapes: Shapes) -> list[Shape]:
        bits = reversed(f"{shapes:b}")  # the lowest first
        return [shape for shape, bit in zip(self.shapes, bits, strict=False) if bit == "1"]

    @property
    def label_keys(self) -> list[str]:
        return list(self._labels)

    def values_of(self, key: str) -> list[str]:
        """Return the values that accelerator nodes are known to have for a label."""
        return sorted(self._labels.get(key, _UNKNOWN_LABEL).by_value)

    # Questions about a pod.

    def holding(self, amounts: dict[str, float]) -> Shapes:
        """Return the shapes that aren't known to have fewer devices than this."""
        too_small = 0
        for resource, amount in amounts.items():
            stated = 0
            for capacity, shapes in self._by_capacity.get(resource, {}).items():
                stated |= shapes
                if capacity < amount:
                    too_small |= shapes
            if resource.startswith(MIG_PREFIX):
                too_small |= self._without_mig & ~stated
        return self.all & ~too_small

    def tolerated(self, tolerations: Tolerations) -> Shapes:
        """Return the shapes that have no taint to stop such a pod.

        A conventional shape is taken to have one of its accelerator's taints, with any value.
        """
        shapes = self.in_pools & ~_stopping(self._by_taint, tolerations)
        if tolerations.tolerate_some_value(""):  # a toleration without a key is for all of them
            return shapes | self._conventional_with_taint
        for key, conventional in self._conventional_by_taint_key.items():
            if key in tolerations and tolerations.tolerate_some_value(key):
                shapes |= conventional
        return shapes

    def reserved_against(self, tolerations: Tolerations) -> Shapes:
        """Return the shapes with a reserved taint that such a pod doesn't tolerate."""
        if not self._by_reserved_taint:
            return 0
        return _stopping(self._by_reserved_taint, tolerations)

    def selected(self, selection: Selection) -> Match:
        """Return the shapes that meet a pod's node selector, and a term of its required affinity."""
        if selection is ANYWHERE:
            return self._anywhere
        surely = possibly = 0
        for term in selection.terms:
            by_term = self.meeting(term)
            surely |= by_term.surely
            possibly |= by_term.possibly
        by_selector = self.meeting(selection.selector)
        surely &= by_selector.surely
        possibly &= by_selector.possibly & ~self.unnamed_hyperpod(selection)
        return Match(surely, possibly)

    def unnamed_hyperpod(self, selection: Selection) -> Shapes:
        """Return the conventional shapes in HyperPod's spelling that the pod doesn't name."""
        unnamed = self._hyperpod
        for requirement in selection.requirements:
            if requirement.key in TYPE_KEYS and requirement.operator == "In":
                label = self._labels.get(requirement.key, _UNKNOWN_LABEL)
                unnamed &= ~label.named_by(requirement)
        return unnamed

    def meeting(self, term: Term) -> Match:
        """Return the shapes that meet all the requirements of a term."""
        surely = possibly = self.all
        for requirement in term:
            label = self._labels.get(requirement.key, _UNKNOWN_LABEL)
            if requirement.operator == "Exists":
                surely &= label.present
            elif requirement.operator == "DoesNotExist":
                surely = 0  # a node may have labels that its pool doesn't list
                possibly &= ~label.present
            elif requirement.operator == "NotIn":
                named = label.named_by(requirement)
                surely &= label.known & ~named
                possibly &= ~(named & label.present)
            else:
                named = label.named_by(requirement)
                surely &= named & label.present
                possibly &= named | self._might_meet(label, requirement)
        return Match(surely, possibly)

    def _might_meet(self, label: _Label, requirement: Requirement) -> Shapes:
        """Return the shapes whose value for the label isn't known, and could be one that In, Gt or Lt accepts."""
        unknown = ~label.known
        key, operator, values = requirement
        if key not in HARDWARE_KEYS or operator != "In" or len(values) > _MOST_TYPES:
            return unknown
        may_have_a_device = [value for value in values if not self._accelerators.is_cpu_hardware(key, value)]
        if not may_have_a_device:
            return unknown & self._on_any_type
        if key in TYPE_KEYS and all(map(find_instance, may_have_a_device)):
            return unknown & (self.in_pools | self._on_any_type)  # each of these has a conventional shape
        return unknown


def _stopping(by_taint: dict[Taint, Shapes], tolerations: Tolerations) -> Shapes:
    """Return the shapes that have one of these taints which the pod doesn't tolerate."""
    shapes = 0
    for taint in tolerations.lacking(by_taint):
        shapes |= by_taint[taint]
    return shapes
