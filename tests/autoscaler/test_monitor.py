"""A stray from before the install holds its node under WhenEmpty, until the monitor evicts it."""

from devcluster.monitor import running_monitor, why_not_evicted
from devcluster.objects import clear_namespace, create_namespace
from devcluster.release import FAIL_CLOSED
from tests.autoscaler.builders import cpu_pool, deployment, gpu_pool, is_accelerated
from tests.builders import EVERYTHING, GPU

# No two jobs fit one node, nor two strays, so each stray lands beside its own job.
JOB, WEB = deployment("job", {GPU: 1}, cpu="1"), deployment("web", cpu="2", tolerations=EVERYTHING)


def test_eviction_frees_a_node_that_an_old_stray_holds(cluster, report):
    plane, release = cluster.plane, cluster.release
    namespaces = (cluster.without, create_namespace(plane, "opts-in-later"))
    cluster.add_pools(cpu_pool(), gpu_pool("g5"))
    held = []
    for namespace in namespaces:
        [node] = cluster.run(namespace, JOB)["job"].node_names
        assert cluster.run(namespace, WEB)["web"].node_names == {node}
        held.append(node)
    for namespace in namespaces:
        cluster.stop(namespace, JOB)

    release.upgrade(FAIL_CLOSED | {"monitor": {"enabled": True, "interval": "1s", "evictAfter": "3s"}})
    try:
        with running_monitor(release) as monitor:
            why_not_evicted(monitor, held[1], "mode off")
            assert monitor.metric("accelgate_nodes", state="held") == 2
            plane.tool("kubectl", "label", "namespace", namespaces[1], "accelgate.io/mode=enforce")
            cluster.wait_for(lambda: held[1] not in cluster.nodes(), "Karpenter to remove the node")
            assert monitor.metric("accelgate_evictions_total", result="evicted") == 1
        [home] = cluster.outcomes(namespaces[1], WEB)["web"].nodes
        left = [int(node in cluster.nodes()) for node in held]
        report("A stray from before the install, with `monitor.evictAfter`", *(f"{count} of 1" for count in left))
        assert (left, is_accelerated(home)) == ([1, 0], False)
    finally:
        clear_namespace(plane, namespaces[1])
        release.upgrade(FAIL_CLOSED)
