"""One flavor for CPUs and GPUs and a quota of one GPU, with the real Kueue and Karpenter."""

import json

import pytest

from devcluster.karpenter import NODE_CLAIMS
from devcluster.kubelet import is_true
from devcluster.objects import apply, pods_in
from devcluster.pipelines import KUEUE_VERSION
from tests.autoscaler.builders import is_accelerated
from tests.builders import GPU, GPU_TOLERATION, container, pod
from tests.pipelines.recording import check_recording
from webhook.kube import dig

QUEUE = {"kueue.x-k8s.io/queue-name": "queue"}
ON_GPUS = {"nodeLabels": {"workload": "gpu"}, "tolerations": [GPU_TOLERATION]}


def kueue(kind, name, **spec):
    return {"apiVersion": KUEUE_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def queued_pod(name, limits=None, labels=None, **more):
    metadata = {"name": name, "labels": QUEUE | {"app": name} | (labels or {})}
    return pod(metadata=metadata, containers=[container(limits, requests={"cpu": "1"})], restartPolicy="Never", **more)


def job(name, limits=None, annotations=None):
    template = {"metadata": {"labels": {"app": name}, "annotations": annotations}}
    spec = {"template": template | {"spec": queued_pod(name, limits)["spec"]}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": QUEUE}, "spec": spec}


@pytest.fixture
def with_a_queue(cluster, new_namespace):
    def create(name, mode=None, **flavor):
        quota = [{"name": "cpu", "nominalQuota": 100}, {"name": GPU, "nominalQuota": 1}]
        group = {"coveredResources": ["cpu", GPU], "flavors": [{"name": name, "resources": quota}]}
        objects = [
            kueue("Topology", "by-node", levels=[{"nodeLabel": "kubernetes.io/hostname"}]),
            kueue("ResourceFlavor", name, **ON_GPUS, **flavor),
            kueue("ClusterQueue", name, namespaceSelector={}, resourceGroups=[group]),
            kueue("LocalQueue", "queue", clusterQueue=name),
        ]
        apply(cluster.plane, new_namespace(name, mode), objects)
        return name

    return create


def running(cluster, namespace, count):
    def found():
        pods = [it for it in pods_in(cluster.plane, namespace) if it["status"]["phase"] == "Running"]
        return len(pods) == count and {it["metadata"]["labels"]["app"]: it for it in pods}

    return cluster.wait_for(found, f"{count} pods to run")


def pools_launched(cluster):
    return {it["metadata"]["labels"]["karpenter.sh/nodepool"] for it in cluster.items(NODE_CLAIMS)}


def test_without_accelgate_a_job_with_no_gpu_launches_a_gpu_node(cluster, with_a_queue):
    namespace = with_a_queue("kueue-alone")
    jobs = [job("no-gpu"), job("by-annotation", annotations={"accelgate.io/gpu": "8"})]
    apply(cluster.plane, namespace, jobs)
    check_recording("kueue", running(cluster, namespace, 2))
    assert pools_launched(cluster) == {"g5"}


def test_under_redirect_nothing_without_a_gpu_launches_a_gpu_node(cluster, with_a_queue):
    namespace = with_a_queue("kueue-redirect", "redirect")
    aimed = queued_pod("aimed", nodeSelector={"workload": "gpu"}, tolerations=[GPU_TOLERATION])
    apply(cluster.plane, namespace, [job("no-gpu"), queued_pod("plain"), aimed])
    running(cluster, namespace, 3)
    assert pools_launched(cluster) == {"cpu"}
    apply(cluster.plane, namespace, [job("train", {GPU: 1})])
    node = running(cluster, namespace, 4)["train"]["spec"]["nodeName"]
    assert is_accelerated(cluster.nodes()[node])


def test_a_pod_with_a_topology_runs_where_kueue_put_it(cluster, with_a_queue):
    namespace = with_a_queue("kueue-topology", "redirect", topologyName="by-node")
    holder = pod({GPU: 1}, metadata={"labels": {"app": "holder"}})  # Kueue assigns only nodes that exist
    apply(cluster.plane, namespace, [holder, job("no-gpu"), queued_pod("plain")])
    assert len({it["spec"]["nodeName"] for it in running(cluster, namespace, 3).values()}) == 1


@pytest.mark.parametrize("mode", ["enforce", "redirect", "warn"])
def test_no_pod_runs_with_more_devices_than_its_queue_was_charged(cluster, with_a_queue, mode):
    plane, namespace = cluster.plane, with_a_queue(f"quota-{mode}", mode)
    one, eight = {"accelgate.io/gpu": "1"}, {"accelgate.io/gpu": "8"}
    answer = plane.http.post(f"/apis/batch/v1/namespaces/{namespace}/jobs", json=job("by-annotation", None, eight))
    assert f"limits: {{{GPU}: 8}}" in answer.headers["warning"]
    apply(plane, namespace, [job("honest", {GPU: 8}), queued_pod("large", annotations=eight)])
    apply(plane, namespace, [queued_pod("small", annotations=one)])
    of_a_group = queued_pod("member", labels={"kueue.x-k8s.io/pod-group-name": "group"})
    of_a_group["metadata"]["annotations"] = eight | {"kueue.x-k8s.io/pod-group-total-count": "1"}
    created = plane.http.post(f"/api/v1/namespaces/{namespace}/pods", json=of_a_group)
    assert created.status_code == (201 if mode == "warn" else 403)

    def events():
        return json.dumps(cluster.items(f"/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.kind=Job"))

    cluster.wait_for(lambda: "Kueue doesn't see this annotation" in events(), "the Job's pod to be judged")
    pods = running(cluster, namespace, 3 if mode == "warn" else 1)
    devices = {name: dig(it["spec"]["containers"][0], "resources", "limits", GPU) for name, it in pods.items()}
    assert {name: count for name, count in devices.items() if count} == {"small": "1"}
    charged = {
        it["metadata"]["ownerReferences"][0]["name"]: it["status"]["admission"]["podSetAssignments"][0]["resourceUsage"]
        for it in json.loads(plane.tool("kubectl", "get", "-n", namespace, "workloads", "-o", "json"))["items"]
        if is_true(it, "Admitted")
    }
    assert {name: usage[GPU] for name, usage in charged.items() if GPU in usage} == {"small": "1"}
