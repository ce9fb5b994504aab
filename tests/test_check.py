import csv
import json

import pytest
import yaml

from tests.builders import (
    CORE,
    DEFAULT,
    EVERYTHING,
    EXAMPLES,
    GPU,
    GPU_TOLERATION,
    MANIFESTS,
    NEURON,
    container,
    example_policy,
    needs_manifests,
    owned_by,
    pod,
    pool,
    review,
    workload,
)
from tests.in_process import accelgate
from webhook.check.report import Assumptions, judge_all
from webhook.documents.objects import objects_in, read_objects
from webhook.documents.reader import read_documents
from webhook.kube.snapshot import Snapshot
from webhook.policy.load import parse_policy

GPU_POD = pod({GPU: 1})
TEMPLATE = {"spec": GPU_POD["spec"]}
INDEX = (
    list(csv.DictReader((MANIFESTS / "index.tsv").read_text().splitlines(), delimiter="\t"))
    if MANIFESTS.exists()
    else []
)


def results(*objects, rules=DEFAULT, **assume):
    inputs = objects_in(read_documents(json.dumps(objects).encode(), "in"))
    found = list(judge_all(inputs, Assumptions(rules, Snapshot(), **assume)))
    assert inputs.errors == []
    return found


def verdicts(*objects, **more):
    return [each.verdict for each in results(*objects, **more)]


def custom(kind, spec, group="example.com"):
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec}


@needs_manifests
@pytest.mark.parametrize("row", INDEX, ids=lambda row: row["file"])
def test_public_manifests(row):
    if row["expected"] == "pools":
        done = accelgate("pools", MANIFESTS / row["file"])
        assert done.returncode == 0
        assert bool(parse_policy(done.stdout.encode(), "out").pools) is ("instance-selector" not in row["file"])
        return
    inputs = read_objects([str(MANIFESTS / row["file"])])
    found = sorted(each.verdict for each in judge_all(inputs, Assumptions(DEFAULT, Snapshot())))
    special = {
        "spark-rapids-app-gpus.yaml": "accelerated,untouched",
        "spark-pi.yaml": "untouched,untouched",
        "pod-spec-patch.yaml": "untouched",
        "lammps-train-gpus.yaml": "unknown",
        "preemptible_tpu_gpu.yaml": "accelerated",
    }
    assert (found, inputs.errors) == (sorted(special.get(row["file"].split("/")[1], row["expected"]).split(",")), [])


def test_every_built_in_workload_and_lists():
    kinds = ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet", "Job")
    cron = {"apiVersion": "batch/v1", "kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": TEMPLATE}}}}
    listed = {
        "kind": "List",
        "items": [cron, {"kind": "PodList", "items": [TEMPLATE]}, {"kind": "PodTemplate", "template": TEMPLATE}],
    }
    assert verdicts(*(workload(kind, GPU_POD) for kind in kinds), listed) == ["accelerated"] * 9


def test_custom_resources_are_found_by_shape():
    volcano = custom(
        "Job", {"tasks": [{"template": TEMPLATE}, {"template": {"spec": pod()["spec"]}}]}, "batch.volcano.sh"
    )
    found = results(volcano, custom("Unheard", {"deep": [{"podSpec": GPU_POD["spec"]}]}))
    assert [(each.template.path, each.verdict) for each in found] == [
        ("spec.tasks[0].template", "accelerated"),
        ("spec.tasks[1].template", "untouched"),
        ("spec.deep[0].podSpec", "accelerated"),
    ]


@pytest.mark.parametrize(
    "raw",
    [
        custom("Model", {"server": {"image": "x"}}),
        custom("TrainJob", {}),
        custom("Prometheus", {"tolerations": [GPU_TOLERATION]}),
        custom("Beat", {"daemonSet": {"podTemplate": pod(tolerations=[GPU_TOLERATION])}}),
        custom("Runner", {"template": pod(tolerations=[GPU_TOLERATION], resources={"limits": {GPU: 1}})}),
        custom("X", {"template": {"spec": pod({GPU: "${N}"})["spec"]}}),
        custom("Workflow", {"workflowTemplateRef": {"name": "t"}}, "argoproj.io"),
        custom(
            "Workflow", {"templates": [{"container": {}, "podSpecPatch": "{{inputs.parameters.patch}}"}]}, "argoproj.io"
        ),
        custom("Workflow", {"templates": [{"container": container({GPU: "{{inputs.parameters.n}}"})}]}, "argoproj.io"),
        workload("Deployment", {"metadata": {}, "spec": {}}),
    ],
)
def test_a_workload_that_cannot_be_worked_out_is_unknown_with_the_reason(raw):
    [result] = results(raw)
    assert result.verdict == "unknown"
    assert result.reasons[0].message


