"""`accelgate scan` on large dumps."""

import itertools
import random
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


# A cluster with as many Pending workloads as nodes.

_SHAPES = (("g5.xlarge", 1, 4), ("g5.12xlarge", 4, 48), ("g6.48xlarge", 8, 192), ("m6i.4xlarge", 0, 16))
_ZONES, _TEAMS = 3, 4
_LONG_AGO, _NOW = "2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"


def full_node(number: int) -> Json:
    """Nodes are of four types, in three zones, and reserved for four teams. No two have quite the same memory."""
    instance_type, gpus, cpus = _SHAPES[number % len(_SHAPES)]
    team = f"team-{number // len(_SHAPES) % _TEAMS}"
    node = synthetic_node(number)
    node["metadata"]["creationTimestamp"] = _LONG_AGO
    node["metadata"]["labels"] |= {
        "node.kubernetes.io/instance-type": instance_type,
        "eks.amazonaws.com/nodegroup": f"{team}-{instance_type.replace('.', '-')}",
        "topology.kubernetes.io/zone": f"zone-{number % _ZONES}",
        "example.com/team": team,
    }
    taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}, {"key": team, "effect": "NoSchedule"}]
    node["spec"]["taints"] = taints if gpus else []
    memory_kib = cpus * 4 * 2**20 - 500_000 - number
    node["status"]["allocatable"] = {"cpu": str(cpus), "memory": f"{memory_kib}Ki", "nvidia.com/gpu": str(gpus)}
    node["status"]["conditions"] = [{"type": "Ready", "status": "True", "lastHeartbeatTime": _NOW}]
    return node


def _job_pod(name: str, spec: Json, status: Json) -> Json:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "controller": True}
    metadata = {"name": f"{name}-0", "namespace": "ml", "creationTimestamp": _LONG_AGO, "ownerReferences": [owner]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def filling_pod(number: int) -> Json:
    """Return a pod that takes all GPUs of the node with this number."""
    _, gpus, _ = _SHAPES[number % len(_SHAPES)]
    spec = pod_spec(gpus, nodeName=f"node-{number}", tolerations=[{"operator": "Exists"}])
    return _job_pod(f"running-{number}", spec, {"phase": "Running"})


def _pending_pod(number: int, spec: Json) -> Json:
    message = "0/2000 nodes are available: 2000 Insufficient nvidia.com/gpu."
    conditions = [{"type": "PodScheduled", "status": "False", "message": message}]
    return _job_pod(f"pending-{number}", spec, {"phase": "Pending", "conditions": conditions})


def like_pending_pod(number: int) -> Json:
    tolerations = [{"key": key, "operator": "Exists"} for key in ("nvidia.com/gpu", "team-0")]
    return _pending_pod(number, pod_spec(1, tolerations=tolerations))


def varied_pending_pod(number: int) -> Json:
    """Each has a size of its own. Some are too large, lack a toleration, or select what no node has."""
    chance = random.Random(number)
    team = f"team-{chance.randrange(_TEAMS)}"
    selectors: list[Json] = [
        {},
        {"example.com/team": team},
        {"topology.kubernetes.io/zone": f"zone-{chance.randrange(_ZONES + 1)}"},
        {"node.kubernetes.io/instance-type": chance.choice(_SHAPES)[0], "example.com/team": team},
        {"kubernetes.io/hostname": f"node-{number}"},
    ]
    tolerated = chance.choice([["nvidia.com/gpu", team], ["nvidia.com/gpu", team], ["nvidia.com/gpu"], [team]])
    tolerations = [{"key": key, "operator": "Exists"} for key in tolerated]
    spec = pod_spec(1, nodeSelector=chance.choice(selectors), tolerations=tolerations)
    amounts = {"cpu": f"{500 + number}m", "memory": f"{chance.choice([2, 8, 32, 256])}Gi"}
    amounts["nvidia.com/gpu"] = str(chance.choice([1, 1, 2, 4, 8, 16]))
    spec["containers"][0]["resources"] = {"requests": amounts, "limits": amounts}
    return _pending_pod(number, spec)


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
    run_running(folder)
    run_pending(folder)


def run_pending(folder: Path) -> None:
    dump = folder / "dump.json"
    rows = []
    for differ_in, pending_pod in (("name", like_pending_pod), ("size, selector, tolerations", varied_pending_pod)):
        for count in (200, 2_000):
            makers = (full_node, filling_pod, pending_pod)
            _write_dump(dump, itertools.chain.from_iterable(map(make, range(count)) for make in makers))
            findings, _, peak_mib, cpu_seconds = _measure(dump)
            rows.append([f"{count:,}", differ_in, findings, peak_mib, cpu_seconds])
    header = ["nodes and Pending workloads", "they differ in", "findings", "peak MiB", "CPU seconds"]
    print_table("Scan with many Pending workloads", header, rows)


def run_running(folder: Path) -> None:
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
