"""A node that the model would let go isn't called free once the real Karpenter has failed to remove it."""

import itertools
import json
import time

import pytest

from devcluster.objects import clear_namespace, create_namespace, pods_in
from tests.autoscaler.builders import FAMILY, deployment, node_pool
from tests.builders import GPU, GPU_TOLERATION, need, pod
from tests.in_process import accelgate

_numbers = itertools.count()
DELAY = 2
POOL = node_pool("gpu", need(FAMILY, "In", "g5"), taints=[{"key": GPU, "effect": "NoSchedule"}])
POOL["spec"]["disruption"] |= {"consolidationPolicy": "WhenEmpty", "consolidateAfter": f"{DELAY}s"}


@pytest.fixture
def namespace(cluster):
    cluster.add_pools(POOL)
    name = create_namespace(cluster.plane, f"evidence-{next(_numbers)}")
    yield name
    clear_namespace(cluster.plane, name)


def scanned_node(cluster, startup_time):
    done = accelgate("scan", "--kubeconfig", cluster.plane.kubeconfig, f"--startup-time={startup_time}", "-o", "json")
    [row] = json.loads(done.stdout)["nodes"]
    return row


def wait_until_initialized(cluster):
    def is_initialized():
        return any("karpenter.sh/initialized" in node["metadata"]["labels"] for node in cluster.nodes().values())

    cluster.wait_for(is_initialized, "the node")


def test_a_stopped_karpenter_removes_nothing(cluster, namespace):
    cluster.run(namespace, deployment("job", {GPU: 1}, tolerations=[GPU_TOLERATION]))
    wait_until_initialized(cluster)
    with cluster.karpenter.paused():
        cluster.plane.tool("kubectl", "delete", "deployment/job", "-n", namespace)
        cluster.wait_for(lambda: not pods_in(cluster.plane, namespace), "the job to end")
        assert scanned_node(cluster, "1h")["state"] == "free"  # it is not late yet
        time.sleep(DELAY + 2)
        row = scanned_node(cluster, "1s")
    assert (row["state"], f"though its delay is {DELAY}s" in row["heldBy"][0]) == ("held", True)


def test_a_node_that_karpenter_keeps_for_a_pod_that_never_comes(cluster, namespace):
    pods = f"/api/v1/namespaces/{namespace}/pods"
    waiting = cluster.plane.call("POST", pods, pod({GPU: 1}, tolerations=[GPU_TOLERATION], schedulerName="absent"))
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    cluster.plane.call("PATCH", f"{pods}/{waiting['metadata']['name']}/status", {"status": {"conditions": [condition]}})
    wait_until_initialized(cluster)
    [name] = cluster.nodes()

    def is_blocked():
        events = cluster.items("/api/v1/events")
        return any(
            (event["involvedObject"].get("name"), event["reason"]) == (name, "DisruptionBlocked") for event in events
        )

    cluster.wait_for(is_blocked, "Karpenter to say that the node is blocked")
    time.sleep(DELAY + 2)
    assert scanned_node(cluster, "1s")["state"] == "held"
