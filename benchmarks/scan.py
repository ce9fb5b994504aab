"""`accelgate scan` on large dumps."""

import json
import resource
import subprocess
import time
from pathlib import Path

import orjson

from benchmarks.common import print_table
from benchmarks.workloads import pod_spec
from devcluster.server import ACCELGATE
from webhook.kube import Json

PODS_A_NODE = 30


def _has_gpus(node: int) -> bool:
    return node % 5 == 0


def synthetic_node(number: int) -> Json:
    gpus, name = _has_gpus(number), f"node-{number}"
    labels = {f"example.com/label-{each}": f"value-{each}" for each in range(30)}
    labels |= {
        "kubernetes.io/hostname": name,
        "node.kubernetes.io/instance-type": "g5.12xlarge" if gpus else "m5.4xlarge",
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] if gpus else []},
        "status": {
            "allocatable": {
                "cpu": "16",
                "memory": "64Gi",
                "vpc.amazonaws.com/pod-eni": "9",
                "nvidia.com/gpu": str(4 * gpus),
            },
            "images": [
                {"names": [f"example.com/image-{each}@sha256:{each:064}"], "sizeBytes": 10**8} for each in range(50)
            ],
        },
    }


def _pod(number: int) -> Json:
    """Half of the GPU nodes are idle, and all their pods are strays."""
    node, app = number // PODS_A_NODE, f"app-{number % 997}"
    gpus = int(node % 10 == 0 and number % PODS_A_NODE < 4)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-5d", "controller": True}
    conditions = [
        {"type": each, "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
        for each in ("Initialized", "Ready", "ContainersReady", "PodScheduled")
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{app}-5d-{number}",
            "namespace": f"team-{number % 997 % 50}",
            "labels": {"app": app, "pod-template-hash": "5d"},
            "ownerReferences": [owner],
        },
        "spec": pod_spec(gpus, containers=2, nodeName=f"node-{node}", tolerations=[{"operator": "Exists"}]),
        "status": {"phase": "Running", "conditions": conditions},
    }


def _budget(number: int) -> Json:
    metadata, spec = (
        {"name": f"app-{number}", "namespace": f"team-{number % 50}"},
        {"selector": {"matchLabels": {"app": f"app-{number}"}}},
    )
    return {
        "kind": "PodDisruptionBudget",
        "metadata": metadata,
        "spec": spec,
        "status": {"disruptionsAllowed": number % 2},
    }


def run(folder: Path) -> None:
    rows = []
    for nodes in (500, 5_000):
        dump = folder / "dump.json"
        items = [
            *map(synthetic_node, range(nodes)),
            *map(_pod, range(nodes * PODS_A_NODE)),
            *map(_budget, range(nodes // 10)),
        ]
        dump.write_bytes(orjson.dumps({"kind": "List", "items": items}, option=orjson.OPT_INDENT_2))
        del items
        started = time.monotonic()
        done = subprocess.run([*ACCELGATE, "scan", "--from", dump, "-o", "json"], stdout=subprocess.PIPE, check=False)
        seconds, findings = time.monotonic() - started, len(json.loads(done.stdout)["findings"])
        rows.append(
            [
                f"{nodes:,}",
                f"{nodes * PODS_A_NODE:,}",
                f"{dump.stat().st_size / 1e6:.0f} MB",
                f"{findings:,}",
                f"{seconds:.1f}",
            ]
        )
    print_table("Scan of a JSON dump", ["nodes", "pods", "size", "findings", "seconds"], rows)
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GiB")
