"""A plain pod that runs without accelgate runs with it too, unless its author is told."""

import os
import random

import pytest

from devcluster.instance_types import AWS, FEW_TYPES, ZONES
from tests.autoscaler.builders import (
    CATEGORY,
    FAMILY,
    RESEARCH,
    ZONE,
    cpu_pool,
    deployment,
    gpu_pool,
    name_of,
    node_pool,
)
from tests.autoscaler.cluster import PENDING
from tests.builders import EVERYTHING, container, need
from tests.cluster.helpers import dry_run
from webhook.kube import dig
from webhook.kube.selectors import INSTANCE_TYPE

SEEDS = range(int(os.environ.get("AUTOSCALER_SEEDS", "8")) // 4)
UP_TO_8 = node_pool("cpu", need(CATEGORY, "In", "c", "m", "r"), need(f"{AWS}/instance-cpu", "Lt", "9"))


def warnings(cluster, made):
    answer = dry_run(cluster.plane, cluster.guarded, made["spec"]["template"])
    return [text for text in answer.headers.get_list("warning") if "CPU pool" in text]


def some_cpu_pool(dice):
    requirements = dice.choice(
        [
            [need(CATEGORY, "In", "c", "m", "r"), need(f"{AWS}/instance-cpu", "Lt", "9")],
            [need(FAMILY, "In", dice.choice(["c5", "m5", "r5"]))],
            [need(CATEGORY, "In", "c", "m"), need(ZONE, "In", *ZONES[:4])],
        ]
    )
    on_offer = need(INSTANCE_TYPE, "In", *FEW_TYPES)  # `fit` takes every type in its table to be on offer
    return node_pool("cpu", *requirements, on_offer, taints=dice.choice([[], [], [], [RESEARCH]]))


def some_service(dice, zone):
    """It has a zone to itself, so that the services can run together and share no node."""
    size = {"cpu": dice.choice(["250m", "3", "7", "7850m", "12", "40"]), "memory": dice.choice(["1Gi", "13Gi", "50Gi"])}
    sidecar = container(None, "sidecar", size, restartPolicy="Always")
    more = dice.choice([{}, {"initContainers": [sidecar]}, {"tolerations": EVERYTHING}])
    made = deployment(zone, nodeSelector={ZONE: zone}, **more)
    made["spec"]["template"]["spec"]["containers"] = [container(requests=size)]
    return made


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_plain_pods(cluster, seed):
    dice = random.Random(seed)
    cpu, services = some_cpu_pool(dice), [some_service(dice, zone) for zone in ZONES]
    print(cpu, *services, sep="\n")  # shown on failure
    cluster.add_pools(cpu, gpu_pool("g5", taints=[], weight=50))
    warned = {name_of(each) for each in services if warnings(cluster, each)}
    without, guarded = cluster.compare(*services)

    ran = {name for name, outcome in without.items() if outcome.types != [PENDING]}
    assert ran, "nothing ran without accelgate, so this seed compares nothing"
    assert {name: guarded[name] for name in ran - warned if guarded[name].types[0][0] not in "cmr"} == {}
    print("ran", len(ran), "warned", len(ran & warned), "Pending", sum(guarded[it].types == [PENDING] for it in ran))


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
