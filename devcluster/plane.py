"""etcd, the API server, the scheduler and the controller manager, set up as EKS sets them up."""

import contextlib
import json
import secrets
import ssl
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from certs.dev_certs import write_certificates
from devcluster.process import Process, clean_environment, free_port, wait_for
from devcluster.tools import kubernetes_tools
from webhook.kube import Json

_USERS = {
    "admin": "system:masters",
    "system:kube-controller-manager": "controllers",
    "system:kube-scheduler": "schedulers",
}
_QUIET_AND_QUICK = ("--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500")


class Plane:
    def __init__(
        self,
        folder: Path,
        stack: contextlib.ExitStack,
        api_flags: tuple[str, ...],
        address: tuple[str, int] | None = None,
    ) -> None:
        self.folder, self.bin, self._stack = folder, kubernetes_tools(), stack
        host, port = address or ("127.0.0.1", free_port())
        etcd, peer = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.url = f"https://{host}:{port}"
        write_certificates(folder, host)
        self._tokens = {user: secrets.token_hex() for user in _USERS}
        (folder / "tokens.csv").write_text(
            "".join(f"{self._tokens[user]},{user},{user},{group}\n" for user, group in _USERS.items())
        )
        self.kubeconfig = self.write_kubeconfig(self._tokens["admin"])
        self.http = stack.enter_context(self.client())

        self._run(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        self.api_server = self._run(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={host}",
            f"--advertise-address={host}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.77.0.0/24",  # so that a process can listen on a Service's address
            f"--tls-cert-file={folder}/tls.crt",
            f"--tls-private-key-file={folder}/tls.key",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={folder}/tls.crt",
            f"--service-account-signing-key-file={folder}/tls.key",
            f"--service-account-issuer={self.url}",
            "--allow-privileged",
            "--enable-admission-plugins=ExtendedResourceToleration",
            "--disable-admission-plugins=TaintNodesByCondition",  # no kubelet would ever clear its taint
            *api_flags,
        )
        self.wait_until_ready()

    def _run(self, program: str, *flags: str) -> Process:
        return self._stack.enter_context(Process([self.bin / program, *flags], self.folder / f"{program}.log"))

    def start_controllers(self) -> list[Process]:
        def identity(program: str) -> str:
            return f"--kubeconfig={self.write_kubeconfig(self._tokens[f'system:{program}'])}"

        processes = [
            self._run("kube-scheduler", identity("kube-scheduler"), *_QUIET_AND_QUICK),
            self._run(
                "kube-controller-manager",
                identity("kube-controller-manager"),
                *_QUIET_AND_QUICK,
                "--use-service-account-credentials",  # so that requesters have their real names
                f"--root-ca-file={self.folder}/ca.crt",
                "--controllers=*,-node-lifecycle-controller",
                f"--flex-volume-plugin-dir={self.folder}/flex",
            ),
        ]
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        wait_for(
            lambda: all(it.check_alive() for it in processes) and self.http.get(account).is_success, "the controllers"
        )
        return processes

    def start_scheduler(self, profiles: list[Json]) -> Process:
        """In place of `start_controllers`, for pods that no controller makes."""
        kubeconfig = self.write_kubeconfig(self._tokens["system:kube-scheduler"])
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(kubeconfig), "qps": 5000, "burst": 5000},
            "leaderElection": {"leaderElect": False},
            "profiles": profiles,
        }
        (self.folder / "scheduler.json").write_text(json.dumps(config))
        return self._run("kube-scheduler", f"--config={self.folder}/scheduler.json", "--secure-port=0")

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return self.api_server.check_alive() and self.http.get("/readyz").is_success
            return False

        wait_for(ready, "the API server", 120)

    def client(self) -> httpx.Client:
        trust = ssl.create_default_context(cafile=self.folder / "ca.crt")
        headers = {"Authorization": f"Bearer {self._tokens['admin']}"}
        return httpx.Client(base_url=self.url, verify=trust, headers=headers, timeout=60, trust_env=False)

    def write_kubeconfig(self, token: str) -> Path:
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "clusters": [
                {"name": "local", "cluster": {"server": self.url, "certificate-authority": f"{self.folder}/ca.crt"}}
            ],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def token_of(self, namespace: str, service_account: str) -> str:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        return str(self.call("POST", path, {"spec": {}})["status"]["token"])

    def kubeconfig_of(self, namespace: str, service_account: str) -> Path:
        return self.write_kubeconfig(self.token_of(namespace, service_account))

    def call(self, method: str, path: str, body: Any = None, **query: str) -> Json:
        headers = {}
        if method == "PATCH":
            headers["Content-Type"] = f"application/{'json' if isinstance(body, list) else 'merge'}-patch+json"
        response = self.http.request(method, path, json=body, params=query, headers=headers)
        if response.is_error:
            raise RuntimeError(f"{method} {path}: {response.text}")
        return dict(response.json())

    def tool(self, program: str, *arguments: object, stdin: str | None = None) -> str:
        """Run kubectl or helm against this plane."""
        environment = clean_environment() | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
        command = [str(self.bin / program), *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, check=False)
        if done.returncode:
            raise RuntimeError(f"{program} {arguments[0]}: {done.stderr}")
        return done.stdout


@contextlib.contextmanager
def control_plane(*api_flags: str, address: tuple[str, int] | None = None) -> Iterator[Plane]:
    """The API server alone; `start_controllers` adds the rest."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="accelgate-")))
        yield Plane(folder, stack, api_flags, address)
