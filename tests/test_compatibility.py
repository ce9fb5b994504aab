"""What worked against the released commit still works. tests/cluster/test_upgrade.py does the same in a cluster."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from devcluster.process import clean_environment
from devcluster.server import Server
from tests.builders import EVERYTHING, GPU, GPU_TOLERATION, ROOT, node, pod, review
from webhook.capacity.instances import instance_table

EXAMPLES = ["demo", "eksctl-spot", "elastic-inference", "flyte", "shared-cluster", "trainium-efa"]
TABLE, ADDED_FAMILIES = "webhook/policy/instance-types.csv", ("g2.", "g3.", "g3s.")
FLYTE = "examples/flyte/policy.yaml"
OPTIONS = """
import json, typer.main, webhook.cli
print(json.dumps([
    [name, flag, str(each.envvar), str(each.default)]
    for name, command in typer.main.get_command(webhook.cli.app).commands.items()
    for each in command.params if each.param_type_name == "option"
    for flag in each.opts + each.secondary_opts
]))
"""
LIBRARY = """
import json, sys
from webhook.decision.engine import decide
from webhook.decision.result import Decision
from webhook.kube.snapshot import Snapshot
from webhook.policy.load import load_policy
pod, node = json.loads(sys.argv[1])
snapshot, policy = Snapshot(), load_policy(sys.argv[2])
snapshot.put("Node", node)
decision = decide(pod=pod, namespace="team", requester="me", policy=policy, snapshot=snapshot)
verdict, reasons, patch = decision
print(json.dumps([isinstance(decision, Decision), Decision._fields, verdict, [it[:2] for it in reasons], patch]))
"""


@pytest.fixture(scope="module")
def released(released, tmp_path_factory):
    """With the instance types that were added since, as a fence lists them all."""
    tree = shutil.copytree(released, tmp_path_factory.mktemp("with-added-types"), dirs_exist_ok=True)
    with (tree / TABLE).open("a") as table:
        for row in instance_table().values():
            if row.name.startswith(ADDED_FAMILIES):
                print(row.name, row.vendor, row.model, row.devices, 0, 0, row.arch, sep=",", file=table)
    return tree


def python(tree, *arguments):
    """Python finds the package in the folder that it starts in."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=tree, capture_output=True, text=True, env=clean_environment())
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def upgraded(policy, folder):
    """By the changelog's step for a policy that declares pools."""
    (folder / "policy.yaml").write_text(json.dumps({"steering": "declared"} | yaml.safe_load(policy.read_text())))
    return folder / "policy.yaml"


def paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in paths(item, prefix)}
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in {f"{prefix}.{key}", *paths(item, f"{prefix}.{key}")}}
    return set()


def test_every_flag_keeps_its_variable_and_default(released):
    old, new = ({tuple(each) for each in python(tree, "-c", OPTIONS)} for tree in (released, ROOT))
    assert len(old) > 30
    assert old <= new


@pytest.mark.parametrize("raw", [pod({GPU: 4}), pod(tolerations=EVERYTHING), pod(nodeName="gpu")])
def test_a_program_that_imports_the_engine_gets_the_same_answer(released, raw, tmp_path):
    given = json.dumps([raw, node("gpu", "g5.xlarge")])
    old = python(released, "-c", LIBRARY, given, released / FLYTE)
    assert python(ROOT, "-c", LIBRARY, given, upgraded(released / FLYTE, tmp_path)) == old


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_stored_policy_gives_the_same_pods_and_report_keys(released, example, tmp_path):
    folder = released / "examples" / example
    command = ["-m", "webhook", "check", folder / "workloads.yaml", "-o", "json", "--policy"]
    old, new = (
        python(released, *command, folder / "policy.yaml"),
        python(ROOT, *command, upgraded(folder / "policy.yaml", tmp_path)),
    )
    assert paths(old) <= paths(new)
    for before, after in zip(old["results"], new["results"], strict=True):
        assert (after["verdict"], after["pod"]["spec"]) == (before["verdict"], before["pod"]["spec"])


def test_the_scan_keeps_its_keys(released, tmp_path):
    dump = tmp_path / "dump.json"
    dump.write_text(json.dumps([node("gpu", "g5.xlarge"), pod(nodeName="gpu")]))
    old, new = (python(tree, "-m", "webhook", "scan", "--from", dump, "-o", "json") for tree in (released, ROOT))
    assert {".nodes.heldBy", ".findings.fix", ".unchecked.kind"} <= paths(old) <= paths(new)


def served_surface(tree, policy, log):
    """Its routes, its metrics with their labels, and the keys of its log lines and answers."""
    program = [sys.executable, "-c", f"import sys; sys.path[0] = {str(tree)!r}; import webhook.__main__"]
    with Server(["serve", "--policy", policy], log, program=program) as server:
        server.wait_until_ready()
        surface = set(server.http.get("/openapi.json").json()["paths"])
        for route in [f"/{call}/{mode}" for call in ("mutate", "validate") for mode in ("enforce", "warn", "audit")]:
            for raw in (pod({GPU: 1}), pod(tolerations=[GPU_TOLERATION])):
                surface |= paths(server.http.post(route, json=review(raw)).json(), route)
        surface |= paths(server.http.post("/mutate", json=pod({GPU: 1})).json(), "/mutate")
        for family in text_string_to_metric_families(server.http.get("/metrics").text):
            surface |= {f"{each.name}{sorted(each.labels.items())}" for each in family.samples}
        return surface | paths(server.events("admission"), "log")


def test_the_server_keeps_its_routes_metrics_and_log_keys(released, tmp_path):
    old = served_surface(released, released / FLYTE, tmp_path / "old")
    new = served_surface(ROOT, upgraded(released / FLYTE, tmp_path), tmp_path / "new")
    assert {"/readyz", "log.requester", "accelgate_policy_file_valid[]"} <= old <= new


def only_keys_of(old, new):
    return {key: only_keys_of(old[key], new[key]) for key in old} if old and isinstance(old, dict) else new


def test_every_chart_value_is_still_accepted_and_has_its_default(released, tools):
    old, new = (yaml.safe_load((tree / "charts/accelgate/values.yaml").read_text()) for tree in (released, ROOT))
    changed = {"host": "::", "defaultMode": "", "resources": new["resources"]}  # all are in the changelog
    assert only_keys_of(old, new) == old | changed
    for policy in [released / "tests/policy-v1.yaml", *released.glob("examples/*/policy.yaml")]:
        command = [tools / "helm", "template", ROOT / "charts/accelgate", "--kube-version=1.30.0", "-f", "-"]
        values = json.dumps(old | {"policy": yaml.safe_load(policy.read_text())})
        done = subprocess.run(command, input=values, capture_output=True, text=True, env=clean_environment())
        assert done.returncode == 0, done.stderr
