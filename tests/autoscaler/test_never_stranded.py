"""A CPU workload that runs without accelgate runs under `enforce` too. Here Karpenter launches the nodes."""

import os
import random
from typing import NamedTuple

import pytest

from devcluster.instance_types import AWS, all_sized_types, catalogue
from devcluster.karpenter import NODE_POOLS
from tests.autoscaler.builders import (
    CATEGORY,
    GPU_TAINT,
    RESEARCH,
    ZONE,
    cpu_pool,
    deployment,
    gpu_pool,
    node_pool,
)
from tests.autoscaler.cluster import PENDING
from tests.builders import need
from tests.cluster.helpers import dry_run
from tests.outcomes import cases
from tests.outcomes.cases import CPU_ZONE, GPU_NODEPOOL, ON_CPU_NODES, OTHER_CPU_ZONE
from tests.outcomes.comparison import FIRM, Comparison, counts, faults, never_compared
from webhook.capacity.instances import instance_table
from webhook.kube import dig
from webhook.kube.selectors import INSTANCE_TYPE

SEEDS = range(int(os.environ.get("OUTCOME_SEEDS", "2")))
UP_TO_8 = node_pool("cpu", ON_CPU_NODES, need(f"{AWS}/instance-cpu", "Lt", "9"))
IN_CPU_ZONES = need(ZONE, "In", CPU_ZONE, OTHER_CPU_ZONE)
THREE_TYPES = need(INSTANCE_TYPE, "In", "m5.2xlarge", "c5.2xlarge", "g5.2xlarge")


class Layout(NamedTuple):
    description: str
    pool: dict | None  # the NodePool that could launch CPU nodes
    takes_usual_pods: bool = True  # on its CPU types
    is_mixed: bool = False  # it launches GPU types too, and is the only NodePool


# The seeds take these in turn.
LAYOUTS = [
    Layout("bounded by memory", node_pool("cpu", ON_CPU_NODES, need(f"{AWS}/instance-memory", "Lt", "33000"))),
    Layout(
        "with minValues that need its GPU type",
        node_pool("mixed", THREE_TYPES | {"minValues": 3}),
        takes_usual_pods=False,
        is_mixed=True,
    ),
    Layout("with a low limit", node_pool("cpu", ON_CPU_NODES, limits={"cpu": 12})),
    Layout("general", node_pool("cpu", ON_CPU_NODES)),
    Layout("bounded by CPUs", UP_TO_8),
    Layout("in two zones", node_pool("cpu", ON_CPU_NODES, IN_CPU_ZONES)),
    Layout("bounded by size", node_pool("cpu", ON_CPU_NODES, need(f"{AWS}/instance-size", "In", "large", "2xlarge"))),
    Layout("bounded by category", node_pool("cpu", need(CATEGORY, "In", "c"))),
    Layout("with minValues that its CPU types meet", node_pool("mixed", THREE_TYPES | {"minValues": 2}), is_mixed=True),
    Layout("mixed", node_pool("mixed", need(CATEGORY, "In", "c", "m", "g")), is_mixed=True),
    Layout("tainted", node_pool("cpu", ON_CPU_NODES, taints=[RESEARCH]), takes_usual_pods=False),
    Layout("absent", None, takes_usual_pods=False),
]


def types_on_offer():
    """Every size of a few families. One zone has only GPU types, and only those have large disks."""

    def of_families(*families):
        return [name for name in all_sized_types() if name.partition(".")[0] in families]

    gpu_types = catalogue(of_families("g5"), cases.ZONES)
    for gpu_type in gpu_types:
        gpu_type["resources"]["ephemeral-storage"] = "100Ti"  # so that no case takes another's
    # accelgate takes each type in its table to be on offer. So the largest of the category c has to be.
    of_category_c = [instance_table()[name] for name in all_sized_types() if name.startswith("c")]
    largest = max(of_category_c, key=lambda instance_type: instance_type.allocatable_mib)
    return gpu_types + catalogue([*of_families("c5", "m5", "r5"), largest.name], [CPU_ZONE, OTHER_CPU_ZONE])


