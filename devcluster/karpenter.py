"""The real Karpenter beside the local control plane. Its kwok provider launches Node objects instead of machines."""

import contextlib
import json
import re
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx

from devcluster.instance_types import catalogue
from devcluster.karpenter_build import PROGRAM, karpenter_tools
from devcluster.plane import Plane
from devcluster.process import Process, free_port, wait_for
from webhook.kube import Json, dig

NODE_POOLS = "/apis/karpenter.sh/v1/nodepools"
NODE_CLAIMS = "/apis/karpenter.sh/v1/nodeclaims"
NODE_CLASS = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "default"}


class Karpenter(Process):
    def __init__(self, plane: Plane, tools: Path, instance_types: list[Json], flags: Sequence[str]) -> None:
        self.metrics_port, self.health_port = free_port(), free_port()
        self._http = httpx.Client(timeout=60, trust_env=False)
        types = plane.folder / "instance-types.json"
        types.write_text(json.dumps(instance_types))
        command = [
            "env",
            f"KUBECONFIG={plane.kubeconfig}",  # it has no flag for this
            tools / PROGRAM,
            "--disable-leader-election",
            f"--instance-types-file-path={types}",
            f"--metrics-port={self.metrics_port}",
            f"--health-probe-port={self.health_port}",
            "--batch-idle-duration=300ms",
            "--batch-max-duration=2s",
            "--log-level=info",
            *flags,  # the last of a name counts
        ]
        super().__init__(command, plane.folder / "karpenter.log")

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return self.check_alive() and self._http.get(f"http://127.0.0.1:{self.health_port}/readyz").is_success
            return False

        wait_for(ready, "Karpenter", 120)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What is done meanwhile reaches Karpenter as one batch, however slow the machine is."""
        self.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.popen.send_signal(signal.SIGCONT)

    def known_nodes(self) -> int:
        """How many nodes it plans with, which lags behind the API server."""
        metrics = self._http.get(f"http://127.0.0.1:{self.metrics_port}/metrics").text
        count = re.search(r"^karpenter_cluster_state_node_count (\d+)$", metrics, re.MULTILINE)
        return int(count[1]) if count else 0

    def refusals(self, pod: Json) -> list[str]:
        """Why it found no node for the pod, once for each try. Its Events leave out repeats."""
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        lines = self.log.read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if "could not schedule pod" in line and name in line]
        return [it["error"] for it in entries if dig(it, "Pod") == {"name": name, "namespace": namespace}]

    def __exit__(self, *_: object) -> None:
        self._http.close()
        self.kill()


@contextlib.contextmanager
def running_karpenter(
    plane: Plane, instance_types: list[Json] | None = None, flags: Sequence[str] = ()
) -> Iterator[Karpenter]:
    tools = karpenter_tools()
    plane.tool("kubectl", "apply", "--server-side", "-f", tools / "crds")
    plane.tool("kubectl", "wait", "--for=condition=Established", "--timeout=120s", "-f", tools / "crds")
    version = f"{NODE_CLASS['group']}/v1alpha1"
    node_class = {"apiVersion": version, "kind": NODE_CLASS["kind"], "metadata": {"name": NODE_CLASS["name"]}}
    plane.call("POST", f"/apis/{version}/kwoknodeclasses", node_class)
    with Karpenter(plane, tools, instance_types or catalogue(), flags) as karpenter:
        karpenter.wait_until_ready()
        yield karpenter
