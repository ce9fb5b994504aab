"""A CPU workload that runs without accelgate runs under `enforce` too. Here the nodes are fixed, in node groups."""

import os
import random

import pytest

from devcluster.kubelet import running_kubelet
from devcluster.objects import add_nodes
from devcluster.process import wait_for
from devcluster.release import GROUPS
from tests.autoscaler.builders import CATEGORY, ZONE, name_of
from tests.builders import GPU, node
from tests.outcomes import cases
from tests.outcomes.cases import CPU_ZONE, GPU_NODE, GPU_ZONE, OTHER_CPU_ZONE
from tests.outcomes.comparison import FIRM, Comparison, counts, faults, never_compared
from webhook.kube import condition
from webhook.kube.pods import pod_requests
from webhook.kube.quantity import parse_amounts
from webhook.kube.selectors import ARCH

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("OUTCOME_SEEDS", "1")))
TRAITS = [*cases.USUAL, *cases.IN_A_CPU_ZONE, *cases.FOLLOWING, *cases.DEMANDING, cases.has_a_volume_on_a_gpu_node]
# What became of the CPU nodes after accelgate saw them, and in which zones. The seeds take these in turn.
BOTH, ONE = (CPU_ZONE, OTHER_CPU_ZONE), (OTHER_CPU_ZONE,)
FATES = [
    ("nothing", ()),
    ("deleted", BOTH),
    ("cordoned", ONE),
    ("replaced", BOTH),
    ("nothing", ()),
    ("cordoned", BOTH),
    ("replaced", ONE),
    ("nothing", ()),
    ("deleted", ONE),
]
CPU_SIZE = {"cpu": "8", "memory": "30Gi", "ephemeral-storage": "80Gi"}
GROWN_CPU_SIZE = {"cpu": "80", "memory": "300Gi"}
# Never full, so that one case can't take another's room there.
GPU_SIZE = {"cpu": "192", "memory": "8Ti", "ephemeral-storage": "100Ti", GPU: "64"}


def group_node(name, group, zone, instance_type, size, taints=()):
    labels = {"eks.amazonaws.com/nodegroup": group, ZONE: zone, ARCH: "amd64", CATEGORY: instance_type[0]}
    return node(name, instance_type, labels, taints, size)


class FixedNodes:
    """Two zones have CPU nodes and a GPU node, and a third has only a GPU node."""

    def __init__(self, plane, dice, gpu_nodes_are_tainted):
        self.plane, self.has_lost_cpu_nodes = plane, False
        zones = [CPU_ZONE, OTHER_CPU_ZONE, *dice.choice([[], [CPU_ZONE]])]
        # One group may span the zones, or each zone has its own.
        groups = dice.choice([["cpu" for _ in zones], [f"cpu-{zone}" for zone in zones]])
        self.cpu_nodes = [
            group_node(f"cpu-{number}", group, zone, "m5.2xlarge", CPU_SIZE)
            for number, (group, zone) in enumerate(zip(groups, zones, strict=True))
        ]
        taints = [f"{GPU}:NoSchedule"] if gpu_nodes_are_tainted else []
        gpu_zones = {"gpu-0": CPU_ZONE, "gpu-1": OTHER_CPU_ZONE, GPU_NODE: GPU_ZONE}
        gpu_nodes = [group_node(name, "gpu", zone, "g5.48xlarge", GPU_SIZE, taints) for name, zone in gpu_zones.items()]
        add_nodes(plane, self.cpu_nodes + gpu_nodes)
        keys = {f"{group}.m5.2xlarge" for group in groups}
        wait_for(lambda: keys <= (plane.call("GET", GROUPS).get("data") or {}).keys(), "the groups to be recorded")

    def lose_cpu_nodes(self, fate, zones):
        for lost in self.cpu_nodes:
            name, zone = name_of(lost), lost["metadata"]["labels"][ZONE]
            if zone not in zones:
                continue
            self.has_lost_cpu_nodes = True
            if fate == "cordoned":
                self.plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"unschedulable": True}})
            else:
                self.plane.call("DELETE", f"/api/v1/nodes/{name}")
            if fate == "replaced":
                taints = ["dedicated=system:NoSchedule"]
                add_nodes(self.plane, [group_node(f"new-{name}", "system", zone, "m5.2xlarge", CPU_SIZE, taints)])

    def is_at_rest(self, waiting):
        return True

    def remove_launched_nodes(self):
        """There are none."""

    def why_waiting(self, pod):
        return condition(pod, "PodScheduled")["message"].partition(". ")[0]

    def lacks_only_room(self, pod):
        requests = pod_requests(pod["spec"])
        fits_an_empty_node = all(requests.get(name, 0) <= size for name, size in parse_amounts(CPU_SIZE).items())
        return fits_an_empty_node and "Insufficient" in self.why_waiting(pod)

    def add_cpu_room(self):
        """The nodes grow. More nodes would also help a pod that lacks a port, or must be alone on its node."""
        for name in map(name_of, self.plane.call("GET", "/api/v1/nodes")["items"]):
            if "cpu" in name:
                self.plane.call("PATCH", f"/api/v1/nodes/{name}/status", {"status": {"allocatable": GROWN_CPU_SIZE}})


@pytest.fixture
def no_nodes(plane, release):
    """While the test lasts, pods that get a node run."""
    release.forget_groups()
    with running_kubelet(plane):
        yield
    plane.call("DELETE", "/api/v1/nodes")


@pytest.mark.parametrize("seed", SEEDS)
def test_what_runs_without_accelgate_runs_with_it(plane, release, no_nodes, seed):
    dice = random.Random(seed)
    fate, zones = FATES[seed % len(FATES)]
    gpu_nodes_are_tainted = fate == "nothing" and seed > 0 and dice.random() < 0.5
    world = FixedNodes(plane, dice, gpu_nodes_are_tainted)
    world.lose_cpu_nodes(fate, zones)
    generated = cases.generate(dice, f"seed{seed}", TRAITS, gpu_nodes_are_tainted)

    outcomes = Comparison(plane, release, world, generated).run()

    print(f"\nseed {seed}, CPU nodes lost: {fate} {zones}, {counts(outcomes)}")
    print(*faults(outcomes), sep="\n")
    assert not faults(outcomes)
    if fate == "nothing":
        assert never_compared(outcomes) == []
    assert counts(outcomes)["ran without"] > len(outcomes) / 2
    if CPU_ZONE not in zones:
        usual = [outcome for outcome in outcomes if set(outcome.case.traits) <= {*cases.USUAL, *cases.IN_A_CPU_ZONE}]
        assert {str(outcome.case): outcome.fence for outcome in usual if outcome.fence != FIRM} == {}
        assert any(outcome.called_safe for outcome in usual)
