"""`pools` on what the real tofu printed; scripts/terraform_inputs.py makes those files."""

import base64
import gzip
import json
import zipfile

import pytest
import yaml

from tests.builders import CORE, EFA, GPU, NEURON, ROOT, pool
from tests.in_process import accelgate

FOLDER = ROOT / "tests" / "terraform"
TAG = "k8s.io/cluster-autoscaler/node-template"
TAINT = f"{GPU}=true:NoSchedule"


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def pools(document):
    done = accelgate("pools", "-", stdin=json.dumps(document))
    assert done.returncode == 0, done.stderr
    assert "hush" not in done.stdout + done.stderr
    return {each["name"]: each for each in yaml.safe_load(done.stdout)["pools"]}, done.stderr


def values_of(state, address_end):
    def walk(module):
        yield from module.get("resources", ())
        for child in module.get("child_modules", ()):
            yield from walk(child)

    return next(it["values"] for it in walk(state["values"]["root_module"]) if it["address"].endswith(address_end))


@pytest.mark.parametrize("name", ["plan", "state", "later-plan"])
def test_groups_through_nested_modules_with_their_launch_templates_and_tags(name):
    assert "hush" in json.dumps(load(name))
    found, warnings = pools(load(name))
    assert found.keys() == {"inference", "a10g", "a100", "spot", "l4", "l40s"}
    assert found["a10g"] == pool(
        "a10g",
        instanceTypes=["g5.xlarge"],
        labels={"job": "a10g"},
        sharedLabels={"tier": "worker"},
        taints=[f"{GPU}:NoSchedule"],
    )
    assert found["a100"] == pool(
        "a100", instanceTypes=["p4d.24xlarge"], labels={"role": "gpu"}, taints=[TAINT], resources={EFA: 4}, efa="auto"
    )
    assert (found["spot"]["instanceTypes"], found["spot"]["taints"]) == (["g4dn.xlarge", "g4dn.12xlarge"], [TAINT])
    assert found["l40s"]["labels"] == {"karpenter.sh/nodepool": "l40s"}
    assert f"a100: the autoscaler doesn't know the taint {TAINT}" in warnings


def test_what_is_unknown_until_apply_is_named_and_not_guessed():
    (planned, warnings), (applied, later) = pools(load("plan")), pools(load("state"))
    for field in ("inference: labels", "l4: spec.template.spec.taints[1]", "but its manifest"):
        assert f"{field} is unknown until apply" in warnings
    assert ("research" in str(planned), "untainted" in warnings, "unknown" in later) == (False, False, False)
    assert "inference: labels[license] is marked sensitive" in later
    assert applied["l4"]["reservedTaints"] == ["team=research:NoSchedule"]


def test_a_separate_tag_resource_counts():
    assert pools(load("plan"))[0]["inference"]["resources"] == {NEURON: 1, CORE: 2}
    state = load("state")
    assert CORE in pools(state)[1]
    name = values_of(state, "aws_eks_node_group.inference")["resources"][0]["autoscaling_groups"][0]["name"]
    values = {"autoscaling_group_name": name, "tag": [{"key": f"{TAG}/resources/{CORE}", "value": "2"}]}
    state["values"]["root_module"]["resources"].append({"type": "aws_autoscaling_group_tag", "values": values})
    assert CORE not in pools(state)[1]


def test_a_launch_template_that_cannot_be_traced_is_not_guessed():
    plan = load("plan")
    del plan["configuration"]  # as for a local or a dynamic block, which a plan doesn't spell out
    found, warnings = pools(plan)
    assert "a100" not in found
    assert "a100: left out: launch_template is unknown until apply" in warnings


def test_a_group_on_an_older_version_of_its_template_is_not_read_from_the_latest():
    state = load("state")
    values_of(state, 'aws_launch_template.managed["a10g"]')["latest_version"] = 2
    values_of(state, 'aws_eks_node_group.managed["a10g"]')["instance_types"] = []  # the mock fills in a default
    found, warnings = pools(state)
    assert "instanceTypes" not in found["a10g"]
    assert "a10g: it uses an older version of module.cluster.aws_launch_template" in warnings


@pytest.mark.parametrize(
    "text",
    [
        b'kubelet:\n  flags:\n  - "--node-labels=role=gpu"\n  - --register-with-taints=a=b:NoExecute\n',
        gzip.compress(b'# --node-labels=old=hush\n--node-labels role=gpu --register-with-taints="a=b:NoExecute"'),
        b'[settings.kubernetes]\nx = "hush"\nnode-labels = {role = "gpu"}\nnode-taints = {a = ["b:NoExecute"]}',
        b"--node-labels=role=gpu,id=$hush --register-with-taints=a=b:NoExecute,${hush}",
    ],
    ids=["nodeadm", "gzip", "bottlerocket", "variables"],
)
def test_user_data(text):
    state = load("state")
    values_of(state, "aws_launch_template.this")["user_data"] = base64.b64encode(text).decode()
    found, warnings = pools(state)
    assert (found["a100"]["labels"], found["a100"]["reservedTaints"]) == ({"role": "gpu"}, ["a=b:NoExecute"])
    assert ("works out a taint at boot" in warnings, "labels old" in warnings) == (b"$" in text, False)


def test_describe_nodegroup_gives_the_pool_that_the_state_gives():
    described = load("describe-nodegroup")
    del described["nodegroup"]["labels"]["license"]  # only Terraform knows that it is sensitive
    assert pools(described)[0] == {"inference": pools(load("state"))[0]["inference"]}


def test_check_finds_the_taint_that_apply_revealed(tmp_path):
    stored = tmp_path / "policy.yaml"
    stored.write_text(accelgate("pools", FOLDER / "plan.json").stdout)
    before, after = (accelgate("pools", FOLDER / name, "--check", stored) for name in ("plan.json", "state.json"))
    assert (before.returncode, after.returncode) == (0, 1)
    assert "don't say enough to check all of: inference, kubectl_manifest.late, l4" in before.stdout
    assert "+   - team=research:NoSchedule" in after.stdout
    stored.write_text(accelgate("pools", FOLDER / "state.json").stdout)
    assert accelgate("pools", FOLDER / "plan.json", "--check", stored).returncode == 0


def test_what_is_not_show_json_gets_the_command_to_run(tmp_path):
    folder = tmp_path / "my infra"
    folder.mkdir()
    (folder / "main.tf").write_text('variable "hush" {}')
    (folder / "terraform.tfstate").write_text('{"version": 4, "lineage": "hush"}')
    with zipfile.ZipFile(folder / "tfplan", "w") as archive:
        archive.writestr("tfplan", "hush")
    for name, command in {
        "main.tf": f"terraform -chdir='{folder}' plan -out=tfplan && ",
        "": f"terraform -chdir='{folder}' plan -out=tfplan && ",
        "terraform.tfstate": f"terraform show -json '{folder}/terraform.tfstate' | accelgate pools -",
        "tfplan": f"terraform show -json '{folder}/tfplan' | accelgate pools -",
    }.items():
        done = accelgate("pools", folder / name)
        assert (done.returncode, done.stdout, "hush" in done.stderr) == (2, "", False)
        assert command in done.stderr
