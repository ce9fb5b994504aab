"""Start-up time, and memory as the chart runs it."""

import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.common import print_table, resident_mib
from benchmarks.large_cluster import add_bound_volumes, add_ready_nodes, add_waiting_pods
from benchmarks.load import hammer, write_body
from benchmarks.workloads import capture_reviews, policy
from devcluster import ROOT
from devcluster.objects import create_namespace
from devcluster.plane import control_plane
from devcluster.process import wait_for
from devcluster.release import installed
from devcluster.server import ACCELGATE, Server

NODES, VOLUMES, WAITING_PODS, REVIEWS = 5_000, 20_000, 2_000, 200_000


def _seconds_until_ready(folder: Path) -> float:
    started = time.monotonic()
    with Server(["serve"], folder / "start.log") as server:
        server.wait_until_ready()
        return time.monotonic() - started


def _seconds_to_check() -> float:
    example, started = ROOT / "examples" / "flyte", time.monotonic()
    subprocess.run(
        [*ACCELGATE, "check", example / "workloads.yaml", "--policy", example / "policy.yaml"],
        check=True,
        capture_output=True,
    )
    return time.monotonic() - started


def _wait_until_all_are_stuck(server: Server) -> None:
    wait_for(lambda: server.metric("accelgate_stuck_pods") == WAITING_PODS, "every waiting pod to be stuck", 300)


def run(folder: Path) -> None:
    rows = [
        ["ready, with no cluster", f"{statistics.median(_seconds_until_ready(folder) for _ in range(5)):.2f} s"],
        ["`check` of one file, with a policy", f"{statistics.median(_seconds_to_check() for _ in range(5)):.2f} s"],
    ]
    with control_plane() as plane:
        controllers = plane.start_controllers()
        body = write_body(capture_reviews(plane)["gpu"], folder / "body")
        for each in controllers:
            each.kill()
        namespace = create_namespace(plane, "team", "enforce")
        add_ready_nodes(plane, NODES)
        add_bound_volumes(plane, namespace, VOLUMES)
        with installed(plane, {"policy": policy(1), "rescue": {"after": "10s"}}) as release:
            server, served = release.replicas[0], 0
            rows.append([f"resident, with {NODES:,} nodes and {VOLUMES:,} volumes", f"{resident_mib(server):.1f} MiB"])
            release.wait_until_called(namespace)
            add_waiting_pods(plane, namespace, WAITING_PODS)
            _wait_until_all_are_stuck(server)
            rows.append([f"and {WAITING_PODS:,} stuck pods", f"{resident_mib(server):.1f} MiB"])
            for target in (REVIEWS // 10, REVIEWS + REVIEWS // 10):
                while served < target:
                    served += hammer(f"{server.url}/mutate/enforce", body, 2).requests
                rows.append([f"after {served:,} reviews", f"{resident_mib(server):.1f} MiB"])
            rows.append(["peak", f"{resident_mib(server, 'VmHWM'):.1f} MiB"])
            server = release.restart()
            _wait_until_all_are_stuck(server)
            rows.append(["peak of a replica that starts in that cluster", f"{resident_mib(server, 'VmHWM'):.1f} MiB"])
    print_table("Footprint", ["what", "figure"], rows)
