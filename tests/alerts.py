"""The chart's alert rules, and promtool to run them."""

import json
import subprocess

import yaml

from devcluster.process import clean_environment
from devcluster.release import CHART


def rendered_rules(tools):
    command = [tools / "helm", "template", "accelgate", CHART, "-n", "own", "--kube-version=1.30.0"]
    output = subprocess.check_output([*command, "--set=alerts.enabled=true"], env=clean_environment())
    [rules] = [each["spec"] for each in yaml.safe_load_all(output) if each and each["kind"] == "PrometheusRule"]
    return rules


def assert_firing(prometheus, folder, rules, series, expected):
    """`series` have a sample a minute. `expected` has, for some minutes, the names of all alerts that fire."""
    checks = [
        {
            "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
        }
        for minute, names in expected.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (folder / "rules.json").write_text(json.dumps(rules))
    (folder / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": [test]}))
    command = [prometheus / "promtool", "test", "rules", "test.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
