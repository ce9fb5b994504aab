"""The monitor with the chart's own rights, beside a real API server and its controllers."""

import itertools
import threading

import pytest

from devcluster.kubelet import NEVER_READY, running_kubelet
from devcluster.monitor import running_monitor, why_not_evicted
from devcluster.objects import add_nodes, apply, pods_in, settled_pods
from devcluster.process import wait_for
from devcluster.release import NAMESPACE, installed
from tests.builders import EVERYTHING, GPU, PRESENT, container, node, owned_by, pod, workload
from tests.cluster.helpers import dry_run
from tests.scanned import AUTOSCALER, DO_NOT_DISRUPT, GROUP, SAFE, TAINT
from webhook.capacity.prices import load_prices
from webhook.cluster.client import Cluster
from webhook.installation.probe import probe
from webhook.monitor.cycle import CompletedCycle, Monitor, Settings
from webhook.monitor.in_flight import LEASE

VALUES = {"monitor": {"enabled": True, "evictAfter": "1h"}}
QUICK, ACCOUNT = ("--interval=200ms", "--evict-after=0s"), "accelgate-monitor"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def release(plane):
    """It fails open, as a default install does."""
    with running_kubelet(plane), installed(plane, VALUES) as running:
        plane.call("POST", "/api/v1/namespaces/kube-system/configmaps", AUTOSCALER)
        yield running
        plane.call("DELETE", f"/api/v1/namespaces/kube-system/configmaps/{AUTOSCALER['metadata']['name']}")


def stray(name="web", kind="Deployment", spec=None, **more):
    made = workload(kind, pod(**{"tolerations": EVERYTHING, **more}), name)
    made["spec"] |= spec or {}
    del made["spec"]["template"]["metadata"]["name"]
    return made


def budget(allowed):
    spec = {"maxUnavailable": allowed, "selector": {"matchLabels": {"app": "web"}}}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": spec}


class Scene:
    """A GPU node with pods from before their namespace opted in, and then a CPU node."""

    def __init__(self, release, namespace, *objects, pods=1):
        self.release, self.plane, self.namespace = release, release.plane, namespace
        self.node = f"gpu-{next(_numbers)}"
        labels = {PRESENT: "true", "scene": self.node, **GROUP}
        add_nodes(self.plane, [node(self.node, "g5.xlarge", labels, [TAINT], {GPU: "1"})])
        apply(self.plane, namespace, objects)
        self.before = {it["metadata"]["uid"] for it in settled_pods(self.plane, namespace, pods)}
        wait_for(lambda: all(it["status"]["phase"] == "Running" for it in self.pods()), "the pods to run")
        wait_for(self.is_whole, "the controllers")
        add_nodes(self.plane, [node("cpu", "m5.large")])

    def is_whole(self):
        base = f"/apis/apps/v1/namespaces/{self.namespace}"
        lists = (self.plane.call("GET", f"{base}/{kind}") for kind in ("deployments", "replicasets", "statefulsets"))
        return all(
            it["status"].get("availableReplicas") == it["spec"]["replicas"] for each in lists for it in each["items"]
        )

    def set_ready(self, name, status):
        conditions = [{"type": "Ready", "status": status}]
        self.plane.call(
            "PATCH", f"/api/v1/namespaces/{self.namespace}/pods/{name}/status", {"status": {"conditions": conditions}}
        )

    def evicted(self):
        return len(
            self.before - {it["metadata"]["uid"] for it in self.pods() if "deletionTimestamp" not in it["metadata"]}
        )

    def opt_in(self, mode="enforce"):
        self.plane.call(
            "PATCH", f"/api/v1/namespaces/{self.namespace}", {"metadata": {"labels": {"accelgate.io/mode": mode}}}
        )
        self.release.wait_until_called(self.namespace)
        if mode == "enforce":  # there is no firm fence until the webhook has seen the CPU node
            drifting = pod(tolerations=EVERYTHING)
            wait_for(lambda: "requiredDuring" in dry_run(self.plane, self.namespace, drifting).text, "a firm fence")

    def pods(self):
        return pods_in(self.plane, self.namespace)

    def untouched(self):
        return not self.evicted()

    def wait_until_moved(self):
        wait_for(lambda: {it["spec"].get("nodeName") for it in self.pods()} == {"cpu"}, "the strays to move")

    def events(self, reason):
        listed = self.plane.call("GET", f"/api/v1/namespaces/{self.namespace}/events")["items"]
        return [event for event in listed if event["reason"] == reason]


