"""The server follows NodePools and Nodes. This cluster has Karpenter's kind, but no Karpenter."""

import pytest

from devcluster.objects import CRDS, add_nodepool_kind, add_nodes, apply
from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, installed
from tests.builders import GPU, accelgate, families, need, node, nodepool, pod, pool
from tests.cluster.helpers import MODES, behaviour, dry_run

TAINT = f"{GPU}:NoSchedule"


@pytest.fixture
def add_the_kind(plane):
    yield lambda: add_nodepool_kind(plane)
    plane.call("DELETE", f"{CRDS}/nodepools.karpenter.sh")
    wait_for(lambda: plane.http.get(f"{CRDS}/nodepools.karpenter.sh").is_error, "the kind to go")


def said(server, event):
    return [each for each in server.events(event) if each.get("kind", "NodePool") == "NodePool"]


def test_nodepools_that_come_later_are_followed_and_so_are_the_match_conditions(plane, new_namespace, add_the_kind):
    namespace = new_namespace("enforce")
    with installed(plane, FAIL_CLOSED) as release:
        release.wait_until_called(namespace)
        server = release.replicas[0]

        def is_fenced():
            return "affinity" in dry_run(plane, namespace, pod()).json()["spec"]

        add_the_kind()
        odd, gpu = nodepool("odd", need("a", "Near")), nodepool("gpu", families("g5"))
        apply(plane, "default", [odd, nodepool("cpu", families("m5")), gpu])
        wait_for(is_fenced, "plain pods to be fenced off the untainted pool")
        assert [(each["name"], each["source"]) for each in server.http.get("/policy").json()["pools"]] == [
            ("gpu", "nodepool")
        ]

        apply(plane, "default", [nodepool("gpu", families("g5"), taints=[TAINT])])
        wait_for(lambda: not is_fenced(), "the new taint")
        assert behaviour(plane, namespace) == MODES["enforce"]
        assert len(said(server, "kind-absent")) == 1
        assert ["NodePool odd is passed over" in each["message"] for each in said(server, "discovery-note")] == [True]


def test_drift_is_loud(plane, new_namespace):
    namespace, declared = new_namespace("enforce"), {"pools": [pool(labels={"role": "gpu"}, taints=[TAINT])]}
    with installed(plane, {"policy": declared | {"steering": "declared"}}) as release:
        release.wait_until_called(namespace)
        server = release.replicas[0]
        add_nodes(plane, [node("n", "g5.xlarge", {"role": "ml", "eks.amazonaws.com/nodegroup": "renamed"}, [TAINT])])
        assert [each["pool"] for each in wait_for(lambda: server.events("undeclared-pool"), "the log line")] == [
            "renamed"
        ]
        assert server.metric("accelgate_undeclared_pools") == 1
        done = accelgate("verify", "--kubeconfig", plane.kubeconfig)
        assert (done.returncode, "the nvidia pool renamed is not declared" in done.stdout) == (1, True)

        release.use_policy(declared, {})
        assert (
            server.metric("accelgate_undeclared_pools"),
            accelgate("verify", "--kubeconfig", plane.kubeconfig).returncode,
        ) == (0, 0)
