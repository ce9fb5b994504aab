"""EC2's instance types, with their labels, sizes and prices.

The table is instance-types.csv, which scripts/refresh_instance_types.py updates. A "fact" is what one of Karpenter's
labels says of a type, such as its family or its number of CPUs.

A review can't afford a loop over all the types. So a set of types is an int with one bit for each row, and each
question about a label or an amount is a look-up in an index that is built on first use.
"""

import csv
import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from webhook.kube.nodepools import AUTO_MODE, KARPENTER_AWS
from webhook.kube.selectors import ARCH, INSTANCE_TYPE, OLD_INSTANCE_TYPE, Requirement

HYPERPOD_PREFIX = "ml."  # SageMaker HyperPod labels a g5.8xlarge as ml.g5.8xlarge
PROVISIONER_DOMAINS = (KARPENTER_AWS, AUTO_MODE)

TYPE_KEYS = (INSTANCE_TYPE, OLD_INSTANCE_TYPE)
FAMILY_KEYS = tuple(f"{domain}/instance-family" for domain in PROVISIONER_DOMAINS)
CATEGORY_KEYS = tuple(f"{domain}/instance-category" for domain in PROVISIONER_DOMAINS)
HARDWARE_KEYS = frozenset(TYPE_KEYS + FAMILY_KEYS + CATEGORY_KEYS)

# EFA is a network add-on, not an accelerator: CPU instances have it too.
EFA = "vpc.amazonaws.com/efa"
NEURON_CORE = "aws.amazon.com/neuroncore"
_VENDOR_OF = {
    "nvidia.com/gpu": "nvidia",
    "amd.com/gpu": "amd",
    "habana.ai/gaudi": "habana",
    "aws.amazon.com/neuron": "aws",
    NEURON_CORE: "aws",
}
DEVICES = frozenset(_VENDOR_OF)
# What Karpenter knows a type to offer before it has launched one.
COUNTED = frozenset({"cpu", "memory", "pods", EFA, *DEVICES})

NAME_FACTS = ("family", "category", "generation", "size")
_MACHINE_FACTS = ("cpu", "memory", "cpu-manufacturer", "hypervisor", "local-nvme", "network-bandwidth", "gpu-memory")
DEVICE_FACTS = (
    "gpu-name",
    "gpu-manufacturer",
    "gpu-count",
    "accelerator-name",
    "accelerator-manufacturer",
    "accelerator-count",
)
# The label keys whose values the table has, and the fact that each one gives.
FACT_OF = {
    **dict.fromkeys(TYPE_KEYS, "type"),
    ARCH: "arch",
    **{
        f"{domain}/instance-{fact}": fact
        for domain in PROVISIONER_DOMAINS
        for fact in (*NAME_FACTS, *_MACHINE_FACTS, *DEVICE_FACTS)
    },
}

_MIB = 2**20
_MARGIN = 0.05  # by which a node's AMI and kubelet settings may change what it offers
_EC2_TYPE = re.compile(
    r"(?:ml\.)?(?P<family>(?P<category>[a-z]+)(?:-[0-9]+tb)?(?P<generation>[0-9]{1,2})[a-z0-9-]*)\.(?P<size>[a-z0-9-]+)"
)

# A set of instance types: bit i stands for row i of the table.
Types = int


class Match(NamedTuple):
    """Where something isn't known, a question about a set has two answers. Both are sets of bits."""

    surely: int
    possibly: int


class Range(NamedTuple):
    """An amount that is known only to lie between two figures."""

    least: float
    most: float


