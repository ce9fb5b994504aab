"""Rescue beside Karpenter: a service that a fence keeps down comes back, and nothing else is touched.

RESCUE_WORKLOADS=200 widens the last test, and RESCUE_AFTER_SECONDS sets rescue.after. With `-s`, each test prints how
long its services were down.
"""

import os
import time
from collections import Counter

import pytest

from devcluster.karpenter import NODE_CLAIMS
from devcluster.kubelet import is_true
from devcluster.objects import apply, pods_in
from devcluster.release import FAIL_CLOSED
from devcluster.shortage import SOLD_OUT, failed_launches, failing_launches, slow_boots
from tests.autoscaler.builders import FAMILY, cpu_pool, deployment, gpu_pool, is_accelerated, name_of, node_pool
from tests.builders import GPU, need
from webhook.kube import condition, dig
from webhook.kube.times import timestamp

AFTER = int(os.environ.get("RESCUE_AFTER_SECONDS", "8"))
DEADLINE = AFTER + 60
LONG_ENOUGH = AFTER + 5  # for rescue to have acted, if it were going to
PAUSE = 0.5  # between two lists of all pods, which would otherwise slow the API server down
WORKLOADS = int(os.environ.get("RESCUE_WORKLOADS", "20"))
OPEN_GPU_POOL = gpu_pool("g5", taints=[])


@pytest.fixture(scope="module", autouse=True)
def quick_rescue(shared_cluster):
    release = shared_cluster.release
    release.upgrade(FAIL_CLOSED | {"rescue": {"after": f"{AFTER}s"}})
    release.restart()
    yield
    release.upgrade(FAIL_CLOSED)
    release.restart()
    release.wait_until_called(shared_cluster.guarded)


@pytest.fixture
def second_replica(cluster):
    replica = cluster.release.start_replica()
    replica.wait_until_ready()
    yield replica
    cluster.release.replicas.pop().kill()


@pytest.fixture(autouse=True)
def no_earlier_events(cluster):
    cluster.plane.call("DELETE", f"/api/v1/namespaces/{cluster.guarded}/events")


def stateful_set(name, **more):
    return deployment(name, **more) | {"kind": "StatefulSet"}


