"""Which nodes will go, and what the others cost. tests/autoscaler checks the Karpenter rules against Karpenter."""

import json

import pytest

from tests.builders import EVERYTHING, GPU, NEURON, PRESENT, container, families, need, node, nodepool
from tests.in_process import accelgate
from tests.scanned import (
    AUTOSCALER,
    CPU,
    GROUP,
    KARPENTER,
    OLD,
    SAFE,
    budget,
    found,
    gpu_node,
    gpu_nodepool,
    running,
    scan,
    states,
    status,
)
from webhook.kube.selectors import INSTANCE_TYPE

AGENT = running(owner="DaemonSet")
CPU_POOL = nodepool("spare", families("m5"))


def asking(cpu, **more):
    return running(containers=[container(requests={"cpu": cpu})], **more)


@pytest.mark.parametrize(
    ("others", "state"),
    [
        ([CPU, running()], "free"),
        ([running()], "held"),
        ([CPU, running(nodeSelector={PRESENT: "true"})], "held"),
        ([CPU | {"spec": {"unschedulable": True}}, running()], "held"),
        ([node("cpu", "m5.large", taints=["db:NoSchedule"]), running()], "held"),
        ([node("cpu", "m5.large", devices={"cpu": "2"}), asking("1"), asking("1")], "free"),
        (
            [node("cpu", "m5.large", devices={"cpu": "2"}), asking("1"), asking("1"), asking("1m", nodeName="cpu")],
            "held",
        ),
        ([gpu_node(name="z"), running({GPU: 1}, nodeName="z"), running(tolerations=EVERYTHING)], "free"),
        ([CPU, running(volumes=[{"name": "a", "persistentVolumeClaim": {"claimName": "a"}}])], "unknown"),
        ([CPU, running(topologySpreadConstraints=[{"whenUnsatisfiable": "DoNotSchedule"}])], "unknown"),
    ],
)
def test_a_node_is_free_only_if_its_pods_have_somewhere_to_go(others, state):
    assert states(gpu_node(GROUP), AUTOSCALER, *others)["gpu"] == state


def test_a_held_node_names_the_pod_that_would_hold_it_next():
    findings = found("scale-down-blocked", CPU, gpu_node(), running(owner=None, nodeSelector={PRESENT: "true"}))
    assert ["no controller" in findings[0]["message"], "selects accelerator" in findings[1]["message"]] == [True, True]


def test_of_two_nodes_whose_pods_need_such_a_node_one_stays():
    pods = [running(nodeName=name, nodeSelector={PRESENT: "true"}, tolerations=EVERYTHING) for name in "ab"]
    assert states(CPU, AUTOSCALER, gpu_node(GROUP, name="a"), gpu_node(GROUP, name="b"), *pods) == {
        "a": "held",
        "b": "free",
    }


@pytest.mark.parametrize(("load", "holder"), [("1", None), ("2", "ReplicaSet team/owner")])
def test_cluster_autoscaler_judges_a_neuron_node_by_its_cpu(load, holder):
    [row] = scan(CPU, node("gpu", "inf2.xlarge", devices={NEURON: 1, "cpu": "4"}), asking(load))["nodes"]
    assert row["heldBy"] == ([holder] if holder else [])
    assert states(CPU, AUTOSCALER, node("gpu", "g5.xlarge", GROUP, devices={GPU: 1, "cpu": "4"}), asking(load)) == {
        "gpu": "free"
    }


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (("eks-gpu-0ac5b1de-1111-2222-3333-444455556666", 2, 0), ["free", "free"]),
        (("eks-gpu-0ac5b1de-1111-2222-3333-444455556666", 2, 1), ["free", "held"]),
        (("eksctl-prod-nodegroup-gpu-NodeGroup-Ab12", 2, 2), ["held", "held"]),
        (("eks-gpu-large-0ac5b1de-1111-2222-3333-444455556666", 2, 2), ["unknown", "unknown"]),
    ],
)
def test_a_group_shrinks_only_to_its_minimum(group, expected):
    got = states(gpu_node(GROUP, name="a"), gpu_node(GROUP, name="b"), AGENT, status(group))
    assert [got["a"], got["b"]] == expected


