"""With a default install, accelerated pods take their pools from zero nodes to N and back."""

from typing import NamedTuple

import pytest

from devcluster.instance_types import ZONES
from tests.autoscaler.builders import NEURON_TAINT, ZONE, cpu_pool, deployment, gpu_pool, neuron_pool, one_to_a_node
from tests.autoscaler.cluster import PENDING
from tests.builders import CORE, EFA, GPU, NEURON

REQUESTS = {
    "gpu": {"limits": {GPU: 1}},
    # The API server adds a toleration for the resource's own name, which is not the key of the pool's taint.
    "neuroncore": {"limits": {CORE: 2}},
    "neuroncore-tolerating": {"limits": {CORE: 2}, "tolerations": [NEURON_TAINT]},
    "efa-requested": {"limits": {NEURON: 16, EFA: 8}},
    "efa-auto": {"limits": {NEURON: 16}, "annotations": {"accelgate.io/efa": "auto"}},
}
# One zone each, so that they share no node.
JOBS = [
    deployment(name, replicas=2, affinity=one_to_a_node(name), nodeSelector={ZONE: zone}, **request)
    for (name, request), zone in zip(REQUESTS.items(), ZONES, strict=False)
]


class Trip(NamedTuple):
    without: dict
    guarded: dict
    nodes_left: set


def nodes_of(half):
    return {name for outcome in half.values() for name in outcome.node_names}


@pytest.fixture(scope="module")
def trip(shared_cluster, report):
    """All the jobs go up and down together, so that they share one scale-down."""
    cluster = shared_cluster
    try:
        cluster.add_pools(cpu_pool(), gpu_pool("g5"), neuron_pool("inf2", weight=50), neuron_pool("trn1"))
        # The guarded half is first, so that accelgate has no node to learn from. Its pods leave no device free.
        guarded, without = (cluster.run(it, *JOBS) for it in (cluster.guarded, cluster.without))
        for job in JOBS:
            cluster.stop(cluster.guarded, job)
            cluster.stop(cluster.without, job)
        left = set(cluster.scale_down())
    finally:
        cluster.reset()
    counts = (f"{len(nodes_of(half) & left)} of {len(nodes_of(half))}" for half in (without, guarded))
    report("GPU, Neuron and EFA jobs, and no other pods", *counts)
    return Trip(without, guarded, left)


@pytest.mark.parametrize(
    ("job", "instance_type"),
    [
        ("gpu", "g5.xlarge"),
        ("neuroncore-tolerating", "inf2.xlarge"),
        ("efa-requested", "trn1.32xlarge"),
        ("efa-auto", "trn1.32xlarge"),
    ],
)
def test_from_zero_nodes_to_two_and_back(trip, job, instance_type):
    for side, outcome in (("without accelgate", trip.without[job]), ("with accelgate", trip.guarded[job])):
        assert outcome.types == [instance_type] * 2, f"{side}: {outcome}"
        assert len(outcome.node_names) == 2, side
    assert trip.nodes_left == set()


def test_a_neuroncore_pod_with_no_toleration_runs_only_with_accelgate(trip):
    assert trip.without["neuroncore"].types == [PENDING] * 2, "without accelgate"
    assert trip.guarded["neuroncore"].types == ["inf2.xlarge"] * 2, "with accelgate"


def test_efa_auto_gives_a_whole_node_pod_every_interface(trip):
    without, guarded = (
        [pod["spec"]["containers"][0]["resources"]["limits"].get(EFA) for pod in half["efa-auto"].pods]
        for half in (trip.without, trip.guarded)
    )
    assert without == [None, None], "without accelgate"
    assert guarded == ["8", "8"], "with accelgate"
