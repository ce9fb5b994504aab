"""Updates the instance table from EC2's own description.

aws ec2 describe-instance-types --output json > types.json
python scripts/refresh_instance_types.py types.json && make chart-data

Rows that the input lacks are kept, since no region has every type.
"""

import argparse
import csv
import sys
from pathlib import Path

from webhook.documents.reader import read_bytes, read_documents
from webhook.errors import InputError
from webhook.kube import Json, dig

TABLE = Path(__file__).parent.parent / "webhook" / "capacity" / "instance-types.csv"


def row_of(described: Json) -> dict[str, object] | None:
    neuron = dig(described, "NeuronInfo", "NeuronDevices")
    devices = neuron or dig(described, "GpuInfo", "Gpus") or dig(described, "InferenceAcceleratorInfo", "Accelerators")
    if not devices:
        return None
    return {
        "instance_type": described["InstanceType"],
        "vendor": "aws" if neuron else devices[0]["Manufacturer"].lower(),
        "model": devices[0]["Name"].lower().replace(" ", "-"),  # as in Karpenter's labels
        "devices": sum(device["Count"] for device in devices),
        "neuron_cores": sum(device["Count"] * device["CoreInfo"]["Count"] for device in neuron or ()),
        "efa_interfaces": dig(described, "NetworkInfo", "EfaInfo", "MaximumEfaInterfaces") or 0,
        "arch": "arm64" if "arm64" in described["ProcessorInfo"]["SupportedArchitectures"] else "amd64",
    }


def refresh(source: str, table: Path) -> int:
    try:
        described = [
            it for document in read_documents(read_bytes(source), source) for it in document.value["InstanceTypes"]
        ]
        fresh = [row for row in map(row_of, described) if row]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{source}: not the output of `aws ec2 describe-instance-types`: {error}") from None
    if not fresh:
        raise InputError(f"{source}: no instance type with an accelerator; is the export complete?")
    reader = csv.DictReader(table.read_text().splitlines())
    rows = {str(row["instance_type"]): row for row in [*reader, *fresh]}
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, reader.fieldnames or (), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in sorted(rows))
    return len(fresh)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="the command's output, or - for standard input")
    parser.add_argument("--table", type=Path, default=TABLE)
    arguments = parser.parse_args()
    try:
        print(f"refreshed {refresh(arguments.source, arguments.table)} rows of {arguments.table}")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