def job(name, **more):
    template = deployment(name, restartPolicy="Never", **more)["spec"]["template"]
    spec = {"backoffLimit": 0, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def app_of(pod):
    return pod["metadata"]["labels"]["app"]


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def applied(pod):
    return dig(pod, "metadata", "annotations", "accelgate.io/applied") or ""


def events(cluster, reason):
    path = f"/api/v1/namespaces/{cluster.guarded}/events"
    return cluster.plane.call("GET", path, fieldSelector=f"reason={reason}")["items"]


def told(cluster, reason):
    """The workloads that have an Event with this reason, as kind/name."""
    return {"{kind}/{name}".format(**event["involvedObject"]) for event in events(cluster, reason)}


def waiting_pods(cluster, count):
    """Wait until the scheduler has found no node for this many pods, which must be firmly fenced."""

    def unschedulable():
        time.sleep(PAUSE)
        pods = pods_in(cluster.plane, cluster.guarded)
        waiting = [pod for pod in pods if dig(pod, "status", "conditions") and not pod["spec"].get("nodeName")]
        return len(waiting) == count and waiting

    waiting = cluster.wait_for(unschedulable, f"{count} pods to be unschedulable")
    assert all(applied(pod).startswith("fence=") for pod in waiting), list(map(applied, waiting))
    return waiting


def restart(replica):
    replica.kill()
    replica.start()
    replica.wait_until_ready()


def start(cluster, *services):
    """Return when each was created, by its name."""
    created_at = {}
    for service in services:
        path = f"/apis/apps/v1/namespaces/{cluster.guarded}/{service['kind'].lower()}s"
        created_at[name_of(service)] = timestamp(
            cluster.plane.call("POST", path, service)["metadata"]["creationTimestamp"]
        )
    return created_at


def assert_rescued_in_time(cluster, created_at, case):
    """Each of these services gets a Ready pod, softly fenced and on a GPU node, by the deadline."""

    def ready_pods():
        time.sleep(PAUSE)
        pods = [pod for pod in pods_in(cluster.plane, cluster.guarded) if app_of(pod) in created_at]
        ready = [pod for pod in pods if is_true(pod, "Ready")]
        return set(map(app_of, ready)) == created_at.keys() and ready

    pods = cluster.wait_for(ready_pods, "the services to be Ready")
    waits = [timestamp(condition(pod, "Ready")["lastTransitionTime"]) - created_at[app_of(pod)] for pod in pods]
    print(f"\n{case}: Ready after {min(waits):.0f} to {max(waits):.0f} s, with rescue.after at {AFTER} s")
    assert min(waits) >= AFTER
    assert max(waits) <= DEADLINE
    nodes = cluster.nodes()
    for pod in pods:
        assert applied(pod).startswith("soft-fence=")
        assert "rescued=true" in applied(pod)
        assert is_accelerated(nodes[pod["spec"]["nodeName"]])


def test_in_a_shortage_only_services_that_are_down_get_a_gpu_node(cluster):
    plane, namespace = cluster.plane, cluster.guarded
    one_small_node = node_pool("last", need(FAMILY, "In", "c5"), limits={"cpu": "2"})
    cluster.add_pools(one_small_node, node_pool("cpu", SOLD_OUT), OPEN_GPU_POOL)
    outcomes = cluster.run(namespace, deployment("growing", cpu="900m"), deployment("rolling", cpu="900m"))
    assert [outcome.types for outcome in outcomes.values()] == [["c5.large"]] * 2

    deployments = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    new_image = [{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "app:2"}]
    plane.call("PATCH", f"{deployments}/growing", {"spec": {"replicas": 2}})
    plane.call("PATCH", f"{deployments}/rolling", new_image)
    apply(plane, namespace, [job("batch")])
    waiting = waiting_pods(cluster, 3)
    only_told = {"Deployment/growing", "Deployment/rolling", "Job/batch"}
    cluster.wait_for(lambda: told(cluster, "PodStuck") == only_told, "the PodStuck Events")
    time.sleep(LONG_ENOUGH - AFTER)
    assert [claim["metadata"]["labels"]["karpenter.sh/nodepool"] for claim in cluster.items(NODE_CLAIMS)] == ["last"]

    created_at = start(cluster, deployment("web"), stateful_set("db"))
    assert_rescued_in_time(cluster, created_at, "a Deployment and a StatefulSet, one replica of accelgate")
    cluster.wait_for(lambda: told(cluster, "PodRescued") == {"Deployment/web", "StatefulSet/db"}, "the Events")

    assert uids(waiting_pods(cluster, 3)) == uids(waiting)
    status = plane.call("GET", f"/apis/batch/v1/namespaces/{namespace}/jobs/batch")["status"]
    assert (status["active"], status.get("failed"), status.get("conditions")) == (1, None, None)


def test_nodeclaims_that_fail_and_a_restart_of_the_only_replica_do_not_hold_up_a_rescue(cluster):
    cluster.add_pools(cpu_pool(), OPEN_GPU_POOL)
    # While its launches fail, Karpenter tries no other pool. So the GPU node is one that runs already.
    assert cluster.run(cluster.guarded, deployment("training", {GPU: 1}))["training"].types == ["g5.xlarge"]
    failed_before = failed_launches(cluster.karpenter)
    with failing_launches(cluster.plane, "cpu"):
        created_at = start(cluster, deployment("web"))
        waiting_pods(cluster, 1)
        time.sleep(AFTER / 2)
        restart(cluster.release.replicas[0])
        assert_rescued_in_time(cluster, created_at, "failing NodeClaims, the only replica restarted")
    assert failed_launches(cluster.karpenter) > failed_before


def test_a_node_that_boots_slowly_causes_no_rescue(cluster):
    starting = {"key": "node.cilium.io/agent-not-ready", "value": "true", "effect": "NoSchedule"}
    pool = cpu_pool()
    pool["spec"]["template"]["spec"]["startupTaints"] = [starting]
    cluster.add_pools(pool, OPEN_GPU_POOL)
    web = deployment("web")

    # First there is only a launched NodeClaim, and then a Node that takes no pods yet. Each outlasts rescue.after.
    with slow_boots(cluster.plane, LONG_ENOUGH):
        apply(cluster.plane, cluster.guarded, [web])
        waiting = waiting_pods(cluster, 1)
        [node] = cluster.wait_for(cluster.nodes, "the Node to appear")
    time.sleep(LONG_ENOUGH)
    assert uids(waiting_pods(cluster, 1)) == uids(waiting)
    cluster.plane.tool("kubectl", "taint", "node", node, f"{starting['key']}-")

    outcome = cluster.outcomes(cluster.guarded, web)["web"]
    assert (outcome.types, uids(outcome.pods)) == (["c5.large"], uids(waiting))
    assert told(cluster, "PodRescued") | told(cluster, "PodStuck") == set()


def test_two_replicas_rescue_each_of_many_services_once_although_one_restarts(cluster, second_replica):
    cluster.add_pools(node_pool("cpu", SOLD_OUT), OPEN_GPU_POOL)
    created_at = start(cluster, *(deployment(f"web-{number}", cpu="100m") for number in range(WORKLOADS)))
    time.sleep(AFTER / 2)
    restart(second_replica)  # the API server calls only the first, as there is no kube-proxy to choose a ready one
    assert_rescued_in_time(cluster, created_at, f"{WORKLOADS} Deployments, one of two replicas restarted")

    cluster.wait_for(lambda: len(told(cluster, "PodRescued")) == WORKLOADS, "the Events")
    assert len(events(cluster, "PodRescued")) == WORKLOADS
    cluster.wait_for(lambda: len(events(cluster, "SuccessfulCreate")) >= 2 * WORKLOADS, "the ReplicaSets' Events")
    pods_made = Counter(event["involvedObject"]["name"] for event in events(cluster, "SuccessfulCreate"))
    assert set(pods_made.values()) == {2}
