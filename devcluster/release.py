"""The chart, really installed. With no kubelet, this plays its part: it mounts the volumes and runs the container."""

import base64
import contextlib
import json
from collections.abc import Iterator

from devcluster import ROOT
from devcluster.plane import Plane
from devcluster.process import free_port, wait_for
from devcluster.server import Server
from webhook.cluster.client import Cluster
from webhook.kube import Json
from webhook.verify.probe import probe

CHART = ROOT / "charts" / "accelgate"
NAME = NAMESPACE = "accelgate"
FAIL_CLOSED = {"mutating": {"failurePolicy": "Fail"}, "validating": {"failurePolicy": "Fail"}}


class Release:
    def __init__(self, plane: Plane, stack: contextlib.ExitStack) -> None:
        self.plane, self._stack = plane, stack
        self.replicas: list[Server] = []
        self._port = free_port()  # 443 would need root

    def upgrade(self, values: Json) -> str:
        given = json.dumps({"service": {"port": self._port}} | values)
        notes = self.plane.tool(
            "helm", "upgrade", "--install", NAME, CHART, "-n", NAMESPACE, "--create-namespace", "-f", "-", stdin=given
        )
        self._mount()
        return notes

    def uninstall(self) -> None:
        self.plane.tool("helm", "uninstall", NAME, "-n", NAMESPACE, "--ignore-not-found")

    @property
    def pod_spec(self) -> Json:
        return dict(
            self.plane.call("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{NAME}")["spec"]["template"][
                "spec"
            ]
        )

    def _mount(self) -> None:
        spec, base = self.pod_spec, f"/api/v1/namespaces/{NAMESPACE}"
        paths = {mount["name"]: mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]}
        for volume in spec["volumes"]:
            if "configMap" in volume:
                data = self.plane.call("GET", f"{base}/configmaps/{volume['configMap']['name']}")["data"]
                files = {name: text.encode() for name, text in data.items()}
            else:
                data = self.plane.call("GET", f"{base}/secrets/{volume['secret']['secretName']}")["data"]
                files = {name: base64.b64decode(text) for name, text in data.items()}
            folder = self.plane.folder / paths[volume["name"]].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / "next").write_bytes(content)
                (folder / "next").replace(folder / name)

    def start_replica(self) -> Server:
        """With the rendered arguments and the chart's own token. The first replica listens on the Service's address."""
        spec = self.pod_spec
        arguments = [each.replace("=/etc/", f"={self.plane.folder}/etc/") for each in spec["containers"][0]["args"]]
        arguments.append(f"--kubeconfig={self.plane.kubeconfig_of(NAMESPACE, spec['serviceAccountName'])}")
        service_ip = self.plane.call("GET", f"/api/v1/namespaces/{NAMESPACE}/services/{NAME}")["spec"]["clusterIP"]
        address = ("127.0.0.1", free_port()) if self.replicas else (service_ip, self._port)
        server = self._stack.enter_context(Server(arguments, self.plane.folder / f"replica-{address[1]}.log", address))
        self.replicas.append(server)
        return server

    def wait_until_called(self, namespace: str) -> None:
        """The API server takes a moment to see a registration or a namespace's label."""
        cluster = Cluster(str(self.plane.kubeconfig))
        wait_for(lambda: len(probe(cluster, namespace).modes) == 2, f"the webhooks to be called in {namespace}")

    def use_policy(self, policy: Json, values: Json) -> None:
        """Upgrade, and wait until the replicas have the policy."""
        file = self.plane.folder / "etc/accelgate/policy/policy.yaml"
        before, reloads = file.read_bytes(), [len(it.events("policy-reloaded")) for it in self.replicas]
        self.upgrade(values | {"policy": policy})
        if file.read_bytes() != before:
            pairs = list(zip(self.replicas, reloads, strict=True))
            wait_for(
                lambda: all(len(it.events("policy-reloaded")) > count for it, count in pairs), "the policy to reload"
            )


@contextlib.contextmanager
def installed(plane: Plane, values: Json, replicas: int = 1) -> Iterator[Release]:
    with contextlib.ExitStack() as stack:
        release = Release(plane, stack)
        release.upgrade(values)
        for server in [release.start_replica() for _ in range(replicas)]:
            server.wait_until_ready()
        yield release
        release.uninstall()
