"""`accelgate monitor` on a large cluster, which a stand-in for the API server makes up page by page."""

import contextlib
import json
import os
import threading
from collections import Counter
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import orjson

from benchmarks.common import print_table, resident_mib
from benchmarks.scan import PODS_A_NODE, autoscaler_status, synthetic_budget, synthetic_node, synthetic_pod
from devcluster.process import wait_for
from devcluster.server import Server
from webhook.kube import Json

NODES, TURNS, INTERVAL = 5_000, 3, 10
CHANGES_A_TURN = NODES * PODS_A_NODE // 100
_STRIDE = 7919  # a prime, which spreads the changes over the nodes
_GROUPS = ("apps", "policy", "admissionregistration.k8s.io")


def _namespace(number: int) -> Json:
    return {"metadata": {"name": f"team-{number}", "labels": {"accelgate.io/mode": "enforce"}}}


def _unique_pod(number: int) -> Json:
    """Return a pod that shares neither its metadata nor its spec nor its requests with another."""
    pod = synthetic_pod(number)
    pod["metadata"]["labels"]["index"] = str(number)
    container = pod["spec"]["containers"][0]
    container["image"] += f"-{number}"
    container["resources"]["limits"]["memory"] = f"{4 * 2**20 + number}Ki"
    return pod


Maker = Callable[[int], Json]
_CASES: dict[str, Maker] = {"mostly replicas": synthetic_pod, "all differ": _unique_pod}
_KINDS: dict[str, tuple[Maker, int]] = {
    "nodes": (synthetic_node, NODES),
    "poddisruptionbudgets": (synthetic_budget, NODES // 10),
    "namespaces": (_namespace, 50),
    "configmaps": (autoscaler_status, 1),
}


class _StandIn(ThreadingHTTPServer):
    def __init__(self, make_pod: Maker) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.make_pod = make_pod
        self.kinds = _KINDS | {"pods": (make_pod, NODES * PODS_A_NODE)}
        self.requests, self.stopped = Counter[str](), threading.Event()
        self.changed = 0  # pods
        self.turns_began: list[float] = []  # by the monitor's CPU time
        self.monitor: Server | None = None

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
        if name == "version" and self.server.monitor:  # each turn starts with this
            self.server.turns_began.append(_cpu_seconds(self.server.monitor))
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
        make, count = self.server.kinds.get(plural, (_namespace, 0))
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
            while plural == "pods" and self.server.changed < len(self.server.turns_began) * CHANGES_A_TURN:
                self.server.changed += 1
                pod = self.server.make_pod(self.server.changed * _STRIDE % (NODES * PODS_A_NODE))
                pod["metadata"] |= {"resourceVersion": "2", "uid": os.urandom(18).hex()}
                pod["metadata"]["labels"]["change"] = str(self.server.changed)  # so that it is like no other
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


def _measure(folder: Path, make_pod: Maker) -> tuple[list[str], Counter[str]]:
    """Return the table's row, and the requests in the turns after the first."""
    with _StandIn(make_pod) as api, contextlib.ExitStack() as stack:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        stack.callback(api.shutdown)
        stack.callback(api.stopped.set)
        arguments = ["monitor", "--kubeconfig", _kubeconfig(folder, api.server_port), f"--interval={INTERVAL}s"]
        monitor = api.monitor = stack.enter_context(Server(arguments, folder / "log"))
        wait_for(lambda: monitor.check_alive() and len(api.turns_began) > 1, "the first turn", 900)
        at_start = api.requests.copy()
        wait_for(lambda: monitor.check_alive() and len(api.turns_began) > 1 + TURNS, "more turns", 900)
        later, began = api.requests - at_start, api.turns_began
        findings = len(monitor.http.get("/report", timeout=300).raise_for_status().json()["findings"])
        peak_mib = resident_mib(monitor, "VmHWM")
        seconds_a_turn = (began[1 + TURNS] - began[1]) / TURNS
        return [f"{findings:,}", f"{peak_mib:.0f}", f"{began[1]:.0f}", f"{seconds_a_turn:.1f}"], later


def run(folder: Path) -> None:
    rows = []
    for case, make_pod in _CASES.items():
        row, requests = _measure(folder, make_pod)
        rows.append([case, *row])
    title = f"The monitor at {NODES:,} nodes and {NODES * PODS_A_NODE:,} pods, with {CHANGES_A_TURN:,} changes a turn"
    print_table(title, ["pods", "findings", "peak MiB", "CPU seconds to start", "CPU seconds a turn"], rows)
    print_table(f"Its requests in {TURNS} turns", ["request", "count"], sorted(requests.items()))
