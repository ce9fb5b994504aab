"""make demo: the same pods without and with accelgate, then a rescue and a scan."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import yaml
from rich.console import Console
from rich.table import Table

from devcluster import ROOT
from devcluster.objects import add_nodes, apply, clear_namespace, create_namespace, load, pods_in, settled_pods
from devcluster.plane import Plane, control_plane
from devcluster.process import wait_for
from devcluster.release import installed
from devcluster.server import ACCELGATE, Server
from devcluster.tools import KUBERNETES, Unavailable, kubernetes_tools
from webhook.kube import Json

EXAMPLE = ROOT / "examples" / "demo"
POLICY = EXAMPLE / "policy.yaml"
RESCUE_AFTER = "5s"
COPIES = {"web": 20, "tolerates-everything": 20, "zero-gpus": 5}
# What cluster-autoscaler would write. Without it, the scan can't say that a node will go.
AUTOSCALER_STATUS = {
    "kind": "ConfigMap",
    "metadata": {"name": "cluster-autoscaler-status"},
    "data": {"status": "nodeGroups: [{name: gpu}, {name: trainium}]"},
}

console = Console(highlight=False, soft_wrap=True)


def submit(plane: Plane, namespace: str, pods: list[Json]) -> dict[str, str]:
    """Where the copies of each pod went."""
    places: dict[str, Counter[str]] = {pod["metadata"]["name"]: Counter() for pod in pods}
    created = 0
    for pod in pods:
        name = pod["metadata"]["name"]
        for _ in range(COPIES.get(name, 1)):
            copy = pod | {"metadata": {"generateName": f"{name}-"}}
            response = plane.http.post(f"/api/v1/namespaces/{namespace}/pods", json=copy)
            if response.status_code == 403:
                places[name]["denied"] += 1
            else:
                created += response.raise_for_status().is_success
    for pod in settled_pods(plane, namespace, created):
        places[pod["metadata"]["generateName"][:-1]][pod["spec"].get("nodeName", "Pending")] += 1
    return {
        name: ", ".join(f"{count} {place}" for place, count in sorted(counts.items()))
        for name, counts in places.items()
    }


def show_a_rescue(plane: Plane, namespace: str) -> None:
    """Fill the CPU node, start a service, and print what becomes of its pod."""
    batch, service = load(EXAMPLE / "rescue.yaml")
    apply(plane, namespace, [batch])
    settled_pods(plane, namespace, 1)
    apply(plane, namespace, [service])
    settled_pods(plane, namespace, 2)
    started = time.monotonic()
    console.print("The CPU node fills up, so the only pod of the Deployment shop waits behind its fence.")
    console.print(f"accelgate rescues a service that stays down for 3 minutes, or for {RESCUE_AFTER} in this demo.\n")

    def nodes_of_the_service() -> list[str]:
        pods = [pod for pod in pods_in(plane, namespace) if pod["metadata"].get("ownerReferences")]
        return [pod["spec"]["nodeName"] for pod in pods if "nodeName" in pod["spec"]]

    def rescue_events() -> list[Json]:
        path = f"/api/v1/namespaces/{namespace}/events"
        return list(plane.call("GET", path, fieldSelector="reason=PodRescued")["items"])

    [node] = wait_for(nodes_of_the_service, "the rescue")
    seconds = time.monotonic() - started
    for event in wait_for(rescue_events, "the rescue's Event"):
        console.print(f"{event['reason']}: {event['message']}", markup=False)
    console.print(f"\nAfter {seconds:.0f} s, shop has a new pod on the node {node}.\n")


def with_control_plane(pods: list[Json]) -> None:
    console.print(
        f"Starting Kubernetes {KUBERNETES} on loopback: a CPU node, an untainted GPU node and a tainted Trainium node."
    )
    with control_plane() as plane:
        plane.start_controllers()
        add_nodes(plane, load(EXAMPLE / "nodes.yaml"))
        plane.call("POST", "/api/v1/namespaces/kube-system/configmaps", AUTOSCALER_STATUS)
        without = submit(plane, create_namespace(plane, "before"), pods)
        clear_namespace(plane, "before")
        console.print("Installing the chart.")
        values = {"policy": yaml.safe_load(POLICY.read_text()), "rescue": {"after": RESCUE_AFTER}}
        with installed(plane, values) as release:
            release.wait_until_called(create_namespace(plane, "after", "enforce"))
            guarded = submit(plane, "after", pods)
            table = Table("pod", "without accelgate", "with accelgate", box=None, pad_edge=False)
            for name in without:
                table.add_row(name, without[name], guarded[name])
            console.print("", table, "")

            clear_namespace(plane, "after")
            show_a_rescue(plane, "after")

            console.print("The jobs end. A pod from a namespace that has not opted in has found the GPU node:\n")
            clear_namespace(plane, "after")
            plane.call("POST", "/api/v1/namespaces/before/pods", load(EXAMPLE / "leftover.yaml")[0])
            settled_pods(plane, "before", 1)
            console.print("$ accelgate scan", style="bold")
            subprocess.run([*ACCELGATE, "scan", "--kubeconfig", plane.kubeconfig], check=False)


def without_control_plane(pods: list[Json]) -> None:
    with tempfile.TemporaryDirectory() as folder, Server(["serve", "--policy", POLICY], Path(folder) / "log") as server:
        server.wait_until_ready()
        table = Table("pod", "verdict", "why", box=None, pad_edge=False)
        for pod in pods:
            result = server.http.post("/mutate", json=pod).json()["results"][0]
            table.add_row(result["name"], result["verdict"], "; ".join(reason["code"] for reason in result["reasons"]))
        console.print("", table, "")
    [leftover] = load(EXAMPLE / "leftover.yaml")
    leftover["spec"]["nodeName"] = "gpu"
    dump = json.dumps([*load(EXAMPLE / "nodes.yaml"), AUTOSCALER_STATUS, leftover])
    console.print("$ accelgate scan --from dump.json", style="bold")
    subprocess.run([*ACCELGATE, "scan", "--from", "-", "--policy", POLICY], input=dump, text=True, check=False)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    pods = load(EXAMPLE / "workloads.yaml")
    try:
        kubernetes_tools()
    except Unavailable as error:
        console.print(f"No control plane here ({error}).\nSending the same pods straight to the webhook.", markup=False)
        without_control_plane(pods)
    else:
        with_control_plane(pods)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
        sys.exit(0)
    sys.exit("\nInterrupted; everything that the demo started has been removed.")
