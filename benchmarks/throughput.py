"""accelgate as shipped, OPA and an empty route, taking turns on one core over TLS."""

import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

import httpx

from benchmarks.common import print_table, resident_mib
from benchmarks.load import Run, bench_tools, hammer, on_core, write_body
from benchmarks.workloads import NODEPOOLS, capture_reviews, nodepools_over_every_type, policy
from certs.dev_certs import write_certificates
from devcluster.objects import add_nodepool_kind
from devcluster.plane import Plane, control_plane
from devcluster.process import Process, free_port, wait_for
from devcluster.server import ACCELGATE, Server

ROUNDS, SECONDS = 7, 2
_POLICIES = {"accelgate": policy(1), "100 pools": policy(100), "100 pools, 100 taints": policy(100, own_taints=True)}
_DISCOVERED = "100 NodePools"
_ONLY_FOR = {"100 pools": ["gpu"], "100 pools, 100 taints": ["gpu"], _DISCOVERED: ["gpu", "fenced"]}


def _start(folder: Path, plane: Plane, stack: contextlib.ExitStack) -> dict[str, tuple[Process, str]]:
    write_certificates(folder)
    tls = [f"--tls-cert={folder}/tls.crt", f"--tls-key={folder}/tls.key"]
    for name, settings in _POLICIES.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    add_nodepool_kind(plane)
    for nodepool in nodepools_over_every_type(100):
        plane.call("POST", NODEPOOLS, nodepool)
    flags = {name: f"--policy={folder}/{name}.json" for name in _POLICIES}
    servers: dict[str, tuple[Process, str]] = {}
    for name, flag in (flags | {_DISCOVERED: f"--kubeconfig={plane.kubeconfig}"}).items():
        server = Server(["serve", flag, *tls], folder / f"{name}.log", program=[*on_core(0), *ACCELGATE])
        servers[name] = stack.enter_context(server), f"{server.url}/mutate/enforce"
        server.wait_until_ready()
    server = Server(tls, folder / "empty.log", program=[*on_core(0), sys.executable, "-m", "benchmarks.empty_route"])
    servers["empty route"] = stack.enter_context(server), server.url
    address = f"127.0.0.1:{free_port()}"
    opa = [
        *on_core(0),
        bench_tools() / "opa",
        "run",
        "--server",
        f"--addr={address}",
        "--skip-version-check",
        "--log-level=error",
    ]
    opa += [
        f"--tls-cert-file={folder}/tls.crt",
        f"--tls-private-key-file={folder}/tls.key",
        Path(__file__).with_name("minimal.rego"),
    ]
    servers["OPA"] = stack.enter_context(Process(opa, folder / "opa.log")), f"https://{address}/"
    return servers


def _wait_until_it_patches(name: str, process: Process, url: str, body: Path) -> None:
    def patches() -> bool:
        with contextlib.suppress(httpx.TransportError):
            answer = httpx.post(
                url,
                content=body.read_bytes(),
                headers={"content-type": "application/json"},
                verify=False,
                trust_env=False,
            )
            return name == "empty route" or "patch" in answer.json()["response"]
        return not process.check_alive()

    wait_for(patches, name)


def _wait_until_idle(process: Process) -> None:
    """A server that is still working off its queue would slow the next one on the same core."""

    def cpu_time() -> list[str]:
        return Path(f"/proc/{process.popen.pid}/stat").read_text().split()[13:15]

    while True:
        before = cpu_time()
        time.sleep(0.1)
        if cpu_time() == before:
            return


def run(folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        with control_plane() as plane:  # it is gone before the clock starts, and the NodePools stay known
            plane.start_controllers()
            bodies = {name: write_body(review, folder / name) for name, review in capture_reviews(plane).items()}
            servers = _start(folder, plane, stack)
        for name, (process, url) in servers.items():
            _wait_until_it_patches(name, process, url, bodies["gpu"])
            hammer(url, bodies["gpu"], 1)
        turns = [(review, name) for review in bodies for name in servers if review in _ONLY_FOR.get(name, bodies)]
        runs: dict[tuple[str, str], list[Run]] = {turn: [] for turn in turns}
        for review, body in bodies.items():
            for name in [name for each, name in turns if each == review] * ROUNDS:
                runs[review, name].append(hammer(servers[name][1], body, SECONDS))
                _wait_until_idle(servers[name][0])
        memory = {name: resident_mib(process) for name, (process, _) in servers.items()}

    medians = {turn: Run(*map(statistics.median, zip(*each, strict=True))) for turn, each in runs.items()}
    rows = []
    for (review, name), own in medians.items():
        opa = medians[review, "OPA"]
        figures = [f"{own.per_second:,.0f} ({own.per_second / opa.per_second:.2f})"]
        figures += [
            f"{mine:.1f} ({mine / theirs:.2f})" for mine, theirs in ((own.p50_ms, opa.p50_ms), (own.p99_ms, opa.p99_ms))
        ]
        rows.append([f"{review}, {bodies[review].stat().st_size / 1000:.0f} KB", name, *figures])
    print_table("Throughput, with the ratio to OPA", ["review", "server", "reviews/s", "p50 ms", "p99 ms"], rows)
    print("\nResident MiB:", ", ".join(f"{name} {mib:.0f} ({mib / memory['OPA']:.2f})" for name, mib in memory.items()))
    one = medians["gpu", "accelgate"].per_second
    for name in _ONLY_FOR:
        print(f"{name}: {medians['gpu', name].per_second / one:.0%} of the throughput with one pool")
    print(f"A review ten times the size costs {one / medians['gpu-x10', 'accelgate'].per_second:.1f} times as much")