def test_objects_without_pods_give_no_result():
    schema = {"properties": {"containers": {"type": "array"}, "image": {"type": "string"}}}
    assert (
        results(
            custom("CustomResourceDefinition", schema, "apiextensions.k8s.io"),
            custom("Issuer", {"ca": {}}),
            {"apiVersion": "v1", "kind": "Service"},
        )
        == []
    )


def test_the_toleration_plugin_is_applied_unless_told_otherwise():
    assert verdicts(pod({GPU: 0})) == ["fenced"]
    assert verdicts(pod({GPU: 0}), toleration_plugin=False) == ["untouched"]


def test_an_owner_is_trusted_in_a_template_or_an_exported_pod_only():
    aimed = pod(tolerations=[GPU_TOLERATION], metadata=owned_by("DaemonSet"))
    exported = aimed | {"metadata": aimed["metadata"] | {"uid": "1"}}
    assert verdicts(workload("DaemonSet", aimed), exported, aimed) == ["exempt", "exempt", "rejected"]


def test_no_repair_is_promised_for_a_template_that_the_api_server_refuses():
    raw = pod(containers=[container(requests={GPU: 1})])
    alone, templated = results(raw, workload("Deployment", raw))
    assert (alone.fails, templated.fails) == (False, True)
    assert "before any pod exists" in templated.reasons[0].message
    assert "resources" not in str(templated.patch)


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (pod({"nvidia.com/gpus": 1}), "Did you mean nvidia.com/gpu?"),
        (pod(containers=[{"name": "a", "resources": {GPU: 1}}]), "Put it under limits."),
        (
            workload("Job", pod()) | {"metadata": {"annotations": {"accelgate.io/gpu": "1"}}},
            "Move it to the pod template.",
        ),
        (pod({"gpu": 1}), "Did you mean nvidia.com/gpu?"),
        (pod(annotations={"accelgate.io/gpus": "1"}), "Did you mean accelgate.io/gpu?"),
        (pod({GPU: 8}), "no declared pool can hold 8 nvidia.com/gpu"),
        (pod(containers=[container(image="tensorflow-inference-eia:1.15.0-cpu")]), "retired. Move it to Neuron"),
        (pod(nodeSelector={"a": True}), "Put it in quotes"),
    ],
)
def test_warnings(raw, words):
    assert words in " ".join(reason.message for reason in results(raw, rules=example_policy("flyte"))[0].reasons)


def test_a_quantity_as_a_number_is_the_same_as_text():
    assert results(pod({GPU: 1, "cpu": 2.0}))[0].as_json() == results(pod({GPU: "1", "cpu": "2"}))[0].as_json()


@pytest.mark.parametrize(
    ("raw", "status", "word"),
    [
        (GPU_POD, 0, "accelerated"),
        (pod(tolerations=EVERYTHING), 0, "fenced"),
        (review(pod(tolerations=[GPU_TOLERATION])), 1, "rejected"),
    ],
)
def test_exit_status_and_plain_output(raw, status, word):
    done = accelgate("check", "-", stdin=yaml.dump(raw))
    assert (done.returncode, done.stdout.split()[:2]) == (status, [word, "Pod/p"])


def test_bad_files_are_named_and_the_others_still_reported(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "good.yml").write_text(yaml.dump(GPU_POD))
    (tmp_path / "values.yaml").write_text("replicas: 1")
    (tmp_path / "tabs.yaml").write_text("kind:\n\tb: 1")
    (tmp_path / "typed.json").write_text(json.dumps(workload("Job", pod(tolerations="all"))))
    done = accelgate("check", tmp_path, "missing.yaml", "-o", "json")
    assert (done.returncode, [each["verdict"] for each in json.loads(done.stdout)["results"]]) == (2, ["accelerated"])
    for words in (
        "tabs.yaml:2: a tab",
        "missing.yaml: no such file",
        "typed.json:1: Job w: spec.template.spec.tolerations must be a list",
    ):
        assert words in done.stderr


def test_nodes_let_a_pin_be_judged():
    raw = json.dumps(pod(nodeName="gpu"))
    assert accelgate("check", "-", stdin=raw).returncode == 0
    assert accelgate("check", "-", "--nodes", EXAMPLES / "demo" / "nodes.yaml", stdin=raw).returncode == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "NODEPOOL"}, "did you mean NodePool?"),
        ({"kind": "NodePools"}, "did you mean NodePool?"),
        ({"apiVersion": "v1", "kind": "node"}, "did you mean Node?"),
        ({"metadata": {}}, "metadata.name is missing"),
        ({"metadata": {"name": "a b"}}, "can't be in a label"),
        ({"kind": "NodeClaim"}, ""),
    ],
)
def test_a_pool_that_would_be_passed_over_is_an_error(change, words):
    raw = {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "a"}, "spec": {"template": {}}}
    done = accelgate("check", "-", stdin=json.dumps([raw | change, pod()]))
    assert (done.returncode, words in done.stderr) == (2 if words else 0, True)