@pytest.mark.parametrize(
    ("objects", "state"),
    [
        ([AGENT], "unknown"),
        ([AGENT, gpu_nodepool()], "free"),
        ([AGENT, gpu_nodepool(replicas=1)], "held"),
        ([AGENT, gpu_nodepool(disruption={"budgets": [{"nodes": "0%"}]})], "held"),
        (
            [AGENT, gpu_nodepool(disruption={"budgets": [{"nodes": "0", "schedule": "@daily", "duration": "1h"}]})],
            "held",
        ),
        (
            [AGENT, gpu_nodepool(disruption={"budgets": [{"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}]})],
            "free",
        ),
        ([running(), gpu_nodepool(), CPU_POOL], "free"),
        ([running(), gpu_nodepool()], "held"),
        ([asking("7"), gpu_nodepool(), nodepool("spare", need(INSTANCE_TYPE, "In", "m5.large", "m5.2xlarge"))], "free"),
        ([asking("8"), gpu_nodepool(), nodepool("spare", need(INSTANCE_TYPE, "In", "m5.large", "m5.2xlarge"))], "held"),
        ([asking("5"), gpu_nodepool(), nodepool("spare", need("karpenter.k8s.aws/instance-cpu", "In", "4"))], "held"),
        ([running(), gpu_nodepool(), nodepool("spare", need("kubernetes.io/os", "In", "windows"))], "held"),
        (
            [
                running(),
                gpu_nodepool(),
                nodepool("spare", families("m5"), limits={"cpu": 8}) | {"status": {"resources": {"cpu": "8"}}},
            ],
            "held",
        ),
        ([running(tolerations=EVERYTHING), gpu_nodepool(weight=10), CPU_POOL], "held"),
        ([running(nodeSelector={"kubernetes.io/hostname": "gone"}), gpu_nodepool(), CPU_POOL], "held"),
        ([running(), gpu_nodepool(disruption={"consolidationPolicy": "WhenEmpty"}), CPU], "held"),
        ([running(), gpu_nodepool(disruption={"consolidationPolicy": "Balanced"}), CPU], "unknown"),
    ],
)
def test_a_nodepools_settings(objects, state):
    assert states(gpu_node(KARPENTER), *objects) == {"gpu": state}


def test_a_claim_is_read_and_its_user_is_named():
    request = {"name": "a", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
    claim = {"kind": "ResourceClaim", "metadata": {"name": "c", "namespace": "team"}}
    claim["spec"] = {"devices": {"requests": [request]}}
    user, waiting = (
        running(resourceClaims=[{"name": "a", "resourceClaimName": "c"}], nodeName=it) for it in ("gpu", None)
    )
    report = scan(gpu_node(), user, waiting, claim)
    assert report["nodes"][0]["usedBy"] == ["ReplicaSet team/owner"]
    assert "doesn't tolerate" in report["findings"][0]["message"]
    assert "ResourceClaim" not in [gap["kind"] for gap in report["unchecked"]]
    assert "ResourceClaim" in [gap["kind"] for gap in scan(gpu_node(), user)["unchecked"]]


def test_cost_is_shared_between_the_namespaces_that_hold_a_node():
    kept = {"annotations": {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}}
    objects = [
        CPU,
        node("own", "g5.xlarge", **kept),
        node("unpriced", "trn2.48xlarge", **kept),
        node("free", "p5.48xlarge"),
        gpu_node(),
        *(running(namespace=name, annotations={SAFE: "false"}) for name in "aab"),
        running(namespace="movable"),
    ]
    report = scan(*objects)
    assert [(it["name"], it["hourlyCost"]) for it in report["nodes"]] == [
        ("gpu", 5.672),
        ("own", 1.006),
        ("unpriced", None),
        ("free", 55.04),
    ]
    assert report["totals"] == report["totals"] | {
        "heldHourlyCost": 6.678,
        "heldHourlyCostByNamespace": {"a": 2.836, "b": 2.836, "": 1.006},
        "unpricedNodes": 1,
    }
    text = accelgate("scan", "--from", "-", stdin=json.dumps(objects)).stdout
    assert "\nIdle and held: 3 of 4 accelerator nodes, at $6.68 an hour, $4,875 a month; 1 node with no" in text
    assert "us-east-1 as of 2026-07-20" in text


def test_idle_since_is_given_only_where_the_cluster_shows_it():
    done, later = running({GPU: 1}, phase="Succeeded"), "2026-01-01T07:00:00Z"
    done["status"]["containerStatuses"] = [{"state": {"terminated": {"exitCode": 0, "finishedAt": later}}}]
    claim = {"kind": "NodeClaim", "metadata": {"name": "c"}, "status": {"nodeName": "gpu", "lastPodEventTime": OLD}}
    clusters = ([AGENT], [claim], [done], [claim, done], [claim, running({GPU: 1})])
    assert [scan(gpu_node(), *it)["nodes"][0]["idleSince"] for it in clusters] == [None, OLD, later, later, None]


def test_a_spent_budget_is_named_in_its_fix():
    [finding] = found("scale-down-blocked", CPU, gpu_node(), running(), budget(0, "quorum"))
    assert finding["commands"] == ["kubectl edit -n team pdb/quorum"]


def of_version(version, made=None):
    made = made or gpu_node(GROUP)
    return made | {"status": made["status"] | {"nodeInfo": {"kubeletVersion": version}}}


AMD = node("gpu", "g4ad.2xlarge", GROUP, devices={"amd.com/gpu": 1, "cpu": "8"})
BUFFER = {"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer", "metadata": {"name": "warm"}}
RESERVED = gpu_node(KARPENTER | {"karpenter.sh/capacity-type": "reserved"})


@pytest.mark.parametrize(
    ("objects", "state"),
    [
        ([AUTOSCALER, gpu_node(GROUP), running(annotations={SAFE: "true"}), budget(0)], "held"),
        ([AUTOSCALER, of_version("v1.36.0"), running(annotations={SAFE: "on-completion"})], "held"),
        ([AUTOSCALER, of_version("v1.35.2"), running(annotations={SAFE: "on-completion"})], "free"),
        ([AUTOSCALER, of_version("v1.32.9-eks-1"), running(namespace="kube-system")], "held"),
        ([AUTOSCALER, of_version("v1.33.0"), running(namespace="kube-system")], "free"),
        ([AUTOSCALER, of_version("v1.35.0", AMD), asking("5")], "free"),
        ([AUTOSCALER, of_version("v1.33.0", AMD), asking("5")], "held"),
        ([status(("gpu", 1, 1), namespace="scaling"), gpu_node(GROUP), running()], "held"),
        ([gpu_node(GROUP), running()], "unknown"),
        ([gpu_node(KARPENTER), gpu_nodepool(), AGENT, BUFFER], "unknown"),
        ([gpu_node(KARPENTER), gpu_nodepool(), AGENT, BUFFER | {"status": {"replicas": 0}}], "free"),
        ([RESERVED, gpu_nodepool(), CPU_POOL, running()], "free"),
        ([RESERVED, gpu_nodepool(), CPU_POOL, running(), CPU | {"spec": {"unschedulable": True}}], "held"),
    ],
)
def test_the_autoscalers_finer_rules(objects, state):
    assert states(CPU, *objects) == {"gpu": state}


@pytest.mark.parametrize(("admin", "state"), [(True, "free"), (False, "busy")])
def test_a_claim_with_admin_access_uses_no_device(admin, state):
    request = {"name": "all", "exactly": {"deviceClassName": "gpu.nvidia.com", "adminAccess": admin}}
    claim = {"kind": "ResourceClaim", "metadata": {"name": "c", "namespace": "team"}}
    claim["spec"] = {"devices": {"requests": [request]}}
    exporter = running(owner="DaemonSet", resourceClaims=[{"name": "a", "resourceClaimName": "c"}])
    assert states(gpu_node(KARPENTER), gpu_nodepool(), claim, exporter) == {"gpu": state}
