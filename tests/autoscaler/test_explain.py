"""Pods that the real scheduler and Karpenter leave Pending, each for another cause. They share one cluster."""

import json

import pytest

from devcluster.karpenter import NODE_CLASS, NODE_POOLS
from devcluster.objects import apply, pods_in
from tests.autoscaler.builders import FAMILY, GPU_TAINT, RESEARCH, ZONE, node_pool
from tests.builders import EVERYTHING, GPU, NEURON, accelgate, container, need, pod
from webhook.kube import condition, dig
from webhook.kube.selectors import INSTANCE_TYPE, REQUIRED

NODE_CLASSES = "/apis/karpenter.kwok.sh/v1alpha1/kwoknodeclasses"


def own_pool(name, *requirements, taints=(), template=None, **spec):
    """Only the pod of the same name selects it."""
    requirements = requirements or [need(INSTANCE_TYPE, "In", "g5.xlarge")]
    made = node_pool(name, *requirements, taints=[GPU_TAINT, *taints], labels={"case": name}, **spec)
    made["spec"]["template"]["spec"] |= template or {}
    return made


def gpu_pod(pool, limits=None, **spec):
    return pod(limits or {GPU: 1}, **{"nodeSelector": {"case": pool}, **spec})


def with_volume(claim):
    return [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]


def node_class(name):
    return {"nodeClassRef": NODE_CLASS | {"name": name}}


POOLS = [
    node_pool("cpu", need(INSTANCE_TYPE, "In", "m5.xlarge"), limits={"cpu": "4"}),
    own_pool("h100", need(INSTANCE_TYPE, "In", "p5.48xlarge"), limits={"cpu": "100"}),
    own_pool("plain", need(INSTANCE_TYPE, "In", "g5.xlarge"), need(ZONE, "In", "us-east-1a")),
    own_pool("reserved", taints=[RESEARCH]),
    own_pool("typeless", need(FAMILY, "In", "p4d"), need("karpenter.k8s.aws/instance-cpu", "In", "4", "8")),
    own_pool("limited", limits={GPU: "1"}),
    own_pool("slow", template=node_class("slow")),
    own_pool("tainted", template={"startupTaints": [{"key": "example.com/agent", "effect": "NoSchedule"}]}),
]
BROKEN = own_pool("broken", template=node_class("absent"))
STORAGE = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
IN_ZONE_B = {"required": {"nodeSelectorTerms": [{"matchExpressions": [need(ZONE, "In", "us-east-1b")]}]}}
VOLUMES = [
    {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "far"},
        "spec": STORAGE
        | {"capacity": {"storage": "1Gi"}, "csi": {"driver": "d", "volumeHandle": "h"}, "nodeAffinity": IN_ZONE_B},
    },
    {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "far"},
        "spec": STORAGE | {"volumeName": "far", "resources": {"requests": {"storage": "1Gi"}}},
    },
]
BESIDE_NOBODY = {"podAffinity": {REQUIRED: [{"topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": "none"}}}]}}
# Each pod, and words of its cause.
CASES = {
    "too-many-gpus": (gpu_pod("plain", {GPU: 2}), "NodePool plain: it can't hold 2 nvidia.com/gpu"),
    "too-much-memory": (gpu_pod("plain", {GPU: 1, "memory": "64Gi"}), "NodePool plain: it can't hold 64 GiB of memory"),
    "wrong-label": (gpu_pod("nowhere"), "selects the label case=nowhere"),
    "untolerated-taint": (gpu_pod("reserved"), "NodePool reserved: the pod doesn't tolerate team=research"),
    "no-type": (gpu_pod("typeless"), "no instance type is left for it by NodePool typeless"),
    "at-the-limit": (gpu_pod("limited"), "NodePool limited: it is at its limit of 1 nvidia.com/gpu"),
    "no-node-class": (gpu_pod("broken"), "NodePool broken: it launches no nodes: it is not Ready"),
    "never-joins": (gpu_pod("slow"), "has not joined the cluster"),
    "startup-taint": (gpu_pod("tainted"), "example.com/agent"),
    "uncounted": (gpu_pod("plain", {"nvidia.com/mig-1g.5gb": 1}), "nvidia.com/mig-1g.5gb, which it can't count"),
    "no-such-accelerator": (pod({NEURON: 1}), "no node has the accelerator neuron"),
    "missing-claim": (gpu_pod("plain", volumes=with_volume("absent")), 'persistentvolumeclaim "absent" not found'),
    "volume-zone": (gpu_pod("plain", volumes=with_volume("far")), "its volume needs"),
    "pod-affinity": (gpu_pod("plain", affinity=BESIDE_NOBODY), "pod affinity"),
    "gated": (gpu_pod("plain", schedulingGates=[{"name": "example.com/queue"}]), "gate example.com/queue"),
    "other-scheduler": (gpu_pod("typeless", schedulerName="volcano"), "the scheduler volcano"),
    "our-model": (pod({GPU: 1}, annotations={"accelgate.io/model": "h100"}), "accelgate keeps it to the model h100"),
    "our-fence": (pod(containers=[container(requests={"cpu": "2"})], tolerations=EVERYTHING), "accelgate fenced"),
}


def named(name, made):
    return made | {"metadata": made["metadata"] | {"name": name}}


def run_explain(cluster, name, *flags, kubeconfig=None):
    arguments = ["--kubeconfig", kubeconfig or cluster.plane.kubeconfig, "--startup-time=0s", "-o", "json", *flags]
    return json.loads(accelgate("explain", name, "-n", cluster.guarded, *arguments).stdout)


