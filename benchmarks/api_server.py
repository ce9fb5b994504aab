"""Pod creation through a real API server: the time that admission adds, and a burst."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from benchmarks.common import print_table, resident_mib
from benchmarks.workloads import SPECS, policy
from devcluster.objects import create_namespace
from devcluster.other_webhook import POD_CREATION
from devcluster.plane import Plane, control_plane
from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, installed
from devcluster.server import Server
from webhook.kube.selectors import REQUIRED

SAMPLES, BURST, CLIENTS = 500, 2_000, 32

_FLAGS = ("--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true")
_PATCH = f"""[
  JSONPatch{{op: "add", path: "/spec/tolerations/-", value: {{"key": "nvidia.com/gpu", "operator": "Exists"}}}},
  JSONPatch{{op: "add", path: "/spec/affinity", value: {{"nodeAffinity": {{"{REQUIRED}":
    {{"nodeSelectorTerms": [{{"matchExpressions": [{{"key": "pool", "operator": "Exists"}}]}}]}}}}}}}}]"""


def _add_cel_policy(plane: Plane, namespace: str) -> None:
    base, named = "/apis/admissionregistration.k8s.io/v1beta1", {"metadata": {"name": "minimal"}}
    wants_gpu = "object.spec.containers.exists(c, has(c.resources.limits) && 'nvidia.com/gpu' in c.resources.limits)"
    selector = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    spec = {
        "matchConstraints": {"resourceRules": [POD_CREATION], "namespaceSelector": selector},
        "matchConditions": [{"name": "gpu", "expression": wants_gpu}],
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": _PATCH}}],
    }
    plane.call("POST", f"{base}/mutatingadmissionpolicies", named | {"spec": spec})
    plane.call("POST", f"{base}/mutatingadmissionpolicybindings", named | {"spec": {"policyName": "minimal"}})


def _create(plane: Plane, namespace: str, pod: str) -> tuple[float, str]:
    started = time.perf_counter()
    response = plane.http.post(
        f"/api/v1/namespaces/{namespace}/pods", json={"metadata": {"generateName": "p-"}, "spec": SPECS[pod]}
    )
    seconds = time.perf_counter() - started
    return seconds * 1000, "failed" if response.is_error else "patched" if REQUIRED in response.text else "unpatched"


def _added_time(plane: Plane) -> None:
    turns = {
        "no webhook, GPU pod": ("none", "gpu", "unpatched"),
        "MutatingAdmissionPolicy, GPU pod": ("cel", "gpu", "patched"),
        "accelgate, GPU pod (two calls)": ("enforced", "gpu", "patched"),
        "accelgate, plain pod (no call, backstop on)": ("enforced", "plain", "unpatched"),
    }
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(SAMPLES):
        for name, (namespace, pod, expected) in turns.items():
            milliseconds, outcome = _create(plane, namespace, pod)
            if outcome != expected:
                raise RuntimeError(f"{name}: {outcome}")
            times[name].append(milliseconds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    rows = [
        [name, f"{median:.2f}", f"{median - medians['no webhook, GPU pod']:.2f}"] for name, median in medians.items()
    ]
    print_table("Time to create a pod", ["admission", "median ms", "added ms"], rows)


def _burst(plane: Plane, server: Server) -> None:
    document = yaml.dump({"apiVersion": "v1", "kind": "Pod", "spec": SPECS["gpu"]})
    manifests, done, answers = "---\n".join([document] * 1_900), threading.Event(), []

    def send_manifests() -> None:
        while not done.is_set():
            answers.append(server.http.post("/mutate", content=manifests).status_code)

    with ThreadPoolExecutor(CLIENTS + 2) as pool:
        senders = [pool.submit(send_manifests) for _ in range(2)]
        started = time.monotonic()
        try:
            results = list(pool.map(lambda _: _create(plane, "enforced", "gpu"), range(BURST)))
        finally:
            done.set()
        seconds = time.monotonic() - started
    for sender in senders:
        sender.result()
    outcomes = [outcome for _, outcome in results]
    print(
        f"\nBurst of {BURST:,} pods from {CLIENTS} clients in {seconds:.0f} s: {outcomes.count('failed')} failed, "
        f"{outcomes.count('unpatched')} unpatched, slowest "
        f"{max(results)[0]:.0f} ms. Meanwhile /mutate got manifests of "
        f"{len(manifests) / 1e6:.1f} MB and answered {answers}. Peak resident "
        f"memory: {resident_mib(server, 'VmHWM'):.0f} MiB"
    )


def run(_folder: Path) -> None:
    with control_plane(*_FLAGS) as plane, installed(plane, FAIL_CLOSED | {"policy": policy(1)}) as release:
        create_namespace(plane, "none")
        _add_cel_policy(plane, create_namespace(plane, "cel"))
        release.wait_until_called(create_namespace(plane, "enforced", "enforce"))
        wait_for(lambda: _create(plane, "cel", "gpu")[1] == "patched", "the MutatingAdmissionPolicy")
        release.wait_until_in_force()
        _added_time(plane)
        _burst(plane, release.replicas[0])
