"""`accelgate scan` on large dumps."""

import itertools
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import orjson

from benchmarks.common import print_table
from benchmarks.workloads import pod_spec
from devcluster.server import ACCELGATE
from webhook.kube import Json

PODS_A_NODE = 30

_APPS, _BUDGETS = 997, 500  # in the largest cluster, the first 500 apps have a disruption budget

# Linux starts a child's peak memory at its parent's, so the scan gets a small parent that reports on it.
_METER = """
import os, subprocess, sys
used = os.wait4(subprocess.Popen(sys.argv[2:], stdout=open(sys.argv[1], "wb")).pid, 0)[2]
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def _has_gpus(node: int) -> bool:
    return node % 5 == 0


def synthetic_node(number: int) -> Json:
    gpus, name = _has_gpus(number), f"node-{number}"
    labels = {f"example.com/label-{each}": f"value-{each}" for each in range(30)}
    labels |= {
        "kubernetes.io/hostname": name,
        "node.kubernetes.io/instance-type": "g5.12xlarge" if gpus else "m6i.48xlarge",
        "eks.amazonaws.com/nodegroup": "gpu" if gpus else "cpu",
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] if gpus else []},
        "status": {
            "allocatable": {
                "cpu": "192",
                "memory": "768Gi",
                "vpc.amazonaws.com/pod-eni": "9",
                "nvidia.com/gpu": str(4 * gpus),
            },
            "images": [
                {"names": [f"example.com/image-{each}@sha256:{each:064}"], "sizeBytes": 10**8} for each in range(50)
            ],
        },
    }


def synthetic_pod(number: int) -> Json:
    """Half of the GPU nodes are idle, and all their pods are strays. A quarter use one GPU, and could be repacked."""
    node = number // PODS_A_NODE
    is_underused = node % 20 == 10
    app_number = _BUDGETS + number % (_APPS - _BUDGETS) if is_underused else number % _APPS
    app, gpus = f"app-{app_number}", int(node % 10 == 0 and number % PODS_A_NODE < (1 if is_underused else 4))
    tolerations = [{"key": "nvidia.com/gpu", "operator": "Exists"}] * gpus if is_underused else [{"operator": "Exists"}]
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
            "namespace": f"team-{app_number % 50}",
            "uid": f"{number:036}",
            "creationTimestamp": "2026-01-01T00:00:00Z",
            # One pod in five has a label of its own, as those of Jobs and StatefulSets do.
            "labels": {"app": app, "pod-template-hash": "5d"} | ({} if number % 5 else {"index": str(number)}),
            "ownerReferences": [owner],
        },
        "spec": pod_spec(gpus, containers=2, nodeName=f"node-{node}", tolerations=tolerations),
        "status": {"phase": "Running", "conditions": conditions},
    }


def synthetic_budget(number: int) -> Json:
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


def autoscaler_status(_number: int) -> Json:
    groups = [{"name": name, "health": {"cloudProviderTarget": 5_000, "minSize": 0}} for name in ("cpu", "gpu")]
    metadata = {"name": "cluster-autoscaler-status", "namespace": "kube-system"}
    return {
        "kind": "ConfigMap",
        "metadata": metadata,
        "data": {"status": orjson.dumps({"nodeGroups": groups}).decode()},
    }


def _write_dump(path: Path, items: Iterable[Json]) -> None:
    with path.open("wb") as file:
        for position, item in enumerate(items):
            file.write(b",\n" if position else b'{"kind": "List", "items": [\n')
            file.write(b"    " + orjson.dumps(item, option=orjson.OPT_INDENT_2).replace(b"\n", b"\n    "))
        file.write(b"]}")


def _measure(dump: Path) -> list[str]:
    """Scan the dump, and return the findings, the nodes saved, the peak MiB and the CPU seconds."""
    output = dump.with_name("report.json")
    scan = [*ACCELGATE, "scan", "--from", str(dump), "-o", "json"]
    used = subprocess.check_output([sys.executable, "-c", _METER, output, *scan])
    cpu_seconds, peak_mib = map(float, used.split())
    report = orjson.loads(output.read_bytes())
    saved = sum(len(saving["nodes"]) for saving in report["savings"])
    return [f"{len(report['findings']):,}", str(saved), f"{peak_mib:.0f}", f"{cpu_seconds:.1f}"]


def run(folder: Path) -> None:
    dump = folder / "dump.json"
    rows = []
    for nodes in (500, 5_000):
        pods = nodes * PODS_A_NODE
        # Pods first is the hard order: none can be dropped for being on a CPU node.
        kinds = (
            (synthetic_pod, pods),
            (synthetic_budget, nodes // 10),
            (synthetic_node, nodes),
            (autoscaler_status, 1),
        )
        _write_dump(dump, itertools.chain.from_iterable(map(make, range(count)) for make, count in kinds))
        rows.append([f"{nodes:,}", f"{pods:,}", f"{dump.stat().st_size / 1e6:.0f} MB", *_measure(dump)])
    header = ["nodes", "pods", "size", "findings", "nodes saved", "peak MiB", "CPU seconds"]
    print_table("Scan of a JSON dump", header, rows)
