"""A replica under 10,000 connections that do nothing, while a client keeps sending reviews."""

import contextlib
import resource
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.common import print_table, resident_mib
from benchmarks.workloads import SPECS
from certs.dev_certs import write_certificates
from devcluster.server import Server

CONNECTIONS = 10_000
_ANOTHER_POD, _THE_API_SERVER = "127.0.0.2", "127.0.0.1"  # where a flood comes from

_REQUEST = {"uid": "u", "operation": "CREATE", "namespace": "team", "dryRun": True, "object": {"spec": SPECS["gpu"]}}
_REVIEW = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": _REQUEST}
_TRUST_ANY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TRUST_ANY.check_hostname, _TRUST_ANY.verify_mode = False, ssl.CERT_NONE


def _silent(client: socket.socket) -> socket.socket:
    return client


def _half_a_handshake(client: socket.socket) -> socket.socket:
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        _TRUST_ANY.wrap_bio(ssl.MemoryBIO(), hello).do_handshake()
    client.sendall(hello.read())
    return client


def _after_a_request(client: socket.socket) -> socket.socket:
    secure = _TRUST_ANY.wrap_socket(client)
    secure.sendall(b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n")
    secure.recv(1024)
    return secure


_KINDS: dict[str, tuple[Callable[[socket.socket], socket.socket], str]] = {
    "send nothing": (_silent, _ANOTHER_POD),
    "stop in the handshake": (_half_a_handshake, _ANOTHER_POD),
    "stop after the handshake": (_TRUST_ANY.wrap_socket, _ANOTHER_POD),
    "stop after one request": (_after_a_request, _ANOTHER_POD),
    "stop in the handshake, from the reviews' own address": (_half_a_handshake, _THE_API_SERVER),
}


def _reviews(server: Server, stop: threading.Event) -> tuple[list[float], int]:
    """Return the seconds that each took, and how many failed. Every other one opens a new connection."""
    times: list[float] = []
    failed = 0
    with httpx.Client(verify=_TRUST_ANY, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)) as fresh:
        while not stop.wait(0.01):
            client, started = fresh if len(times) % 2 else server.http, time.perf_counter()
            try:
                client.post(f"{server.url}/mutate/enforce", json=_REVIEW).raise_for_status()
            except httpx.HTTPError:
                failed += 1
            times.append(time.perf_counter() - started)
    return times, failed


def run(folder: Path) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    write_certificates(folder)
    tls = [f"--tls-cert={folder}/tls.crt", f"--tls-key={folder}/tls.key"]
    rows = []
    for kind, (prepare, source) in _KINDS.items():
        stop = threading.Event()
        with Server(["serve", *tls], folder / "log") as server, ThreadPoolExecutor(1) as threads:
            server.wait_until_ready()
            reviews = threads.submit(_reviews, server, stop)
            with contextlib.ExitStack() as clients:
                clients.callback(stop.set)
                for _ in range(CONNECTIONS):
                    client = socket.create_connection((server.host, server.port), 30, (source, 0))
                    clients.enter_context(prepare(client))
                time.sleep(2)
                stop.set()
                times, failed = reviews.result()
            rows.append([kind, f"{resident_mib(server, 'VmHWM'):.0f}", len(times), failed, f"{1000 * max(times):.0f}"])
    header = [f"{CONNECTIONS:,} connections that", "peak MiB", "reviews", "failed", "slowest, ms"]
    print_table("Idle connections", header, rows)
