"""Strays from before the install hold their nodes under WhenEmpty, until the monitor evicts them."""

import itertools
import time

import pytest

from devcluster.monitor import running_monitor, why_not_evicted
from devcluster.objects import clear_namespace, create_namespace, pods_in
from devcluster.release import FAIL_CLOSED, NAMESPACE
from devcluster.shortage import failed_launches, failing_launches
from tests.autoscaler.builders import CATEGORY, deployment, gpu_pool, is_accelerated, node_pool
from tests.builders import EVERYTHING, GPU, need
from webhook.kube import condition
from webhook.kube.selectors import ARCH, INSTANCE_TYPE

# No two jobs fit one node, nor two strays, so each stray lands beside its own job.
JOB, WEB = deployment("job", {GPU: 1}, cpu="1"), deployment("web", cpu="2", tolerations=EVERYTHING)
# The monitor evicts no pod that a NodePool could move to another architecture.
AMD64_POOL = node_pool("cpu", need(CATEGORY, "In", "c", "m", "r"), need(ARCH, "In", "amd64"))
WITH_THE_MONITOR = FAIL_CLOSED | {"monitor": {"enabled": True, "interval": "1s", "evictAfter": "1s"}}
EVICTIONS, HALTED = "accelgate_evictions_total", "accelgate_eviction_halted"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
RESCUE_SECONDS = 5
_numbers = itertools.count()


@pytest.fixture
def later(cluster):
    """A namespace that has not opted in yet, with the monitor's chart installed."""
    namespace = create_namespace(cluster.plane, f"opts-in-later-{next(_numbers)}")
    cluster.release.upgrade(WITH_THE_MONITOR)
    yield namespace
    clear_namespace(cluster.plane, namespace)
    cluster.plane.call("DELETE", LEASES)
    cluster.release.upgrade(FAIL_CLOSED)


def opt_in(cluster, namespace, mode="enforce"):
    cluster.plane.tool("kubectl", "label", "namespace", namespace, f"accelgate.io/mode={mode}", "--overwrite")


def leave_behind(cluster, namespace, *strays):
    """They land beside a job, which then ends. Returns their node."""
    [node] = cluster.run(namespace, JOB)["job"].node_names
    assert [it.node_names for it in cluster.run(namespace, *strays).values()] == [{node}] * len(strays)
    cluster.stop(namespace, JOB)
    return node


def services(cpu):
    return [deployment(name, cpu=cpu, tolerations=EVERYTHING) for name in "abc"]


def phases(cluster, namespace):
    return sorted(it["status"]["phase"] for it in pods_in(cluster.plane, namespace))


def test_eviction_frees_a_node_that_an_old_stray_holds(cluster, later, report):
    namespaces = (cluster.without, later)
    cluster.add_pools(AMD64_POOL, gpu_pool("g5"))
    held = []
    for namespace in namespaces:
        [node] = cluster.run(namespace, JOB)["job"].node_names
        assert cluster.run(namespace, WEB)["web"].node_names == {node}
        held.append(node)
    for namespace in namespaces:
        cluster.stop(namespace, JOB)

    with running_monitor(cluster.release) as monitor:
        why_not_evicted(monitor, held[1], "mode off")
        assert monitor.metric("accelgate_nodes", state="held") == 2
        opt_in(cluster, later)
        cluster.wait_for(lambda: held[1] not in cluster.nodes(), "Karpenter to remove the node")
        assert monitor.metric(EVICTIONS, result="evicted") == 1
    [home] = cluster.outcomes(later, WEB)["web"].nodes
    left = [int(node in cluster.nodes()) for node in held]
    report("A stray from before the install, with `monitor.evictAfter`", *(f"{count} of 1" for count in left))
    assert (left, is_accelerated(home)) == ([1, 0], False)


def test_an_old_stray_with_a_gpu_toleration_moves_under_redirect_and_its_node_goes(cluster, later):
    cluster.add_pools(AMD64_POOL, gpu_pool("g5"))
    stray = deployment("board", cpu="2", tolerations=[{"key": GPU, "operator": "Exists"}])
    node = leave_behind(cluster, later, stray)
    opt_in(cluster, later)
    with running_monitor(cluster.release) as monitor:
        why_not_evicted(monitor, node, "would be denied")
        opt_in(cluster, later, "redirect")
        cluster.wait_for(lambda: node not in cluster.nodes(), "Karpenter to remove the node")
        assert monitor.metric(EVICTIONS, result="evicted") == 1
    assert [is_accelerated(home) for home in cluster.outcomes(later, stray)["board"].nodes] == [False]


def test_nothing_is_evicted_while_the_limit_has_room_for_the_pods_but_not_for_a_node(cluster, later):
    cluster.add_pools(node_pool("cpu", need(INSTANCE_TYPE, "In", "m5.xlarge"), limits={"cpu": "7"}), gpu_pool("g5"))
    assert cluster.run(cluster.guarded, deployment("filler", cpu="3700m"))["filler"].types == ["m5.xlarge"]
    node = leave_behind(cluster, later, *services("500m"))
    opt_in(cluster, later)
    with running_monitor(cluster.release) as monitor:
        why_not_evicted(monitor, node, "limit")
        assert monitor.metric(EVICTIONS, result="evicted") == 0
    assert phases(cluster, later) == ["Running"] * 3


