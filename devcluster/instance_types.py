"""EC2 instance types for Karpenter's kwok provider, labelled as its AWS provider labels them."""

from collections.abc import Iterable

from webhook.capacity.instances import EFA, FACT_OF, NEURON_CORE, InstanceType, instance_table
from webhook.kube import Json

AWS = "karpenter.k8s.aws"
ZONES = [f"us-east-1{letter}" for letter in "abcdef"]
# The only capacity on offer. A NodePool must require it, or Karpenter replaces a node with a spot one and kwok panics.
ON_DEMAND: Json = {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}

# No two have the same price, so that Karpenter never has to toss a coin.
FEW_TYPES = (
    *("c5.large", "c5.2xlarge", "m5.large", "m5.xlarge", "m5.4xlarge", "r5.xlarge"),
    *("g4dn.xlarge", "g4dn.2xlarge", "g4dn.12xlarge", "g5.xlarge", "g5.2xlarge", "g5.12xlarge", "g5.48xlarge"),
    *("g6.xlarge", "g6.12xlarge", "g6.48xlarge", "p4d.24xlarge", "p5.48xlarge"),
    *("inf2.xlarge", "inf2.24xlarge", "inf2.48xlarge", "trn1.2xlarge", "trn1.32xlarge", "trn1n.32xlarge"),
)
_DEVICE_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "aws": "aws.amazon.com/neuron"}
_KWOK_RESERVES_MIB = 10  # and 100m of CPU, whatever the type
_LABELS = {key: fact for key, fact in FACT_OF.items() if key.startswith(AWS)}


def all_sized_types() -> list[str]:
    return [row.name for row in instance_table().values() if row.allocatable_mib]


def catalogue(names: Iterable[str] = FEW_TYPES, zones: Iterable[str] = ZONES) -> list[Json]:
    """What kwok reads from --instance-types-file-path."""
    return [_instance_type(instance_table()[name], list(zones)) for name in names]


def _instance_type(row: InstanceType, zones: list[str]) -> Json:
    facts = row.facts()
    # kwok takes labels only from offerings. A type must also say which it lacks, or it would meet any demand for them.
    needs = [
        _has(key, value) if (value := facts.get(fact)) else {"key": key, "operator": "DoesNotExist"}
        for key, fact in _LABELS.items()
    ]
    devices = {_DEVICE_RESOURCES.get(row.vendor): row.devices, NEURON_CORE: row.neuron_cores, EFA: row.efa_interfaces}
    return {
        "name": row.name,
        "architecture": row.arch,
        "operatingSystems": ["linux", "windows"] if row.arch == "amd64" and not row.vendor else ["linux"],
        "resources": {
            "cpu": str(row.cpus),
            "memory": f"{(row.allocatable_mib or 0) + _KWOK_RESERVES_MIB}Mi",
            "pods": str(row.allocatable_pods),
            "ephemeral-storage": "17Gi",
            **{resource: str(amount) for resource, amount in devices.items() if resource and amount},
        },
        "offerings": [
            {
                "Price": row.usd_per_hour or 1000,
                "Requirements": [*needs, ON_DEMAND, _has("topology.kubernetes.io/zone", zone)],
            }
            for zone in zones
        ],
    }


def _has(key: str, value: str) -> Json:
    return {"key": key, "operator": "In", "values": [value]}
