import json

import pytest
import yaml

from tests.builders import (
    CORE,
    DEFAULT,
    EFA,
    EXAMPLES,
    GPU,
    GPU_TOLERATION,
    NEURON,
    PRESENT,
    need,
    node,
    pool,
)
from tests.in_process import accelgate
from webhook.documents.files import File, Search
from webhook.documents.reader import read_documents
from webhook.documents.writer import as_yaml
from webhook.documents.yaml_reader import as_written
from webhook.kube.selectors import INSTANCE_TYPE
from webhook.nodegroups import derive as deriving
from webhook.nodegroups.sources import groups_in
from webhook.policy.load import parse_policy

TAG = "k8s.io/cluster-autoscaler/node-template"
GPU_LABEL = {"k8s.amazonaws.com/accelerator": "nvidia-a10g"}
TAINTED = {"taints": [GPU_TAINT := {"key": GPU, "value": "true", "effect": "NoSchedule"}]}


def derive(*documents):
    """The pools, and the warnings as one text."""
    data = "\n".join(map(json.dumps, documents)).encode()
    found = groups_in([File("in", read_documents(data, "in", as_written), False)], DEFAULT, Search())
    derived = deriving.derive(found.groups, DEFAULT.accelerators)
    assert found.errors + derived.errors == []
    assert len(parse_policy(as_yaml(derived.policy).encode(), "out").pools) == len(derived.pools)
    return derived.policy["pools"], "\n".join(found.warnings + derived.warnings)


def eksctl(*managed, unmanaged=()):
    return {"kind": "ClusterConfig", "managedNodeGroups": managed, "nodeGroups": unmanaged}


def nodepool(*requirements, **spec):
    return {
        "kind": "NodePool",
        "metadata": {"name": "np"},
        "spec": {"template": {"spec": {"requirements": requirements, **spec}}},
    }


def test_the_eksctl_spot_scenario():
    done = accelgate("pools", EXAMPLES / "eksctl-spot" / "cluster.yaml")
    expected = pool(
        "gpu-spot",
        instanceTypes=["g4dn.xlarge", "g4dn.2xlarge"],
        labels={GPU: "true"},
        taints=[f"{GPU}=true:NoSchedule"],
    )
    assert (done.returncode, yaml.safe_load(done.stdout)) == (
        0,
        {"version": 1, "pools": [expected]},
    )
    assert done.stdout in (EXAMPLES / "eksctl-spot" / "policy.yaml").read_text()
    assert f"{TAG}/taint/dedicated is malformed" in done.stderr
    assert f'missing tag {TAG}/taint/{GPU}: "true:NoSchedule"' in done.stderr


def test_a_label_that_cpu_groups_have_or_may_have_is_shared():
    gpu = {
        "name": "gpu",
        "instanceType": "g5.xlarge",
        "labels": {"role": "worker", "job": "train", "lifecycle": "spot", PRESENT: True},
        "taints": [{"key": GPU, "value": True, "effect": "NoSchedule"}],
    }
    [found], warnings = derive(eksctl({"name": "cpu", "instanceType": "m5.large", "labels": {"role": "worker"}}, gpu))
    assert len(warnings.splitlines()) == 1
    assert (found["labels"], found["sharedLabels"]) == (
        {"job": "train", PRESENT: "true"},
        {"role": "worker", "lifecycle": "spot"},
    )
    assert derive(eksctl(gpu))[0][0]["labels"] == {PRESENT: "true"}


@pytest.mark.parametrize("source", ["eksctl", "nodes"])
@pytest.mark.parametrize(("on_cpu_group", "is_reserved"), [(None, True), ("web", True), ("vision", False)])
def test_a_foreign_taint_reserves_unless_a_cpu_group_has_it_too(source, on_cpu_group, is_reserved):
    teams = {"m5.large": on_cpu_group, "g5.xlarge": "vision", "g6.xlarge": "vision"}
    groups, nodes = [], []
    for name, team in teams.items():
        groups.append({"name": name, "instanceType": name, "taints": {"team": f"{team}:NoSchedule"} if team else {}})
        nodes.append(node(name, name, taints=[f"team={team}:NoSchedule"] if team else []))
    found, warnings = derive(eksctl(*groups)) if source == "eksctl" else derive(*nodes)
    key, words = ("reservedTaints", "looks like a reservation") if is_reserved else ("taints", "opens the pool to all")
    assert [written[key] for written in found] == [["team=vision:NoSchedule"]] * 2
    assert words in warnings


