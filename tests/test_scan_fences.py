"""What the scan and `explain` say of the two fences."""

import pytest

from tests.builders import (
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    container,
    discovered,
    families,
    judge,
    need,
    node,
    nodepool,
    policy,
    snapshot,
)
from tests.scanned import CPU, JUST_NOW, KARPENTER, found, gpu_node, gpu_nodepool, namespace_in, running, scan
from tests.test_explain import event, explained, waiting
from webhook.kube.selectors import ARCH, HOSTNAME, INSTANCE_TYPE, REQUIRED, ZONE

A, B = "us-east-1a", "us-east-1b"
CPU_IN_A, GPU_IN_B = node("cpu", "m5.large", {ZONE: A, HOSTNAME: "cpu"}), gpu_node({ZONE: B})
CLUSTER = [CPU_IN_A, GPU_IN_B, namespace_in("enforce")]
CLAIM = {
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "data", "namespace": "team"},
    "spec": {"volumeName": "disk"},
}
MOUNTS = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
NEAR = {"affinity": {"podAffinity": {REQUIRED: [{"topologyKey": ZONE}]}}}
APART = {"affinity": {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOSTNAME}]}}}
SPREADS = {"topologySpreadConstraints": [{"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]}
ON_A_PORT = {"containers": [container(ports=[{"containerPort": 80, "hostPort": 80}])]}


def volume_in(zone):
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [need(ZONE, "In", zone)]}]}}
    return {"kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": {"nodeAffinity": affinity}}


def cpu_pod(said="0/2 nodes are available", **more):
    return waiting({}, said, **{"tolerations": EVERYTHING, **more})


def admitted(raw, *cluster, rescued=(), **how):
    cluster = [thing for thing in cluster if thing["kind"] != "Namespace"]
    known = snapshot(*cluster)
    known.rescued = frozenset(rescued)
    return judge(raw, discovered(*cluster), known, **how).pod


def on_the_gpu_node(raw):
    return raw | {"spec": raw["spec"] | {"nodeName": "gpu"}, "status": {"phase": "Running"}}


def firmly_fenced(said="0/2 nodes are available", owner="ReplicaSet", **spec):
    """As an earlier release left it, or as it was admitted before the cluster changed."""
    made = admitted(cpu_pod(said, owner=owner), *CLUSTER)
    affinity = made["spec"]["affinity"] | spec.get("affinity", {})
    return made | {"spec": made["spec"] | spec | {"affinity": affinity}}


def test_a_softly_fenced_pod_is_a_stray_and_nothing_is_promised_of_its_replacement():
    soft = on_the_gpu_node(admitted(cpu_pod(**NEAR), *CLUSTER))
    [finding], explanation = found("stray-pod", soft, *CLUSTER), explained(soft, *CLUSTER)
    assert "only softly fenced, and may land on an accelerator node again: the pods that it" in finding["message"]
    assert (explanation["verdict"], explanation["fence"]) == ("fenced", "soft")
    assert "and still is: the pods that it must be near" in explanation["added"][0]


def test_a_rescued_pod_is_said_to_be_one():
    rescued = on_the_gpu_node(admitted(cpu_pod(), *CLUSTER, rescued=["1"]))
    assert "It was rescued" in explained(rescued, *CLUSTER)["added"][0]
    assert found("stray-pod", rescued, *CLUSTER)[0]["fix"].startswith("It was rescued when no CPU node could be had")


def test_repack_moves_no_pod_that_was_just_rescued():
    nodes = [gpu_node(KARPENTER, name=name) for name in ("gpu", "other")]
    cluster = [CPU, *nodes, gpu_nodepool(), namespace_in("enforce")]
    users = [
        running({GPU: count}, owner="StatefulSet", tolerations=[GPU_TOLERATION], nodeName=name)
        for name, count in (("gpu", 1), ("other", 3))
    ]

    users[1]["metadata"]["ownerReferences"][0]["name"] = "another"

    def drained(**more):
        rescued = on_the_gpu_node(admitted(cpu_pod(**more), *cluster, rescued=["1"]))
        return [name for saving in scan(*cluster, *users, rescued)["savings"] for name in saving["nodes"]]

    assert ("gpu" in drained(), "gpu" in drained(created=JUST_NOW)) == (True, False)


def test_the_architecture_that_redirect_kept_is_explained():
    cluster = [nodepool("cpu", families("m5", "m7g")), gpu_nodepool()]
    redirected = admitted(cpu_pod(nodeSelector={INSTANCE_TYPE: "g5.xlarge"}), *cluster, mode="redirect")
    explanation = explained(redirected, *cluster, namespace_in("redirect"))
    assert ARCH in str(redirected["spec"]["affinity"])
    assert (explanation["fence"], "for the architecture" in explanation["added"][1]) == ("firm", True)


