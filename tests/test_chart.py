"""What the chart renders. tests/cluster installs it."""

import json
import re
import subprocess

import pytest
import yaml

from devcluster.process import clean_environment
from devcluster.release import CHART
from scripts.chart_data import chart_data
from tests.builders import ROOT, Judged, pool
from webhook import __version__
from webhook.policy.load import parse_policy
from webhook.policy.settings import SECTIONS, PolicySettings

EVERY_KEY = yaml.safe_load((ROOT / "tests" / "policy-v1.yaml").read_text())


@pytest.fixture
def helm(tools):
    def template(values):
        command = [tools / "helm", "template", "accelgate", CHART, "-n", "own", "--kube-version=1.30.0", "-f", "-"]
        return subprocess.run(
            command, input=json.dumps(values), capture_output=True, text=True, env=clean_environment()
        )

    return template


@pytest.fixture
def render(helm):
    def by_kind(**values):
        done = helm(values)
        assert done.returncode == 0, done.stderr
        return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}

    return by_kind


def webhooks(objects):
    return objects["MutatingWebhookConfiguration"]["webhooks"] + objects["ValidatingWebhookConfiguration"]["webhooks"]


def test_the_charts_data_and_version_are_the_packages():
    assert (CHART / "files" / "builtin.yaml").read_text() == chart_data(), "run make chart-data"
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_values_schema_has_the_policys_keys():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]["policy"]
    for key, section in [(None, PolicySettings), *SECTIONS.items()]:
        part = schema["properties"][key] if key else schema
        part = part.get("items") or part["additionalProperties"] or part
        assert set(part["properties"]) == {field.alias for field in section.model_fields.values()}


def test_it_renders_the_same_every_time(helm):
    first, second = (helm({"policy": EVERY_KEY}).stdout for _ in range(2))
    assert first == second
    assert "caBundle" not in first
    assert not any(re.search("genCA|lookup|rand", path.read_text()) for path in (CHART / "templates").iterdir())


def test_the_policy_arrives_whole(render):
    text = render(policy=EVERY_KEY)["ConfigMap"]["data"]["policy.yaml"]
    assert parse_policy(text.encode(), "chart").settings == EVERY_KEY | {"version": "1"}


def test_the_default_registrations_cannot_block_the_cluster(render):
    for each in webhooks(render(scope="cluster", policy={"excludedNamespaces": ["cni"]})):
        assert (each["failurePolicy"], each["timeoutSeconds"], each["sideEffects"]) == ("Ignore", 3, "None")
        assert [(rule["resources"], rule["operations"]) for rule in each["rules"]] == [(["pods"], ["CREATE"])]
        assert {"own", "kube-system", "calico-system", "cni"} <= set(
            each["namespaceSelector"]["matchExpressions"][0]["values"]
        )
        assert each["matchConditions"]


def test_each_failure_policy_is_set_apart(render):
    assert [each["failurePolicy"] for each in webhooks(render(validating={"failurePolicy": "Fail"}))] == [
        "Ignore"
    ] * 3 + ["Fail"] * 3


@pytest.mark.parametrize("taints", [[], ["a:PreferNoSchedule"], [{"key": "a", "effect": "PreferNoSchedule"}]])
def test_an_untainted_pool_sends_every_pod(render, taints):
    assert not any(
        "matchConditions" in each
        for each in webhooks(render(policy={"pools": [pool(labels={"a": "b"}, taints=taints)]}))
    )


def test_its_own_pods_stay_off_accelerator_nodes(render):
    own = Judged(
        None,
        render(policy={"pools": [pool(labels={"role": "gpu", "kubernetes.io/os": "linux"})]})["Deployment"]["spec"][
            "template"
        ],
    )
    assert own.admits("m5.large", {"role": "cpu", "kubernetes.io/os": "linux"})
    assert not (
        own.admits("g5.xlarge")
        or own.admits(labels={"role": "gpu"})
        or own.admits(labels={"nvidia.com/gpu.present": "true"})
    )


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"hostNetwork": True, "port": 10250}, "kubelet"),
        ({"policy": {"pools": [pool(labels={"a": 20240101})]}}, "string"),  # Helm would write 2.0240101e+07
        ({"replicas": 3}, "replicas"),
        ({"policy": {"pool": []}}, "pool"),
        ({"tls": {"mode": "secret"}}, "tls.secretName"),
    ],
)
def test_bad_values_are_refused(helm, values, words):
    done = helm(values)
    assert done.returncode != 0
    assert words in done.stderr


def test_options(render):
    on = {"enabled": True}
    objects = render(
        port=8443,
        hostNetwork=True,
        priorityClassName="high",
        dryRunEndpoint=False,
        tls={"mode": "cert-manager"},
        networkPolicy=on,
        serviceMonitor=on | {"labels": {"a": "b"}},
        alerts=on,
    )
    spec = objects["Deployment"]["spec"]["template"]["spec"]
    assert (spec["hostNetwork"], spec["priorityClassName"]) == (True, "high")
    assert {"--port=8443", "--no-dry-run-route", "--tls-key=/etc/accelgate/tls/tls.key"} <= set(
        spec["containers"][0]["args"]
    )
    assert objects["NetworkPolicy"]["spec"]["ingress"] == [{"ports": [{"port": 8443, "protocol": "TCP"}]}]
    assert objects["Certificate"]["spec"]["secretName"] == spec["volumes"][1]["secret"]["secretName"]
    assert (
        objects["MutatingWebhookConfiguration"]["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
        == "own/accelgate"
    )
    assert objects["ServiceMonitor"]["metadata"]["labels"]["a"] == "b"
    assert objects["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert "Role" not in objects
    assert "patch" not in str(objects["ClusterRole"])
