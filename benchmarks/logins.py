"""What a flood of bad tokens does to reviews, to a known reader and to the API server."""

import asyncio
import itertools
import ssl
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import print_table
from devcluster.plane import Plane, control_plane
from devcluster.release import NAMESPACE, installed
from devcluster.server import Server, api_calls, outside_client

SECONDS, ROUNDS, CONNECTIONS = 10, 3, 200
OPENING_SECONDS = 3  # of each round, in which the flood makes its TLS handshakes; their reviews are shown apart

_READER = {"kind": "ServiceAccount", "name": "reader", "namespace": NAMESPACE}
_CONTAINER = {"name": "main", "image": "train", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
_POD = {"kind": "Pod", "metadata": {"name": "train"}, "spec": {"containers": [_CONTAINER]}}
_REVIEW = {
    "apiVersion": "admission.k8s.io/v1",
    "kind": "AdmissionReview",
    "request": {"uid": "1", "operation": "CREATE", "namespace": "team", "object": _POD},
}


class _Round(NamedTuple):
    opening_ms: list[float]  # of each review
    later_ms: list[float]
    counts: Counter[str]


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


def _round(plane: Plane, replica: Server, token: str, connections: int) -> _Round:
    opening_ms, later_ms, counts = list[float](), list[float](), Counter[str]()
    calls_before = _login_calls(plane)
    cpu_before = replica.metric("process_cpu_seconds_total")
    with ProcessPoolExecutor(1) as processes, outside_client(replica.url, token) as reader:
        reader.get("/policy").raise_for_status()
        flood, deadline = processes.submit(_flood, replica.host, replica.port, connections), time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            latencies = opening_ms if time.monotonic() < deadline - SECONDS + OPENING_SECONDS else later_ms
            started = time.perf_counter()
            replica.http.post("/mutate/enforce", json=_REVIEW).raise_for_status()
            latencies.append(1000 * (time.perf_counter() - started))
            counts["refused"] += not reader.get("/policy").is_success
            time.sleep(0.01)
        counts["tokens"] = flood.result()
    counts["calls"] = _login_calls(plane) - calls_before
    counts["cpu ms"] = round(1000 * (replica.metric("process_cpu_seconds_total") - cpu_before))
    return _Round(opening_ms, later_ms, counts)


def _median_and_p99(milliseconds: list[float]) -> str:
    percentiles = statistics.quantiles(milliseconds, n=100, method="inclusive")
    return f"{percentiles[49]:.1f} / {percentiles[98]:.1f} ms"


def _column(rounds: list[_Round]) -> dict[str, object]:
    counts = sum((one.counts for one in rounds), Counter[str]())
    return {
        "bad tokens": counts["tokens"],
        "token and access reviews": counts["calls"],
        "a known reader was refused": counts["refused"],
        "the replica's share of a core": f"{counts['cpu ms'] / (1000 * ROUNDS * SECONDS):.0%}",
        "review p50 / p99, as the flood connects": _median_and_p99([ms for one in rounds for ms in one.opening_ms]),
        "review p50 / p99, after that": _median_and_p99([ms for one in rounds for ms in one.later_ms]),
    }


def run(_folder: Path) -> None:
    quiet, flooded = [], []
    with control_plane() as plane, installed(plane, {"logins": {"readers": [_READER]}}) as release:
        plane.call("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "reader"}})
        token = plane.token_of(NAMESPACE, "reader")
        for _ in range(ROUNDS):  # by turns, so that other load on the machine meets both
            quiet.append(_round(plane, release.replicas[0], token, 0))
            flooded.append(_round(plane, release.replicas[0], token, CONNECTIONS))

    without, during = _column(quiet), _column(flooded)
    rows = [[what, without[what], during[what]] for what in without]
    header = ["what", "no flood", f"{CONNECTIONS} connections"]
    print_table(f"A flood of bad tokens, in {ROUNDS} rounds of {SECONDS} s", header, rows)
