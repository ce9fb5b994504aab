"""An `accelgate serve` process."""

import contextlib
import json
import ssl
import sys
from collections.abc import Sequence
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from devcluster.process import Process, free_port, wait_for
from webhook.kube import Json

ACCELGATE = (sys.executable, "-m", "webhook")


def outside_client(url: str, token: str = "", verify: ssl.SSLContext | bool = False) -> httpx.Client:
    """Calls from 127.0.0.2, which needs a login as another pod's address does."""
    transport = httpx.HTTPTransport(verify=verify, local_address="127.0.0.2")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, transport=transport, headers=headers, timeout=60, trust_env=False)


def api_calls(api_server: httpx.Client, resource: str) -> int:
    """How many requests for this resource the API server has answered, by its own metrics."""
    lines = api_server.get("/metrics").text.splitlines()
    series = [
        line for line in lines if line.startswith("apiserver_request_total{") and f'resource="{resource}"' in line
    ]
    return sum(int(float(line.rpartition(" ")[2])) for line in series)


class Server(Process):
    def __init__(
        self,
        arguments: Sequence[object],
        log: Path,
        address: tuple[str, int] | None = None,
        program: Sequence[object] = ACCELGATE,
    ) -> None:
        self.host, self.port = address or ("127.0.0.1", free_port())
        secure = any(str(each).startswith(("--tls-cert", "--ca-secret")) for each in arguments)
        self.url = f"{'https' if secure else 'http'}://{self.host}:{self.port}"
        self.http = httpx.Client(
            base_url=self.url, verify=False, timeout=60, trust_env=False
        )  # as a kubelet's probe does
        super().__init__([*program, *arguments, f"--host={self.host}", f"--port={self.port}"], log)

    def wait_until_ready(self, path: str = "/readyz") -> None:
        def ready() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return self.check_alive() and self.http.get(path).is_success
            return False

        wait_for(ready, f"{self.url}{path}")

    def events(self, name: str) -> list[Json]:
        with contextlib.suppress(httpx.TransportError):  # it is starting or stopping
            wait_for(lambda: self.popen.poll() is not None or not self.metric("accelgate_log_backlog_bytes"), "the log")
        lines = self.log.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] == name]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            it.value
            for family in families
            for it in family.samples
            if it.name == name and labels.items() <= it.labels.items()
        )

    def __exit__(self, *_: object) -> None:
        self.http.close()
        self.kill()