class InstanceType(NamedTuple):
    """One row of the table. None means that the figure is not known."""

    name: str
    arch: str
    usd_per_hour: float | None
    cpus: int
    memory_mib: int | None
    allocatable_millicpus: int | None
    allocatable_mib: int | None
    allocatable_pods: int | None
    cpu_manufacturer: str
    hypervisor: str
    local_nvme: int | None
    network_bandwidth: int | None
    vendor: str  # of its accelerator, if it has one
    model: str
    devices: int | None
    device_mib: int | None
    neuron_cores: int | None
    efa_interfaces: int | None

    def facts(self) -> dict[str, str | None]:
        """Return the values of the labels that Karpenter gives the type, named as in `FACT_OF`.

        A value of None isn't known. A fact that is left out is a label that the type's nodes lack.
        """
        facts = self._machine_facts() | self._device_facts() | facts_in_name(self.name)
        facts["arch"] = self.arch
        facts["cpu"] = str(self.cpus)
        return facts

    def _machine_facts(self) -> dict[str, str | None]:
        figures = {
            "memory": self.memory_mib,
            "cpu-manufacturer": self.cpu_manufacturer,
            "hypervisor": self.hypervisor,
            "local-nvme": self.local_nvme,
            "network-bandwidth": self.network_bandwidth,
        }
        if not self.memory_mib:  # the row has no details, so an empty cell doesn't mean that the label is absent
            return dict.fromkeys(figures)
        return {fact: str(figure) for fact, figure in figures.items() if figure}

    def _device_facts(self) -> dict[str, str | None]:
        if not self.vendor:
            return {}
        device = "accelerator" if self.vendor in ("aws", "qualcomm") else "gpu"
        facts = {
            f"{device}-name": self.model,
            f"{device}-manufacturer": self.vendor,
            f"{device}-count": None if self.devices is None else str(self.devices),
        }
        if device == "gpu":
            facts["gpu-memory"] = str(self.device_mib) if self.device_mib else None
        return facts

    def allocatable(self, resource: str) -> Range:
        """Return how much of a resource in `COUNTED` a new node offers to pods."""
        if resource == "cpu":
            usual_cpus = (self.allocatable_millicpus or 0) / 1000
            return _around(usual_cpus, below=self.cpus)
        if resource == "memory":
            usual_bytes, machine_bytes = self.capacity("memory")
            return _around(usual_bytes, below=machine_bytes)
        if resource == "pods":  # prefix delegation raises it
            return Range(self.allocatable_pods or 0, math.inf)
        if resource == EFA:
            return _exactly(self.efa_interfaces)
        if self.vendor != _VENDOR_OF[resource]:
            return Range(0, 0)
        if resource == NEURON_CORE:
            return _exactly(self.neuron_cores)
        # EC2 counts a fractional GPU (g6f) as none, while its node advertises one.
        return _exactly(self.devices or None)

    def capacity(self, resource: str) -> Range:
        """Return how much of a resource in `COUNTED` a new node takes of its NodePool's limits."""
        if resource == "cpu":
            return _exactly(self.cpus)
        if resource == "memory":
            return Range(least=(self.allocatable_mib or 0) * _MIB, most=(self.memory_mib or math.inf) * _MIB)
        return self.allocatable(resource)


def _around(usual: float, below: float) -> Range:
    """Return the range around a usual amount, where 0 isn't known. A node always offers less than its machine has."""
    most = usual * (1 + _MARGIN) if usual else math.inf
    return Range(least=usual * (1 - _MARGIN), most=min(most, below - 0.001))


def _exactly(figure: int | None) -> Range:
    """Return the range of one figure. One that isn't known may be anything."""
    return Range(0, math.inf) if figure is None else Range(figure, figure)


# The table.


@cache
def instance_table() -> dict[str, InstanceType]:
    """Return all the rows by name, in the order of their bits in `Types`."""
    lines = files(__package__).joinpath("instance-types.csv").read_text().splitlines()
    _header, *rows = csv.reader(line for line in lines if not line.startswith("#"))
    column_types = InstanceType.__annotations__.values()
    table = {}
    for cells in rows:
        row = InstanceType(*map(_parse_cell, cells, column_types))
        table[row.name] = row
    return table


def _parse_cell(text: str, column_type: object) -> Any:
    if column_type is str:
        return text
    if not text:
        return None
    return float(text) if column_type == float | None else int(text)


def find_instance(instance_type: str) -> InstanceType | None:
    """Return the row of a type, in EC2's spelling or in HyperPod's."""
    return instance_table().get(instance_type.removeprefix(HYPERPOD_PREFIX))


def facts_in_name(instance_type: str) -> dict[str, str]:
    """Return what follows from the name of any EC2 type, even one that the table lacks."""
    facts = {"type": instance_type}
    if match := _EC2_TYPE.fullmatch(instance_type):
        facts.update(match.groupdict())
    return facts


def is_ec2_type(instance_type: str) -> bool:
    """Return whether the name has the form of an EC2 type's."""
    return _EC2_TYPE.fullmatch(instance_type) is not None


# Sets of types.


