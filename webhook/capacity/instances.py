"""EC2's instance types, with their labels, sizes and prices. scripts/refresh_instance_types.py updates it."""

import csv
import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from itertools import accumulate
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
_VENDOR_OF = {"nvidia.com/gpu": "nvidia", "amd.com/gpu": "amd", "habana.ai/gaudi": "habana"}
_VENDOR_OF |= {"aws.amazon.com/neuron": "aws", NEURON_CORE: "aws"}
DEVICES = frozenset(_VENDOR_OF)
# What Karpenter knows a type to offer before it has launched one.
COUNTED = frozenset({"cpu", "memory", "pods", EFA, *DEVICES})

_MIB = 2**20
_MARGIN = 0.05  # by which a node's AMI and kubelet settings may change what it offers
_EC2_TYPE = re.compile(
    r"(?:ml\.)?(?P<family>(?P<category>[a-z]+)(?:-[0-9]+tb)?(?P<generation>[0-9]{1,2})[a-z0-9-]*)\.(?P<size>[a-z0-9-]+)"
)

# A set of instance types: bit i stands for row i of the table.
Types = int
# The amounts that occur, in rising order, and the types that have each or more.
Ladder = tuple[list[float], list[Types]]


class Match(NamedTuple):
    """Where something isn't known, a question about a set has two answers. Both are sets of bits."""

    surely: int
    possibly: int


class Range(NamedTuple):
    least: float
    most: float


class InstanceType(NamedTuple):
    """One row. None means that the figure is not known."""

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
        """The values of the labels that Karpenter gives it, named as in `FACT_OF`. It lacks the other labels."""
        machine = {
            "memory": self.memory_mib,
            "cpu-manufacturer": self.cpu_manufacturer,
            "hypervisor": self.hypervisor,
            "local-nvme": self.local_nvme,
            "network-bandwidth": self.network_bandwidth,
        }
        facts: dict[str, str | None] = dict.fromkeys(machine)
        if self.memory_mib:
            facts = {name: str(value) for name, value in machine.items() if value}
        if self.vendor:
            device = "accelerator" if self.vendor in ("aws", "qualcomm") else "gpu"
            facts |= {f"{device}-name": self.model, f"{device}-manufacturer": self.vendor}
            facts[f"{device}-count"] = None if self.devices is None else str(self.devices)
            if device == "gpu":
                facts["gpu-memory"] = str(self.device_mib) if self.device_mib else None
        return facts | facts_in_name(self.name) | {"arch": self.arch, "cpu": str(self.cpus)}

    def allocatable(self, resource: str) -> Range:
        """What a new node offers to pods. That is always less than the machine has."""
        if resource == "cpu":
            return _around((self.allocatable_millicpus or 0) / 1000, below=self.cpus)
        if resource == "memory":
            return _around((self.allocatable_mib or 0) * _MIB, below=(self.memory_mib or math.inf) * _MIB)
        if resource == "pods":  # prefix delegation raises it
            return Range(self.allocatable_pods or 0, math.inf)
        if resource == EFA:
            return _exactly(self.efa_interfaces)
        if self.vendor != _VENDOR_OF[resource]:
            return Range(0, 0)
        # EC2 counts a fractional GPU (g6f) as none, while its node advertises one.
        return _exactly(self.neuron_cores if resource == NEURON_CORE else self.devices or None)

    def capacity(self, resource: str) -> Range:
        """What a new node takes of its NodePool's limits."""
        if resource == "cpu":
            return _exactly(self.cpus)
        if resource == "memory":
            return Range((self.allocatable_mib or 0) * _MIB, (self.memory_mib or math.inf) * _MIB)
        return self.allocatable(resource)


def _around(usual: float, below: float) -> Range:
    return Range(usual * (1 - _MARGIN), min(usual * (1 + _MARGIN) or math.inf, below - 0.001))


def _exactly(figure: int | None) -> Range:
    return Range(0, math.inf) if figure is None else Range(figure, figure)


NAME_FACTS = ("family", "category", "generation", "size")
_MACHINE_FACTS = ("cpu", "memory", "cpu-manufacturer", "hypervisor", "local-nvme", "network-bandwidth", "gpu-memory")
DEVICE_FACTS = tuple(f"{it}-{fact}" for it in ("gpu", "accelerator") for fact in ("name", "manufacturer", "count"))
# The label keys whose values the table has.
FACT_OF = {
    **dict.fromkeys(TYPE_KEYS, "type"),
    ARCH: "arch",
    **{
        f"{domain}/instance-{fact}": fact
        for domain in PROVISIONER_DOMAINS
        for fact in (*NAME_FACTS, *_MACHINE_FACTS, *DEVICE_FACTS)
    },
}


