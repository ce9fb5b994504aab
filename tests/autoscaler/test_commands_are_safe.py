"""On seeded clusters, every command that the scan prints is run, with the fixes in a random order.

COMMAND_SEEDS=30 runs the seeds up to 30, and COMMAND_SEEDS=10:30 those from 10 on.
"""

import os
import random
import shlex
import time
from collections import Counter

import pytest

from devcluster.instance_types import catalogue
from devcluster.objects import clear_namespace, create_namespace, pods_in
from tests.autoscaler.builders import GPU_NAME, ZONE, name_of
from tests.autoscaler.seeded_clusters import are_running, build, catalogue_with_spot, layout_of, let_a_minute_pass
from tests.autoscaler.test_savings import hourly_bill
from tests.autoscaler.test_scan import scan
from webhook.kube.nodepools import CAPACITY_TYPE

WANTED = os.environ.get("COMMAND_SEEDS")
# Between them, these three print a restart, two repacks and a NodePool patch.
SEEDS = range(*map(int, WANTED.split(":"))) if WANTED else (3, 6, 29)
NEXT_DECISION = 17  # seconds: once Karpenter has removed a node it looks again at once, and waits 15 before it acts


@pytest.fixture(scope="module", autouse=True)
def spot_on_offer(shared_cluster):
    shared_cluster.offer(catalogue_with_spot())
    yield
    shared_cluster.offer(catalogue())


@pytest.fixture
def namespace(cluster, seed):
    name = create_namespace(cluster.plane, f"seed-{seed}")
    yield name
    clear_namespace(cluster.plane, name)


def places(cluster, namespace, app):
    """The uid of each of the app's pods, with the labels of its node."""
    nodes = cluster.nodes()
    pods = [pod for pod in pods_in(cluster.plane, namespace) if pod["metadata"]["labels"]["app"] == app.name]
    return {pod["metadata"]["uid"]: nodes[pod["spec"]["nodeName"]]["metadata"]["labels"] for pod in pods}


def promises(report, layout):
    """The nodes that are to go, and by how much the hourly bill is to fall."""
    blocked = [finding for finding in report["findings"] if finding["code"] == "scale-down-blocked"]
    still_held = {finding["node"] for finding in blocked if "No command" in finding["fix"] or not finding["commands"]}
    repacks = [saving for saving in report["savings"] if saving["code"] == "repack"]
    idle = [row for row in report["nodes"] if row["state"] in ("free", "held") and row["name"] not in still_held]
    # A free node waits out its NodePool's delay, unless a saving shortens that.
    sooner = {name for saving in report["savings"] for name in saving["nodes"]}
    idle = [row for row in idle if layout.disruption[row["pool"]]["consolidateAfter"] != "24h" or row["name"] in sooner]
    going = {row["name"] for row in idle} | {name for saving in repacks for name in saving["nodes"]}
    return going, sum(row["hourlyCost"] for row in idle) + sum(saving["hourlySaving"] for saving in repacks)


def run(cluster, namespace, command):
    cluster.plane.tool(*shlex.split(command))
    if "mode=enforce" in command:
        cluster.release.wait_until_called(namespace)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_printed_commands_do_no_harm_and_save_what_they_promise(cluster, namespace, seed):
    layout = layout_of(seed)
    build(cluster, namespace, layout)
    before = {app.name: places(cluster, namespace, app) for app in layout.apps}
    bill = hourly_bill(cluster)

    report = scan(cluster)
    going, promised = promises(report, layout)
    entries = report["savings"] + report["findings"]
    print(f"seed {seed} promises ${promised:.2f} an hour", *(entry["fix"] for entry in entries), sep="\n")
    fixes = list(dict.fromkeys(tuple(entry["commands"]) for entry in entries))
    random.Random(seed).shuffle(fixes)
    commands = [command for fix in fixes for command in fix]
    for command in commands:
        run(cluster, namespace, command)

    def have_gone():
        let_a_minute_pass(cluster)
        return going.isdisjoint(cluster.nodes())

    cluster.wait_for(have_gone, f"{going} to go")
    if any("nodepool/" in command for command in commands):
        let_a_minute_pass(cluster)
        time.sleep(NEXT_DECISION)
    count = sum(len(app.machines) for app in layout.apps)
    cluster.wait_for(lambda: are_running(cluster, namespace, count), "every pod to run")

    for app in layout.apps:
        old, new = before[app.name], places(cluster, namespace, app)
        if app.must_not_restart:
            assert new.keys() == old.keys(), app
        if app.gpus:
            for key in (GPU_NAME, CAPACITY_TYPE):
                assert Counter(node[key] for node in new.values()) == Counter(node[key] for node in old.values()), app
            for key in ("kubernetes.io/hostname", ZONE):
                assert len({node[key] for node in new.values()}) >= len({node[key] for node in old.values()}), app
    assert not [name_of(node) for node in cluster.nodes().values() if node["spec"].get("unschedulable")]
    assert bill - hourly_bill(cluster) == pytest.approx(promised, rel=0.1, abs=0.001)