@pytest.mark.parametrize(
    ("spec", "said", "words"),
    [
        (MOUNTS, "1 node(s) had volume node affinity conflict", f"its volume needs {ZONE}={B}"),
        (NEAR, "1 node(s) didn't match pod affinity rules", "its pod affinity"),
        (APART, "1 node(s) didn't match pod anti-affinity rules", "anti-affinity"),
        (SPREADS, "1 node(s) didn't match pod topology spread constraints", "its topology spread"),
        (ON_A_PORT, "1 node(s) didn't have free ports for the requested pod ports", "its host port"),
        ({"nodeSelector": {ZONE: B}}, "2 node(s) didn't match Pod's node affinity/selector", f"{ZONE}={B}"),
    ],
)
def test_the_fence_is_named_with_the_obstacle(spec, said, words):
    objects = [firmly_fenced(f"0/2 nodes are available: {said}.", **spec), *CLUSTER, CLAIM, volume_in(B)]
    cause = explained(*objects)["cause"]
    assert cause.startswith("accelgate fenced it off accelerator nodes, and ")
    assert words in cause
    assert found("pending-pod", *objects)[0]["message"] == cause


def test_the_fence_is_named_with_min_values():
    mixed = nodepool("mixed", families("m5", "g5", "g6") | {"minValues": 2})
    explanation = explained(firmly_fenced(), mixed, namespace_in("enforce"))
    assert explanation["cause"].startswith("accelgate fenced it")
    assert "minValues of 2" in explanation["cause"]
    assert "Lower that NodePool's minValues" in explanation["fix"]
    assert "would give it only the soft fence now" in explanation["fix"]


def test_the_fence_is_named_when_only_karpenter_knows_that_a_zone_has_no_cpu_type():
    refusal = event("FailedScheduling", "Failed to schedule pod, no instance type has the required offering")
    pools = [nodepool("cpu", families("m5")), gpu_nodepool()]
    cause = explained(firmly_fenced(nodeSelector={ZONE: B}), *pools, refusal)["cause"]
    assert cause.startswith("accelgate fenced it off accelerator nodes, and its autoscaler adds no node")


FULL = "0/2 nodes are available: 1 Too many pods, 1 node(s) didn't match Pod's node affinity/selector."


@pytest.mark.parametrize(
    ("owner", "words"),
    [
        ("StatefulSet", "in its pod template, and then delete the pod"),
        ("Job", "in its pod template, and create the Job again"),
        (None, "in its manifest, and create the Pod again"),
    ],
)
def test_the_way_out_is_a_new_pod_even_once_the_waiting_one_is_annotated(owner, words):
    pod = firmly_fenced(FULL, owner)
    assert words in explained(pod, *CLUSTER)["fix"]
    pod["metadata"]["annotations"]["accelgate.io/allow"] = "please"
    assert words in explained(pod, *CLUSTER)["fix"]


def test_the_annotation_is_not_advised_where_the_policy_ignores_it():
    fix = explained(firmly_fenced(FULL), *CLUSTER, rules=policy(guard={"selfDeclaredExemptions": False}))["fix"]
    assert ("accelgate.io/allow" in fix, "exemption in the policy" in fix) == (False, True)


def test_a_volume_counts_where_places_are_judged():
    def fits(zone):
        places = explained(cpu_pod(**MOUNTS), *CLUSTER, CLAIM, volume_in(zone))["places"]
        return {place["name"] for place in places if place["kind"] == "node" and place["fit"] != "no"}

    assert (fits(A), fits(B)) == ({"cpu"}, {"gpu"})


def test_a_dump_without_volumes_says_so_only_of_a_pod_that_has_one():
    def notes(*objects):
        return " ".join(explained(*objects, *CLUSTER)["unread"])

    assert "no PersistentVolumes, which" in notes(cpu_pod(**MOUNTS), CLAIM)
    assert "Volume" not in notes(cpu_pod(**MOUNTS), CLAIM, volume_in(A)) + notes(cpu_pod())

    report = scan(running(tolerations=EVERYTHING, **MOUNTS), *CLUSTER)
    assert "PersistentVolumeClaim" in [gap["kind"] for gap in report["unchecked"]]
    assert any("firmly or softly" in finding["message"] for finding in report["findings"])


@pytest.mark.parametrize(("resource", "codes"), [("k8s.amazonaws.com/vgpu", []), ("acme.io/vram", ["devices-missing"])])
def test_a_pod_that_requests_a_device_by_another_name_is_no_stray(resource, codes):
    gpu = gpu_node(KARPENTER) | {"status": {"allocatable": {resource: 10}}}
    report = scan(CPU, gpu, gpu_nodepool(), running({resource: 5}, tolerations=EVERYTHING))
    assert report["nodes"][0]["state"] == ("unknown" if codes else "busy")
    assert [finding["code"] for finding in report["findings"]] == codes
    for finding in report["findings"]:
        assert (resource in finding["message"], "accelerators.nvidia.resources" in finding["fix"]) == (True, True)
