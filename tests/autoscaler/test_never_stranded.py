"""A CPU workload that runs without accelgate runs under `enforce` too. Here Karpenter launches the nodes."""

import os
import random

import pytest

from devcluster.instance_types import AWS, all_sized_types, catalogue
from devcluster.karpenter import NODE_POOLS
from devcluster.release import FAIL_CLOSED
from tests.autoscaler.builders import (
    CATEGORY,
    FAMILY,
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
from tests.outcomes.cases import CPU_ZONE, ON_CPU_NODES, OTHER_CPU_ZONE
from tests.outcomes.comparison import FIRM, Comparison, counts, faults, never_compared
from webhook.kube import dig
from webhook.kube.selectors import INSTANCE_TYPE

SEEDS = range(int(os.environ.get("OUTCOME_SEEDS", "2")))
UP_TO_8 = node_pool("cpu", ON_CPU_NODES, need(f"{AWS}/instance-cpu", "Lt", "9"))
IN_CPU_ZONES = need(ZONE, "In", CPU_ZONE, OTHER_CPU_ZONE)

# The NodePool for CPU nodes, if there is one. The seeds take these in turn.
CPU_POOLS = {
    "bounded by memory": node_pool("cpu", ON_CPU_NODES, need(f"{AWS}/instance-memory", "Lt", "33000")),
    "mixed, with minValues that need its GPU types": node_pool(
        "mixed", need(FAMILY, "In", "c5", "m5", "g5") | {"minValues": 3}
    ),
    "with a low limit": node_pool("cpu", ON_CPU_NODES, limits={"cpu": 8}),
    "general": node_pool("cpu", ON_CPU_NODES),
    "bounded by CPUs": UP_TO_8,
    "in two zones": node_pool("cpu", ON_CPU_NODES, IN_CPU_ZONES),
    "bounded by size": node_pool("cpu", ON_CPU_NODES, need(f"{AWS}/instance-size", "In", "large", "xlarge", "2xlarge")),
    "bounded by category": node_pool("cpu", need(CATEGORY, "In", "c")),
    "mixed, with minValues of types": node_pool(
        "mixed", need(INSTANCE_TYPE, "In", "m5.2xlarge", "c5.2xlarge", "g5.2xlarge") | {"minValues": 3}
    ),
    "mixed": node_pool("mixed", need(CATEGORY, "In", "c", "m", "g")),
    "tainted": node_pool("cpu", ON_CPU_NODES, taints=[RESEARCH]),
    "absent": None,
}
NOT_FOR_USUAL_PODS = ("minValues", "tainted", "absent")


def types_on_offer():
    """Every size of a few families. One zone has only GPU types, and only those have large disks."""

    def of_families(*families):
        return [name for name in all_sized_types() if name.partition(".")[0] in families]

    gpu_types = catalogue(of_families("g5"), cases.ZONES)
    for gpu_type in gpu_types:
        gpu_type["resources"]["ephemeral-storage"] = "1800Gi"
    return gpu_types + catalogue(of_families("c5", "m5", "r5"), [CPU_ZONE, OTHER_CPU_ZONE])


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
    shared_cluster.release.upgrade(FAIL_CLOSED)
    shared_cluster.release.restart()


@pytest.mark.usefixtures("uneven_zones")
class TestGeneratedClusters:
    @pytest.mark.parametrize("seed", SEEDS)
    def test_what_runs_without_accelgate_runs_with_it(self, cluster, seed):
        dice = random.Random(seed)
        sort, cpu = list(CPU_POOLS.items())[seed % len(CPU_POOLS)]
        gpu_nodes_are_tainted = dice.random() < 0.25
        gpu = gpu_pool("g5", [GPU_TAINT] if gpu_nodes_are_tainted else [], **dice.choice([{}, {"weight": 50}]))
        # A GPU pod brings a node that others can share. Without one, Karpenter has to launch a node for every case.
        has_gpu_pods = dice.random() < 0.5 and "minValues" not in sort  # which would refuse it
        traits = [*cases.USUAL, *cases.IN_A_CPU_ZONE, *cases.DEMANDING, *(cases.FOLLOWING if has_gpu_pods else [])]
        generated = cases.generate(dice, f"seed{seed}", traits, gpu_nodes_are_tainted)
        # A mixed NodePool stands alone, because a pod that it refuses would otherwise go to the other.
        cluster.add_pools(*([cpu] if sort.startswith("mixed") else filter(None, [cpu, gpu])))

        outcomes = Comparison(cluster.plane, cluster.release, LaunchedNodes(cluster), generated).run()

        print(f"\nseed {seed}, CPU NodePool: {sort}, {counts(outcomes)}")
        print("not compared:", never_compared(outcomes), *faults(outcomes), sep="\n")
        assert not faults(outcomes)
        assert counts(outcomes)["ran without"] > len(outcomes) / 3
        if not any(word in sort for word in NOT_FOR_USUAL_PODS):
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


def test_a_pod_waits_for_a_cpu_pool_at_its_limit_and_is_told(cluster):
    cluster.add_pools(cpu_pool(limits={"cpu": 7}), gpu_pool("g5", taints=[]))
    first, second = (deployment(name, cpu="3") for name in ("first", "second"))
    assert warnings(cluster, first) == []
    assert cluster.run(cluster.guarded, first)["first"].types == ["m5.xlarge"]
    assert "at its limit of 7 CPUs" in cluster.wait_for(lambda: warnings(cluster, second), "the NodePool's usage")[0]
    waiting = cluster.run(cluster.guarded, second)["second"]
    assert (waiting.types, bool(dig(waiting.pods[0], "spec", "affinity"))) == ([PENDING], True)
