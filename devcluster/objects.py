"""Namespaces, nodes and pods on the local control plane."""

import json
from collections.abc import Iterable
from pathlib import Path

from devcluster.plane import Plane
from devcluster.process import wait_for
from webhook.documents.objects import read_objects
from webhook.kube import Json, dig

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def load(path: Path) -> list[Json]:
    return [each.raw for each in read_objects([str(path)]).objects]


def create_namespace(plane: Plane, name: str, mode: str | None = None) -> str:
    labels = {"accelgate.io/mode": mode} if mode else {}
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    plane.http.post(
        f"/api/v1/namespaces/{name}/serviceaccounts", json={"metadata": {"name": "default"}}
    )  # or its controller
    return name


def add_nodes(plane: Plane, nodes: Iterable[Json]) -> None:
    """With what a kubelet would report."""
    for node in nodes:
        name = node["metadata"]["name"]
        allocatable = {"cpu": "16", "memory": "64Gi", "pods": "200"} | (dig(node, "status", "allocatable") or {})
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"} | node["metadata"].get("labels", {})
        status = {
            "allocatable": allocatable,
            "capacity": allocatable,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        plane.call(
            "POST", "/api/v1/nodes", node | {"metadata": node["metadata"] | {"labels": labels}, "status": status}
        )


def add_nodepool_kind(plane: Plane) -> None:
    """Without Karpenter, and without its schema."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "karpenter.sh",
        "scope": "Cluster",
        "names": {"kind": "NodePool", "plural": "nodepools"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    plane.call("POST", CRDS, {"metadata": {"name": "nodepools.karpenter.sh"}, "spec": spec})
    paths = ("/apis/karpenter.sh", "/apis/karpenter.sh/v1/nodepools")
    wait_for(lambda: all(plane.http.get(path).is_success for path in paths), "the NodePool kind")


def apply(plane: Plane, namespace: str, objects: Iterable[Json], *flags: str) -> None:
    text = "\n".join(map(json.dumps, objects))
    plane.tool("kubectl", "apply", "--validate=false", *flags, "-n", namespace, "-f", "-", stdin=text)


def pods_in(plane: Plane, namespace: str) -> list[Json]:
    return list(plane.call("GET", f"/api/v1/namespaces/{namespace}/pods")["items"])


def settled_pods(plane: Plane, namespace: str, count: int) -> list[Json]:
    """Waits until this many pods exist, and the scheduler has bound each or given up on it."""

    def settled() -> list[Json] | None:
        pods = pods_in(plane, namespace)
        done = all(pod["spec"].get("nodeName") or dig(pod, "status", "conditions") for pod in pods)
        return pods if done and len(pods) == count else None

    return wait_for(settled, f"{count} pods to be scheduled in {namespace}")


def clear_namespace(plane: Plane, namespace: str) -> None:
    """Without a kubelet, a bound pod goes only by force."""
    for group, plural in (
        ("apps", "deployments"),
        ("apps", "replicasets"),
        ("apps", "statefulsets"),
        ("apps", "daemonsets"),
        ("batch", "jobs"),
        ("policy", "poddisruptionbudgets"),
    ):
        plane.call("DELETE", f"/apis/{group}/v1/namespaces/{namespace}/{plural}", propagationPolicy="Background")
    path = f"/api/v1/namespaces/{namespace}/pods"
    wait_for(lambda: not plane.call("DELETE", path, gracePeriodSeconds="0")["items"], f"{namespace} to be empty")
