"""How long reviews take while the costliest dry runs are sent without pause."""

import asyncio
import contextlib
import json
import multiprocessing
import ssl
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import print_table, resident_mib
from benchmarks.workloads import SPECS
from certs.dev_certs import write_certificates
from devcluster.server import Server
from webhook import limits
from webhook.kube import Json

SECONDS = 6
TARGET_MS = 250

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": SPECS["gpu"]}
_TINY = "{kind: Pod, spec: {containers: [{name: a}]}}"


def workflow(patch: str, steps: int = 100) -> str:
    """Its podSpecPatch is read again for each step. It has no `&` that a search for anchors could find."""
    templates: list[Json] = [{"container": {}}] * steps
    spec = {"podSpecPatch": patch, "templates": templates}
    raw = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": "w"}, "spec": spec}
    return json.dumps(raw, separators=(",", ":")).replace("&", "\\u0026")


def nested_aliases(levels: int) -> str:
    return "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, levels + 1))


def long_report() -> str:
    """1 MB that comes back as 20, with little work for the dry run and so the most for the server."""
    raw = json.loads(workflow("", steps=20))
    raw["spec"]["templateDefaults"] = {"container": {"args": ["x" * 1_000_000]}}
    return json.dumps(raw)


def _review() -> Json:
    request = {"uid": "u", "operation": "CREATE", "namespace": "a", "object": _POD}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}


class Load(NamedTuple):
    name: str
    connections: int
    body: Callable[[], str]
    query: str = ""


LOADS = [
    Load("none", 0, str),
    Load("a tiny pod", 1, lambda: _TINY),
    Load("tiny pods", 64, lambda: _TINY),
    Load("a flood of tiny pods", 800, lambda: _TINY),
    Load("60 KB queries", 64, lambda: _TINY, "a=1&" * 15_000),
    Load("Argo, 100 steps with nested aliases", 4, lambda: workflow(nested_aliases(5))),
    Load("Argo, 250 steps with no alias", 4, lambda: workflow(f"a: [{'1,' * 1_400}1]", 250)),
    Load("20 MB reports", 4, long_report),
    Load("2,000 pods", 16, lambda: json.dumps([_POD] * limits.DOCUMENTS)),
    Load("8 MiB of YAML", 16, lambda: "- 1\n" * (limits.BODY_BYTES // 4)),
]


def _request(path: str, body: str) -> bytes:
    return f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def _keep_sending(streams: Streams, request: bytes, statuses: Counter[int]) -> None:
    reader, writer = streams
    try:
        while True:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            statuses[int(head.split()[1])] += 1
            while writer.transport.get_write_buffer_size():  # a refusal may come before the upload has ended
                await asyncio.sleep(0.01)
    finally:
        writer.transport.abort()


def _flood(port: int, ca: Path, connections: int, request: bytes) -> Counter[int]:
    """Counts the answers by status, and lost connections under 0."""
    statuses: Counter[int] = Counter()
    connect = partial(asyncio.open_connection, "127.0.0.1", port, ssl=ssl.create_default_context(cafile=ca))

    async def client(streams: Streams) -> None:
        while True:
            with contextlib.suppress(OSError, EOFError):
                await _keep_sending(streams, request, statuses)
            statuses[0] += 1
            streams = await connect()

    async def clients() -> None:
        # One after another: a burst of handshakes costs the same for any route, and is not what this measures.
        opened = [await connect() for _ in range(connections)]
        tasks = [asyncio.create_task(client(streams)) for streams in opened]
        await asyncio.sleep(SECONDS)
        for task in tasks:
            task.cancel()

    asyncio.run(clients())
    return statuses


def _measure(folder: Path, load: Load, senders: ProcessPoolExecutor) -> list[object]:
    tls = [f"--tls-cert={folder}/tls.crt", f"--tls-key={folder}/tls.key"]
    review, request, times = json.dumps(_review()), _request(f"/mutate?{load.query}", load.body()), []
    with Server(["serve", *tls], folder / "dry-runs.log") as server:
        server.wait_until_ready()
        flood = senders.submit(_flood, server.port, folder / "ca.crt", load.connections, request)
        while not flood.done():
            started = time.perf_counter()
            server.http.post("/mutate/enforce", content=review).raise_for_status()
            times.append(1000 * (time.perf_counter() - started))
            time.sleep(0.005)
        peak = resident_mib(server, "VmHWM")
    answers = ", ".join(f"{count:,} x {status or 'reset'}" for status, count in sorted(flood.result().items()))
    figures = [f"{statistics.median(times):.1f}", f"{max(times):.0f}", f"{peak:.0f}"]
    return [load.name, load.connections, answers or "none", *figures]


def run(folder: Path) -> None:
    write_certificates(folder)
    # Dry runs are sent from another process, so that sending them doesn't hold up the clock.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as senders:
        print_table(
            f"Reviews over TLS beside {SECONDS} s of dry runs; the slowest should take under {TARGET_MS} ms",
            ["dry runs", "connections", "answers", "median review, ms", "slowest, ms", "server's peak, MiB"],
            (_measure(folder, load, senders) for load in LOADS),
        )
