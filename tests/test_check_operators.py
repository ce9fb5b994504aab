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
