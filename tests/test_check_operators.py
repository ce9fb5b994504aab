"""`check` on the workloads whose pods an operator assembles."""

import pytest

from tests.builders import GPU, GPU_TOLERATION, container, owned_by, pod
from tests.test_check import custom, results, verdicts


def test_argo_steps_inherit_the_workflows_tolerations():
    patch = 'containers: [{name: main, resources: {limits: {nvidia.com/gpu: "{{workflow.parameters.gpus}}"}}}]'
    spec = {
        "arguments": {"parameters": [{"name": "gpus", "value": 2}]},
        "tolerations": [GPU_TOLERATION],
        "templates": [
            {"container": {"image": "x"}, "podSpecPatch": patch},
            {"script": {"image": "x"}},
            {"steps": [[{"inline": {"container": container({GPU: 1})}}]]},
        ],
    }
    found = results(custom("CronWorkflow", {"workflowSpec": spec}, "argoproj.io"))
    assert [each.verdict for each in found] == ["accelerated", "rejected", "accelerated"]
    assert [each["name"] for each in found[0].pod["spec"]["containers"]] == ["wait", "main"]


def test_kserve_components():
    spec = {
        "predictor": {"model": {"modelFormat": {"name": "x"}, "resources": {"limits": {GPU: 1}}}},
        "transformer": {"containers": [container()]},
    }
    assert verdicts(custom("InferenceService", spec, "serving.kserve.io")) == ["accelerated", "untouched"]
    from_runtime = {"predictor": {"model": {"runtime": "vllm"}, "tolerations": [GPU_TOLERATION]}}
    assert verdicts(custom("InferenceService", from_runtime, "serving.kserve.io")) == ["unknown"]


def test_sparks_own_node_selector_counts():
    conf = {"spark.kubernetes.driver.node.selector.node.kubernetes.io/instance-type": "g5.xlarge"}
    assert verdicts(custom("SparkApplication", {"sparkConf": conf}, "sparkoperator.k8s.io")) == [
        "rejected",
        "untouched",
    ]


def test_an_argo_step_inherits_from_its_nearest_caller():
    aimed = {"tolerations": [GPU_TOLERATION]}
    templates = [
        {
            "name": "outer",
            "dag": {"tasks": [{"template": "both"}, {"template": "inner"}, {"template": "own"}]},
            **aimed,
        },
        {"name": "inner", "steps": [[{"template": "both"}, {"template": "deep"}]]},
        {"name": "both", "container": {}},
        {"name": "deep", "container": {}},
        {"name": "own", "container": {}, "tolerations": [{"key": "spot", "operator": "Exists"}]},
        {"name": "with-inline", "steps": [[{"name": "a", "inline": {"container": {}}}]], **aimed},
    ]
    found = results(custom("Workflow", {"entrypoint": "outer", "templates": templates}, "argoproj.io"))
    assert [(each.template.path.removeprefix("spec.templates"), each.verdict) for each in found] == [
        ("[2] in outer", "rejected"),
        ("[2] in inner", "untouched"),
        ("[3]", "untouched"),
        ("[4]", "untouched"),
        ("[5].a", "rejected"),
    ]


@pytest.mark.parametrize("level", ["step", "workflow"])
def test_argos_claims_count(level):
    claims = {"resourceClaims": [{"name": "a", "resourceClaimTemplateName": "x"}]}
    step = {"container": {}, "tolerations": [GPU_TOLERATION]}
    spec = {"templates": [step | claims]} if level == "step" else {"templates": [step], **claims}
    devices = {"requests": [{"exactly": {"deviceClassName": "gpu.nvidia.com"}}]}
    claim = custom("ResourceClaimTemplate", {"spec": {"devices": devices}}, "resource.k8s.io")
    assert verdicts(custom("Workflow", spec, "argoproj.io"), claim) == ["accelerated"]
    assert verdicts(custom("Workflow", spec, "argoproj.io")) == ["unknown"]


@pytest.mark.parametrize(("resources", "head"), [({}, "unknown"), ({"limits": {GPU: 1}}, "accelerated")])
def test_kserve_gives_gpus_to_a_multi_node_predictor(resources, head):
    predictor = {"model": {"storageUri": "x", "resources": resources}, "tolerations": [GPU_TOLERATION]}
    spec = {"predictor": predictor | {"workerSpec": {"containers": [container()]}}}
    assert verdicts(custom("InferenceService", spec, "serving.kserve.io")) == [head, "unknown"]


@pytest.mark.parametrize("main", [container(name="spark-kubernetes-driver"), {"name": "base"}])
def test_a_tools_pod_template_is_not_rejected_unless_it_really_ran(main):
    raw = pod(containers=[main], tolerations=[GPU_TOLERATION])
    assert verdicts(raw, raw | {"metadata": {"name": "p", "uid": "1"}}) == ["unknown", "rejected"]


def test_an_operators_daemonset_is_not_taken_for_the_built_in_one():
    metadata = owned_by("DaemonSet") | {"uid": "1"}
    metadata["ownerReferences"][0]["apiVersion"] = "apps.kruise.io/v1alpha1"
    assert verdicts(pod(tolerations=[GPU_TOLERATION], metadata=metadata)) == ["rejected"]


