"""A proxy on loopback in front of the API server, which fails the lists and watches of chosen resources."""

import contextlib
import json
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx

from devcluster.plane import Plane
from devcluster.process import free_port

DEAD = 0  # in place of a status: the connection stays open, and nothing ever comes through it again


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, plane: Plane, token: str) -> None:
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.plane, self.token, self.closing = plane, token, threading.Event()
        self.faults: dict[str, int] = {}  # by resource: nodes, or configmaps/NAME
        self.open_watches: dict[_Handler, str] = {}
        self.kubeconfig = plane.folder / f"kubeconfig-proxy-{self.server_port}"
        config = {
            "current-context": "proxy",
            "clusters": [{"name": "proxy", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "proxy", "user": {"token": "added-by-the-proxy"}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def fail(self, resources: list[str], fault: int) -> None:
        """Fail new requests for these resources, and their open watches."""
        self.faults |= dict.fromkeys(resources, fault)
        if fault == DEAD:
            self.silence(resources)
            return
        for handler, resource in self.open_watches.copy().items():
            if resource in resources:
                handler.end_watch()

    def silence(self, resources: list[str]) -> None:
        """Let the open watches die, as when a firewall forgets their connections."""
        for handler, resource in self.open_watches.copy().items():
            handler.is_dead |= resource in resources

    def handle_error(self, *_: object, **_named: object) -> None:
        """A client that is killed resets its connections."""
        if not isinstance(sys.exception(), ConnectionError):
            raise

    def mend(self) -> None:
        """New requests get through. Dead connections stay dead."""
        self.faults = {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Proxy
    is_dead = False

    def handle(self) -> None:
        """Each connection has its own client, because closing a shared one would pull its sockets from under others."""
        with self.server.plane.client() as self._upstream:
            self._upstream.headers["Authorization"] = f"Bearer {self.server.token}"
            super().handle()

    def _serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        resource, self._writing = _listed_resource(self.path), threading.Lock()
        fault = self.server.faults.get(resource)
        with contextlib.suppress(OSError, httpx.HTTPError):  # either side has closed
            if fault is None:
                self._forward(body, resource)
            elif fault == DEAD:
                self.is_dead = True
            else:
                self._answer(fault, json.dumps({"kind": "Status", "code": fault, "message": "injected"}).encode())
        if self.is_dead:
            self.server.closing.wait()

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _forward(self, body: bytes, resource: str) -> None:
        headers = {"Content-Type": self.headers["Content-Type"]}
        with self._upstream.stream(self.command, self.path, content=body, headers=headers, timeout=200) as answer:
            if "watch=true" not in self.path or answer.is_error:
                self._answer(answer.status_code, answer.read())
                return
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            self.server.open_watches[self] = resource
            try:
                if resource in self.server.faults:  # since this request came
                    self.server.fail([resource], self.server.faults[resource])
                for chunk in answer.iter_bytes():
                    self._write_chunk(chunk)
            finally:
                self.end_watch()

    def end_watch(self) -> None:
        with contextlib.suppress(OSError):
            self._write_chunk(b"")
        self.server.open_watches.pop(self, None)

    def _write_chunk(self, chunk: bytes) -> None:
        with self._writing:
            if self in self.server.open_watches and not self.is_dead:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def _listed_resource(url: str) -> str:
    """Return the resource that a request lists or watches. It is empty for any other request."""
    parts = urlsplit(url)
    query = parse_qs(parts.query)
    if "limit" not in query and "watch" not in query:
        return ""
    plural, fields = parts.path.rpartition("/")[2], query.get("fieldSelector", [""])[0]
    return f"{plural}/{fields.partition('=')[2]}" if fields.startswith("metadata.name=") else plural


@contextlib.contextmanager
def running_proxy(plane: Plane, token: str) -> Iterator[Proxy]:
    """It calls the API server with this token."""
    with Proxy(plane, token) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()