def test_a_group_that_may_have_accelerators_opens_no_taint():
    taints = {"taints": {"team": "vision:NoSchedule"}}
    mixed = {"name": "mixed", "instanceTypes": ["g5.xlarge", "m5.large"], **taints}
    unknown = {"name": "unknown", "launchTemplate": {"id": "x"}, **taints}
    [found], _ = derive(eksctl(mixed, unknown))
    assert found["reservedTaints"] == ["team=vision:NoSchedule"]


def test_propagated_tags_make_an_unmanaged_groups_labels_known():
    group = {"name": "g", "instanceType": "g5.xlarge", "labels": {PRESENT: "true"}}
    assert "labels" not in derive(eksctl(unmanaged=[group]))[0][0]
    assert derive(eksctl(unmanaged=[group | {"propagateASGTags": True}]))[0][0]["labels"] == {PRESENT: "true"}


def test_efa_is_automatic_only_where_the_group_can_still_scale_up():
    group = {"name": "t", "instanceType": "trn1.32xlarge", "efaEnabled": True, "minSize": 0}
    assert "efa" not in derive(eksctl(group))[0][0]
    assert derive(eksctl(group | {"tags": {f"{TAG}/resources/{EFA}": "8"}}))[0][0]["efa"] == "auto"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (eksctl({"name": "g", "instanceType": "g5.xlarge"}), "g: untainted"),
        (eksctl({"name": "g", "instanceType": "g5.xlarge", "taints": {"a": ":NoExecute"}}), "no NoSchedule taint"),
        (eksctl({"name": "g", "instanceType": "inf2.xlarge", "minSize": 0}), f"resources/{NEURON}"),
        (eksctl({"name": "g", "instanceTypes": ["g5.xlarge", "g5.12xlarge"]}), "different device counts"),
        (eksctl({"name": "g", "instanceTypes": ["g5.xlarge", "m5.large"]}), "mixes CPU and accelerator"),
        (eksctl({"name": "g", "instanceSelector": {"gpus": 1}}), "left out: nothing tells its nodes"),
        (eksctl({"name": "g", "launchTemplate": {"id": "x"}}), "launch template"),
        (nodepool(), "can launch accelerator types"),
        (GPU_TOLERATION | {"kind": "Thing"}, "passed over Thing"),
    ],
)
def test_warnings(source, words):
    assert words in derive(source)[1]


@pytest.mark.parametrize("domain", ["karpenter.k8s.aws", "eks.amazonaws.com"])
def test_a_nodepools_requirements_become_instance_types(domain):
    needs = [
        need(f"{domain}/instance-gpu-name", "In", "a10g"),
        need(f"{domain}/instance-gpu-count", "Gt", "4"),
        need("topology.kubernetes.io/zone", "In", "a", "b"),
    ]
    taints = {
        "taints": [{"key": GPU, "effect": "NoSchedule"}],
        "startupTaints": [{"key": "wait", "effect": "NoSchedule"}],
    }
    expected = pool(
        "np", instanceTypes=["g5.48xlarge"], labels={"karpenter.sh/nodepool": "np"}, taints=[f"{GPU}:NoSchedule"]
    )
    assert derive(nodepool(*needs, **taints)) == ([expected], "")
    assert derive(nodepool(need(f"{domain}/instance-category", "In", "c", "m")))[0] == []


def test_nodes_give_no_boot_time_label_and_no_passing_taint():
    labels, taints = (
        {PRESENT: "true", "eks.amazonaws.com/nodegroup": "ml"},
        [f"{GPU}=true:NoSchedule", "node.kubernetes.io/unschedulable:NoSchedule"],
    )
    found, _ = derive(node("c", "m5.large"), *(node(name, "g5.xlarge", labels, taints, {GPU: "4"}) for name in "ab"))
    assert found == [pool("ml", instanceTypes=["g5.xlarge"], taints=taints[:1], resources={GPU: 4})]


def test_a_field_of_the_wrong_type_is_named():
    done = accelgate("pools", "-", stdin="kind: ClusterConfig\nnodeGroups: [{name: a, taints: [x]}]")
    assert done.returncode == 2
    assert "<stdin>:1: ClusterConfig : nodeGroups[0].taints[0] must be a mapping" in done.stderr


