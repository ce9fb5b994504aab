"""Never worse than no webhook, on a seeded sample of NodePools and accelerated pods."""

import os
import random

import pytest

from devcluster.instance_types import AWS, ZONES
from tests.autoscaler.builders import (
    CATEGORY,
    FAMILY,
    GPU_COUNT,
    GPU_NAME,
    GPU_TAINT,
    NEURON_TAINT,
    RESEARCH,
    ZONE,
    cpu_pool,
    deployment,
    name_of,
    node_pool,
    preferring,
)
from tests.autoscaler.cluster import PENDING
from tests.builders import CORE, EVERYTHING, GPU, NEURON, PRESENT, need, required

SEEDS = range(int(os.environ.get("AUTOSCALER_SEEDS", "8")))
GPU_FAMILIES = ["g4dn", "g5", "g6", "p4d", "p5"]
GPU_NAMES = ["t4", "a10g", "l4", "a100", "h100"]


def gpu_requirements(dice):
    return dice.choice(
        [
            [need(FAMILY, "In", *dice.sample(GPU_FAMILIES, 1))],
            [need(FAMILY, "In", *dice.sample(GPU_FAMILIES, 2))],
            [need(GPU_NAME, "In", *dice.sample(GPU_NAMES, 2))],
            [need(CATEGORY, "In", "g", "p"), need(f"{AWS}/instance-generation", "Gt", "4")],
            [need(CATEGORY, "In", "c", "m", "g")],
            [need(GPU_COUNT, dice.choice(["Gte", "Lte"]), "4")],
            [need(f"{AWS}/instance-gpu-memory", "Gt", "20000")],
            [need("node.kubernetes.io/instance-type", "In", "g5.2xlarge", "g6.12xlarge", "p4d.24xlarge")],
        ]
    )


def some_gpu_pool(dice, name):
    return node_pool(
        name,
        *gpu_requirements(dice),
        taints=dice.choice([[GPU_TAINT], [GPU_TAINT], [GPU_TAINT | {"value": "true"}], [], [GPU_TAINT, RESEARCH]]),
        labels=dice.choice([{}, {}, {PRESENT: "true"}, {"workload": "gpu"}]),
        # No limit but zero: any other would make one pod's node depend on another's.
        **dice.choice([{}, {}, {}, {}, {"limits": {GPU: 0}}]),
        **dice.choice([{}, {"weight": dice.randint(1, 100)}, {"weight": dice.randint(1, 100)}]),
    )


def some_pools(dice):
    neuron = node_pool(
        "neuron",
        need(FAMILY, "In", *dice.sample(["inf2", "trn1", "trn1n"], 2)),
        taints=dice.choice([[NEURON_TAINT], []]),
        weight=dice.randint(1, 100),
    )
    return [cpu_pool(), neuron, *(some_gpu_pool(dice, f"gpu-{number}") for number in range(dice.randint(2, 4)))]


def gpu_affinity(dice):
    families = [need(FAMILY, "In", family) for family in dice.sample(GPU_FAMILIES, 2)]
    return dice.choice(
        [
            {},
            {},
            {},
            preferring(need(GPU_NAME, "In", dice.choice(GPU_NAMES))),
            preferring(need("workload", "In", "gpu")),
            required([need(FAMILY, "NotIn", dice.choice(GPU_FAMILIES))]),
            required(families[:1], families[1:]),
        ]
    )


def some_job(dice, zone):
    """It has a zone to itself, so that the jobs can run together and share no node."""
    if dice.random() < 0.2:
        limits = dice.choice([{NEURON: 1}, {NEURON: 16}, {CORE: 2}, {CORE: 12}])
        return deployment(zone, limits, nodeSelector={ZONE: zone}, tolerations=[NEURON_TAINT])
    return deployment(
        zone,
        {GPU: dice.choice([1, 1, 2, 4, 8])},
        cpu=dice.choice(["500m", "6"]),
        nodeSelector={ZONE: zone},
        affinity=gpu_affinity(dice),
        tolerations=dice.choice([[], [], [], [RESEARCH], EVERYTHING]),
    )


def trespasses(job, outcome):
    tolerated = job["spec"]["template"]["spec"]["tolerations"] in ([RESEARCH], EVERYTHING)
    return not tolerated and any(RESEARCH in node["spec"].get("taints", ()) for node in outcome.nodes if node)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pod_that_runs_without_accelgate_gets_the_same_type_with_it(cluster, seed):
    dice = random.Random(seed)
    pools, jobs = some_pools(dice), [some_job(dice, zone) for zone in ZONES]
    print(*pools, *jobs, sep="\n")  # shown on failure
    cluster.add_pools(*pools)
    without, guarded = cluster.compare(*jobs)

    ran = {name: outcome.types for name, outcome in without.items() if outcome.types != [PENDING]}
    assert ran, "nothing ran without accelgate, so this seed compares nothing"
    assert {name: guarded[name].types for name in ran} == ran, "with accelgate"
    assert [name_of(job) for job in jobs if trespasses(job, guarded[name_of(job)])] == [], "with accelgate"
