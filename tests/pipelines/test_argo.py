"""Workflows that prepare, train, upload and notify, with the real controller and Karpenter."""

import json

from devcluster.objects import apply, pods_in
from tests.autoscaler.builders import is_accelerated, name_of
from tests.builders import GPU, GPU_TOLERATION, accelgate
from tests.pipelines.recording import check_recording
from webhook.kube import dig

STEPS = ("prepare", "train", "upload", "notify")
AIMS = {
    "toleration": {"tolerations": [GPU_TOLERATION]},
    "selector": {"tolerations": [GPU_TOLERATION], "nodeSelector": {"workload": "gpu", "kubernetes.io/os": "linux"}},
}


def argo(kind, name, spec):
    return {"apiVersion": "argoproj.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def step(name):
    resources = {"requests": {"cpu": "250m"}, "limits": {GPU: 1} if name == "train" else {}}
    container = {"image": "app", "command": ["run"], "resources": resources}
    return {"name": name, "metadata": {"labels": {"step": name}}, "container": container}


def main(call):
    return {"name": "main", "steps": [[{"name": name, **call(name)}] for name in STEPS[:3]]}


def from_the_library(name):
    return {"templateRef": {"name": "library", "template": name}}


WHOLE = {"entrypoint": "main", "onExit": "notify", "templates": [main(lambda it: {"template": it}), *map(step, STEPS)]}
LAYOUTS = {
    "inline": WHOLE,
    "workflow-ref": {"workflowTemplateRef": {"name": "library"}},
    "step-ref": {
        "entrypoint": "main",
        "templates": [main(from_the_library)],
        "hooks": {"exit": from_the_library("notify")},
    },
}
LIBRARY = argo("WorkflowTemplate", "library", WHOLE)
WORKFLOWS = [argo("Workflow", f"{aim}-{layout}", LAYOUTS[layout] | AIMS[aim]) for aim in AIMS for layout in LAYOUTS]
NAMES = sorted(map(name_of, WORKFLOWS))


def run_to_the_end(cluster, namespace, count):
    """Lets each pod succeed once it runs. Returns the workflows, and each step's pod with its node."""
    ran = {}

    def ended():
        for pod in pods_in(cluster.plane, namespace):
            if pod["status"]["phase"] == "Running":
                labels, node = pod["metadata"]["labels"], cluster.nodes()[pod["spec"]["nodeName"]]
                ran[f"{labels['workflows.argoproj.io/workflow']} {labels['step']}"] = pod, node
                path = f"/api/v1/namespaces/{namespace}/pods/{name_of(pod)}/status"
                cluster.plane.call("PATCH", path, {"status": {"phase": "Succeeded"}})
        found = cluster.items(f"/apis/argoproj.io/v1alpha1/namespaces/{namespace}/workflows")
        return [it for it in found if dig(it, "status", "finishedAt")]

    cluster.wait_for(lambda: len(ended()) == count, "the workflows to end")
    return {name_of(it): it for it in ended()}, ran


def test_without_accelgate_the_steps_share_the_gpu_nodes(cluster, new_namespace):
    namespace = new_namespace("argo-alone")
    apply(cluster.plane, namespace, [LIBRARY, *WORKFLOWS])
    _, ran = run_to_the_end(cluster, namespace, len(WORKFLOWS))
    assert all(is_accelerated(node) for name, (_, node) in ran.items() if name.startswith("selector"))
    check_recording("argo", {name: pod for name, (pod, _) in ran.items()})


def test_under_redirect_each_workflow_finishes_and_only_its_gpu_step_is_on_a_gpu_node(cluster, new_namespace):
    namespace = new_namespace("argo-redirect", "redirect")
    apply(cluster.plane, namespace, [LIBRARY, *WORKFLOWS])
    workflows, ran = run_to_the_end(cluster, namespace, len(WORKFLOWS))
    assert {name: it["status"]["phase"] for name, it in workflows.items()} == dict.fromkeys(NAMES, "Succeeded")
    on_gpus = {name: is_accelerated(node) for name, (_, node) in ran.items()}
    assert on_gpus == {f"{name} {each}": each == "train" for name in NAMES for each in STEPS}

    def described():
        return cluster.plane.tool("kubectl", "describe", "-n", namespace, "workflow", "selector-inline")

    cluster.wait_for(lambda: "PodRedirected" in described(), "the Event")
    assert "A pod was redirected to CPU nodes (aimed-selector" in described()


def test_the_preflight_names_the_workflows_that_enforce_then_breaks(cluster, new_namespace):
    plane, namespace = cluster.plane, new_namespace("argo-enforce")
    sound = argo("Workflow", "sound", LAYOUTS["workflow-ref"])
    held = [each | {"spec": each["spec"] | {"suspend": True}} for each in (*WORKFLOWS, sound)]
    nightly = {"schedules": ["0 3 29 2 *"], "workflowSpec": LAYOUTS["workflow-ref"] | AIMS["toleration"]}
    apply(plane, namespace, [LIBRARY, *held, argo("CronWorkflow", "nightly", nightly)])

    done = accelgate("check", "--live", "--kubeconfig", plane.kubeconfig, "-n", namespace, "-o", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["namespaces"], report["modes"]) == (
        1,
        {namespace: "denials"},
        {namespace: "redirect"},
    )
    assert [it["name"] for it in report["results"] if it["verdict"] == "rejected"] == ["nightly", *NAMES]

    plane.tool("kubectl", "label", "namespace", namespace, "accelgate.io/mode=enforce")
    cluster.release.wait_until_called(namespace)
    for each in held:
        path = f"/apis/argoproj.io/v1alpha1/namespaces/{namespace}/workflows/{name_of(each)}"
        plane.call("PATCH", path, {"spec": {"suspend": False}})
    workflows, _ = run_to_the_end(cluster, namespace, len(held))
    assert sorted(name for name, it in workflows.items() if it["status"]["phase"] != "Succeeded") == NAMES
    said = json.dumps(workflows["toleration-inline"]["status"]["nodes"])
    assert "Workflow toleration-inline" in said
    assert "mode redirect" in said