def test_a_cluster_wide_label_is_shared_whatever_its_value():
    group = {"name": "g", "instanceType": "g5.xlarge", "labels": {"alpha.eksctl.io/cluster-name": "gpu-cluster"}}
    assert "labels" not in derive(eksctl(group))[0][0]


def test_a_label_that_a_cpu_nodepool_can_take_is_shared():
    gpu, cpu = (
        nodepool(need(INSTANCE_TYPE, "In", "g5.xlarge")),
        nodepool(need(INSTANCE_TYPE, "In", "m5.large"), need("job", "In", "ml", "web")),
    )
    gpu["spec"]["template"]["metadata"] = {"labels": {"job": "ml"}}
    assert derive(gpu, cpu | {"metadata": {"name": "cpu"}})[0][0]["sharedLabels"] == {"job": "ml"}


def test_a_sick_node_does_not_shape_its_pool():
    found, warnings = derive(
        *(
            node(name, "p4d.24xlarge", taints=taints, devices={GPU: 7})
            for name, taints in (("a", ["xid=79:NoSchedule"]), ("b", []))
        )
    )
    assert found == [pool("p4d.24xlarge", instanceTypes=["p4d.24xlarge"])]
    assert "only some of its nodes" in warnings


def test_a_group_that_tells_the_autoscaler_everything_gets_no_warning():
    tags = {f"{TAG}/label/{key}": value for key, value in GPU_LABEL.items()} | {f"{TAG}/taint/{GPU}": "true:NoSchedule"}
    group = {"name": "g", "instanceType": "g5.xlarge", "minSize": 0, "labels": GPU_LABEL, **TAINTED}
    assert derive(eksctl(unmanaged=[group | {"tags": tags}]))[1] == ""
    assert derive(eksctl(unmanaged=[group]) | {"metadata": {"tags": tags}})[1] == ""


def test_propagated_tags_do_not_make_a_taint_known():
    group = {"name": "g", "instanceType": "g5.xlarge", "labels": GPU_LABEL, "propagateASGTags": True, **TAINTED}
    [warning] = derive(eksctl(unmanaged=[group]))[1].splitlines()
    assert "propagateASGTags leaves out the effect" in warning
    assert warning.endswith(f'{TAG}/taint/{GPU}: "true:NoSchedule"')
    assert derive(eksctl(group))[1] == ""  # EKS describes a managed group's taints


@pytest.mark.parametrize(
    ("sizes", "to_zero"),
    [
        ({"desiredCapacity": 0}, True),
        ({"minSize": 0, "desiredCapacity": 1}, True),
        ({"minSize": 1}, False),
        ({}, False),
    ],
)
def test_the_minimum_defaults_to_the_desired_capacity(sizes, to_zero):
    [found], warnings = derive(eksctl({"name": "g", "instanceType": "p5.48xlarge", "efaEnabled": True, **sizes}))
    assert ("efa" not in found, f"resources/{EFA}" in warnings) == (to_zero, to_zero)


def in_every_source(types, tags):
    labels, taints = {"role": "ml"}, [GPU_TAINT | {"effect": "NO_SCHEDULE"}]
    common = {"labels": labels, "tags": tags}
    described = {"nodegroupName": "g", "instanceTypes": types, "scalingConfig": {"minSize": 0}, "taints": taints}
    values = {"node_group_name": "g", "instance_types": types, "scaling_config": [{"min_size": 0}], "taint": taints}
    resource = {"address": "aws_eks_node_group.g", "type": "aws_eks_node_group", "values": values | common}
    return [
        eksctl({"name": "g", "instanceTypes": types, "minSize": 0, **TAINTED, **common}),
        {"nodegroup": described | common},
        {"format_version": "1.0", "values": {"root_module": {"resources": [resource]}}},
    ]