@pytest.fixture(scope="module")
def pending(shared_cluster):
    cluster, plane = shared_cluster, shared_cluster.plane
    slow = {"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": "slow"}}
    plane.call("POST", NODE_CLASSES, slow | {"spec": {"nodeRegistrationDelay": "24h"}})
    cluster.add_pools(*POOLS)
    plane.call("POST", NODE_POOLS, BROKEN)
    cluster.wait_until_in_force()
    apply(plane, cluster.guarded, [*VOLUMES, named("first", gpu_pod("limited")), named("filler", pod({"cpu": "3"}))])
    cluster.wait_for(
        lambda: all(it["status"]["phase"] == "Running" for it in pods_in(plane, cluster.guarded)), "two pods"
    )
    plane.tool(
        "kubectl", "wait", "-n", cluster.guarded, "pvc/far", "--for=jsonpath={.status.phase}=Bound", "--timeout=120s"
    )
    apply(plane, cluster.guarded, [named(name, made) for name, (made, _) in CASES.items()])

    def karpenter_has_spoken():
        events = cluster.items(f"/api/v1/namespaces/{cluster.guarded}/events")
        told = {it["involvedObject"]["name"] for it in events if dig(it, "source", "component") == "karpenter"}
        claims = cluster.items("/apis/karpenter.sh/v1/nodeclaims")
        reasons = {condition(it, stage).get("reason") for it in claims for stage in ("Registered", "Initialized")}
        silent = {"gated", "other-scheduler", "never-joins", "startup-taint"}
        return told >= CASES.keys() - silent and reasons >= {"NodeNotFound", "StartupTaintsExist"}

    cluster.wait_for(karpenter_has_spoken, "Karpenter to try each pod")
    yield cluster
    cluster.reset()
    plane.call("DELETE", f"{NODE_CLASSES}/slow")
    plane.tool("kubectl", "delete", "-n", cluster.guarded, "--wait=false", "pvc/far", "pv/far")


@pytest.fixture(scope="module")
def findings(pending):
    report = accelgate("scan", "--kubeconfig", pending.plane.kubeconfig, "--startup-time=0s", "-o", "json")
    return {it["pod"]: it["message"] for it in json.loads(report.stdout)["findings"] if it["code"] == "pending-pod"}


@pytest.mark.parametrize("name", CASES)
def test_explain_and_the_scan_name_the_cause(name, pending, findings):
    explanation = run_explain(pending, name)
    print(explanation["cause"], explanation["fix"], sep="\n")  # for `pytest -rP`
    assert (explanation["node"], explanation["unread"]) == (None, [])
    assert CASES[name][1] in explanation["cause"]
    assert findings[explanation["pod"]] == explanation["cause"]


def test_a_pod_that_has_a_node_has_no_cause(pending):
    explanation = run_explain(pending, "first")
    assert (explanation["cause"], explanation["verdict"]) == (None, "accelerated")


def test_with_a_namespaces_rights_it_quotes_karpenter_and_names_what_it_could_not_read(pending):
    plane, namespace = pending.plane, pending.guarded
    plane.tool("kubectl", "create", "serviceaccount", "author", "-n", namespace)
    plane.tool(
        "kubectl",
        "create",
        "rolebinding",
        "author",
        "-n",
        namespace,
        "--clusterrole=view",
        f"--serviceaccount={namespace}:author",
    )
    kubeconfig = plane.kubeconfig_of(namespace, "author")
    explanation = run_explain(pending, "too-many-gpus", kubeconfig=kubeconfig)
    assert ("Karpenter says" in explanation["cause"], explanation["places"]) == (True, [])
    assert all(
        f"may not list {kind}" in " ".join(explanation["unread"]) for kind in ("Nodes", "NodePools", "NodeClaims")
    )
    assert run_explain(pending, "never-joins", kubeconfig=kubeconfig)["cause"] is None
    assert "off accelerator nodes" in run_explain(pending, "our-fence", kubeconfig=kubeconfig)["added"][0]
    with_a_volume = " ".join(run_explain(pending, "volume-zone", kubeconfig=kubeconfig)["unread"])
    assert ("PersistentVolumes" in with_a_volume, "PersistentVolumeClaims" in with_a_volume) == (True, False)
    assert "PersistentVolume" not in " ".join(explanation["unread"])


def test_the_namespace_is_the_contexts_and_a_wrong_name_is_one_line(pending):
    kubeconfig = pending.plane.kubeconfig_of("default", "default")  # it may read nothing
    pending.plane.tool("kubectl", "config", "--kubeconfig", kubeconfig, "set-context", "local", "--namespace=guarded")
    forbidden = accelgate("explain", "first", "--kubeconfig", kubeconfig)
    absent = accelgate("explain", "first", "--kubeconfig", pending.plane.kubeconfig)
    assert [(it.returncode, it.stderr.count("\n")) for it in (forbidden, absent)] == [(2, 1)] * 2
    assert 'cannot get resource "pods" in API group "" in the namespace "guarded"' in forbidden.stderr
    assert "no pod first in the namespace default" in absent.stderr


def test_with_karpenter_stopped_it_names_no_cause(pending):
    with pending.karpenter.paused():
        apply(pending.plane, pending.guarded, [named("fits", gpu_pod("plain"))])
        path = f"/api/v1/namespaces/{pending.guarded}/pods/fits"
        pending.wait_for(lambda: condition(pending.plane.call("GET", path), "PodScheduled"), "the scheduler")
        explanation = run_explain(pending, "fits")
    assert (explanation["cause"], explanation["places"][0]["name"], explanation["places"][0]["fit"]) == (
        None,
        "plain",
        "yes",
    )
    assert "Check that its autoscaler runs" in explanation["fix"]