def all_types() -> Types:
    return (1 << len(instance_table())) - 1


def names_of(types: Types) -> list[str]:
    bits = reversed(f"{types:b}")  # the lowest first
    return [name for name, bit in zip(instance_table(), bits, strict=False) if bit == "1"]


class _Ladder:
    """Finds the types that have at least some amount, by a binary search among the amounts that occur."""

    def __init__(self, types_by_amount: dict[float, Types]) -> None:
        self._amounts = sorted(types_by_amount)
        # At each amount's position, the types that have it or more. One last entry has no types.
        self._with_at_least = [0] * (len(self._amounts) + 1)
        for position, amount in reversed(list(enumerate(self._amounts))):
            self._with_at_least[position] = types_by_amount[amount] | self._with_at_least[position + 1]

    def at_least(self, amount: float) -> Types:
        return self._with_at_least[bisect_left(self._amounts, amount)]

    def more_than(self, amount: float) -> Types:
        return self._with_at_least[bisect_right(self._amounts, amount)]

    def less_than(self, amount: float) -> Types:
        return self._with_at_least[0] & ~self.at_least(amount)


# Types by their labels.


@cache
def _types_by_fact() -> dict[str, dict[str | None, Types]]:
    """Return, for each fact and value, the types that have it. The value None has those for which it isn't known."""
    index: dict[str, dict[str | None, Types]] = defaultdict(lambda: defaultdict(int))
    for position, row in enumerate(instance_table().values()):
        for fact, value in row.facts().items():
            index[fact][value] |= 1 << position
    return {fact: dict(by_value) for fact, by_value in index.items()}


def is_in_table(fact: str, value: str) -> bool:
    """Return whether some type in the table has this value."""
    return value in _types_by_fact()[fact]


def count_values(fact: str, types: Types) -> int:
    """Return how many known values of a fact there are among these types."""
    count = 0
    for value, with_value in _types_by_fact()[fact].items():
        if value is not None and with_value & types:
            count += 1
    return count


def types_meeting(requirement: Requirement) -> Types:
    """Return the types that meet a requirement on a key in `FACT_OF`. A type stays in where its value isn't known."""
    fact = FACT_OF[requirement.key]
    by_value = _types_by_fact()[fact]
    unknown = by_value.get(None, 0)

    if requirement.operator in ("In", "NotIn"):
        named = 0
        for value in set(requirement.values):
            named |= by_value.get(value, 0)
        if requirement.operator == "In":
            return named | unknown
        return all_types() & ~named
    if requirement.operator == "Exists":
        return _types_with(fact)
    if requirement.operator == "DoesNotExist":
        return all_types() & ~_types_with(fact)

    bound = requirement.bound
    if bound is None:
        return unknown
    if requirement.operator == "Gt":
        return unknown | _fact_ladder(fact).more_than(bound)
    return unknown | _fact_ladder(fact).less_than(bound)


@cache
def _types_with(fact: str) -> Types:
    """Return the types that have the label, whatever its value."""
    types = 0
    for with_value in _types_by_fact()[fact].values():
        types |= with_value
    return types


@cache
def _fact_ladder(fact: str) -> _Ladder:
    """Return the ladder of a fact's values, as far as they are numbers."""
    by_value = _types_by_fact()[fact]
    return _Ladder({int(value): types for value, types in by_value.items() if value and value.isdigit()})


# Types by their sizes.

Measure = Callable[[InstanceType, str], Range]  # `InstanceType.allocatable` or `InstanceType.capacity`


def types_with_at_least(measure: Measure, resource: str, amount: float) -> Match:
    """Return the types that have this much of a resource in `COUNTED`."""
    by_least, by_most = _resource_ladders(measure, resource)
    return Match(surely=by_least.at_least(amount), possibly=by_most.at_least(amount))


@cache
def _resource_ladders(measure: Measure, resource: str) -> tuple[_Ladder, _Ladder]:
    """Return a ladder of the least that each type has, and one of the most."""
    by_least: dict[float, Types] = defaultdict(int)
    by_most: dict[float, Types] = defaultdict(int)
    for position, row in enumerate(instance_table().values()):
        amount = measure(row, resource)
        by_least[amount.least] |= 1 << position
        by_most[amount.most] |= 1 << position
    return _Ladder(by_least), _Ladder(by_most)