def argo(kind, name, spec, **more):
    spec = {"workflowSpec": spec} if kind == "CronWorkflow" else spec
    return custom(kind, spec, "argoproj.io") | {"metadata": {"name": name, **more}}


STEPS = {
    "entrypoint": "main",
    "onExit": "notify",
    "templates": [
        {"name": "main", "steps": [[{"name": "a", "template": "train"}]]},
        {"name": "train", "container": container({GPU: 1})},
        {"name": "notify", "container": {"image": "x"}},
        {"name": "unused", "container": {"image": "x"}},
    ],
}
AIMED = {"tolerations": [GPU_TOLERATION]}


def of_the_run(*objects):
    return [
        (it.template.path.rpartition("[")[2][:1], it.verdict) for it in results(*objects) if it.object.name == "run"
    ]


@pytest.mark.parametrize("kind", ["Workflow", "CronWorkflow"])
@pytest.mark.parametrize("scope", ["", "Cluster"])
def test_a_workflow_is_judged_with_the_steps_that_it_runs_of_its_template(kind, scope):
    reference = {"workflowTemplateRef": {"name": "lib", "clusterScope": bool(scope)}}
    run = argo(kind, "run", reference | AIMED, namespace="a")
    library = argo(f"{scope}WorkflowTemplate", "lib", STEPS, **({} if scope else {"namespace": "a"}))
    assert of_the_run(run, library) == [("1", "accelerated"), ("2", "rejected")]
    elsewhere = argo("WorkflowTemplate", "lib", STEPS, namespace="b")
    assert [verdict for _, verdict in of_the_run(run, elsewhere)] == ["unknown"]


def test_a_workflows_tolerations_are_merged_with_its_templates():
    run = argo("Workflow", "run", {"workflowTemplateRef": {"name": "lib"}, "tolerations": [{"key": "spot"}]})
    assert ("2", "rejected") in of_the_run(run, argo("WorkflowTemplate", "lib", STEPS | AIMED))


def test_a_started_workflow_keeps_to_the_template_that_it_stored():
    run = argo("Workflow", "run", {"workflowTemplateRef": {"name": "lib"}})
    run["status"] = {"storedWorkflowTemplateSpec": STEPS | AIMED}
    assert ("2", "rejected") in of_the_run(run, argo("WorkflowTemplate", "lib", STEPS))


NOTIFY = {"templateRef": {"name": "lib", "template": "notify"}}


@pytest.mark.parametrize(
    ("spec", "verdicts"),
    [
        ({"templates": [{"steps": [[NOTIFY]]}], **AIMED}, ["rejected"]),
        ({"templates": [{"dag": {"tasks": [NOTIFY]}, **AIMED}]}, ["rejected"]),
        ({"templates": [{"steps": [[{"hooks": {"exit": NOTIFY}}]]}], **AIMED}, ["rejected"]),
        ({"hooks": {"exit": NOTIFY}, **AIMED}, ["rejected"]),
        ({"templates": [{"steps": [[NOTIFY]]}]}, ["untouched"]),  # the template's own spec doesn't count
        ({"templates": [{"steps": [[{"templateRef": {"name": "lib", "template": "main"}}]]}]}, ["accelerated"]),
        ({"templates": [{"steps": [[{"templateRef": {"name": "lib", "template": "gone"}}]]}]}, ["unknown"]),
        ({"templates": [{"name": "a", "steps": [[{"template": "a"}, NOTIFY]]}], **AIMED}, ["rejected"]),
        (
            {"templates": [{"resource": {"action": "create", "manifest": "kind: SparkApplication"}}]},
            ["untouched", "unknown"],
        ),
    ],
)
def test_a_step_from_another_object_inherits_from_the_workflow_that_runs_it(spec, verdicts):
    found = of_the_run(argo("Workflow", "run", spec), argo("WorkflowTemplate", "lib", STEPS | AIMED))
    assert [verdict for _, verdict in found] == verdicts


def test_a_pod_that_its_operator_completes_is_unknown_unless_it_shows_a_device():
    def partial(**more):
        return custom("Engine", {"podTemplate": {"spec": {"containers": [{"name": "engine", **more}]}}})

    assert verdicts(partial(), partial(resources={"limits": {GPU: 1}})) == ["unknown", "accelerated"]
    assert verdicts({"apiVersion": "kaito.sh/v1beta1", "kind": "Workspace", "inference": {}}) == ["unknown"]


@pytest.mark.parametrize("group", ["kyverno.io", "policies.kyverno.io", "mutations.gatekeeper.sh"])
def test_a_policy_about_pods_makes_none(group):
    assert verdicts(custom("Policy", {"patch": pod({GPU: "?*"})}, group)) == []


def test_a_count_that_argo_fills_in_is_unknown():
    step = {"container": {}, "metadata": {"annotations": {"accelgate.io/gpu": "{{inputs.parameters.n}}"}}}
    assert verdicts(argo("Workflow", "run", {"templates": [step]})) == ["unknown"]
