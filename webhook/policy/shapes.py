"""Shapes: the sorts of accelerator node that could exist, one for each instance type of each pool."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import INSTANCE_TYPE, Requirement
from webhook.policy.accelerators import EFA, NEURON_CORE, Accelerator, Accelerators
from webhook.policy.instances import HYPERPOD_PREFIX, find_instance
from webhook.policy.pools import Pool, Source, is_restricted

# One label is enough for a fence. What can be held against each, from the least:
_NONE = 0
_ANY_VALUE = 1  # a marker is fenced whatever its value
_INVENTED = 2  # NotIn makes Karpenter create a custom label on CPU nodes, with a random value
_RESTRICTED = 3  # Karpenter or Auto Mode may ignore the pod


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
