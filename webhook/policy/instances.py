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

_EC2_TYPE = re.compile(r"(?:ml\.)?[a-z]+[0-9][a-z0-9-]*\.[a-z0-9-]+")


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
        family, _, size = self.name.partition(".")
        kind = "accelerator" if self.vendor == "aws" else "gpu"
        values = {
            "family": family,
            "category": re.split(r"[0-9]", family)[0],
            "generation": re.findall(r"[0-9]+", family)[0],
            "size": size,
            f"{kind}-name": self.model,
            f"{kind}-manufacturer": self.vendor,
            f"{kind}-count": str(self.devices or ""),
        }
        return {
            f"{domain}/instance-{name}": value
            for domain in PROVISIONER_DOMAINS
            for name, value in values.items()
            if value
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
