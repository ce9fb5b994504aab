"""The real controllers of Argo Workflows and Kueue, beside the local control plane."""

import base64
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from devcluster.go_build import Edit, GoProgram, build_or_exit
from devcluster.objects import create_namespace
from devcluster.plane import Plane
from devcluster.process import Process, free_port, wait_for
from webhook.kube import Json

ARGO = GoProgram(
    name="Argo",
    module="github.com/argoproj/argo-workflows/v4",
    version="4.0.5",
    checksum="h1:/1lru5oXUd+k6KEDUps6rLX5OKfi1jTfabgXTly/VFU=",
    oldest_go="1.25.7",
    package="./cmd/workflow-controller",
    # Its health check and its metrics listen on every address.
    edits=[
        Edit("cmd/workflow-controller/main.go", '":6060"', '"127.0.0.1:0"'),
        Edit("util/telemetry/exporter_prometheus.go", 'Addr: fmt.Sprintf(":%v"', 'Addr: fmt.Sprintf("127.0.0.1:%v"'),
    ],
    manifests={"crds": ["manifests/base/crds/minimal/argoproj.io_*.yaml"]},
)
KUEUE = GoProgram(
    name="Kueue",
    module="sigs.k8s.io/kueue",
    version="0.17.8",
    checksum="h1:2plH0epVaDAFAAIUZnyr56lEJcB9qKEXXpuzVe0BIRE=",
    oldest_go="1.25.0",
    package="./cmd/kueue",
    # It doesn't start without a certificate in this folder.
    edits=[Edit("cmd/kueue/main.go", '"/etc/kueue/metrics/certs"', "cfg.Webhook.CertDir")],
    manifests={
        "crds": ["config/components/crd/bases/*.yaml"],
        "webhooks": ["config/components/webhook/manifests.yaml"],
    },
)

KUEUE_VERSION = "kueue.x-k8s.io/v1beta2"
API_FLAGS = ("--watch-cache=false",)  # to serve Argo's watches, the cache needs a newer etcd than conda-forge has
_QUEUED_KINDS = {"jobs": "batch/job", "pods": "pod"}


def _add_kinds(plane: Plane, tools: Path) -> None:
    plane.tool("kubectl", "apply", "--server-side", "-f", tools / "crds")
    plane.tool("kubectl", "wait", "--for=condition=Established", "--timeout=120s", "-f", tools / "crds")


@contextlib.contextmanager
def running_argo(plane: Plane) -> Iterator[Process]:
    """Give each container a command. Without one, the controller asks the image's registry for it."""
    tools, namespace = ARGO.tools(), create_namespace(plane, "argo")
    _add_kinds(plane, tools)
    settings = {"metadata": {"name": "workflow-controller-configmap"}, "data": {"metricsConfig": "enabled: false\n"}}
    plane.call("POST", f"/api/v1/namespaces/{namespace}/configmaps", settings)
    environment = ["LEADER_ELECTION_DISABLE=true", "DEFAULT_REQUEUE_TIME=500ms"]
    command = ["env", *environment, tools / ARGO.command, f"--kubeconfig={plane.kubeconfig}", "-n", namespace]
    with Process(command, plane.folder / "argo.log") as argo:
        yield argo


@contextlib.contextmanager
def running_kueue(plane: Plane) -> Iterator[Process]:
    """With its webhooks, for Jobs and for plain pods."""
    tools, port, file = KUEUE.tools(), free_port(), plane.folder / "kueue.json"
    _add_kinds(plane, tools)
    settings = {
        "apiVersion": f"config.{KUEUE_VERSION}",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": "0"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(plane.folder)},
        "internalCertManagement": {"enable": False},
        "leaderElection": {"leaderElect": False},
        "integrations": {"frameworks": list(_QUEUED_KINDS.values())},
        "featureGates": {"VisibilityOnDemand": False},  # a server on every address
    }
    file.write_text(json.dumps(settings))
    command = [tools / KUEUE.command, f"--kubeconfig={plane.kubeconfig}", f"--config={file}"]
    with Process(command, plane.folder / "kueue.log") as kueue:
        for registration in yaml.safe_load_all((tools / "webhooks/manifests.yaml").read_text()):
            plane.tool("kubectl", "create", "-f", "-", stdin=json.dumps(_pointed_at(port, registration, plane)))
        probe, flavors = {"metadata": {"name": "probe"}}, f"/apis/{KUEUE_VERSION}/resourceflavors?dryRun=All"
        body = {"apiVersion": KUEUE_VERSION, "kind": "ResourceFlavor", **probe}
        wait_for(lambda: kueue.check_alive() and plane.http.post(flavors, json=body).is_success, "Kueue", 120)
        yield kueue


def _pointed_at(port: int, registration: Json, plane: Plane) -> Json:
    bundle = base64.b64encode((plane.folder / "ca.crt").read_bytes()).decode()
    webhooks = []
    for each in registration["webhooks"]:
        [rule], path = each["rules"], each["clientConfig"]["service"]["path"]
        if rule["apiGroups"] == ["kueue.x-k8s.io"] or rule["resources"][0] in _QUEUED_KINDS:
            webhooks.append(each | {"clientConfig": {"url": f"https://127.0.0.1:{port}{path}", "caBundle": bundle}})
    return registration | {"webhooks": webhooks}


if __name__ == "__main__":
    build_or_exit(ARGO, KUEUE)
