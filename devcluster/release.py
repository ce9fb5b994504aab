"""The chart, really installed. With no kubelet, this plays its part: it mounts the volumes and runs the container."""

import base64
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from devcluster import ROOT
from devcluster.objects import clear_namespace
from devcluster.plane import Plane
from devcluster.process import free_port, wait_for
from devcluster.server import Server
from webhook.cluster.client import Cluster
from webhook.installation.probe import probe
from webhook.kube import Json

CHART = ROOT / "charts" / "accelgate"
NAME = NAMESPACE = "accelgate"
GROUPS = f"/api/v1/namespaces/{NAMESPACE}/configmaps/{NAME}-groups"
_API_SERVER_LAG = 0.5  # nothing shows when it has seen a changed registration
FAIL_CLOSED = {"mutating": {"failurePolicy": "Fail"}, "validating": {"failurePolicy": "Fail"}}


class Release:
    def __init__(self, plane: Plane, stack: contextlib.ExitStack) -> None:
        self.plane, self._stack = plane, stack
        self.replicas: list[Server] = []
        self._port = free_port()  # 443 would need root

    def upgrade(self, values: Json, *flags: str) -> str:
        given = json.dumps({"service": {"port": self._port}} | values)
        arguments = [NAME, CHART, "-n", NAMESPACE, "--create-namespace", "-f", "-", *flags]
        try:  # no kubelet would run a hook
            return self.plane.tool("helm", "upgrade", "--install", "--no-hooks", *arguments, stdin=given)
        finally:
            self.mount()

    def uninstall(self) -> None:
        self.plane.tool("helm", "uninstall", NAME, "-n", NAMESPACE, "--ignore-not-found")
        clear_namespace(self.plane, NAMESPACE)  # the next release would find them, if the garbage collector is behind

    @property
    def _pod(self) -> Json:
        deployment = self.plane.call("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{NAME}")
        return dict(deployment["spec"]["template"])

    @property
    def pod_spec(self) -> Json:
        return dict(self._pod["spec"])

    def mount(self) -> None:
        spec, base = self.pod_spec, f"/api/v1/namespaces/{NAMESPACE}"
        paths = {mount["name"]: mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]}
        for volume in spec["volumes"]:
            if "configMap" in volume:
                data = self.plane.call("GET", f"{base}/configmaps/{volume['configMap']['name']}")["data"]
                files = {name: text.encode() for name, text in data.items()}
            elif "downwardAPI" in volume:
                files = {"policy.yaml": self._pod["metadata"]["annotations"].get("accelgate.io/policy", "").encode()}
            else:
                files = self._secret_files(volume["secret"]["secretName"])
            folder = self.plane.folder / paths[volume["name"]].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / "next").write_bytes(content)
                (folder / "next").replace(folder / name)

    def _secret_files(self, secret: str) -> dict[str, bytes]:
        """Wait for the Secret, as a kubelet does. cert-manager writes it some time after the install."""
        path = f"/api/v1/namespaces/{NAMESPACE}/secrets/{secret}"
        data: Json = wait_for(lambda: self.plane.http.get(path).json().get("data"), f"the Secret {secret}", 120)
        return {name: base64.b64decode(text) for name, text in data.items()}

    def start_replica(self, *more: str) -> Server:
        """With the rendered arguments and the chart's own token. The first replica listens on the Service's address."""
        spec = self.pod_spec
        arguments = [each.replace("=/etc/", f"={self.plane.folder}/etc/") for each in spec["containers"][0]["args"]]
        service_ip = self.plane.call("GET", f"/api/v1/namespaces/{NAMESPACE}/services/{NAME}")["spec"]["clusterIP"]
        address = ("127.0.0.1", free_port()) if self.replicas else (service_ip, self._port)
        log, program = self.plane.folder / f"replica-{free_port()}.log", self.in_pod(spec["serviceAccountName"])
        self.replicas.append(self._stack.enter_context(Server([*arguments, *more], log, address, program)))
        return self.replicas[-1]

    def in_pod(self, service_account: str) -> list[object]:
        """The accelgate command, with the credentials that --in-cluster finds."""
        folder = self.plane.folder / f"account-{service_account}"
        folder.mkdir(exist_ok=True)
        (folder / "ca.crt").write_bytes((self.plane.folder / "ca.crt").read_bytes())
        (folder / "token").write_text(self.plane.token_of(NAMESPACE, service_account))
        return [sys.executable, "-P", Path(__file__).with_name("container.py"), folder, self.plane.http.base_url.port]

    def restart(self) -> Server:
        """Replace all the replicas with one new one."""
        while self.replicas:
            self.replicas.pop().kill()
        self.start_replica().wait_until_ready()
        return self.replicas[0]

    def wait_until_called(self, namespace: str) -> None:
        """The API server takes a moment to see a registration or a namespace's label."""
        cluster = Cluster(str(self.plane.kubeconfig))
        wait_for(lambda: len(probe(cluster, namespace).modes) == 2, f"the webhooks to be called in {namespace}")

    def forget_groups(self) -> None:
        """Once the nodes have been deleted."""

        def forgotten() -> bool:
            self.plane.call("PATCH", GROUPS, {"data": None})
            policies = [replica.http.get("/policy").json() for replica in self.replicas]
            return not any(
                it["remembered"] or it["cpuPools"] or any(pool["source"] == "nodes" for pool in it["pools"])
                for it in policies
            )

        wait_for(forgotten, "the node groups to be forgotten")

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
        self.wait_until_in_force()

    def wait_until_in_force(self, settled: bool = False) -> None:
        """Until the registrations send what the replicas need now, or with `settled`, nothing else besides."""
        replica, board = self.replicas[0], f"/api/v1/namespaces/{NAMESPACE}/configmaps/{NAME}-board"
        wait_for(lambda: replica.metric("accelgate_registrations_in_step"), "matchConditions to follow")
        if settled:
            wait_for(lambda: len(self.plane.call("GET", board)["data"]) == 1, "the replicas to agree")
        time.sleep(_API_SERVER_LAG)


@contextlib.contextmanager
def installed(plane: Plane, values: Json, replicas: int = 1) -> Iterator[Release]:
    with contextlib.ExitStack() as stack:
        release = Release(plane, stack)
        stack.callback(release.uninstall)
        release.upgrade(values)
        for server in [release.start_replica() for _ in range(replicas)]:
            server.wait_until_ready()
        yield release