@pytest.fixture
def scene(release, new_namespace):
    yield lambda *objects, **more: Scene(release, new_namespace(), *objects, **more)
    release.plane.call("DELETE", LEASES)


class Interrupted(Cluster):
    """Lets a test act between the monitor's plan and its eviction."""

    def __init__(self, plane):
        super().__init__(str(plane.kubeconfig_of(NAMESPACE, ACCOUNT)))
        self.before_evicting = lambda: None

    def send(self, method, path, *arguments, **query):
        if path.endswith("/eviction"):
            self.before_evicting()
        return super().send(method, path, *arguments, **query)


@pytest.fixture
def start(release):
    """Starts a monitor in this process, whose turns the test takes."""
    stop = threading.Event()

    def started(evict_after=0, cluster=None, startup=600):
        settings = Settings(None, load_prices(), 0, evict_after, startup)
        monitor = Monitor(cluster or Interrupted(release.plane), settings, stop)
        wait_for(lambda: not monitor.watching.is_starting, "the watches")
        return monitor

    yield started
    stop.set()


def turn(monitor, here):
    monitor.cycle()
    assert isinstance(monitor.latest, CompletedCycle), monitor.latest
    blocker = monitor.latest.eviction_blockers.get(here.node)
    return blocker.message if blocker else ""


FORGED = pod(tolerations=EVERYTHING, metadata=owned_by("ReplicaSet", "none"))
FORGED["metadata"]["ownerReferences"][0]["apiVersion"] = "unknown.example/v1"  # so that it isn't collected
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}
# The objects, how many pods they make, and the reason.
CONDITIONS = {
    "a busy node": ([stray(), pod({GPU: 1})], 2, "a device is in use"),
    "a replacement that would be denied": ([stray(nodeSelector={PRESENT: "true"})], 1, "would be denied"),
    "a bare pod": ([pod(tolerations=EVERYTHING)], 1, "no controller"),
    "a controller that doesn't exist": ([FORGED], 1, "its controller is gone"),
    "a spent budget": ([stray(), budget(0)], 1, "too few disruptions"),
    "do-not-disrupt": ([stray(annotations={DO_NOT_DISRUPT: "true"})], 1, "do-not-disrupt"),
    "local data": ([stray(volumes=[{"name": "cache", "emptyDir": {}}])], 1, "local data"),
    "NVIDIA's variable": (
        [stray(containers=[container(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}])])],
        1,
        "may use a device",
    ),
    "NVIDIA's runtime class": ([RUNTIME_CLASS, stray(runtimeClassName="nvidia")], 1, "may use a device"),
    "a second stray that can't be moved": ([stray(), stray("z", annotations={SAFE: "false"})], 2, "safe-to-evict"),
}


@pytest.mark.parametrize("condition", CONDITIONS)
def test_nothing_is_evicted_with(condition, scene, start):
    objects, pods, words = CONDITIONS[condition]
    here = scene(*objects, pods=pods)
    here.opt_in()
    assert words in turn(start(), here)
    assert here.untouched()


def test_nothing_is_evicted_in_warn_or_too_early_or_without_the_flag(scene, start):
    here = scene(stray())
    here.opt_in("warn")
    assert "mode warn" in turn(start(), here)
    here.opt_in()
    assert "not been idle for long enough" in turn(start(evict_after=600), here)
    assert turn(start(evict_after=None), here) == ""
    assert here.untouched()