def test_with_karpenter_stopped_one_pod_is_evicted_and_the_others_follow_once_it_is_back(cluster, later):
    cluster.add_pools(AMD64_POOL, gpu_pool("g5"))
    node, events = leave_behind(cluster, later, *services("500m")), f"/api/v1/namespaces/{later}/events"
    waiting = f"eviction waits for Deployment {later}/a"
    with running_monitor(cluster.release) as first, cluster.karpenter.paused():
        opt_in(cluster, later)
        why_not_evicted(first, node, "has no node")
        assert (first.metric(EVICTIONS, result="evicted"), first.metric(HALTED)) == (1, 0)
        first.kill()
        with running_monitor(cluster.release, "--startup-time=1s") as second:
            cluster.wait_for(lambda: second.metric(HALTED), "the new monitor to halt")
            why_not_evicted(second, node, waiting)
            assert second.metric(EVICTIONS, result="evicted") == 0
        assert phases(cluster, later) == ["Pending", "Running", "Running"]
    [stuck] = [it for it in cluster.items(events) if it["reason"] == "ReplacementStuck"]
    assert (stuck["involvedObject"]["name"], "has no node" in stuck["message"]) == ("a", True)

    def is_idle():
        return not cluster.items(LEASES)

    with running_monitor(cluster.release) as third:
        cluster.wait_for(lambda: third.metric(EVICTIONS, result="evicted") == 2, "the other evictions")
        cluster.wait_for(lambda: phases(cluster, later) == ["Running"] * 3 and is_idle(), "the last replacement")
        homes = [home for it in cluster.outcomes(later, *services("500m")).values() for home in it.nodes]
        assert (third.metric(HALTED), [is_accelerated(home) for home in homes]) == (0, [False] * 3)


@pytest.fixture
def quick_rescue(cluster, later):
    cluster.release.upgrade(WITH_THE_MONITOR | {"rescue": {"after": f"{RESCUE_SECONDS}s"}})
    cluster.release.restart()
    yield
    cluster.release.upgrade(WITH_THE_MONITOR)
    cluster.release.restart()


@pytest.mark.usefixtures("quick_rescue")
def test_in_a_shortage_an_evicted_service_is_rescued_and_then_left_alone(cluster, later):
    cluster.add_pools(AMD64_POOL, gpu_pool("g5"))
    leave_behind(cluster, later, WEB)

    def rescued_pod():
        for pod in pods_in(cluster.plane, later):
            record = pod["metadata"].get("annotations", {}).get("accelgate.io/applied", "")
            if "rescued=true" in record and condition(pod, "Ready").get("status") == "True":
                return pod
        return None

    failures_before = failed_launches(cluster.karpenter)
    with failing_launches(cluster.plane, "cpu"), running_monitor(cluster.release) as monitor:
        opt_in(cluster, later)
        cluster.wait_for(lambda: monitor.metric(EVICTIONS, result="evicted"), "the eviction")
        evicted_at = time.monotonic()
        pod = cluster.wait_for(rescued_pod, "the service to be back")
        seconds_down = time.monotonic() - evicted_at
        print(f"down for {seconds_down:.0f} s")  # for `pytest -rP`
        assert seconds_down < RESCUE_SECONDS + 60
        assert failed_launches(cluster.karpenter) > failures_before

        cluster.wait_for(lambda: monitor.metric(EVICTIONS, result="rescued"), "the Lease to be released")
        why_not_evicted(monitor, pod["spec"]["nodeName"], "is left alone until")
        counts = [monitor.metric(EVICTIONS, result=result) for result in ("evicted", "returned", "failed")]
        assert (counts, cluster.items(LEASES)) == ([1, 0, 0], [])

    with running_monitor(cluster.release) as restarted:
        why_not_evicted(restarted, pod["spec"]["nodeName"], "is left alone until")
        assert restarted.metric(EVICTIONS, result="evicted") == 0
    assert rescued_pod()["metadata"]["uid"] == pod["metadata"]["uid"]


def test_what_eviction_refuses_does_happen_to_a_pod_that_is_deleted_by_hand(cluster, later):
    """The scheduler preempts although Karpenter could launch, and Karpenter launches the type that was priced."""
    plane = cluster.plane
    plane.tool("kubectl", "create", "priorityclass", later, "--value=1000")
    cluster.add_pools(node_pool("cpu", need(INSTANCE_TYPE, "In", "m5.4xlarge", "m5.large")), gpu_pool("g4dn"))
    node = leave_behind(cluster, later, deployment("web", cpu="2", tolerations=EVERYTHING, priorityClassName=later))
    opt_in(cluster, later)
    with running_monitor(cluster.release) as monitor:
        why_not_evicted(monitor, node, "would need m5.4xlarge at $0.77 an hour, and this node costs $0.53")
        opt_in(cluster, later, "warn")  # or it would evict while the next node has room
        why_not_evicted(monitor, node, "mode warn")
        assert cluster.run(cluster.guarded, deployment("small", cpu="2"))["small"].types == ["m5.4xlarge"]
        cluster.run(cluster.guarded, deployment("large", cpu="13"))
        opt_in(cluster, later)
        why_not_evicted(monitor, node, "could preempt")
        assert monitor.metric(EVICTIONS, result="evicted") == 0

    def was_preempted():
        events = cluster.items(f"/api/v1/namespaces/{cluster.guarded}/events")
        return any(event["reason"] == "Preempted" for event in events)

    plane.tool("kubectl", "delete", "pods", "--all", "-n", later, "--wait=false")
    cluster.wait_for(was_preempted, "the replacement to preempt a pod")
    plane.tool("kubectl", "delete", "priorityclass", later)
