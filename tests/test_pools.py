import json

import pytest
import yaml

from tests.builders import (
    EFA,
    EXAMPLES,
    GPU,
    GPU_TOLERATION,
    NEURON,
    PRESENT,
    accelgate,
    need,
    node,
    pool,
)
from webhook.documents.reader import read_documents
from webhook.documents.scalars import as_written
from webhook.documents.yaml_writer import as_yaml
from webhook.kube.selectors import INSTANCE_TYPE
from webhook.manifests.objects import objects_in
from webhook.nodegroups.derive import derive_policy
from webhook.policy.load import parse_policy

TAG = "k8s.io/cluster-autoscaler/node-template"


def derive(*objects):
    inputs = objects_in(read_documents(json.dumps(objects).encode(), "in", as_written))
    derived, warnings = derive_policy(inputs)
    assert inputs.errors == []
    assert len(parse_policy(as_yaml(derived).encode(), "out").pools) == len(derived["pools"])
    return derived["pools"], "\n".join(warnings)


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
        {"version": 1, "steering": "open", "pools": [expected]},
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
    assert (found["labels"], found["sharedLabels"], warnings) == (
        {"job": "train", PRESENT: "true"},
        {"role": "worker", "lifecycle": "spot"},
        "",
    )
    assert derive(eksctl(gpu))[0][0]["labels"] == {PRESENT: "true"}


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
