"""The scan says which nodes Karpenter will remove, and its fixes make the others go."""

import json
import subprocess
import time
from datetime import UTC, datetime

import pytest

from devcluster.objects import apply, clear_namespace, create_namespace, pods_in
from devcluster.process import clean_environment
from tests.autoscaler.builders import CATEGORY, FAMILY, amd64_pool, deployment, name_of, node_pool
from tests.builders import GPU, accelgate, need

NAMESPACE, NODEPOOL, DO_NOT_DISRUPT = "scanned", "karpenter.sh/nodepool", "karpenter.sh/do-not-disrupt"
ONE_ROUND = 30  # seconds: Karpenter looks every 10, and waits 15 before it acts
# What a person would do in `kubectl edit`: loosen the budget, or take out the selector.
EDITOR = f"sed -i -e 's/maxUnavailable: 0/maxUnavailable: 1/' -e '\\,^ *{NODEPOOL}:,d'"
WHEN_EMPTY = {"consolidationPolicy": "WhenEmpty"}


def zero_budget(**more):
    return {"budgets": [{"nodes": "100%"}, {"nodes": "0", **more}]}


def window(hours_from_now):
    return zero_budget(schedule=f"0 {(datetime.now(UTC).hour + hours_from_now) % 24} * * *", duration="3h")


# The state, the NodePool's disruption settings, and the stray on its node.
CASES = {
    "empty": ("free", WHEN_EMPTY, None),
    "window-ahead": ("free", window(6), None),
    "drift-budget": ("free", zero_budget(reasons=["Drifted"]), None),
    "movable": ("free", {}, {}),
    "protection-over": ("free", {}, {"annotations": {DO_NOT_DISRUPT: "1s"}}),
    "costs-nothing": (
        "free",
        WHEN_EMPTY,
        {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-2000000000"}},
    ),
    "when-empty": ("held", WHEN_EMPTY, {}),
    "never": ("held", {"consolidateAfter": "Never"}, None),
    "zero-budget": ("held", zero_budget(), None),
    "window-now": ("held", window(-1), None),
    "underutilized-budget": ("held", zero_budget(reasons=["Underutilized"]), {}),
    "selects-it": ("held", {}, {"nodeSelector": {NODEPOOL: "selects-it"}}),
    "first-pool": ("held", {}, {"nodeSelector": {"tier": "batch"}}),
    "protected-pod": ("held", {}, {"annotations": {DO_NOT_DISRUPT: "true"}}),
    "protected-node": ("held", {}, None),
    "spent-budget": ("held", {}, {}),
    "working": ("busy", WHEN_EMPTY, None),
}
SPENT_BUDGET = {
    "apiVersion": "policy/v1",
    "kind": "PodDisruptionBudget",
    "metadata": {"name": "spent"},
    "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "spent-budget"}}},
}


def own(case):
    """A taint and its toleration, which lead each stray to its node without tying it there."""
    return [{"key": "case", "value": case, "effect": "NoSchedule"}]


def pool_for(case):
    more = {"weight": 90, "labels": {"tier": "batch"}} if case == "first-pool" else {}
    made = node_pool(case, need(FAMILY, "In", "g5"), taints=own(case), **more)
    made["spec"]["disruption"] |= {"consolidationPolicy": "WhenEmptyOrUnderutilized"} | CASES[case][1]
    return made


@pytest.fixture
def namespace(cluster):
    yield create_namespace(cluster.plane, NAMESPACE)
    clear_namespace(cluster.plane, NAMESPACE)


def has_just_these_nodes(cluster, names):
    """On a slow machine Karpenter may launch a second node for a pod."""
    nodes = cluster.nodes()
    for name in nodes.keys() - names:
        cluster.plane.http.delete(f"/api/v1/nodes/{name}")
    return nodes.keys() == names and all(
        "karpenter.sh/initialized" in it["metadata"]["labels"] for it in nodes.values()
    )


def scan(cluster, startup_time="1h"):
    """By default, a pause of Karpenter is too short to count against it, even on a slow machine."""
    arguments = ["--kubeconfig", cluster.plane.kubeconfig, f"--startup-time={startup_time}", "-o", "json"]
    return json.loads(accelgate("scan", *arguments).stdout)


def paste(cluster, command):
    environment = clean_environment() | {"KUBECONFIG": str(cluster.plane.kubeconfig), "KUBE_EDITOR": EDITOR}
    environment |= {"PATH": f"{cluster.plane.bin}:{environment['PATH']}", "HOME": str(cluster.plane.folder)}
    subprocess.run(["sh", "-c", command], env=environment, check=True)
    if "mode=enforce" in command:
        cluster.release.wait_until_called(NAMESPACE)


def test_the_scan_knows_which_nodes_go_and_how_to_free_the_rest(cluster, namespace):
    plane = cluster.plane
    cluster.add_pools(*map(pool_for, CASES))
    jobs = {it: deployment(f"job-{it}", {GPU: 1}, nodeSelector={NODEPOOL: it}, tolerations=own(it)) for it in CASES}
    launched = cluster.run(namespace, *jobs.values())
    case_of = {launched[name_of(job)].node_names.pop(): case for case, job in jobs.items()}
    node_of = {case: node for node, case in case_of.items()}
    cluster.wait_for(lambda: has_just_these_nodes(cluster, case_of.keys()), "the nodes to be initialised")
    strays = [deployment(case, tolerations=own(case), **it[2]) for case, it in CASES.items() if it[2] is not None]
    assert all(outcome.node_names == {node_of[case]} for case, outcome in cluster.run(namespace, *strays).items())
    apply(plane, namespace, [SPENT_BUDGET])
    plane.tool("kubectl", "annotate", "node", node_of["protected-node"], f"{DO_NOT_DISRUPT}=true")
    amd64 = need("kubernetes.io/arch", "In", "amd64")
    batch = node_pool("cpu-batch", need(CATEGORY, "In", "c"), amd64, taints=own("first-pool"), labels={"tier": "batch"})
    # Otherwise Karpenter would remove the node of the pod that costs nothing again and again, and get to no other.
    cluster.add_pools(amd64_pool(weight=50, disruption={"consolidateAfter": "Never"}), batch)

    with cluster.karpenter.paused():
        plane.tool(
            "kubectl", "delete", "deployment", "-n", namespace, *(f"job-{it}" for it in CASES if it != "working")
        )
        cluster.wait_for(lambda: len(pods_in(plane, namespace)) == len(strays) + 1, "the jobs to end")
        report = scan(cluster)
    said = {case_of[row["name"]]: row["state"] for row in report["nodes"]}
    assert said == {case: state for case, (state, _, _) in CASES.items()}

    def up():
        return {case_of[name] for name in cluster.nodes() if name in case_of}

    staying = {case for case, state in said.items() if state != "free"}
    cluster.wait_for(lambda: up() <= staying, "the free nodes to go")
    time.sleep(ONE_ROUND)
    assert up() == staying

    report = scan(cluster)
    assert all(row["idleSince"] for row in report["nodes"] if row["state"] == "held")
    blocked = [it for it in report["findings"] if it["code"] == "scale-down-blocked"]
    assert {case_of[it["node"]] for it in blocked} == staying - {"working"}
    for command in dict.fromkeys(command for it in blocked for command in it["commands"]):
        paste(cluster, command)
    cluster.wait_for(lambda: up() == {"working"}, "the held nodes to go")
    assert all(it.trouble == "" for it in cluster.outcomes(namespace, *strays).values())
