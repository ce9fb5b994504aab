"""Which accelerator nodes could a pod reach? The answer takes a time that doesn't grow with the number of pools.

A shape is one instance type of one pool. The index is a coarse cache of `fit`: it rules out no shape that `fit` allows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from webhook.capacity.accelerators import MIG_PREFIX, Accelerator, Accelerators
from webhook.capacity.instances import (
    DEVICE_FACTS,
    EFA,
    FACT_OF,
    HARDWARE_KEYS,
    HYPERPOD_PREFIX,
    NAME_FACTS,
    NEURON_CORE,
    TYPE_KEYS,
    Match,
    find_instance,
)
from webhook.capacity.pools import Pool, Source, is_restricted
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import ANYWHERE, INSTANCE_TYPE, Requirement, Selection, Term
from webhook.kube.taints import Taint, Tolerations

# A fence needs only one of a pool's labels, and takes the one with the smallest of these drawbacks.
_NONE = 0
_ANY_VALUE = 1  # a marker is fenced whatever its value
_INVENTED = 2  # NotIn makes Karpenter create a custom label on CPU nodes, with a random value
_RESTRICTED = 3  # Karpenter or Auto Mode may ignore the pod

# A set of shapes: bit i stands for `ShapeIndex.shapes[i]`.
Shapes = int

_INDEXED_LABELS = {key: fact for key, fact in FACT_OF.items() if fact in (*NAME_FACTS, *DEVICE_FACTS)}
_MOST_TYPES = 2_000  # more than EC2 has, so a longer list is not worth reading
_MODELS_WITHOUT_MIG = frozenset({"k80", "v100", "t4", "t4g", "a10g", "l4", "l40s"})


K = TypeVar("K")


class Shape(NamedTuple):
    accelerator: Accelerator
    pool: Pool | None  # None for a conventional shape, which any cluster may have
    instance_type: str = ""  # empty where it isn't known
    marker: str = ""  # a conventional shape is known by its type or by this label

    @property
    def model(self) -> str:
        return row.model if (row := find_instance(self.instance_type)) else ""

    @property
    def capacity(self) -> Mapping[str, int]:
        return {**type_capacity(self.accelerator, self.instance_type), **(self.pool.resources if self.pool else {})}

    def fence(self, accelerators: Accelerators, karpenter: bool) -> list[Requirement]:
        """Each keeps a pod off this shape and off no CPU node."""
        pool, off_type = self.pool, Requirement(INSTANCE_TYPE, "NotIn", (self.instance_type,))
        if pool is None:
            return [Requirement(self.marker, "DoesNotExist") if self.marker else off_type]
        if pool.source is Source.NODEPOOL and NODEPOOL_LABEL in pool.labels:
            return [Requirement(NODEPOOL_LABEL, "NotIn", (pool.nodepool,))]
        keys = sorted(pool.labels, key=lambda key: _drawback(key, accelerators))
        # A pool may sit on a type that CPU groups use too; then only its labels tell it apart.
        if not self.instance_type or (keys and not accelerators.of_instance_type(self.instance_type)):
            return [_off_label(key, pool, accelerators) for key in keys[:1]]
        harmless = [key for key in keys if _drawback(key, accelerators) < (_INVENTED if karpenter else _RESTRICTED)]
        return [*(_off_label(key, pool, accelerators) for key in harmless[:1]), off_type]


def _drawback(key: str, accelerators: Accelerators) -> int:
    if key == NODEPOOL_LABEL:
        return _NONE
    return _RESTRICTED if is_restricted(key) else _ANY_VALUE if accelerators.of_label(key) else _INVENTED


def _off_label(key: str, pool: Pool, accelerators: Accelerators) -> Requirement:
    if accelerators.of_label(key):
        return Requirement(key, "DoesNotExist")
    return Requirement(key, "NotIn", (pool.labels[key],))  # CPU nodes may have the key with another value


def type_capacity(accelerator: Accelerator, instance_type: str) -> dict[str, int]:
    if not (row := find_instance(instance_type)):
        return {}
    # EC2 counts a fractional GPU (g6f) as none, while its node advertises one.
    figures = {accelerator.resource: row.devices or None, NEURON_CORE: row.neuron_cores, EFA: row.efa_interfaces}
    return {name: figure for name, figure in figures.items() if figure is not None}


def shapes_of(accelerators: Accelerators, pools: tuple[Pool, ...]) -> Iterator[Shape]:
    for accelerator in accelerators.all:
        yield from (Shape(accelerator, None, marker=key) for key in accelerator.marker_labels)
        for name in accelerator.instance_types:
            yield from (Shape(accelerator, None, spelling) for spelling in (name, HYPERPOD_PREFIX + name))
    for pool in pools:
        yield from (Shape(accelerators.by_name[pool.accelerator], pool, name) for name in pool.instance_types or [""])


@dataclass
class _Label:
    present: Shapes = 0  # surely have the label
    known: Shapes = 0  # have a known value, if they have the label
    by_value: dict[str, Shapes] = field(default_factory=dict)


_UNKNOWN_LABEL = _Label()


class ShapeIndex:
    def __init__(self, accelerators: Accelerators, pools: tuple[Pool, ...]) -> None:
        self.shapes = list(shapes_of(accelerators, pools))
        self._accelerators, self._pools = accelerators, pools
        self.all = (1 << len(self.shapes)) - 1
        self._of_accelerator = self._group(lambda shape: shape.accelerator.name)
        self._of_pool = self._group(lambda shape: id(shape.pool))
        self.conventional = self._of_pool.get(id(None), 0)
        self.in_pools = self.all & ~self.conventional
        self.declared = self.of_pools(pool for pool in pools if pool.source is Source.POLICY)
        self.discovered = self.in_pools & ~self.declared
        self.remembered = self.of_pools(pool for pool in pools if pool.source is Source.REMEMBERED)
        of_type = self._group(lambda shape: shape.instance_type)
        typeless = of_type.pop("", 0)
        # An accelerator with no resource, such as one attached over the network, can sit on any instance type.
        self._on_any_type = typeless & self.of(each for each in accelerators.all if not each.resources)
        # HyperPod's spellings count only for pods that name them, which halves the size of a fence.
        self._hyperpod = self.conventional & sum(it for name, it in of_type.items() if name.startswith(HYPERPOD_PREFIX))
        self._anywhere = Match(self.all, self.all & ~self._hyperpod)

        self._conventional_by_taint_key = {
            key: self.conventional & self.of(each for each in accelerators.all if key in each.taint_keys)
            for key in accelerators.by_taint_key
        }
        self._conventional_with_taint = self.conventional & self.of(
            each for each in accelerators.all if each.taint_keys
        )

        self.of_model: dict[str, Shapes] = {}
        self._labels: dict[str, _Label] = {}
        self._by_capacity: dict[str, dict[int, Shapes]] = {}
        self._by_taint: dict[Taint, Shapes] = defaultdict(int)
        self._by_reserved_taint: dict[Taint, Shapes] = defaultdict(int)
        # What a pool says of itself comes first, and so wins over what its instance type implies.
        for pool in pools:
            self._add_pool(pool)
        for key, shapes in self._group(lambda shape: shape.marker).items():
            self._add_labels({key: "true" if key.endswith(".present") else None} if key else {}, shapes)
        for name, shapes in of_type.items():
            self._add_type(name, shapes)
        self._add_labels({"kubernetes.io/os": "linux"}, self.all)
        self._without_mig = sum(self.of_model.get(model, 0) for model in _MODELS_WITHOUT_MIG)

    def _group(self, key_of: Callable[[Shape], K]) -> dict[K, Shapes]:
        groups: dict[K, Shapes] = defaultdict(int)
        for position, shape in enumerate(self.shapes):
            groups[key_of(shape)] |= 1 << position
        return dict(groups)

    def _add_pool(self, pool: Pool) -> None:
        shapes = self.of_pools([pool])
        self._add_labels({**pool.shared_labels, **pool.labels}, shapes)
        self._add_capacity(pool.resources, shapes)
        for table, taints in ((self._by_taint, pool.all_taints), (self._by_reserved_taint, pool.reserved_taints)):
            for taint in taints:
                if taint.blocks:
                    table[taint] |= shapes

    def _add_type(self, name: str, shapes: Shapes) -> None:
        self._add_labels(dict.fromkeys(TYPE_KEYS, name), shapes)
        if row := find_instance(name):
            self._add_labels({"kubernetes.io/arch": row.arch}, shapes)
            facts = row.facts()
            labels = {key: facts[fact] for key, fact in _INDEXED_LABELS.items() if facts.get(fact)}
            self._add_labels(labels, shapes, optional=True)  # only on nodes that Karpenter or Auto Mode launched
            if row.model:
                self.of_model[row.model] = self.of_model.get(row.model, 0) | shapes
            for accelerator in self._accelerators.all:
                if own := shapes & self.of([accelerator]):
                    self._add_capacity(type_capacity(accelerator, name), own)

    def _add_labels(self, labels: Mapping[str, str | None], shapes: Shapes, optional: bool = False) -> None:
        """None is a value that isn't known. An optional label has its value where it is present."""
        for key, value in labels.items():
            label = self._labels.setdefault(key, _Label())
            new = shapes & ~label.present
            label.present |= 0 if optional else new
            if new and value is not None:
                label.known |= new
                label.by_value[value] = label.by_value.get(value, 0) | new

    def _add_capacity(self, capacity: Mapping[str, int], shapes: Shapes) -> None:
        for resource, amount in capacity.items():
            by_amount = self._by_capacity.setdefault(resource, {})
            by_amount[amount] = by_amount.get(amount, 0) | shapes & ~sum(by_amount.values())

    def of(self, accelerators: Iterable[Accelerator]) -> Shapes:
        shapes = 0
        for accelerator in accelerators:
            shapes |= self._of_accelerator.get(accelerator.name, 0)
        return shapes

    def of_pools(self, pools: Iterable[Pool]) -> Shapes:
        return sum(self._of_pool[id(pool)] for pool in pools)

    def pools_in(self, shapes: Shapes) -> list[Pool]:
        return [pool for pool in self._pools if shapes & self._of_pool[id(pool)]]

    def members(self, shapes: Shapes) -> list[Shape]:
        return [shape for shape, bit in zip(self.shapes, reversed(f"{shapes:b}"), strict=False) if bit == "1"]

    @property
    def label_keys(self) -> list[str]:
        return list(self._labels)

    def values_of(self, key: str) -> list[str]:
        return sorted(self._labels.get(key, _UNKNOWN_LABEL).by_value)

    def holding(self, amounts: dict[str, float]) -> Shapes:
        """The shapes that aren't known to be too small."""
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
        """The shapes that have no taint to stop such a pod."""
        shapes = self.in_pools & ~_stopping(self._by_taint, tolerations)
        if tolerations.tolerate_some_value(""):
            return shapes | self._conventional_with_taint
        for key, conventional in self._conventional_by_taint_key.items():
            if key in tolerations and tolerations.tolerate_some_value(key):
                shapes |= conventional
        return shapes

    def reserved_against(self, tolerations: Tolerations) -> Shapes:
        return _stopping(self._by_reserved_taint, tolerations) if self._by_reserved_taint else 0

    def selected(self, selection: Selection) -> Match:
        if selection is ANYWHERE:
            return self._anywhere
        surely = possibly = 0
        for term in selection.terms:
            match = self.meeting(term)
            surely, possibly = surely | match.surely, possibly | match.possibly
        match = self.meeting(selection.selector)
        return Match(surely & match.surely, possibly & match.possibly & ~self.unnamed_hyperpod(selection))

    def unnamed_hyperpod(self, selection: Selection) -> Shapes:
        unnamed = self._hyperpod
        for need in selection.requirements:
            if need.key in TYPE_KEYS and need.operator == "In":
                unnamed &= ~self._with_value(self._labels.get(need.key, _UNKNOWN_LABEL), need)
        return unnamed

    def meeting(self, term: Term) -> Match:
        surely = possibly = self.all
        for need in term:
            label = self._labels.get(need.key, _UNKNOWN_LABEL)
            if need.operator == "Exists":
                surely &= label.present
            elif need.operator == "DoesNotExist":
                surely, possibly = 0, possibly & ~label.present
            elif need.operator == "NotIn":
                named = self._with_value(label, need)
                surely, possibly = surely & label.known & ~named, possibly & ~(named & label.present)
            else:
                named = self._with_value(label, need)
                surely, possibly = surely & named & label.present, possibly & (named | self._might_have(label, need))
        return Match(surely, possibly)

    @staticmethod
    def _with_value(label: _Label, need: Requirement) -> Shapes:
        shapes = 0
        for value in need.values if need.operator in ("In", "NotIn") else filter(need.accepts, label.by_value):
            shapes |= label.by_value.get(value, 0)
        return shapes

    def _might_have(self, label: _Label, need: Requirement) -> Shapes:
        unknown = ~label.known
        if need.key not in HARDWARE_KEYS or need.operator != "In" or len(need.values) > _MOST_TYPES:
            return unknown
        doubtful = [value for value in need.values if not self._accelerators.is_cpu_hardware(need.key, value)]
        if not doubtful:
            return unknown & self._on_any_type
        if need.key in TYPE_KEYS and all(map(find_instance, doubtful)):
            return unknown & (self.in_pools | self._on_any_type)  # each of these has a conventional shape
        return unknown


def _stopping(by_taint: dict[Taint, Shapes], tolerations: Tolerations) -> Shapes:
    shapes = 0
    for taint in tolerations.lacking(by_taint):
        shapes |= by_taint[taint]
    return shapes
