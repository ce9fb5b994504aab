"""The table of EC2 instance types that have accelerators. scripts/refresh_instance_types.py updates it."""

import csv
import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from webhook.kube.selectors import INSTANCE_TYPE, OLD_INSTANCE_TYPE

HYPERPOD_PREFIX = "ml."  # SageMaker HyperPod labels a g5.8xlarge as ml.g5.8xlarge
PROVISIONER_DOMAINS = ("karpenter.k8s.aws", "eks.amazonaws.com")

TYPE_KEYS = (INSTANCE_TYPE, OLD_INSTANCE_TYPE)
FAMILY_KEYS = tuple(f"{domain}/instance-family" for domain in PROVISIONER_DOMAINS)
CATEGORY_KEYS = tuple(f"{domain}/instance-category" for domain in PROVISIONER_DOMAINS)

_EC2_TYPE = re.compile(
    r"(?:ml\.)?(?P<family>(?P<category>[a-z]+)(?P<generation>[0-9]{1,2})[a-z0-9-]*)\.(?P<size>[a-z0-9-]+)"
)


class Instance(NamedTuple):
    """One row. None means that the figure is not known."""

    name: str
    vendor: str
    model: str
    devices: int | None
    neuron_cores: int | None
    efa_interfaces: int | None
    arch: str

    def provisioner_labels(self) -> dict[str, str]:
        """The labels that Karpenter or EKS Auto Mode gives this type, on the nodes that they launch."""
        return _labels_of_row(self)


@cache
def _labels_of_row(row: Instance) -> dict[str, str]:
    device = "accelerator" if row.vendor == "aws" else "gpu"
    facts = {
        f"{device}-name": row.model,
        f"{device}-manufacturer": row.vendor,
        f"{device}-count": str(row.devices or ""),
    }
    return labels_in_name(row.name) | _in_each_domain(facts)


def labels_in_name(instance_type: str) -> dict[str, str]:
    """The provisioners' labels that follow from the name of any EC2 type."""
    if not (match := _EC2_TYPE.fullmatch(instance_type)):
        return {}
    return _in_each_domain(match.groupdict())


def _in_each_domain(facts: dict[str, str]) -> dict[str, str]:
    return {
        f"{domain}/instance-{name}": value for domain in PROVISIONER_DOMAINS for name, value in facts.items() if value
    }


@cache
def instance_table() -> dict[str, Instance]:
    def figure(text: str) -> int | None:
        return int(text) if text else None

    lines = files(__package__).joinpath("instance-types.csv").read_text().splitlines()
    return {
        name: Instance(name, vendor, model, figure(devices), figure(cores), figure(efa), arch)
        for name, vendor, model, devices, cores, efa, arch in csv.reader(lines[1:])
    }


def find_instance(instance_type: str) -> Instance | None:
    return instance_table().get(instance_type.removeprefix(HYPERPOD_PREFIX))


def is_ec2_type(instance_type: str) -> bool:
    return _EC2_TYPE.fullmatch(instance_type) is not None
