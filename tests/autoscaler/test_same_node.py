"""An accelerated pod that runs without accelgate gets the same instance type with it."""

import pytest

from tests.autoscaler.builders import (
    FAMILY,
    GPU_COUNT,
    GPU_NAME,
    cpu_pool,
    deployment,
    gpu_pool,
    node_pool,
    preferring,
    rather_one_to_a_node,
)
from tests.autoscaler.cluster import PENDING
from tests.builders import GPU, PRESENT, need, required

MARKED = {PRESENT: "true"}
ONE_GPU = deployment("job", {GPU: 1})


def assert_both_get(cluster, job, *types):
    without, guarded = cluster.compare(job)
    assert without["job"].types == list(types), "without accelgate"
    assert guarded["job"].types == list(types), f"with accelgate: {guarded}"
    return without["job"], guarded["job"]


def test_the_heaviest_pool_is_used(cluster):
    """It is neither the cheapest, nor the first or the last by name."""
    cluster.add_pools(cpu_pool(), gpu_pool("g4dn", weight=10), gpu_pool("g5", weight=50), gpu_pool("g6", weight=20))
    assert_both_get(cluster, ONE_GPU, "g5.xlarge")


def test_a_pool_that_alone_has_the_marker_label_is_not_favoured(cluster):
    cluster.add_pools(cpu_pool(), gpu_pool("g5", weight=50), gpu_pool("p5", weight=1, labels=MARKED))
    assert_both_get(cluster, ONE_GPU, "g5.xlarge")


def test_the_next_pool_is_used_once_limits_are_reached(cluster):
    cluster.add_pools(cpu_pool(), gpu_pool("g5", weight=50, limits={GPU: 1}), gpu_pool("g6", weight=10))
    for namespace in (cluster.without, cluster.guarded):
        got = [cluster.run(namespace, deployment(name, {GPU: 1}))[name].types for name in ("first", "second")]
        assert got == [["g5.xlarge"], ["g6.xlarge"]], namespace
        cluster.remove_pods_and_nodes()


def test_a_waiting_pod_runs_on_a_pool_that_is_added(cluster, set_up):
    set_up(cpu_pool(), gpu_pool("g5", limits={GPU: 0}))
    # Both wait for the same new pool, and neither leaves room on its node for the other.
    job, namespaces = deployment("job", {GPU: 8}), (cluster.without, cluster.guarded)
    assert [cluster.run(it, job)["job"].types for it in namespaces] == [[PENDING], [PENDING]]
    cluster.add_pools(gpu_pool("g6"))
    without, guarded = (cluster.outcomes(it, job)["job"] for it in namespaces)
    assert without.types == ["g6.48xlarge"], "without accelgate"
    assert guarded.types == ["g6.48xlarge"], f"with accelgate: {guarded}"


def test_a_heavier_pool_that_is_added_is_used(cluster, set_up):
    set_up(cpu_pool(), gpu_pool("g5", weight=10))
    cluster.add_pools(gpu_pool("g6", weight=50))
    assert_both_get(cluster, ONE_GPU, "g6.xlarge")


def test_soft_anti_affinity_still_spreads_replicas(cluster):
    cluster.add_pools(cpu_pool(), gpu_pool("g5"))
    job = deployment("job", {GPU: 1}, replicas=3, affinity=rather_one_to_a_node("job"))
    without, guarded = assert_both_get(cluster, job, *["g5.xlarge"] * 3)
    assert len(without.node_names) == len(guarded.node_names) == 3


@pytest.mark.parametrize(
    "own_terms",
    [{}, required([need(FAMILY, "In", "g5")], [need(FAMILY, "In", "g6")])["nodeAffinity"]],
    ids=["alone", "beside-required-terms"],
)
def test_a_preference_that_cannot_be_met_strands_nothing(cluster, own_terms):
    cluster.add_pools(cpu_pool(), gpu_pool("g5", weight=50), gpu_pool("g6", weight=10))
    affinity = {"nodeAffinity": preferring(need(GPU_NAME, "In", "h100"))["nodeAffinity"] | own_terms}
    # Karpenter gives up every required term but the last before it gives up a preference.
    assert_both_get(cluster, deployment("job", {GPU: 1}, affinity=affinity), "g6.xlarge" if own_terms else "g5.xlarge")


def test_a_pool_with_gte_is_used(cluster, set_up):
    """Only its requirement shows that it has GPUs."""
    dedicated = {"key": "dedicated", "value": "ml", "effect": "NoSchedule"}
    set_up(cpu_pool(), gpu_pool("g4dn"), node_pool("big", need(GPU_COUNT, "Gte", "4"), taints=[dedicated]))
    assert_both_get(cluster, deployment("job", {GPU: 8}, tolerations=[dedicated]), "g6.48xlarge")
