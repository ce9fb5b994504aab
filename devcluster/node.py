"""A cluster of one real node: a control plane, containerd and a kubelet, on a sandbox's network."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import httpx

from devcluster.kubelet import is_true
from devcluster.plane import Plane, control_plane
from devcluster.process import Process, wait_for
from devcluster.sandbox import Sandbox
from devcluster.tools import KUBERNETES, install, unpack_debian

# With no kube-proxy, the API server itself listens on the address of the Service `kubernetes`.
_API_SERVER, _NODE = "10.96.0.1", "10.95.0.1"
_API_FLAGS = (
    "--service-cluster-ip-range=10.96.0.0/24",
    "--enable-aggregator-routing",  # it calls a webhook's pods directly, as on EKS
    "--kubelet-preferred-address-types=InternalIP",
)
_RUN_CONTAINERD = ("containerd", "--config=/opt/config/containerd.toml")
_RUN_KUBELET = (
    "kubelet",
    "--config=/opt/config/kubelet.json",
    "--kubeconfig=/opt/config/kubeconfig",
    "--hostname-override=real",
    f"--node-ip={_NODE}",
)
_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{registry}/sleeper:1"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/opt/node/lib/cni", conf_dir = "/opt/config/cni" }}
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"},
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": _NODE,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "resolvConf": "",
    "clusterDNS": ["10.96.0.10"],  # nothing is there, but without one every pod gets a warning
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    # The rest keeps it from what belongs to the machine: cgroups, kernel settings, swap and disk.
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
}


def node_tools() -> dict[str, Path]:
    """By where they go in the sandbox."""
    return {
        "/opt/node": install(f"node-{KUBERNETES}", f"kubernetes-node={KUBERNETES}", "cni-plugins").parent,
        "/opt/containerd": unpack_debian("containerd", "containerd", "runc").parent,
    }


@contextlib.contextmanager
def image_registry(folder: Path, address: str) -> Iterator[None]:
    """It keeps its images in the folder, so a second one can serve them on another network's loopback."""
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": address}}
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config))
    program = unpack_debian("registry", "docker-registry") / "docker-registry"
    with Process([program, "serve", folder / "config.yaml"], folder / "log") as process:

        def answers() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return process.check_alive() and httpx.get(f"http://{address}/v2/", trust_env=False).is_success
            return False

        wait_for(answers, "the registry")
        yield


@contextlib.contextmanager
def one_node_cluster(box: Sandbox, registry: str, *api_flags: str) -> Iterator[Plane]:
    """The caller must be on the sandbox's network."""
    box.shell(f"ip address add {_API_SERVER}/32 dev lo; ip address add {_NODE}/32 dev lo")
    for path, folder in node_tools().items():
        box.copy_in(folder, path)
    box.write("/opt/config/containerd.toml", _CONTAINERD.format(registry=registry))
    box.write("/opt/config/cni/pods.conf", json.dumps(_NETWORK))
    box.write("/opt/config/kubelet.json", json.dumps(_KUBELET))
    with control_plane(*_API_FLAGS, *api_flags, address=(_API_SERVER, 443)) as plane:
        box.write("/opt/config/kubeconfig", plane.tool("kubectl", "config", "view", "--flatten"))
        with (
            Process(box.command(*_RUN_CONTAINERD), plane.folder / "containerd.log") as runtime,
            Process(box.command(*_RUN_KUBELET), plane.folder / "kubelet.log") as kubelet,
        ):
            plane.start_controllers()

            def is_ready() -> bool:
                node = plane.http.get("/api/v1/nodes/real").json()
                return runtime.check_alive() and kubelet.check_alive() and is_true(node, "Ready")

            wait_for(is_ready, "the node", 120)
            yield plane