def test_nothing_is_evicted_when_only_the_template_shows_a_denial(scene, start):
    """A running pod doesn't show that its author, not the scheduler, set nodeName."""
    pinned = stray("z", nodeName=f"gpu-{next(_numbers) + 1}")
    here = scene(stray(), pinned, pods=2)
    here.opt_in()
    assert "its replacement would be denied" in turn(start(), here)
    assert here.untouched()


def test_nothing_is_evicted_when_a_gpu_pod_arrives_at_the_last_moment(plane, scene, start):
    here, cluster = scene(stray()), Interrupted(plane)
    here.opt_in()
    cluster.before_evicting = lambda: apply(plane, here.namespace, [pod({GPU: 1}, nodeName=here.node)])
    assert "has just arrived" in turn(start(cluster=cluster), here)
    assert here.untouched()


def test_nothing_is_evicted_when_the_second_strays_budget_is_spent_at_the_last_moment(plane, scene, start):
    here, cluster = scene(stray("a"), stray(), pods=2), Interrupted(plane)
    here.opt_in()
    cluster.before_evicting = lambda: apply(plane, here.namespace, [budget(0)])
    assert "its eviction is refused" in turn(start(cluster=cluster), here)
    assert here.untouched()


def test_nothing_is_evicted_while_the_installed_policy_cannot_be_read(plane, scene, start):
    here, cluster = scene(stray()), Interrupted(plane)
    here.opt_in()
    binding = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}/rolebindings/{ACCOUNT}"
    subjects, policy = plane.call("GET", binding)["subjects"], f"/api/v1/namespaces/{NAMESPACE}/configmaps/accelgate"
    plane.call("PATCH", binding, {"subjects": None})
    try:
        wait_for(lambda: cluster.send("GET", policy).status == 403, "the right to end")
        assert "policy can't be read" in turn(start(), here)
        assert here.untouched()
    finally:
        plane.call("PATCH", binding, {"subjects": subjects})
        wait_for(lambda: cluster.send("GET", policy).status == 200, "the right to be back")


def test_a_dead_webhook_stops_eviction_until_it_is_back(release, scene, start):
    here = scene(stray())
    here.opt_in()
    release.replicas[0].kill()
    monitor = start()
    try:
        assert "the webhook did not answer" in turn(monitor, here)
        assert here.untouched()
    finally:
        release.restart()
    release.wait_until_called(here.namespace)
    wait_for(lambda: turn(monitor, here) == "", "the eviction")
    here.wait_until_moved()


def test_a_stray_that_returns_is_not_evicted_again(plane, scene, start):
    here, cluster = scene(stray()), Interrupted(plane)
    here.opt_in()
    calls, path = itertools.count(), f"/api/v1/namespaces/{here.namespace}"

    def leave_the_replacement_unfenced():
        if next(calls) == 1:  # the first is the dry run
            plane.call("PATCH", path, {"metadata": {"labels": {"accelgate.io/mode": "off"}}})
            plane.call("DELETE", "/api/v1/nodes/cpu")
            wait_for(lambda: not probe(cluster, here.namespace).modes, "the webhook to be passed by")

    cluster.before_evicting, monitor = leave_the_replacement_unfenced, start(cluster=cluster)
    assert turn(monitor, here) == ""
    wait_for(
        lambda: not here.untouched() and [it["status"]["phase"] for it in here.pods()] == ["Running"], "its return"
    )
    here.before = {it["metadata"]["uid"] for it in here.pods()}
    add_nodes(plane, [node("cpu", "m5.large")])
    here.opt_in()
    wait_for(lambda: "it came back" in turn(monitor, here), "the monitor to notice")
    assert here.untouched()
    assert [len(here.events(reason)) for reason in ("StrayEvicted", "StrayReturned")] == [1, 1]

    turn(start(startup=0), here)  # a new monitor
    assert f"came back to the accelerator node {here.node}" in here.events("ReplacementStuck")[0]["message"]
    assert here.untouched()


