"""Answers "which shapes of node fit this?" in a time that doesn't grow with the number of pools."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from webhook.kube.selectors import ANYWHERE, Requirement, Selection, Term
from webhook.kube.taints import Taint, Tolerations
from webhook.policy.accelerators import MIG_PREFIX, Accelerators
from webhook.policy.instances import CATEGORY_KEYS, FAMILY_KEYS, HYPERPOD_PREFIX, TYPE_KEYS, find_instance
from webhook.policy.pools import Shape

# A set of shapes: bit i stands for `ShapeIndex.shapes[i]`.
Shapes = int

HARDWARE_KEYS = frozenset(TYPE_KEYS + FAMILY_KEYS + CATEGORY_KEYS)
_MOST_TYPES = 2_000  # more than EC2 has, so a longer list is not worth reading
_MODELS_WITHOUT_MIG = frozenset({"k80", "v100", "t4", "t4g", "a10g", "l4", "l40s"})


@dataclass
class _Label:
    present: Shapes = 0  # surely have the label
    known: Shapes = 0  # have a known value, if they have the label
    by_value: dict[str, Shapes] = field(default_factory=dict)


_UNKNOWN_LABEL = _Label()


class ShapeIndex:
    def __init__(self, shapes: list[Shape], accelerators: Accelerators) -> None:
        self.shapes = shapes
        self._accelerators = accelerators
        self.all = (1 << len(shapes)) - 1
        self.declared = self.where(lambda shape: shape.pool is not None)
        self.of_accelerator = self._group(lambda shape: [shape.accelerator.name])
        self.of_model = self._group(lambda shape: [shape.model] if shape.model else [])
        self.typeless = self.where(lambda shape: not shape.instance_type)
        # An accelerator with no resource, such as one attached over the network, can sit on any instance type.
        self._on_any_type = self.typeless & self.where(lambda shape: not shape.accelerator.resources)
        # HyperPod's spellings count only for pods that name them, which halves the size of a fence.
        self._hyperpod = self.where(lambda shape: not shape.pool and shape.instance_type.startswith(HYPERPOD_PREFIX))
        self._without_mig = self.where(lambda shape: shape.model in _MODELS_WITHOUT_MIG)
        self._labels: dict[str, _Label] = {}
        self._by_capacity: dict[str, dict[int, Shapes]] = defaultdict(lambda: defaultdict(int))
        self._by_taint: dict[Taint, Shapes] = defaultdict(int)
        for position, shape in enumerate(shapes):
            self._add(shape, 1 << position)

    def _add(self, shape: Shape, bit: Shapes) -> None:
        for key, value in {**shape.optional_labels, **shape.labels}.items():
            label = self._labels.setdefault(key, _Label())
            label.present |= bit if key in shape.labels else 0
            if value is not None:
                label.known |= bit
                label.by_value[value] = label.by_value.get(value, 0) | bit
        for resource, capacity in shape.capacity.items():
            self._by_capacity[resource][capacity] |= bit
        for taint in shape.pool.taints if shape.pool else ():
            self._by_taint[taint] |= bit if taint.blocks else 0

    def _group(self, keys: Callable[[Shape], Iterable[str]]) -> dict[str, Shapes]:
        groups: dict[str, Shapes] = {}
        for position, shape in enumerate(self.shapes):
            for key in keys(shape):
                groups[key] = groups.get(key, 0) | 1 << position
        return groups

    def where(self, test: Callable[[Shape], object]) -> Shapes:
        return sum(1 << position for position, shape in enumerate(self.shapes) if test(shape))

    def members(self, shapes: Shapes) -> list[Shape]:
        return [shape for position, shape in enumerate(self.shapes) if shapes >> position & 1]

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
        shapes = self.declared
        for taint, tainted in self._by_taint.items():
            if shapes & tainted and not tolerations.tolerate(taint):
                shapes &= ~tainted
        for kind in self._accelerators.all:
            if any(map(tolerations.tolerate_some_value, kind.taint_keys)):
                shapes |= self.of_accelerator.get(kind.name, 0) & ~self.declared
        return shapes

    def selected(self, selection: Selection) -> tuple[Shapes, Shapes]:
        """The shapes that surely meet a selection, and those that possibly do."""
        if selection is ANYWHERE:
            return self.all, self.all & ~self._hyperpod
        surely = possibly = 0
        for term in selection.terms:
            term_surely, term_possibly = self.meeting(term)
            surely |= term_surely
            possibly |= term_possibly
        selector_surely, selector_possibly = self.meeting(selection.selector)
        return surely & selector_surely, possibly & selector_possibly & ~self.unnamed_hyperpod(selection)

    def unnamed_hyperpod(self, selection: Selection) -> Shapes:
        unnamed = self._hyperpod
        for term in (selection.selector, *selection.terms):
            for need in term:
                if need.key in TYPE_KEYS and need.operator == "In":
                    unnamed &= ~self._with_value(self._labels.get(need.key, _UNKNOWN_LABEL), need)
        return unnamed

    def meeting(self, term: Term) -> tuple[Shapes, Shapes]:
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
        return surely, possibly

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
            return unknown & (self.declared | self._on_any_type)  # the conventional pool has a shape for each of these
        return unknown
