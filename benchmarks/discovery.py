"""A replica that follows 100 NodePools and 5,000 nodes that come and go, on a real API server."""

import itertools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import print_table, resident_mib
from benchmarks.scan import synthetic_node
from benchmarks.workloads import GPU_TAINT, NODEPOOLS, SPECS, nodepool
from devcluster.objects import add_nodepool_kind, create_namespace
from devcluster.plane import Plane, control_plane
from devcluster.process import wait_for
from devcluster.release import installed
from devcluster.server import Server
from webhook.kube import Json
from webhook.kube.nodepools import NODEPOOL_LABEL

POOLS, NODES, CHURN_SECONDS, CHANGES = 100, 5_000, 40, 5


def synthetic_pool_node(number: int) -> Json:
    """A fifth have GPUs. Nine in ten of those and of the others are in a NodePool, and the rest in managed groups."""
    node, group = synthetic_node(number), number // 5 % 100
    pool = f"gpu-{group % 90}" if number % 5 == 0 else f"cpu-{group % 10}"
    node["metadata"]["labels"] |= {NODEPOOL_LABEL if group < 90 else "eks.amazonaws.com/nodegroup": pool}
    return node


def _churn(plane: Plane, stop: threading.Event) -> int:
    for replaced in itertools.count():
        if stop.wait(0.02):
            break
        plane.call("POST", "/api/v1/nodes", synthetic_pool_node(NODES + replaced))
        plane.call("DELETE", f"/api/v1/nodes/node-{replaced}")
    return replaced


def _review_times(server: Server, stop: threading.Event) -> list[float]:
    request = {"uid": "u", "operation": "CREATE", "namespace": "team"}
    reviews = [
        json.dumps(
            {
                "apiVersion": "admission.k8s.io/v1",
                "kind": "AdmissionReview",
                "request": request | {"object": {"spec": SPECS[name]}},
            }
        )
        for name in ("gpu", "fenced")
    ]
    times = []
    for review in itertools.cycle(reviews):
        if stop.wait(0.005):
            break
        started = time.perf_counter()
        server.http.post("/mutate/enforce", content=review).raise_for_status()
        times.append(time.perf_counter() - started)
    return times


def _seconds_until(change: Callable[[], object], plane: Plane, fenced: bool) -> float:
    """Through the API server, so that the match conditions count too."""

    def is_fenced() -> bool:
        pod = {"metadata": {"name": "p"}, "spec": SPECS["plain"]}
        return "affinity" in plane.call("POST", "/api/v1/namespaces/team/pods", pod, dryRun="All")["spec"]

    started = time.monotonic()
    change()
    wait_for(lambda: is_fenced() == fenced, "the change to be in force")
    return time.monotonic() - started


def _add_and_taint(plane: Plane, name: str) -> list[float]:
    tainted = {"spec": {"template": {"spec": {"taints": [GPU_TAINT]}}}}
    return [
        _seconds_until(lambda: plane.call("POST", NODEPOOLS, nodepool(name, ["g"], [])), plane, fenced=True),
        _seconds_until(lambda: plane.call("PATCH", f"{NODEPOOLS}/{name}", tainted), plane, fenced=False),
    ]


def run(_folder: Path) -> None:
    with control_plane() as plane:
        add_nodepool_kind(plane)
        for number in range(POOLS):
            gpu = nodepool(f"gpu-{number}", ["g", "p"], [GPU_TAINT])  # 70 instance types each
            plane.call("POST", NODEPOOLS, gpu if number < 90 else nodepool(f"cpu-{number - 90}", ["c", "m"], []))
        for number in range(NODES):
            plane.call("POST", "/api/v1/nodes", synthetic_pool_node(number))
        with installed(plane, {}) as release, ThreadPoolExecutor(2) as threads:
            release.wait_until_called(create_namespace(plane, "team", "enforce"))
            server, stop = release.replicas[0], threading.Event()
            at_start = len(server.events("pools-changed"))
            churn, reviews = threads.submit(_churn, plane, stop), threads.submit(_review_times, server, stop)
            try:
                time.sleep(CHURN_SECONDS)
                by_churn = len(server.events("pools-changed")) - at_start
                delays = []
                for number in range(CHANGES):
                    delays += _add_and_taint(plane, f"new-{number}")
                    release.wait_until_in_force(settled=True)  # so that the next one needs new conditions too
            finally:
                stop.set()
            times = sorted(reviews.result())
            rows: list[list[object]] = [
                ["nodes replaced", f"{churn.result():,}"],
                [f"policy rebuilds in {CHURN_SECONDS} s of that alone", by_churn],
                [
                    f"policy rebuilds for {len(delays)} changes of NodePools",
                    len(server.events("pools-changed")) - at_start - by_churn,
                ],
                ["longest wait for such a change to be in force", f"{max(delays):.1f} s"],
                [
                    f"slowest of {len(times):,} reviews; p99",
                    f"{times[-1] * 1000:.0f} ms; {times[len(times) * 99 // 100] * 1000:.0f} ms",
                ],
                ["peak resident memory", f"{resident_mib(server, 'VmHWM'):.0f} MiB"],
            ]
    print_table(f"Following {POOLS} NodePools and {NODES:,} nodes", ["what", "figure"], rows)
