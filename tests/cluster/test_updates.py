"""Pods that change after they were created, and the workloads that pods come from."""

import pytest

from devcluster.objects import add_nodes, apply, pods_in, settled_pods
from devcluster.process import wait_for
from tests.builders import (
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    PRESENT,
    need,
    node,
    pod,
    pool,
    required,
    workload,
)
from tests.cluster.helpers import AIMED, bound_to

TAINTS = [f"{GPU}=true:NoSchedule", "dedicated=ml:NoSchedule"]
POLICY = {"pools": [pool(labels={PRESENT: "true"}, taints=TAINTS)]}
GPU_NODE, CPU_NODE = node("gpu", "g5.12xlarge", {PRESENT: "true"}, TAINTS, {GPU: "4"}), node("cpu", "m5.large")
FULL_NODE = node("full", "m5.large", devices={"pods": "0"})  # a place for a fenced pod, but for room
GATED = {"schedulingGates": [{"name": "example.com/queue"}]}
FLAVOR = {"nodeSelector": {PRESENT: "true"}, "tolerations": [GPU_TOLERATION, {"key": "dedicated", "value": "ml"}]}


def with_a_full_cpu_node(plane, enforcing, release):
    add_nodes(plane, [GPU_NODE, FULL_NODE])
    wait_for(lambda: release.replicas[0].http.get("/policy").json()["cpuPools"], "the CPU node to be known")
    return enforcing(POLICY)


def change(plane, namespace, name="p", tolerations=(), metadata=None, **spec):
    path = f"/api/v1/namespaces/{namespace}/pods/{name}"
    if tolerations:
        spec["tolerations"] = [*plane.call("GET", path)["spec"]["tolerations"], *tolerations]
    body = {"spec": spec, "metadata": metadata or {}}
    return plane.http.patch(path, json=body, headers={"Content-Type": "application/merge-patch+json"})


@pytest.mark.parametrize(
    ("created", "update", "words"),
    [
        (GATED, FLAVOR | {"schedulingGates": None}, "spec.nodeSelector: only accelerator nodes"),
        (GATED, {"affinity": required([need(PRESENT, "Exists")])}, "spec.affinity"),
        ({}, {"tolerations": [GPU_TOLERATION]}, "tolerates the accelerator taint"),
        ({}, {"tolerations": EVERYTHING}, "can't be fenced"),
    ],
)
def test_a_pod_cannot_be_aimed_after_it_was_created(plane, enforcing, release, created, update, words):
    namespace = with_a_full_cpu_node(plane, enforcing, release)
    apply(plane, namespace, [pod(**created)])
    response = change(plane, namespace, **update)
    assert (response.status_code, words in response.text) == (403, True)
    assert change(plane, namespace, tolerations=[{"key": "harmless"}]).is_success


def test_a_gated_pod_that_comes_to_tolerate_everything_is_fenced(plane, enforcing, release):
    namespace = with_a_full_cpu_node(plane, enforcing, release)
    apply(plane, namespace, [pod(affinity=required([need("kubernetes.io/os", "In", "linux")]), **GATED)])
    assert (
        "Fenced"
        in change(plane, namespace, tolerations=EVERYTHING, schedulingGates=None).raise_for_status().headers["warning"]
    )
    wait_for(lambda: "Unschedulable" in str(pods_in(plane, namespace)), "the scheduler")
    add_nodes(plane, [CPU_NODE])
    assert bound_to(plane, namespace, "p") == "cpu"


def test_a_kueue_job_with_a_cpu_launcher_runs(plane, enforcing):
    """With the two ways in which Kueue writes a flavor: into a Job's template, and into a gated pod."""
    add_nodes(plane, [GPU_NODE, CPU_NODE])
    namespace, podset = enforcing(POLICY), {"labels": {"kueue.x-k8s.io/podset": "main"}}

    def job(name, limits):
        template = pod(limits, metadata=podset, restartPolicy="Never", **FLAVOR)
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": template}}

    gated = pod(metadata={"labels": {"kueue.x-k8s.io/managed": "true"}}, **GATED)
    apply(plane, namespace, [job("launcher", {"cpu": 1}), job("worker", {GPU: 1}), gated])
    change(plane, namespace, metadata=podset, schedulingGates=None, **FLAVOR).raise_for_status()
    bound_to(plane, namespace, "p")
    assert [each["spec"]["nodeName"] for each in settled_pods(plane, namespace, 3)] == ["gpu"] * 3


