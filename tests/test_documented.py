"""The product still has all that documented.yaml lists. tests/cluster/test_documented.py checks the metrics."""

import json

import pytest
import typer.main
import yaml

from devcluster.release import CHART
from tests.builders import EVERYTHING, GPU, ROOT, pod
from tests.in_process import accelgate
from tests.scanned import CPU, KARPENTER, gpu_node, gpu_nodepool, running
from webhook.cli import app

DOCUMENTED = yaml.safe_load((ROOT / "tests" / "documented.yaml").read_text())


def options_of(command):
    """Return the command's options by each of their flags."""
    options = {}
    for option in typer.main.get_command(app).commands[command].params:
        for flag in option.opts + option.secondary_opts:
            options[flag] = option
    return options


def key_paths(value, prefix=""):
    """Return the path of every key in a document, such as .results.reasons.code."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            paths |= {f"{prefix}.{key}", *key_paths(item, f"{prefix}.{key}")}
    return paths


def missing_keys(documented, document):
    wanted = {f"{path.rstrip('.')}.{key}" for path, keys in documented.items() for key in keys}
    return sorted(wanted - key_paths(document))


@pytest.mark.parametrize("command", DOCUMENTED["flags"])
def test_a_command_has_its_flags(command):
    assert set(DOCUMENTED["flags"][command]) <= set(options_of(command))


def test_each_flag_of_serve_has_its_variable():
    options = options_of("serve")
    for flag in DOCUMENTED["flags"]["serve"]:
        name = flag.removeprefix("--").removeprefix("no-")
        assert options[flag].envvar == "ACCELGATE_" + name.upper().replace("-", "_")


def test_the_report_of_check_has_its_keys(tmp_path):
    (tmp_path / "stray.json").write_text(json.dumps(pod(tolerations=EVERYTHING)))
    (tmp_path / "settings.yaml").write_text("this is: passed over")
    report = json.loads(accelgate("check", tmp_path, "-o", "json").stdout)
    assert missing_keys(DOCUMENTED["reports"]["check"], report) == []


def test_the_report_of_scan_has_its_keys():
    # The delay gives a saving on the empty node. A stray holds another node, and an exempt pod the third.
    slow_pool = gpu_nodepool(disruption={"consolidationPolicy": "WhenEmpty", "consolidateAfter": "90m"})
    nodes = [gpu_node(KARPENTER, name=name) for name in ("empty", "held", "allowed")]
    pods = [running(nodeName="held"), running(nodeName="allowed", annotations={"accelgate.io/allow": "debugging"})]
    done = accelgate("scan", "--from", "-", "-o", "json", stdin=json.dumps([slow_pool, CPU, *nodes, *pods]))
    assert missing_keys(DOCUMENTED["reports"]["scan"], json.loads(done.stdout)) == []


def test_the_report_of_explain_has_its_keys():
    waiting = running({GPU: 8}, nodeName=None, phase="Pending")
    dump = json.dumps([gpu_node(), waiting])
    done = accelgate("explain", waiting["metadata"]["name"], "--from", "-", "-o", "json", stdin=dump)
    assert missing_keys(DOCUMENTED["reports"]["explain"], json.loads(done.stdout)) == []


def test_the_chart_has_its_values():
    assert missing_keys(DOCUMENTED["values"], yaml.safe_load((CHART / "values.yaml").read_text())) == []
