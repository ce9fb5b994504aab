"""EC2 instance types for Karpenter's kwok provider, labelled as its AWS provider labels them."""

import csv
import re

from devcluster import ROOT
from webhook.kube import Json

AWS = "karpenter.k8s.aws"
ZONES = [f"us-east-1{letter}" for letter in "abcdef"]
# The only capacity on offer. A NodePool must require it, or Karpenter replaces a node with a spot one and kwok panics.
ON_DEMAND: Json = {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}

# vCPUs, GiB and on-demand dollars an hour. No two prices are equal, so that Karpenter never has to toss a coin.
_TYPES = {
    "c5.large": (2, 4, 0.085),
    "c5.2xlarge": (8, 16, 0.34),
    "m5.large": (2, 8, 0.096),
    "m5.xlarge": (4, 16, 0.192),
    "m5.4xlarge": (16, 64, 0.768),
    "r5.xlarge": (4, 32, 0.252),
    "g4dn.xlarge": (4, 16, 0.526),
    "g4dn.2xlarge": (8, 32, 0.752),
    "g4dn.12xlarge": (48, 192, 3.912),
    "g5.xlarge": (4, 16, 1.006),
    "g5.2xlarge": (8, 32, 1.212),
    "g5.12xlarge": (48, 192, 5.672),
    "g5.48xlarge": (192, 768, 16.288),
    "g6.xlarge": (4, 16, 0.8048),
    "g6.12xlarge": (48, 192, 4.6016),
    "g6.48xlarge": (192, 768, 13.3504),
    "p4d.24xlarge": (96, 1152, 21.9576),
    "p5.48xlarge": (192, 2048, 55.04),
    "inf2.xlarge": (4, 16, 0.7582),
    "inf2.24xlarge": (96, 384, 6.49063),
    "inf2.48xlarge": (192, 768, 12.9813),
    "trn1.2xlarge": (8, 32, 1.34375),
    "trn1.32xlarge": (128, 512, 21.5),
    "trn1n.32xlarge": (128, 512, 24.78),
}
_GPU_MIB = {"t4": 16384, "a10g": 22888, "l4": 22888, "a100": 40960, "h100": 81920}
_DEVICE_FACTS = (
    *(f"gpu-{fact}" for fact in ("name", "manufacturer", "count", "memory")),
    *(f"accelerator-{fact}" for fact in ("name", "manufacturer", "count")),
)


def catalogue() -> list[Json]:
    """What kwok reads from --instance-types-file-path."""
    with (ROOT / "webhook/capacity/instance-types.csv").open() as file:
        devices = {row["instance_type"]: row for row in csv.DictReader(file)}
    return [_instance_type(name, devices.get(name)) for name in _TYPES]


def _instance_type(name: str, devices: dict[str, str] | None) -> Json:
    cpus, gib, price = _TYPES[name]
    facts = _facts(name) | {"cpu": str(cpus), "memory": str(gib * 1024)} | (_device_facts(devices) if devices else {})
    # kwok takes labels only from offerings. A type must also say which it lacks, or it would meet any demand for them.
    needs = [_has(f"{AWS}/instance-{fact}", value) for fact, value in facts.items()]
    needs += [{"key": f"{AWS}/instance-{it}", "operator": "DoesNotExist"} for it in _DEVICE_FACTS if it not in facts]
    needs.append(ON_DEMAND)
    return {
        "name": name,
        "architecture": "amd64",
        "operatingSystems": ["linux"],
        "resources": {"cpu": str(cpus), "memory": f"{gib}Gi"} | (_device_resources(devices) if devices else {}),
        "offerings": [
            {"Price": price, "Requirements": [*needs, _has("topology.kubernetes.io/zone", zone)]} for zone in ZONES
        ],
    }


def _has(key: str, value: str) -> Json:
    return {"key": key, "operator": "In", "values": [value]}


def _facts(name: str) -> dict[str, str]:
    family, _, size = name.partition(".")
    category, generation = re.split(r"(\d+)", family)[:2]
    return {"family": family, "category": category, "generation": generation, "size": size}


def _device_facts(row: dict[str, str]) -> dict[str, str]:
    facts = {"name": row["model"], "manufacturer": row["vendor"], "count": row["devices"]}
    if row["vendor"] == "aws":
        return {f"accelerator-{fact}": value for fact, value in facts.items()}
    return {f"gpu-{fact}": value for fact, value in facts.items()} | {"gpu-memory": str(_GPU_MIB[row["model"]])}


def _device_resources(row: dict[str, str]) -> dict[str, str]:
    amounts = {
        "aws.amazon.com/neuron" if row["vendor"] == "aws" else "nvidia.com/gpu": row["devices"],
        "aws.amazon.com/neuroncore": row["neuron_cores"],
        "vpc.amazonaws.com/efa": row["efa_interfaces"],
    }
    return {resource: amount for resource, amount in amounts.items() if amount != "0"}