def test_nothing_is_evicted_from_a_statefulset_with_an_unready_pod(plane, scene, start):
    here = scene(stray(kind="StatefulSet", spec={"replicas": 3}), pods=3)
    here.set_ready("web-0", "False")
    here.opt_in()
    wait_for(lambda: not here.is_whole(), "the StatefulSet to notice")
    assert "only 2 of its 3 pods are Ready" in turn(start(), here)
    assert here.untouched()


@pytest.mark.parametrize(
    ("kind", "spec"), [("StatefulSet", {"updateStrategy": {"type": "OnDelete"}}), ("ReplicaSet", {})]
)
def test_an_eviction_rolls_out_no_staged_template(kind, spec, plane, scene, start):
    here, monitor = scene(stray(kind=kind, spec=spec)), start()
    plane.tool("kubectl", "set", "image", "-n", here.namespace, f"{kind}/web", "main=broken")
    here.opt_in()
    wait_for(lambda: "its template has changed" in turn(monitor, here), "the refusal")
    assert here.untouched()
    plane.tool("kubectl", "set", "image", "-n", here.namespace, f"{kind}/web", "main=app")
    wait_for(lambda: turn(monitor, here) == "", "the eviction")
    here.wait_until_moved()


def test_replicas_move_one_by_one_within_a_quota_and_a_limit_range(plane, scene, start):
    minimum = {"limits": [{"type": "Container", "min": {"cpu": "100m", "memory": "64Mi"}}]}
    limits = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "l"}, "spec": minimum}
    here, monitor = scene(limits, stray(spec={"replicas": 3}), pods=3), start()
    here.opt_in()

    def allow(count):
        quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}}
        apply(plane, here.namespace, [quota | {"spec": {"hard": {"pods": count}}}])
        path = f"/api/v1/namespaces/{here.namespace}/resourcequotas/q"
        wait_for(lambda: plane.call("GET", path)["status"].get("hard") == {"pods": count}, "the quota")

    allow("3")
    wait_for(lambda: "exceeded quota" in dry_run(plane, here.namespace, pod()).text, "the quota to be in force")
    wait_for(lambda: "exceeded quota" in turn(monitor, here), "the refusal")
    assert here.untouched()
    allow("4")

    def moved_with_two_always_running():
        turn(monitor, here)
        assert (
            sum(it["status"]["phase"] == "Running" and "deletionTimestamp" not in it["metadata"] for it in here.pods())
            >= 2
        )
        return here.evicted() == 3

    wait_for(moved_with_two_always_running, "the replicas to move")
    here.wait_until_moved()


def halted(monitor):
    return monitor.metrics.registry.get_sample_value("accelgate_eviction_halted")


def test_a_replacement_that_never_gets_ready_costs_one_pod_also_across_a_restart(plane, scene, start):
    here, first = scene(stray("a"), stray("b"), stray("c"), pods=3), start()
    plane.call("PATCH", "/api/v1/nodes/cpu", {"metadata": {"labels": {NEVER_READY: "true"}}})
    here.opt_in()
    wait_for(lambda: "is not Ready" in turn(first, here), "the replacement to start")
    wait_for(lambda: all(it["status"]["phase"] == "Running" for it in here.pods()), "its probe to fail")
    assert (halted(first), here.events("ReplacementStuck")) == (0, [])

    second = start(startup=0)
    for monitor in (first, second) * 3:
        assert f"eviction waits for Deployment {here.namespace}/a" in turn(monitor, here)
    [event] = here.events("ReplacementStuck")
    assert (here.evicted(), halted(second), event["involvedObject"]["name"]) == (1, 1, "a")
    assert "is on the node cpu, and is not Ready" in event["message"]
    assert second.metrics.registry.get_sample_value("accelgate_evictions_total", {"result": "failed"}) == 1

    # It goes on when that workload is gone, and when the next is whole.
    plane.tool("kubectl", "delete", "-n", here.namespace, "deployment/a")
    wait_for(lambda: "/b: b-" in turn(second, here), "the next eviction")
    new = wait_for(
        lambda: [
            it
            for it in here.pods()
            if it["metadata"]["name"].startswith("b-")
            and it["spec"].get("nodeName") == "cpu"
            and it["status"]["phase"] == "Running"
        ],
        "its replacement",
    )
    assert here.evicted() == 2
    plane.call("PATCH", "/api/v1/nodes/cpu", {"metadata": {"labels": {NEVER_READY: None}}})
    here.set_ready(new[0]["metadata"]["name"], "True")
    wait_for(lambda: "no stray" in turn(second, here) and not plane.call("GET", LEASES)["items"], "the last eviction")
    assert (here.evicted(), halted(second)) == (3, 0)


