import json

import yaml

from devcluster.objects import pods_in
from devcluster.process import wait_for
from tests.builders import EXAMPLES, accelgate, pod


def create(plane, namespace, raw, **query):
    named = raw | {
        "metadata": {key: value for key, value in raw["metadata"].items() if key != "name"} | {"generateName": "p-"}
    }
    return plane.http.post(f"/api/v1/namespaces/{namespace}/pods", json=named, params=query)


def dry_run(plane, namespace, raw):
    return create(plane, namespace, raw, dryRun="All")


def policy_file(example):
    return yaml.safe_load((EXAMPLES / example / "policy.yaml").read_text())


def bound_to(plane, namespace, name):
    def node():
        return next(
            (it["spec"].get("nodeName") for it in pods_in(plane, namespace) if it["metadata"]["name"] == name), None
        )

    return wait_for(node, f"{name} to be bound")


def wait_for_snapshot(release, node):
    """Until the webhook knows this accelerator node."""
    pinned = pod(nodeName=node)
    wait_for(
        lambda: release.replicas[0].http.post("/mutate", json=pinned).json()["results"][0]["verdict"] == "rejected",
        "the node watch",
    )


def scan(plane, *arguments):
    """Every live scan is also compared with a scan of the cluster's dump."""
    common = ["-o", "json", "--startup-time=0s", *arguments]
    live = accelgate("scan", "--kubeconfig", plane.kubeconfig, "--context=local", *common)
    dump = plane.tool("kubectl", "get", "nodes,pods,daemonsets,pdb", "-A", "-o", "yaml")
    from_dump = accelgate("scan", "--from", "-", *common, stdin=dump)
    assert from_dump.stdout == live.stdout, from_dump.stderr + from_dump.stdout + live.stdout
    report = json.loads(live.stdout)
    assert live.returncode == bool(report["findings"])
    return report