@pytest.mark.parametrize("flags", [[], ["--server-side"]], ids=["client-side", "server-side"])
@pytest.mark.parametrize("rules", [POLICY, {}], ids=["declared", "open"])
def test_an_unchanged_pod_can_be_applied_again(plane, enforcing, rules, flags):
    add_nodes(plane, [GPU_NODE, CPU_NODE])
    namespace, affinity = enforcing(rules), required([need("kubernetes.io/os", "In", "linux")])
    affinity["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] = [
        {"weight": 5, "preference": {"matchExpressions": [need("a", "Exists")]}}
    ]
    tolerations = [{"key": "own", "operator": "Exists"}, GPU_TOLERATION | {"operator": "Equal", "value": "x"}]
    pods = [
        pod({"nvidia.com/gpu.shared": 1}, affinity=affinity, tolerations=tolerations, metadata={"name": "pending"}),
        pod({GPU: 1}, affinity=affinity, metadata={"name": "accelerated"}),
        pod(tolerations=EVERYTHING, affinity=affinity, metadata={"name": "fenced"}),
    ]
    apply(plane, namespace, pods, *flags)
    before = [each["spec"] for each in settled_pods(plane, namespace, 3)]
    assert all(spec["affinity"] != affinity for spec in before[:2])
    apply(plane, namespace, pods, *flags)
    after = [each["spec"] for each in pods_in(plane, namespace)]
    assert [(it["affinity"], len(it["tolerations"])) for it in after] == [
        (it["affinity"], len(it["tolerations"])) for it in before
    ]


def warnings(response):
    return " ".join(response.raise_for_status().headers.get_list("warning"))


def test_a_workload_whose_pods_will_be_denied_gets_a_warning(plane, enforcing, new_namespace, release):
    namespace, warned, audited = enforcing(), new_namespace("warn"), new_namespace("audit")
    release.wait_until_called(audited)

    def post(where, group, plural, raw):
        return warnings(plane.http.post(f"/apis/{group}/v1/namespaces/{where}/{plural}?dryRun=All", json=raw))

    stray = workload("Deployment", AIMED)
    assert "its pods will be denied: spec.template.spec.tolerations[0]: tolerates" in post(
        namespace, "apps", "deployments", stray
    )
    assert "would be denied in enforce mode" in post(warned, "apps", "deployments", stray)
    assert post(audited, "apps", "deployments", stray) == ""
    assert post(namespace, "apps", "deployments", workload("Deployment", pod({GPU: 1}))) == ""
    assert post(namespace, "apps", "daemonsets", workload("DaemonSet", AIMED)) == ""
    template = pod(tolerations=[GPU_TOLERATION], restartPolicy="Never")
    cron = {"metadata": {"name": "c"}, "spec": {"schedule": "@daily", "jobTemplate": {"spec": {"template": template}}}}
    assert "spec.jobTemplate.spec.template.spec.tolerations[0]" in post(namespace, "batch", "cronjobs", cron)


def test_only_a_persons_change_of_a_template_is_sent(plane, enforcing, release):
    namespace, server = enforcing(), release.replicas[0]
    path, before = f"/apis/apps/v1/namespaces/{namespace}/deployments/w", server.metric("accelgate_workloads_total")
    apply(plane, namespace, [workload("Deployment", pod())])
    settled_pods(plane, namespace, 1)
    plane.tool("kubectl", "scale", "deployment/w", "-n", namespace, "--replicas=2")
    plane.call("PATCH", path, {"metadata": {"labels": {"a": "b"}}, "spec": {"replicas": 3}})
    settled_pods(plane, namespace, 3)
    assert server.metric("accelgate_workloads_total") == before + 1
    patch = {"spec": {"template": {"spec": {"tolerations": [GPU_TOLERATION]}}}}
    assert "will be denied" in warnings(
        plane.http.patch(path, json=patch, headers={"Content-Type": "application/merge-patch+json"})
    )


def test_no_other_update_waits_for_a_webhook_that_is_down_and_fails_closed(plane, enforcing, release):
    add_nodes(plane, [CPU_NODE])
    namespace, hold = enforcing(), {"finalizers": ["example.com/hold"]}
    apply(
        plane,
        namespace,
        [pod({GPU: 1}, metadata=hold, **GATED), pod(tolerations=EVERYTHING, metadata={"name": "bound"})],
    )
    bound_to(plane, namespace, "bound")
    release.replicas[0].kill()
    try:
        assert change(plane, namespace, tolerations=[{"key": "a"}]).status_code == 500
        for update in (
            {"metadata": {"labels": {"a": "b"}}},
            {"schedulingGates": None},
            {"metadata": {"finalizers": None}},
        ):
            change(plane, namespace, **update).raise_for_status()
        plane.tool("kubectl", "set", "image", "pod/p", "main=other", "-n", namespace)
        plane.call("PATCH", f"/api/v1/namespaces/{namespace}/pods/p/status", {"status": {"message": "x"}})
        change(plane, namespace, "bound", tolerations=[{"key": "a"}]).raise_for_status()
        apply(plane, namespace, [workload("Deployment", AIMED)])
    finally:
        release.restart()