def test_a_monitor_that_dies_before_its_eviction_holds_up_the_next_only_for_a_while(plane, scene, start, monkeypatch):
    here, cluster, calls = scene(stray()), Interrupted(plane), itertools.count()
    here.opt_in()
    cluster.before_evicting = lambda: 1 / (1 - next(calls))  # the first call is the dry run
    start(cluster=cluster).cycle()
    monitor = start()
    assert "has not been evicted yet" in turn(monitor, here)
    monkeypatch.setattr("webhook.monitor.in_flight._EVICTION_SECONDS", 0)
    assert turn(monitor, here) == ""
    here.wait_until_moved()


def test_a_damaged_record_halts_eviction(plane, scene, start):
    here, monitor = scene(stray()), start()
    here.opt_in()
    plane.call("POST", LEASES, {"metadata": {"name": LEASE, "annotations": {"accelgate.io/eviction": "{}"}}})
    wait_for(lambda: "is damaged; delete it" in turn(monitor, here), "the refusal")
    assert (here.untouched(), halted(monitor)) == (True, 1)


def test_two_monitors_evict_each_stray_once(release, scene):
    here = scene(stray(), stray("api"), budget(1), pods=2)
    with running_monitor(release, *QUICK) as one, running_monitor(release, *QUICK) as two:
        why_not_evicted(two, here.node, "mode off")
        here.opt_in()
        here.wait_until_moved()
        for monitor in (one, two):
            why_not_evicted(monitor, here.node, "no stray")
        assert sum(it.metric("accelgate_evictions_total", result="evicted") for it in (one, two)) == 2
        lines = one.events("evicted") + two.events("evicted")
    assert [f"node {here.node} ($1.01 an hour" in line["reason"] for line in lines] == [True, True]
    assert sorted(it["involvedObject"]["name"] for it in here.events("StrayEvicted")) == ["api", "web"]


def test_a_holder_gets_one_event_with_its_cost_and_fix(plane, scene, start):
    here = scene(stray(nodeSelector={PRESENT: "true"}))
    for monitor in (start(), start()):
        for _ in range(3):
            turn(monitor, here)
    assert len(here.events("HoldsIdleNode")) == 1
    described = plane.tool("kubectl", "describe", "-n", here.namespace, "deployment/web")
    assert all(words in described for words in ("$1.01 an hour", f"kubectl edit -n {here.namespace} deployment/web"))


def test_the_monitor_can_create_no_pod_and_its_own_pod_meets_the_restricted_profile(plane, release, new_namespace):
    namespace, cluster = new_namespace(), Interrupted(plane)
    path = f"/api/v1/namespaces/{namespace}/pods"
    assert cluster.send("POST", path, pod(), dryRun="All").status == 201
    assert "only as a dry run" in cluster.send("POST", path, pod()).body["message"]

    plane.tool("kubectl", "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    wait_for(lambda: cluster.send("POST", path, pod(), dryRun="All").status == 403, "the profile to be in force")
    spec = plane.call("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{ACCOUNT}")["spec"]["template"]["spec"]
    own = pod(**spec | {"serviceAccountName": "default", "serviceAccount": "default"})
    assert cluster.send("POST", path, own, dryRun="All").status == 201
