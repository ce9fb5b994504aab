"""`make node-test` prepares the registry and the sandbox, and runs these tests on the sandbox's network."""

import json
import os
import signal
from pathlib import Path

import pytest

from devcluster.node import image_registry, one_node_cluster
from devcluster.objects import create_namespace
from devcluster.sandbox import Sandbox
from tests.node.cluster import ACCOUNT, TEAM, Cluster

collect_ignore_glob = [] if "NODE_TEST_SANDBOX" in os.environ else ["test_*"]


@pytest.fixture(scope="session")
def cluster():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what is started here is stopped
    folder, registry = Path(os.environ["NODE_TEST_FOLDER"]), os.environ["NODE_TEST_REGISTRY"]
    rule = {"level": "Metadata", "users": [ACCOUNT], "omitStages": ["ResponseStarted", "ResponseComplete"]}
    (folder / "audit.json").write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
    audit = f"--audit-policy-file={folder}/audit.json", f"--audit-log-path={folder}/audit.log"
    box = Sandbox(int(os.environ["NODE_TEST_SANDBOX"]))
    with image_registry(folder / "registry", registry), one_node_cluster(box, registry, *audit) as plane:
        create_namespace(plane, TEAM, "enforce")
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": "accelgate", "labels": restricted}})
        yield Cluster(plane, folder, registry)


def pytest_exception_interact(node, report):
    if cluster := getattr(node, "funcargs", {}).get("cluster"):
        report.sections.append(("the cluster", cluster.describe()))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for what, figure in report.user_properties:
            terminalreporter.line(f"{what}: {figure}")
