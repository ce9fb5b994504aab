"""Pods that need no accelerator keep accelerator nodes up without accelgate, and get CPU nodes with it."""

import pytest

from tests.autoscaler.builders import (
    CATEGORY,
    GPU_COUNT,
    cpu_pool,
    deployment,
    gpu_pool,
    is_accelerated,
    node_pool,
    one_to_a_node,
)
from tests.builders import EVERYTHING, GPU, need
from webhook.kube import dig

JOB = deployment("job", {GPU: 1}, replicas=2, affinity=one_to_a_node("job"))
CLUSTERS = {
    "tolerate-everything": ("Pods that tolerate everything, a tainted GPU NodePool", [cpu_pool(), gpu_pool("g5")]),
    "untainted": ("Plain pods, an untainted GPU NodePool", [cpu_pool(), gpu_pool("g5", taints=[])]),
    "mixed": (
        "Plain pods, one NodePool with CPU and GPU types",
        [node_pool("default", need(CATEGORY, "In", "c", "m", "r", "g"))],
    ),
}


def kinds_of(outcome):
    return {"no node" if not node else "GPU" if is_accelerated(node) else "CPU" for node in outcome.nodes}


@pytest.mark.parametrize("case", CLUSTERS)
def test_gpu_nodes_go_when_their_job_ends(cluster, report, case):
    title, pools = CLUSTERS[case]
    tolerations = EVERYTHING if case == "tolerate-everything" else []
    web, later = (deployment(name, replicas=4, cpu="200m", tolerations=tolerations) for name in ("web", "later"))
    cluster.add_pools(*pools)

    # The halves share one scale-down: once Karpenter has removed the nodes of one, it has passed over the other's.
    namespaces, launched, strays = (cluster.without, cluster.guarded), [], []
    for namespace in namespaces:
        launched.append(cluster.run(namespace, JOB)["job"].node_names)
        assert all(map(is_accelerated, cluster.nodes().values())), "the strays are to start from zero CPU nodes"
        strays.append(cluster.run(namespace, web)["web"])
    for namespace in namespaces:
        cluster.stop(namespace, JOB)
    nodes = cluster.scale_down()
    left = [len(names & nodes.keys()) for names in launched]
    report(title, *(f"{count} of {len(names)}" for count, names in zip(left, launched, strict=True)))

    assert (kinds_of(strays[0]), left[0]) == ({"GPU"}, 2), "without accelgate"
    assert (kinds_of(strays[1]), left[1]) == ({"CPU"}, 0), "with accelgate"

    # Now the scheduler has both kinds of node to choose from.
    assert kinds_of(cluster.run(cluster.guarded, later)["later"]) == {"CPU"}, "with accelgate"
    assert "GPU" in kinds_of(cluster.run(cluster.without, later)["later"]), "without accelgate"


def test_a_plain_pod_launches_no_node_of_an_untainted_pool_with_gte(cluster, set_up):
    set_up(cpu_pool(), node_pool("big", need(GPU_COUNT, "Gte", "4"), weight=50))
    without, guarded = cluster.compare(deployment("web"))
    assert without["web"].types == ["g4dn.12xlarge"], "without accelgate"
    assert guarded["web"].types == ["c5.large"], "with accelgate"


def test_a_fence_invents_no_label_on_a_cpu_node(cluster, set_up):
    """Karpenter gives a node a random value for a custom label that its pod mentions with NotIn."""
    # Helm sorts a policy's keys, and this one comes before karpenter.sh/nodepool, which would be harmless.
    set_up(cpu_pool(weight=50), gpu_pool("g5", labels={"dedicated": "gpu"}))
    without, guarded = (half["web"] for half in cluster.compare(deployment("web", tolerations=EVERYTHING)))
    assert without.types == ["c5.large"], "without accelgate"
    assert guarded.types == ["c5.large"], "with accelgate"
    assert dig(guarded.pods[0], "spec", "affinity", "nodeAffinity"), "the pod is to be fenced"
    usual, labels = (it.nodes[0]["metadata"]["labels"] for it in (without, guarded))
    added = labels.keys() - usual.keys() - {"karpenter.sh/initialized"}  # that one comes a moment after boot
    assert {key: labels[key] for key in added} == {}, "with accelgate"


def test_plain_pods_run_where_there_are_only_gpu_pools(cluster):
    cluster.add_pools(gpu_pool("g5", taints=[]))
    for namespace in (cluster.without, cluster.guarded):
        got = [cluster.run(namespace, deployment(name))[name].types for name in ("at-zero", "beside-a-node")]
        assert got == [["g5.xlarge"], ["g5.xlarge"]], namespace
        cluster.remove_pods_and_nodes()