def test_yaml_output_is_the_patched_objects_and_checks_clean():
    asks = {"annotations": {"accelgate.io/gpu": "1"}}
    objects = [
        workload("Deployment", pod(**asks)),
        pod(tolerations=EVERYTHING),
        custom("Workflow", {"templates": [{"container": {"image": "x"}, "metadata": asks}]}, "argoproj.io"),
        custom("InferenceService", {"predictor": {"model": {"storageUri": "x"}, **asks}}, "serving.kserve.io"),
        {"apiVersion": "v1", "kind": "Service"},
    ]
    patched = list(yaml.safe_load_all(accelgate("check", "-", "-o", "yaml", stdin=yaml.dump_all(objects)).stdout))
    assert patched[0]["spec"]["template"]["spec"]["tolerations"] == [GPU_TOLERATION]
    assert patched[2]["spec"]["templates"][0]["container"]["resources"]["limits"] == {GPU: "1"}
    assert patched[4] == objects[4]
    assert [each.patch for each in results(*patched)] == [[]] * 4


def test_diff_output():
    lines = accelgate("check", "-", "-o", "diff", stdin=yaml.dump(pod({CORE: 1}))).stdout.splitlines()
    assert f"+  - key: {NEURON}" in lines
    assert not [line for line in lines[2:] if line.startswith("-")]


def test_users_text_stays_text():
    done = accelgate("check", "-", stdin=json.dumps(pod(metadata={"name": "\x1b[2J[red]x\n"})))
    assert r"Pod/\x1b[2J[red]x\n" in done.stdout


def test_a_template_without_containers_is_not_hidden_by_its_sibling():
    sets = [{"podTemplate": TEMPLATE}, {"podTemplate": {"spec": {"tolerations": [GPU_TOLERATION]}}}]
    assert verdicts(custom("Elasticsearch", {"nodeSets": sets})) == ["accelerated", "unknown"]


def test_a_bad_document_costs_only_itself():
    done = accelgate("check", "-", stdin="a: 1\na: 2\n---\n" + yaml.dump_all([GPU_POD | {"kind": "POD"}, GPU_POD]))
    assert (done.returncode, done.stdout.split()[0]) == (2, "accelerated")
    assert "<stdin>:1: not a Kubernetes object" in done.stderr
    assert "did you mean Pod?" in done.stderr


def test_a_repeated_key_counts_as_it_does_for_kubectl_with_a_warning():
    text = "kind: Pod\nspec:\n  tolerations: [{key: nvidia.com/gpu}]\n  tolerations: []\n  containers: [{image: a}]\n"
    done = accelgate("check", "-", stdin=text)
    assert (done.returncode, done.stdout.split()[0]) == (0, "untouched")
    assert done.stderr == 'warning: <stdin>:4: duplicate key "tolerations"; the last one counts\n'


@pytest.mark.parametrize("output", ["text", "yaml"])
def test_the_mode_redirect_shows_what_is_taken_out(output):
    aimed = workload("Deployment", pod(nodeSelector={"nvidia.com/gpu.present": "true", "disk": "ssd"}))
    done = accelgate("check", "--mode=redirect", "-o", output, "-", stdin=json.dumps(aimed))
    assert done.returncode == 0
    if output == "text":
        assert "loses nvidia.com/gpu.present=true from its nodeSelector" in done.stdout
    else:
        assert yaml.safe_load(done.stdout)["spec"]["template"]["spec"]["nodeSelector"] == {"disk": "ssd"}


def test_text_says_what_a_pod_gets(tmp_path):
    asks = pod(annotations={"accelgate.io/gpu": "1"}, metadata={"namespace": "ml"})
    stdin = json.dumps([asks, pod(tolerations=EVERYTHING)])
    (tmp_path / "policy.yaml").write_text(
        json.dumps({"steering": "declared", "pools": [pool("gpu-spot", labels={GPU: "true"})]})
    )
    text = accelgate("check", "-", "-n", "web", "--policy", tmp_path / "policy.yaml", stdin=stdin).stdout
    for words in (
        "accelerated  Pod/p in ml",
        f"gets 1 {GPU} in its container main",
        f"gets a toleration for {GPU}",
        f"must run on a node whose {GPU} is true (pool gpu-spot)",
        "fenced       Pod/p in web",
        "keeps it off accelerator nodes",
    ):
        assert words in text
    assert "@" not in text


def test_every_result_has_its_namespace():
    found = results(review(GPU_POD), GPU_POD, custom("TrainJob", {}) | {"metadata": {"namespace": "a"}}, namespace="b")
    assert [each.as_json()["namespace"] for each in found] == ["team", "b", "a"]


@pytest.mark.parametrize("arguments", [[], ["--live", "a.yaml"], ["--live", "-o", "diff"], ["-", "--context", "a"]])
def test_files_and_live_do_not_mix(arguments):
    done = accelgate("check", *arguments)
    assert (done.returncode, "--live" in done.stderr) == (2, True)