class LaunchedNodes:
    has_lost_cpu_nodes = False

    def __init__(self, cluster):
        self.cluster = cluster

    def is_at_rest(self, waiting):
        return self.cluster.is_at_rest(waiting)

    def remove_launched_nodes(self):
        self.cluster.remove_pods_and_nodes()

    def why_waiting(self, pod):
        refusals = self.cluster.karpenter.refusals(pod)
        return refusals[-1] if refusals else "Karpenter has not refused it"

    def lacks_only_room(self, pod):
        return "limits" in self.why_waiting(pod)

    def add_cpu_room(self):
        for pool in self.cluster.items(NODE_POOLS):
            self.cluster.plane.call("PATCH", f"{NODE_POOLS}/{pool['metadata']['name']}", {"spec": {"limits": None}})


@pytest.fixture(scope="class")
def uneven_zones(shared_cluster):
    shared_cluster.offer(types_on_offer())
    yield
    shared_cluster.offer(catalogue())
    shared_cluster.release.restart()


def some_traits(dice, layout):
    traits = [*cases.USUAL, *cases.IN_A_CPU_ZONE, *cases.DEMANDING]
    if layout.is_mixed:
        # Karpenter keeps a DaemonSet's port free on all of a NodePool's types, and so would launch nothing.
        return [trait for trait in traits if trait is not cases.has_the_port_of_a_daemonset]
    # A GPU pod brings a node that others can share. Without one, every case depends on what Karpenter launches.
    return traits + dice.choice([[], cases.FOLLOWING])


@pytest.mark.usefixtures("uneven_zones")
class TestGeneratedClusters:
    @pytest.mark.parametrize("seed", SEEDS)
    def test_what_runs_without_accelgate_runs_with_it(self, cluster, seed):
        dice, layout = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
        gpu_nodes_are_tainted = dice.random() < 0.25
        gpu = gpu_pool(GPU_NODEPOOL, [GPU_TAINT] if gpu_nodes_are_tainted else [], **dice.choice([{}, {"weight": 50}]))
        cluster.add_pools(*filter(None, [layout.pool, None if layout.is_mixed else gpu]))
        generated = cases.generate(dice, f"seed{seed}", some_traits(dice, layout), gpu_nodes_are_tainted)

        outcomes = Comparison(cluster.plane, cluster.release, LaunchedNodes(cluster), generated).run()

        print(f"\nseed {seed}, CPU NodePool {layout.description}: {counts(outcomes)}", *faults(outcomes), sep="\n")
        assert not faults(outcomes)
        assert counts(outcomes)["ran without"] > len(outcomes) / 3
        if not layout.is_mixed:
            assert never_compared(outcomes) == []
        if layout.takes_usual_pods:
            usual = [outcome for outcome in outcomes if set(outcome.case.traits) <= set(cases.USUAL)]
            assert {str(outcome.case): outcome.fence for outcome in usual if outcome.fence != FIRM} == {}
        assert any(outcome.called_safe for outcome in outcomes)


def warnings(cluster, made):
    answer = dry_run(cluster.plane, cluster.guarded, made["spec"]["template"])
    return [text for text in answer.headers.get_list("warning") if "CPU pool" in text]


def test_a_pod_that_is_too_large_for_the_cpu_pool_runs_as_without_accelgate(cluster):
    cluster.add_pools(UP_TO_8, gpu_pool("g5", taints=[]))
    large = deployment("large", cpu="40")
    assert "can't hold 40 CPUs" in warnings(cluster, large)[0]
    assert cluster.run(cluster.guarded, large)["large"].types == ["g5.12xlarge"]


def test_a_node_that_is_up_does_not_prove_that_min_values_allow_another(cluster):
    types = need(INSTANCE_TYPE, "In", "m5.4xlarge", "c5.2xlarge", "g5.2xlarge") | {"minValues": 3}
    cluster.add_pools(node_pool("mixed", types))
    for name in ("first", "second"):  # each needs a node to itself
        assert cluster.run(cluster.guarded, deployment(name, cpu="5"))[name].types == ["c5.2xlarge"]


def test_a_pod_waits_for_a_cpu_pool_at_its_limit_and_is_told(cluster):
    cluster.add_pools(cpu_pool(limits={"cpu": 7}), gpu_pool("g5", taints=[]))
    first, second = (deployment(name, cpu="3") for name in ("first", "second"))
    assert warnings(cluster, first) == []
    assert cluster.run(cluster.guarded, first)["first"].types == ["m5.xlarge"]
    assert "at its limit of 7 CPUs" in cluster.wait_for(lambda: warnings(cluster, second), "the NodePool's usage")[0]
    waiting = cluster.run(cluster.guarded, second)["second"]
    assert (waiting.types, bool(dig(waiting.pods[0], "spec", "affinity"))) == ([PENDING], True)
