"""The last release and this code give the same verdicts and patches, apart from the corrections named here."""

import json
import subprocess
import sys

import pytest
from hypothesis import given

from devcluster.process import clean_environment
from tests.builders import GPU, MANIFESTS, NEURON, ROOT, families, need, needs_manifests, nodepool
from tests.strategies import CPU_NODES, POOL_NODES, POOLS, pods

NODEPOOLS = [
    nodepool("default", need("karpenter.k8s.aws/instance-category", "In", "c", "m", "r"), labels={"role": "cpu"}),
    nodepool("g5", families("g5"), taints=[f"{GPU}:NoSchedule"], labels={"role": "gpu"}),
    nodepool("open", families("g4dn")),
    nodepool("research", families("p4d"), taints=[f"{GPU}:NoSchedule", "team=ml:NoExecute"]),
    nodepool("trn", families("trn1"), taints=[f"{NEURON}:NoSchedule"]),
]
NODES = [*POOL_NODES.values(), *CPU_NODES]
CLUSTERS = {
    "nothing known": ({}, []),
    "node groups": ({}, NODES),
    "karpenter": ({}, NODEPOOLS),
    "declared": ({"pools": POOLS}, NODES),
    "declared and open": ({"pools": POOLS, "steering": "open"}, NODES),
}


def check(tree, *arguments):
    command = [sys.executable, "-m", "webhook", "check", *map(str, arguments), "-o", "json"]
    done = subprocess.run(command, cwd=tree, capture_output=True, text=True, env=clean_environment())
    results = json.loads(done.stdout)["results"]
    return {(each["source"], each["line"], each["name"], each["template"]): each for each in results}


def is_corrected(old, new):
    """Whether a pod has a CPU place is now `fit`'s answer, which counts sizes, and no request for zero of something."""
    was_stuck, is_stuck = ("no-cpu-nodes" in [reason["code"] for reason in it["reasons"]] for it in (old, new))
    asks_for_nothing = '"example.com/dongle": "0"' in json.dumps(old["pod"])
    return (old["verdict"] == "fenced" and is_stuck) or (was_stuck and asks_for_nothing)


def differences(last_release, source, cluster, folder):
    settings, objects = CLUSTERS[cluster]
    (folder / "policy.json").write_text(json.dumps(settings))
    (folder / "nodes.json").write_text(json.dumps(objects))
    flags = ["--policy", folder / "policy.json", *(["--nodes", folder / "nodes.json"] if objects else [])]
    old, new = (check(tree, source, *flags) for tree in (last_release, ROOT))
    changed = [
        key
        for key in old
        if key in new and (old[key]["verdict"], old[key]["patch"]) != (new[key]["verdict"], new[key]["patch"])
    ]
    print(f"{cluster}: {len(old)} pods, {len(changed)} changed")
    assert len(old.keys() & new.keys()) > 50
    unexplained = [(old[key], new[key]) for key in changed if not is_corrected(old[key], new[key])]
    print(*(json.dumps(result) for pair in unexplained for result in pair), sep="\n")
    return len(unexplained)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    made = []

    @given(pods())
    def keep(raw):
        made.append(raw | {"metadata": raw["metadata"] | {"name": f"p{len(made)}"}})

    keep()
    file = tmp_path_factory.mktemp("generated") / "pods.json"
    file.write_text(json.dumps(made))
    return file


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_generated_pods(last_release, generated, cluster, tmp_path):
    assert differences(last_release, generated, cluster, tmp_path) == 0


@needs_manifests
@pytest.mark.parametrize("cluster", ["nothing known", "karpenter"])
def test_the_public_manifests(last_release, cluster, tmp_path):
    assert differences(last_release, MANIFESTS, cluster, tmp_path) == 0
