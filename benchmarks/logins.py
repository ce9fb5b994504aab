"""What a flood of bad tokens does to reviews, to a known reader and to the API server."""

import asyncio
import itertools
import ssl
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common import print_table
from devcluster.plane import Plane, control_plane
from devcluster.release import NAMESPACE, installed
from devcluster.server import Server, api_calls, outside_client

SECONDS, ROUNDS, CONNECTIONS = 10, 3, 200

_READER = {"kind": "ServiceAccount", "name": "reader", "namespace": NAMESPACE}
_CONTAINER = {"name": "main", "image": "train", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
_POD = {"kind": "Pod", "metadata": {"name": "train"}, "spec": {"containers": [_CONTAINER]}}
_REVIEW = {
    "apiVersion": "admission.k8s.io/v1",
    "kind": "AdmissionReview",
    "request": {"uid": "1", "operation": "CREATE", "namespace": "team", "object": _POD},
}


def _flood(host: str, port: int, connections: int) -> int:
    """Each connection sends a new token as soon as its last was refused. Returns how many were sent."""
    numbers, deadline = itertools.count(), time.monotonic() + SECONDS
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE

    async def send_tokens() -> None:
        reader, writer = await asyncio.open_connection(host, port, ssl=context, local_addr=("127.0.0.2", 0))
        while time.monotonic() < deadline:
            token = f"bad-{deadline}-{next(numbers)}"
            writer.write(f"GET /policy HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
            await reader.readuntil(b"}")  # the end of the refusal
        writer.close()

    async def send_on_all() -> None:
        await asyncio.gather(*(send_tokens() for _ in range(connections)))

    asyncio.run(send_on_all())
    return next(numbers)


def _login_calls(plane: Plane) -> int:
    return api_calls(plane.http, "tokenreviews") + api_calls(plane.http, "subjectaccessreviews")


def _round(plane: Plane, replica: Server, token: str, connections: int) -> tuple[list[float], Counter[str]]:
    """Return each review's milliseconds, and the round's counts."""
    latencies, counts, calls_before = [], Counter[str](), _login_calls(plane)
    cpu_before = replica.metric("process_cpu_seconds_total")
    with ProcessPoolExecutor(1) as processes, outside_client(replica.url, token) as reader:
        reader.get("/policy").raise_for_status()
        flood, deadline = processes.submit(_flood, replica.host, replica.port, connections), time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            started = time.perf_counter()
            replica.http.post("/mutate/enforce", json=_REVIEW).raise_for_status()
            latencies.append(1000 * (time.perf_counter() - started))
            counts["refused"] += not reader.get("/policy").is_success
            time.sleep(0.01)
        counts["tokens"] = flood.result()
    counts["calls"] = _login_calls(plane) - calls_before
    counts["cpu ms"] = round(1000 * (replica.metric("process_cpu_seconds_total") - cpu_before))
    return latencies, counts


def run(_folder: Path) -> None:
    latencies: dict[int, list[float]] = {0: [], CONNECTIONS: []}
    counts = {connections: Counter[str]() for connections in latencies}
    with control_plane() as plane, installed(plane, {"logins": {"readers": [_READER]}}) as release:
        plane.call("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "reader"}})
        token = plane.token_of(NAMESPACE, "reader")
        for connections in list(latencies) * ROUNDS:  # by turns, so that other load on the machine meets both
            measured, counted = _round(plane, release.replicas[0], token, connections)
            latencies[connections] += measured
            counts[connections].update(counted)

    rows = []
    for connections, counted in counts.items():
        percentiles = statistics.quantiles(latencies[connections], n=100)
        times = [f"{percentiles[49]:.1f} ms", f"{percentiles[98]:.1f} ms"]
        core = f"{counted['cpu ms'] / (1000 * ROUNDS * SECONDS):.0%}"
        rows.append([connections, counted["tokens"], counted["calls"], *times, core, counted["refused"]])
    header = ["connections", "bad tokens", "API calls", "review p50", "review p99", "of a core", "reader refused"]
    print_table(f"A flood of bad tokens, in {ROUNDS} rounds of {SECONDS} s", header, rows)
