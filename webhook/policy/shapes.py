"""Shapes: the sorts of accelerator node that could exist, one for each instance type of each pool."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from webhook.kube.selectors import INSTANCE_TYPE, Requirement
from webhook.policy.accelerators import EFA, NEURON_CORE, Accelerator, Accelerators
from webhook.policy.instances import HYPERPOD_PREFIX, find_instance
from webhook.policy.pools import Pool, is_restricted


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

    def fence(self, accelerators: Accelerators) -> list[Requirement]:
        """Each keeps a pod off this shape and off no CPU node."""
        off_type = Requirement(INSTANCE_TYPE, "NotIn", (self.instance_type,))
        if self.pool is None:
            return [Requirement(self.marker, "DoesNotExist") if self.marker else off_type]
        # A pool may sit on a type that CPU groups use too; then only its labels tell it apart.
        if self.instance_type and (not self.pool.labels or accelerators.of_instance_type(self.instance_type)):
            keys = [key for key in self.pool.labels if not is_restricted(key)]
            return [*_label_fence(self.pool, keys, accelerators), off_type]
        return _label_fence(self.pool, list(self.pool.labels), accelerators)


def _label_fence(pool: Pool, keys: list[str], accelerators: Accelerators) -> list[Requirement]:
    """One label is enough. A marker is best: NotIn makes Karpenter create the label on CPU nodes."""
    if not keys:
        return []
    key = min(keys, key=lambda key: (is_restricted(key), accelerators.of_label(key) is None))
    if accelerators.of_label(key):
        return [Requirement(key, "DoesNotExist")]
    return [Requirement(key, "NotIn", (pool.labels[key],))]  # CPU nodes may have the key with another value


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
