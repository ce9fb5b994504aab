"""`accelgate monitor` on a large cluster, which a stand-in for the API server makes up page by page."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import orjson

from benchmarks.common import print_table, resident_mib
from benchmarks.scan import PODS_A_NODE, synthetic_budget, synthetic_node, synthetic_pod
from devcluster.process import wait_for
from devcluster.server import Server
from webhook.kube import Json

NODES, TURNS, INTERVAL = 5_000, 3, 20
CHANGES_A_SECOND = 50
_GROUPS = ("apps", "policy", "admissionregistration.k8s.io")


def _namespace(number: int) -> Json:
    return {"metadata": {"name": f"team-{number}", "labels": {"accelgate.io/mode": "enforce"}}}


_KINDS: dict[str, tuple[Callable[[int], Json], int]] = {
    "nodes": (synthetic_node, NODES),
    "pods": (synthetic_pod, NODES * PODS_A_NODE),
    "poddisruptionbudgets": (synthetic_budget, NODES // 10),
    "namespaces": (_namespace, 50),
}


class _StandIn(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests, self.stopped = Counter[str](), threading.Event()

    def handle_error(self, request: object, client_address: object) -> None:
        """The monitor is killed with its watches open."""


class _Handler(BaseHTTPRequestHandler):
    server: _StandIn
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        name, query = url.path.rpartition("/")[2], {key: it[0] for key, it in parse_qs(url.query).items()}
        name = "replicasets" if "/replicasets/" in url.path else name
        self.server.requests[f"{'watch' if 'watch' in query else 'list' if 'limit' in query else 'get'} {name}"] += 1
        if "watch" in query:
            self._watch(name, int(query["timeoutSeconds"]))
        elif "limit" in query:
            self._list(name, int(query.get("continue", 0)), int(query["limit"]))
        else:
            self._answer(200 if name in (*_GROUPS, "version") else 404, {"preferredVersion": {"version": "v1"}})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests[f"create {self.path.rpartition('/')[2]}"] += 1
        self._answer(201, {})

    def _list(self, plural: str, start: int, limit: int) -> None:
        make, count = _KINDS.get(plural, (_namespace, 0))
        end = min(count, start + limit)
        metadata = {"resourceVersion": "1", "continue": str(end) if end < count else ""}
        self._answer(200, {"metadata": metadata, "items": list(map(make, range(start, end)))})

    def _watch(self, plural: str, seconds: int) -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for _ in range(seconds):
            if self.server.stopped.wait(1):
                break
            for step in range(CHANGES_A_SECOND if plural == "pods" else 0):
                pod = synthetic_pod((int(time.time()) * CHANGES_A_SECOND + step) % (NODES * PODS_A_NODE))
                pod["metadata"] |= {"resourceVersion": "2", "uid": os.urandom(18).hex()}
                line = orjson.dumps({"type": "MODIFIED", "object": pod}) + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")

    def _answer(self, status: int, body: Json) -> None:
        data = orjson.dumps(body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: object) -> None:
        """The requests are counted instead."""


def _cpu_seconds(monitor: Server) -> float:
    fields = Path(f"/proc/{monitor.popen.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _kubeconfig(folder: Path, port: int) -> Path:
    config = {
        "current-context": "stand-in",
        "contexts": [{"name": "stand-in", "context": {"cluster": "stand-in"}}],
        "clusters": [{"name": "stand-in", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


def _measure(api: _StandIn, monitor: Server) -> None:
    started = time.monotonic()
    wait_for(lambda: monitor.check_alive() and monitor.events("reading"), "the first turn", 900)
    first_turn, at_start, cpu = time.monotonic() - started, api.requests.copy(), _cpu_seconds(monitor)
    wait_for(lambda: api.requests["get version"] > at_start["get version"] + TURNS, "more turns", 900)
    later, cpu = api.requests - at_start, _cpu_seconds(monitor) - cpu
    findings = len(monitor.http.get("/report", timeout=300).raise_for_status().json()["findings"])
    print_table(
        f"The monitor, with {CHANGES_A_SECOND} pod changes a second",
        ["nodes", "pods", "findings", "seconds to the first report", "CPU seconds a turn", "peak MiB"],
        [
            [
                *(f"{count:,}" for count in (NODES, NODES * PODS_A_NODE, findings)),
                *(f"{first_turn:.0f}", f"{cpu / TURNS:.1f}", f"{resident_mib(monitor, 'VmHWM'):.0f}"),
            ]
        ],
    )
    rows = [[request, at_start[request], later[request]] for request in sorted(api.requests)]
    print_table("Its requests", ["request", "up to the first report", f"in {TURNS} more turns"], rows)


def run(folder: Path) -> None:
    with _StandIn() as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        arguments = ["monitor", "--kubeconfig", _kubeconfig(folder, api.server_port), f"--interval={INTERVAL}s"]
        try:
            with Server(arguments, folder / "log") as monitor:
                _measure(api, monitor)
        finally:
            api.stopped.set()
            api.shutdown()
