"""Updates the instance table from EC2's own description, and from a file of prices.

aws ec2 describe-instance-types --output json > types.json
python scripts/refresh_instance_types.py types.json --prices prices.csv && make chart-data

Rows and prices that the input lacks are kept, since no region has every type.
"""

import argparse
import csv
import math
import sys
from pathlib import Path

from webhook.capacity.offerings import CapacityType, Offering
from webhook.capacity.price_file import read_price_file
from webhook.capacity.prices import LIST_REGION
from webhook.documents.reader import read_bytes, read_documents
from webhook.errors import InputError
from webhook.kube import Json, dig

TABLE = Path(__file__).parent.parent / "webhook" / "capacity" / "instance-types.csv"

# Karpenter's estimate of an AL2023 node with the default settings.
_LOST_TO_THE_HYPERVISOR = 0.075
_GRAVITON_MIB = 64
_EVICTION_MIB = 100
_RESERVED_MILLICPUS = ((0, 1, 60), (1, 2, 10), (2, 4, 5), (4, math.inf, 2.5))  # for each core in this range


def allocatable(cpus: int, mib: int, pods: int, arch: str) -> tuple[int, int]:
    """Millicpus and MiB."""
    reserved = sum(int(max(0, min(cpus, last) - first) * share) for first, last, share in _RESERVED_MILLICPUS)
    mib -= _GRAVITON_MIB if arch == "arm64" else 0
    return cpus * 1000 - reserved, mib - math.ceil(mib * _LOST_TO_THE_HYPERVISOR) - (11 * pods + 255) - _EVICTION_MIB


def row_of(described: Json) -> dict[str, object]:
    arch = "arm64" if "arm64" in described["ProcessorInfo"]["SupportedArchitectures"] else "amd64"
    cpus, mib, network = (
        described["VCpuInfo"]["DefaultVCpus"],
        described["MemoryInfo"]["SizeInMiB"],
        described["NetworkInfo"],
    )
    card = network["NetworkCards"][network.get("DefaultNetworkCardIndex", 0)]
    pods = card["MaximumNetworkInterfaces"] * (network["Ipv4AddressesPerInterface"] - 1) + 2
    millicpus, allocatable_mib = allocatable(cpus, mib, pods, arch)
    has_nvme = dig(described, "InstanceStorageInfo", "NvmeSupport") not in (None, "unsupported")
    gbps = sum(each.get("BaselineBandwidthInGbps", 0) for each in network["NetworkCards"])
    return {
        "instance_type": described["InstanceType"],
        "arch": arch,
        "cpus": cpus,
        "memory_mib": mib,
        "allocatable_millicpus": millicpus,
        "allocatable_mib": allocatable_mib,
        "allocatable_pods": pods,
        "cpu_manufacturer": described["ProcessorInfo"].get("Manufacturer", "").lower(),
        "hypervisor": described.get("Hypervisor", ""),
        "local_nvme": described["InstanceStorageInfo"]["TotalSizeInGB"] if has_nvme else "",
        "network_bandwidth": round(gbps * 1000) or "",
    } | _devices_of(described)


def _devices_of(described: Json) -> dict[str, object]:
    neuron, gpus = dig(described, "NeuronInfo", "NeuronDevices"), dig(described, "GpuInfo", "Gpus")
    if not (devices := neuron or gpus or dig(described, "InferenceAcceleratorInfo", "Accelerators")):
        return {}
    return {
        "vendor": "aws" if neuron else devices[0]["Manufacturer"].lower(),
        "model": devices[0]["Name"].lower().replace(" ", "-"),  # as in Karpenter's labels
        "devices": sum(device["Count"] for device in devices),
        "device_mib": dig(devices[0], "MemoryInfo", "SizeInMiB") if gpus and not neuron else "",
        "neuron_cores": sum(device["Count"] * device["CoreInfo"]["Count"] for device in neuron or ()),
        "efa_interfaces": dig(described, "NetworkInfo", "EfaInfo", "MaximumEfaInterfaces") or 0,
    }


def _described(source: str) -> list[dict[str, object]]:
    try:
        types = [
            it for document in read_documents(read_bytes(source), source) for it in document.value["InstanceTypes"]
        ]
        rows = [row_of(it) for it in types if not it["InstanceType"].startswith("mac")]  # no node runs on a Mac
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{source}: not the output of `aws ec2 describe-instance-types`: {error}") from None
    if not rows:
        raise InputError(f"{source}: no instance type; is the export complete?")
    return rows


def refresh(source: str, table: Path, prices: str | None = None) -> int:
    lines = table.read_text().splitlines(keepends=True)
    credit = [line for line in lines if line.startswith("#")]
    reader = csv.DictReader(lines[len(credit) :])
    rows: dict[str, dict[str, object]] = {row["instance_type"]: dict(row) for row in reader}
    for row in (fresh := _described(source)):
        rows.setdefault(str(row["instance_type"]), {}).update(row)
    if prices:
        price_file = read_price_file(prices)
        for name, row in rows.items():
            if priced := price_file.row_for(Offering(name, CapacityType.ON_DEMAND, LIST_REGION)):
                row["usd_per_hour"] = priced.hourly
    with table.open("w", newline="") as file:
        file.writelines(credit)
        writer = csv.DictWriter(file, reader.fieldnames or (), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in sorted(rows))
    return len(fresh)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="the command's output, or - for standard input")
    parser.add_argument("--prices", help="a CSV file with the columns instance_type and usd_per_hour")
    parser.add_argument("--table", type=Path, default=TABLE)
    arguments = parser.parse_args()
    try:
        print(f"refreshed {refresh(arguments.source, arguments.table, arguments.prices)} rows of {arguments.table}")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    if arguments.prices:
        print("now change the prices' date at the top of the table, and in webhook/capacity/prices.py")
