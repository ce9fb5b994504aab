"""The monitor's process: its turns, and plain HTTP for /healthz, /metrics and /report."""

import contextlib
import itertools
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import prometheus_client

from webhook import __version__
from webhook.cluster.client import Cluster
from webhook.documents.writer import as_json
from webhook.errors import InputError
from webhook.log import log, log_in_background
from webhook.monitor.turn import Monitor, Outcome, Settings
from webhook.scan.report import finding_json, report_json

_STUCK_SECONDS = 600  # in one turn
_RETRY_SECONDS = 5
_JSON = "application/json"


class _Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, monitor: Monitor) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.monitor = listener, monitor
        self.next_turn_at = time.monotonic()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30
    wbufsize = 64 * 1024

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the client has gone
            super().handle()

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            super().finish()

    def do_GET(self) -> None:
        monitor = self.server.monitor
        match self.path.partition("?")[0], monitor.latest:
            case "/healthz", _:  # a restart doesn't help against an API server that is down
                is_stuck = time.monotonic() - self.server.next_turn_at > _STUCK_SECONDS
                self._answer(503 if is_stuck else 200, "text/plain", [b"stuck\n" if is_stuck else b"ok\n"])
            case "/metrics", _:
                text = prometheus_client.generate_latest(monitor.metrics.registry)
                self._answer(200, "text/plain; version=0.0.4; charset=utf-8", [text])
            case "/report", Outcome() as outcome:
                self._answer(200, _JSON, _report(outcome))
            case "/report", problem:
                self._answer(503, _JSON, [as_json({"error": problem})])
            case _:
                self._answer(404, _JSON, [as_json({"error": "the routes are /healthz, /metrics and /report"})])

    def _answer(self, status: int, content_type: str, pieces: Iterable[bytes]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.writelines(pieces)

    def log_message(self, format: str, *args: object) -> None:
        """Probes and scrapes would fill the log."""


def _report(outcome: Outcome) -> Iterator[bytes]:
    """The findings, which come last, are written one by one: a large cluster's take tens of MiB."""
    head = report_json(outcome.report._replace(findings=[]))
    for row in head["nodes"]:
        why_not = outcome.hindrances[row["name"]]
        row["eviction"] = {"wouldFree": not why_not, "whyNot": why_not or None}
    opening, _, closing = as_json(head).rpartition(b"]")
    yield opening
    for separator, finding in zip(
        itertools.chain([b""], itertools.repeat(b",")), outcome.report.findings, strict=False
    ):
        yield separator + as_json(finding_json(finding))
    yield b"]" + closing


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise InputError(f"can't listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None


def run(cluster: Cluster, settings: Settings, host: str, port: int) -> None:
    listener, stop = _listen(host, port), threading.Event()
    for number in (
        signal.SIGTERM,
        signal.SIGINT,
    ):  # a turn is finished first, so that an eviction is not left half done
        signal.signal(number, lambda *_: stop.set())
    log_in_background(lambda _count: None)
    monitor = Monitor(cluster, settings, stop)
    server = _Server(listener, monitor)
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
    url = f"http://{host}:{listener.getsockname()[1]}"
    log("info", "monitoring", url=url, version=__version__, evictAfterSeconds=settings.evict_after)
    while monitor.watching.is_starting and not stop.wait(0.1):
        server.next_turn_at = time.monotonic()
    while not stop.wait(max(0, server.next_turn_at - time.monotonic())):
        started = time.monotonic()
        monitor.turn()
        failed = isinstance(monitor.latest, str)
        server.next_turn_at = started + (min(settings.interval, _RETRY_SECONDS) if failed else settings.interval)
    log("info", "stopped")