@pytest.mark.parametrize(
    ("types", "words", "cure"),
    [
        (["g6.xlarge", "g5.xlarge"], "knows only its first type, g6.xlarge", None),
        (["g6f.large"], "counts the fractional GPU of g6f.large as none", GPU),
        (["trn1.2xlarge"], f"can't scale from zero for {CORE};", CORE),
        (["trn1.2xlarge"], f"can't scale from zero for {NEURON};", NEURON),
        (["g6.xlarge"], "eks:DescribeNodegroup", None),
        (["g6.xlarge"], "add the label k8s.amazonaws.com/accelerator", None),
    ],
)
def test_every_source_gives_the_same_pool_and_autoscaler_warnings(types, words, cure):
    first, *others = map(derive, in_every_source(types, {}))
    assert words in first[1]
    assert others == [first, first]
    for source in in_every_source(types, {f"{TAG}/resources/{cure}": "1"}) if cure else ():
        assert words not in derive(source)[1]


@pytest.mark.parametrize("placeholder", ["${tier}", "$TIER", "{{ .Values.tier }}", "<tier>"])
def test_a_placeholder_costs_only_its_own_value(placeholder):
    raw = nodepool(need(INSTANCE_TYPE, "In", "g6.xlarge"), need("topology.kubernetes.io/zone", "In", placeholder))
    raw["spec"]["template"]["metadata"] = {"labels": {"tier": placeholder, "role": "gpu"}}
    group = {"name": "g", "instanceType": "g6.xlarge", "labels": {"tier": placeholder, "role": "gpu"}}
    for source in (raw, eksctl(group | {"minSize": placeholder})):
        [found], warnings = derive(source)
        assert (found["instanceTypes"], found["labels"]["role"], "tier" in str(found)) == (["g6.xlarge"], "gpu", False)
        assert "labels[tier] is an unrendered placeholder" in warnings


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"apiVersion": "v1", "kind": "Service"}, "no node group was understood"),
        (
            nodepool(need(INSTANCE_TYPE, "In", "${TYPE}"), **TAINTED) | {"metadata": {"name": "$N"}},
            "requirements[0] is",
        ),
        (eksctl({"name": "g", "instanceType": "${TYPE}"}), "instanceType is an unrendered placeholder"),
        (eksctl({"name": "g", "instanceType": "g6.xlarge", "labels": {"gpu": "a b"}}), "<stdin>:1: g: labels"),
        ({"nodegroup": {"instanceTypes": ["g6.xlarge"]}}, "nodegroupName is missing"),
        ({"nodegroups": ["a"]}, "describe-nodegroup"),
        ({"nodegroupName": "g", "taints": [{"key": "a", "effect": "Never"}]}, 'taints: "Never" is no effect'),
        ({"format_version": "1.0"}, "no node group was understood"),
    ],
)
def test_an_input_of_which_nothing_is_understood_exits_2(source, words):
    done = accelgate("pools", "-", stdin=json.dumps(source))
    assert (done.returncode, "accelerator:" in done.stdout) == (2, False)
    assert words in done.stderr


def test_check_shows_what_the_policy_lacks(tmp_path):
    groups, stored = [{"name": "a", "instanceType": "g6.xlarge", **TAINTED}], tmp_path / "policy.yaml"
    stored.write_text(accelgate("pools", "-", stdin=json.dumps(eksctl(*groups))).stdout)
    unchanged = accelgate("pools", "-", "--check", stored, stdin=json.dumps(eksctl(*groups)))
    assert (unchanged.returncode, unchanged.stdout) == (0, f"{stored} has 1 of 1 pool in full\n")

    groups[0]["taints"] = [GPU_TAINT, {"key": "team", "value": "ml", "effect": "NoSchedule"}]
    groups.append({"name": "b", "instanceType": "inf2.xlarge"})
    done = accelgate("pools", "-", "--check", stored, stdin=json.dumps(eksctl(*groups)))
    assert done.returncode == 1
    assert "a has the taint team=ml:NoSchedule, which pool a lacks" in done.stdout
    added = [line[2:].strip() for line in done.stdout.splitlines() if line[0] == "+"]
    assert added[:4] == ["reservedTaints:", "- team=ml:NoSchedule", "- name: b", "accelerator: neuron"]


def test_check_knows_a_pool_by_the_label_that_eks_gives_its_nodes(tmp_path):
    declared = pool("mine", labels={"eks.amazonaws.com/nodegroup": "a"})
    (tmp_path / "policy.yaml").write_text(json.dumps({"pools": [declared]}))
    source = json.dumps(eksctl({"name": "a", "instanceType": "g6.xlarge", **TAINTED}))
    assert accelgate("pools", "-", "--check", tmp_path / "policy.yaml", stdin=source).returncode == 0
