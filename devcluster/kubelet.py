"""Plays every node's kubelet: nodes become Ready, bound pods run, and deleted pods go. No container is started."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime

import httpx

from devcluster.plane import Plane
from webhook.kube import Json, dig

_GPU, _GPU_PRESENT = "nvidia.com/gpu", "nvidia.com/gpu.present"
NEVER_READY = "example.com/never-ready"  # a label, on a node whose pods start and fail their readiness probe
_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_PAUSE = 0.2  # seconds between rounds
_OVERTAKEN = (404, 409)  # the object went or changed since it was listed; the next round sees that


def is_true(thing: Json, condition: str) -> bool:
    return any(it["type"] == condition and it["status"] == "True" for it in dig(thing, "status", "conditions") or ())


def has_booted(node: Json) -> bool:
    return is_true(node, "Ready") and not _lacks_gpu_label(node)


def _lacks_gpu_label(node: Json) -> bool:
    return bool(dig(node, "status", "allocatable", _GPU)) and not dig(node, "metadata", "labels", _GPU_PRESENT)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _conditions(*names: str) -> list[Json]:
    return [{"type": name, "status": "True", "lastTransitionTime": _now()} for name in names]


class Kubelet:
    def __init__(self, http: httpx.Client, threads: ThreadPoolExecutor) -> None:
        self._http, self._stopped = http, threading.Event()
        self._loop: Future[None] = threads.submit(self._run)

    def check_alive(self) -> bool:
        """Raises whatever ended the loop, which would otherwise show as an unrelated timeout."""
        if self._loop.done():
            self._loop.result()
        return True

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_PAUSE):
            nodes = self._list("/api/v1/nodes")
            for node in nodes:
                self._boot(node)
                self._taint_if_cordoned(node)
            ready = {node["metadata"]["name"]: node for node in nodes if is_true(node, "Ready")}
            for pod in self._list("/api/v1/pods?fieldSelector=spec.nodeName!%3D"):
                self._tend(pod, ready)

    def _boot(self, node: Json) -> None:
        path = f"/api/v1/nodes/{node['metadata']['name']}"
        if not is_true(node, "Ready"):
            # kwok gives the pods' requests as the capacity, and Karpenter counts capacity against a pool's limits.
            status = {"conditions": _conditions("Ready"), "capacity": dig(node, "status", "allocatable")}
            self._send("PATCH", f"{path}/status", {"status": status})
        elif _lacks_gpu_label(node):
            # NVIDIA's operator adds it to a running node, so no autoscaler knows of it beforehand.
            self._send("PATCH", path, {"metadata": {"labels": {_GPU_PRESENT: "true"}}})

    def _taint_if_cordoned(self, node: Json) -> None:
        """As the node lifecycle controller would, which doesn't run here. Karpenter looks only at the taint."""
        taints, is_cordoned = node["spec"].get("taints") or [], bool(node["spec"].get("unschedulable"))
        others = [taint for taint in taints if taint["key"] != _CORDON["key"]]
        if is_cordoned != (others != taints):
            unchanged = {"resourceVersion": node["metadata"]["resourceVersion"]}
            change = {"metadata": unchanged, "spec": {"taints": [*others, _CORDON] if is_cordoned else others}}
            self._send("PATCH", f"/api/v1/nodes/{node['metadata']['name']}", change)

    def _tend(self, pod: Json, ready_nodes: dict[str, Json]) -> None:
        meta, node = pod["metadata"], pod["spec"].get("nodeName")
        path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}"
        if node and meta.get("deletionTimestamp"):
            self._send("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": meta["uid"]}})
        elif node in ready_nodes and pod["status"]["phase"] == "Pending":
            conditions = _conditions("Initialized", "ContainersReady", "Ready")
            if dig(ready_nodes[node], "metadata", "labels", NEVER_READY):
                conditions[1:] = [condition | {"status": "False"} for condition in conditions[1:]]
            status = {"phase": "Running", "startTime": _now(), "conditions": conditions}
            unchanged = {"resourceVersion": meta["resourceVersion"]}
            self._send("PATCH", f"{path}/status", {"metadata": unchanged, "status": status})

    def _list(self, path: str) -> list[Json]:
        return list(self._http.get(path).raise_for_status().json()["items"])

    def _send(self, method: str, path: str, body: Json) -> None:
        headers = {"Content-Type": "application/strategic-merge-patch+json"} if method == "PATCH" else {}
        response = self._http.request(method, path, json=body, headers=headers)
        if response.is_error and response.status_code not in _OVERTAKEN:
            raise RuntimeError(f"the kubelet's {method} {path}: {response.text}")


@contextlib.contextmanager
def running_kubelet(plane: Plane) -> Iterator[Kubelet]:
    with plane.client() as http, ThreadPoolExecutor(1, "kubelet") as threads:
        kubelet = Kubelet(http, threads)
        try:
            yield kubelet
        finally:
            kubelet.stop()