def facts_in_name(instance_type: str) -> dict[str, str]:
    """What follows from the name of any EC2 type, even one that the table lacks."""
    match = _EC2_TYPE.fullmatch(instance_type)
    return {"type": instance_type, **(match.groupdict() if match else {})}


def is_ec2_type(instance_type: str) -> bool:
    return _EC2_TYPE.fullmatch(instance_type) is not None


@cache
def instance_table() -> dict[str, InstanceType]:
    def cell(text: str, kind: object) -> Any:
        return text if kind is str else None if not text else float(text) if kind == float | None else int(text)

    lines = files(__package__).joinpath("instance-types.csv").read_text().splitlines()
    _, *rows = csv.reader(line for line in lines if not line.startswith("#"))
    return {row[0]: InstanceType(*map(cell, row, InstanceType.__annotations__.values())) for row in rows}


def find_instance(instance_type: str) -> InstanceType | None:
    return instance_table().get(instance_type.removeprefix(HYPERPOD_PREFIX))


def all_types() -> Types:
    return (1 << len(instance_table())) - 1


def names_of(types: Types) -> list[str]:
    return [name for name, bit in zip(instance_table(), reversed(f"{types:b}"), strict=False) if bit == "1"]


@cache
def _types_by_fact() -> dict[str, dict[str | None, Types]]:
    """For each fact and value, the types that have it. The value None has those for which it isn't known."""
    index: dict[str, dict[str | None, Types]] = defaultdict(lambda: defaultdict(int))
    for position, row in enumerate(instance_table().values()):
        for fact, value in row.facts().items():
            index[fact][value] |= 1 << position
    return {fact: dict(by_value) for fact, by_value in index.items()}


def is_in_table(fact: str, value: str) -> bool:
    return value in _types_by_fact()[fact]


def count_values(fact: str, types: Types) -> int:
    """Return how many known values of a fact there are among these types."""
    return sum(value is not None and bool(having & types) for value, having in _types_by_fact()[fact].items())


def types_meeting(need: Requirement) -> Types:
    """For a key in `FACT_OF`. A type stays in where its value isn't known."""
    by_value = _types_by_fact()[FACT_OF[need.key]]
    unknown = by_value.get(None, 0)
    if need.operator in ("In", "NotIn"):
        named = sum(by_value.get(value, 0) for value in set(need.values))
        return named | unknown if need.operator == "In" else all_types() & ~named
    if need.operator == "DoesNotExist":
        return all_types() & ~_types_with(FACT_OF[need.key])
    if need.operator == "Exists":
        return _types_with(FACT_OF[need.key])
    if need.bound is None:
        return unknown
    numbers, with_at_least = _numeric_ladder(FACT_OF[need.key])
    if need.operator == "Gt":
        return unknown | with_at_least[bisect_right(numbers, need.bound)]
    return unknown | with_at_least[0] & ~with_at_least[bisect_left(numbers, need.bound)]


@cache
def _types_with(fact: str) -> Types:
    return sum(_types_by_fact()[fact].values())


@cache
def _numeric_ladder(fact: str) -> Ladder:
    by_value = _types_by_fact()[fact]
    return _ladder({int(value): types for value, types in by_value.items() if value and value.isdigit()})


Measure = Callable[[InstanceType, str], Range]


def types_with_at_least(measure: Measure, resource: str, amount: float) -> Match:
    """For a resource in `COUNTED`."""
    (least, sure), (most, possible) = _ladders(measure, resource)
    return Match(sure[bisect_left(least, amount)], possible[bisect_left(most, amount)])


@cache
def _ladders(measure: Measure, resource: str) -> list[Ladder]:
    """Return one for each end of the range."""
    ladders = []
    for amounts in zip(*(measure(row, resource) for row in instance_table().values()), strict=True):
        with_amount: dict[float, Types] = defaultdict(int)
        for position, amount in enumerate(amounts):
            with_amount[amount] |= 1 << position
        ladders.append(_ladder(with_amount))
    return ladders


def _ladder(with_amount: dict[float, Types]) -> Ladder:
    amounts = sorted(with_amount)
    from_the_top = accumulate((with_amount[amount] for amount in reversed(amounts)), initial=0)
    return amounts, list(from_the_top)[::-1]
