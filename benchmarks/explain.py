"""`accelgate explain` against a real API server with 500 nodes and their pods."""

import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.scan import PODS_A_NODE, synthetic_node, synthetic_pod
from devcluster.objects import create_namespace
from devcluster.plane import Plane, control_plane
from devcluster.server import ACCELGATE
from webhook.kube import Json

NODES, RUNS = 500, 5


def _create_pod(plane: Plane, number: int) -> None:
    pod = synthetic_pod(number)
    plane.call("POST", "/api/v1/namespaces/team/pods", {"metadata": {"name": f"p-{number}"}, "spec": pod["spec"]})


def _pod_lists(plane: Plane) -> float:
    """As the API server counts them."""
    lines = plane.http.get("/metrics").text.splitlines()
    wanted = ("apiserver_request_total{", 'resource="pods"', 'verb="LIST"')
    return sum(float(line.rpartition(" ")[2]) for line in lines if all(part in line for part in wanted))


def _timed(plane: Plane) -> float:
    command = [*ACCELGATE, "explain", "large", "-n", "team", "--kubeconfig", str(plane.kubeconfig), "-o", "json"]
    started = time.monotonic()
    printed = subprocess.run(command, capture_output=True, check=False).stdout
    seconds = time.monotonic() - started
    if "16 nvidia.com/gpu" not in json.loads(printed)["cause"]:
        raise RuntimeError(f"the wrong cause: {printed!r}")
    return seconds


def run(_folder: Path) -> None:
    large: Json = {"name": "main", "image": "app", "resources": {"limits": {"nvidia.com/gpu": "16"}}}
    with control_plane() as plane, ThreadPoolExecutor(4) as threads:
        create_namespace(plane, "team")
        list(threads.map(lambda number: plane.call("POST", "/api/v1/nodes", synthetic_node(number)), range(NODES)))
        list(threads.map(lambda number: _create_pod(plane, number), range(NODES * PODS_A_NODE)))
        plane.call(
            "POST", "/api/v1/namespaces/team/pods", {"metadata": {"name": "large"}, "spec": {"containers": [large]}}
        )
        before = _pod_lists(plane)
        seconds = [_timed(plane) for _ in range(RUNS)]
        times = [f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}"]
        row = [f"{NODES}", f"{NODES * PODS_A_NODE:,}", *times, f"{_pod_lists(plane) - before:.0f}"]
    print_table("Explain, live", ["nodes", "pods", "median seconds", "slowest", "lists of pods"], [row])
