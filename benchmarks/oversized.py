"""Inputs past each limit, and some extreme ones within them. The tests check the answers; this times them."""

import contextlib
import json
import resource
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import print_table, resident_mib
from devcluster.server import Server
from webhook import limits
from webhook.kube import Json
from webhook.kube.selectors import REQUIRED

_MEMORY_CAP = 512 * limits.MIB  # the chart's limit


class Case(NamedTuple):
    name: str
    path: str
    body: Callable[[], str]
    status: int
    words: str


def _review(gpus: str = "1", **spec: object) -> str:
    pod = {"spec": {"containers": [{"name": "a", "resources": {"limits": {"nvidia.com/gpu": gpus}}}], **spec}}
    request = {"uid": "u", "operation": "CREATE", "namespace": "a", "object": pod}
    return json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})


def _terms(count: int, key: str = "zone", values: int = 1) -> Json:
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": [f"m{n}" for n in range(values)]}]}
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term] * count}}}


def _alias_bomb(leaf: str) -> str:
    return f"a0: &a0 {leaf}\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))


_ADMIT, _DRY = "/mutate/enforce", "/mutate"
_FAMILY = "karpenter.k8s.aws/instance-family"
_POD = "{kind: Pod, spec: {containers: [{name: a}]}}"
CASES = [
    Case("large body", _ADMIT, lambda: " " * (limits.BODY_BYTES + 1), 413, "larger than 8 MiB"),
    Case("large body, dry run", _DRY, lambda: " " * (limits.BODY_BYTES + 1), 413, "larger than 8 MiB"),
    Case("long query", f"{_DRY}?{'a=1&' * 300}", lambda: _POD, 414, "query is longer"),
    Case("many JSON values", _ADMIT, lambda: "[" + "[]," * 2_500_000 + "1]", 413, "values"),
    Case("many YAML values", _DRY, lambda: "- 1\n" * 2_000_000, 413, "values"),
    Case("many YAML keys", _DRY, lambda: "".join(f"k{n}: 1\n" for n in range(600_000)), 413, "values"),
    Case("deep JSON", _ADMIT, lambda: "[" * 100_000 + "]" * 100_000, 400, "depth"),
    Case("deep JSON, dry run", _DRY, lambda: "[" * 100_000 + "]" * 100_000, 413, "nested"),
    Case("deep YAML", _DRY, lambda: "- " * 100_000 + "a", 413, "nested"),
    Case("alias bomb", _DRY, lambda: _alias_bomb("[a]"), 413, "aliases expand"),
    Case("alias bomb of long text", _DRY, lambda: _alias_bomb("x" * limits.MIB), 413, "aliases expand"),
    Case("many documents", _DRY, lambda: f"--- {_POD}\n" * 50_000, 413, "documents"),
    Case("many empty documents", _DRY, lambda: "---\n" * 2_000_000, 413, "values"),
    Case("many items in a List", _DRY, lambda: "kind: List\nitems:\n" + f"- {_POD}\n" * 5_000, 413, "documents"),
    Case(
        "250,000 instance families", _ADMIT, lambda: _review("0", affinity=_terms(1, _FAMILY, 250_000)), 200, "allowed"
    ),
    Case("huge quantity", _ADMIT, lambda: _review("1e999999999"), 200, "JSONPatch"),
    Case("long quantity", _ADMIT, lambda: _review("9" * limits.MIB), 400, "not a quantity"),
    Case(
        "40,000 affinity terms",
        _ADMIT,
        lambda: _review("0", tolerations=[{"operator": "Exists"}], affinity=_terms(40_000)),
        200,
        "too long to read",
    ),
]
_HEAD = b"POST /mutate/enforce HTTP/1.1\r\nhost: a\r\n"
_CHUNKED = _HEAD + b"transfer-encoding: chunked\r\n\r\n"
SLOW_CASES = [
    ("stalled headers", _HEAD, 408),
    ("stalled body", _HEAD + b"content-length: 100\r\n\r\n{", 408),
    ("endless headers", _HEAD + b"a: " + b"b" * (limits.HEADER_BYTES + 1), 431),
    ("endless chunks", _CHUNKED + (b"100000\r\n" + b" " * limits.MIB + b"\r\n") * 9, 413),
    ("endless trailers", _CHUNKED + b"1\r\n{\r\n0\r\n" + b"a: b\r\n" * limits.MIB, 431),
    ("an endless trailer", _CHUNKED + b"1\r\n{\r\n0\r\na: " + b"b" * 4 * limits.MIB, 431),
    ("an endless chunk extension", _CHUNKED + b"1;a=" + b"b" * 4 * limits.MIB, 431),
]


def send_raw(server: Server, data: bytes) -> int:
    with socket.create_connection((server.host, server.port), timeout=30) as connection:
        with contextlib.suppress(ConnectionError):  # the refusal may come before all is sent
            connection.sendall(data)
        return int(connection.recv(100).split()[1])


def run(folder: Path) -> None:
    rows = []
    with Server(["serve"], folder / "limits.log") as server:
        server.wait_until_ready()
        resource.prlimit(server.popen.pid, resource.RLIMIT_AS, (_MEMORY_CAP, _MEMORY_CAP))  # its workers inherit it

        def timed(name: str, status: int, started: float) -> None:
            seconds = time.monotonic() - started
            rows.append([name, status, f"{seconds:.2f}", server.http.post(_ADMIT, content=_review()).status_code])

        for case in CASES:
            body, started = case.body(), time.monotonic()
            timed(case.name, server.http.post(case.path, content=body).status_code, started)
        for name, data, _ in SLOW_CASES:
            started = time.monotonic()
            timed(name, send_raw(server, data), started)
        print_table("Extreme input, with 512 MiB of address space", ["input", "status", "seconds", "next review"], rows)
        print(f"Peak resident memory: {resident_mib(server, 'VmHWM'):.0f} MiB")
