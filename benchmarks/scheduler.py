"""How many pods a second the real scheduler binds at 1,000 nodes, without and with packing."""

import itertools
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonpatch

from benchmarks.common import print_table
from devcluster.objects import add_nodes, create_namespace
from devcluster.plane import Plane, control_plane
from devcluster.process import Process
from webhook.decision.engine import decide
from webhook.kube import Json
from webhook.kube.snapshot import Snapshot
from webhook.policy.load import validate
from webhook.policy.model import Policy

_GPU = "nvidia.com/gpu"
_GPU_NODES, _CPU_NODES, _GPUS_A_NODE = 900, 100, 8
_RUNNING, _NEW = (0, 2000, 6000), 500
_PODS = "/api/v1/namespaces/jobs/pods"


def run(_folder: Path) -> None:
    without, packed = measure(packing=False), measure(packing=True)
    print_table(
        f"Pods bound a second, and the scheduler's CPU time for each, on {_GPU_NODES + _CPU_NODES:,} nodes",
        [f"{_NEW} new pods", "without packing", "with packing"],
        [[case, without[case], packed[case]] for case in without],
    )


def measure(packing: bool) -> dict[str, str]:
    gpu_pod, cpu_pod = (_admitted(limits, packing) for limits in ({_GPU: 1}, {}))
    results = {}
    with control_plane() as plane:
        create_namespace(plane, "jobs")
        add_nodes(plane, map(_node, range(_GPU_NODES + _CPU_NODES)))
        for before, running in itertools.pairwise((0, *_RUNNING)):
            nodes = (f"node-{number % _GPU_NODES}" for number in range(before, running))
            _create(plane, (gpu_pod | {"spec": gpu_pod["spec"] | {"nodeName": node}} for node in nodes))
            results[f"GPU pods, beside {running:,} others"] = _schedule(plane, gpu_pod)
        results[f"CPU pods, beside {running:,} GPU pods"] = _schedule(plane, cpu_pod)
    return results


def _node(number: int) -> Json:
    has_gpus = number < _GPU_NODES
    return {
        "metadata": {"name": f"node-{number}"},
        "spec": {"taints": [{"key": _GPU, "effect": "NoSchedule"}] if has_gpus else []},
        "status": {"allocatable": {_GPU: str(_GPUS_A_NODE)} if has_gpus else {}},
    }


def _admitted(limits: Json, packing: bool) -> Json:
    container = {"name": "main", "image": "job", "resources": {"requests": {"cpu": "1"}, "limits": limits}}
    spec = {"containers": [container], "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 0}
    pod, policy = {"metadata": {"generateName": "job-"}, "spec": spec}, Policy(validate({"packing": packing}, "policy"))
    return dict(jsonpatch.apply_patch(pod, decide(pod, "jobs", "someone", policy, Snapshot()).patch))


def _create(plane: Plane, pods: Iterable[Json]) -> None:
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda pod: plane.call("POST", _PODS, pod)["kind"], pods))


def _schedule(plane: Plane, pod: Json) -> str:
    """The pods wait for a scheduler that starts afresh. It is timed from its first binding to its last."""
    labels = pod["metadata"].get("labels", {}) | {"new": "true"}
    _create(plane, [pod | {"metadata": pod["metadata"] | {"labels": labels}}] * _NEW)
    bound = {"watch": "true", "resourceVersion": "0", "labelSelector": "new", "fieldSelector": "spec.nodeName!="}
    with plane.http.stream("GET", _PODS, params=bound) as watch, plane.start_scheduler([]) as scheduler:
        events = watch.raise_for_status().iter_lines()
        next(events)
        started, used = time.monotonic(), _cpu_seconds(scheduler)
        count = len(list(itertools.islice(events, _NEW - 1)))
        seconds, used = time.monotonic() - started, _cpu_seconds(scheduler) - used
    plane.call("DELETE", _PODS, labelSelector="new")
    return f"{count / seconds:,.0f} ({1000 * used / count:.1f} ms)"


def _cpu_seconds(process: Process) -> float:
    user, system = Path(f"/proc/{process.popen.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
