"""What the chart renders. tests/cluster installs it."""

import json
import re
import subprocess

import pytest
import yaml

from devcluster.process import clean_environment
from devcluster.release import CHART
from scripts.chart_data import generated_files
from tests.builders import DEFAULT, PRESENT, ROOT, Judged, need, pool, required
from webhook import __version__
from webhook.decision.advice import near_misses
from webhook.kube.selectors import PREFERRED
from webhook.policy.load import parse_policy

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
        objects = [each for each in yaml.safe_load_all(done.stdout) if each]
        return {each["kind"]: each for each in objects if each["metadata"]["name"].endswith("accelgate")}

    return by_kind


def webhooks(objects):
    return objects["MutatingWebhookConfiguration"]["webhooks"] + objects["ValidatingWebhookConfiguration"]["webhooks"]


def test_the_charts_data_and_version_are_the_packages():
    assert all(path.read_text() == text for path, text in generated_files().items()), "run make chart-data"
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_it_renders_the_same_every_time(helm):
    first, second = (helm({"policy": EVERY_KEY}).stdout for _ in range(2))
    assert first == second
    assert "caBundle" not in first
    assert not any(re.search("genCA|lookup|rand", path.read_text()) for path in (CHART / "templates").iterdir())


def test_the_policy_arrives_whole(render):
    text = render(policy=EVERY_KEY)["ConfigMap"]["data"]["policy.yaml"]
    assert parse_policy(text.encode(), "chart").settings.as_written() == EVERY_KEY | {"version": "1"}


def test_the_default_registrations_cannot_block_the_cluster(render):
    for each in webhooks(render(scope="cluster", defaultMode="enforce", policy={"excludedNamespaces": ["cni"]})):
        assert (each["failurePolicy"], each["timeoutSeconds"], each["sideEffects"]) == ("Ignore", 3, "NoneOnDryRun")
        rules = [(rule["resources"], rule["operations"]) for rule in each.get("rules", ())]
        assert rules == ([] if "-" in each["name"] else [(["pods"], ["CREATE"])])
        assert {"own", "kube-system", "calico-system", "cni"} <= set(
            each["namespaceSelector"]["matchExpressions"][0]["values"]
        )
        assert "matchConditions" not in each


def test_each_failure_policy_is_set_apart(render):
    assert [each["failurePolicy"] for each in webhooks(render(validating={"failurePolicy": "Fail"}))] == [
        *["Ignore"] * 12,
        *["Fail"] * 8,
        *["Ignore"] * 3,  # those for workloads always fail open
    ]


def own_pod(objects):
    return objects["Deployment"]["spec"]["template"]


def test_its_own_pods_stay_off_accelerator_nodes_and_off_no_cpu_type(render):
    on_cpu_type = pool(instanceTypes=["m5.large"], labels={"eks.amazonaws.com/nodegroup": "attached"})
    own = Judged(None, own_pod(render(policy={"pools": [on_cpu_type]})))
    linux = {"kubernetes.io/os": "linux"}
    assert own.admits("m5.large", labels=linux)
    assert not own.admits("g5.xlarge", labels=linux)
    assert not own.admits(labels=linux | {PRESENT: "true"})


def test_affinity_joins_the_fence_or_replaces_it(render):
    apart = own_pod(render(affinity={"podAntiAffinity": {PREFERRED: []}}))
    assert apart["spec"]["affinity"].keys() == {"podAntiAffinity", "nodeAffinity"}
    anywhere = required([need("role", "In", "system")])
    assert own_pod(render(affinity=anywhere))["spec"]["affinity"] == anywhere


@pytest.mark.parametrize(("values", "rolls"), [({}, True), ({"hostNetwork": True, "replicaCount": 1}, False)])
def test_a_changed_policy_rolls_the_replicas_unless_that_would_stop_the_only_one(render, values, rolls):
    assert (own_pod(render(**values)) != own_pod(render(policy=EVERY_KEY, **values))) is rolls


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"hostNetwork": True, "port": 10250}, "kubelet"),
        ({"policy": {"pools": [pool(labels={"a": 20240101})]}}, "string"),  # Helm would write 2.0240101e+07
        ({"policy": {"pools": [pool(labels={"a b": "c"})]}}, "a b"),
        ({"policy": {"pools": [pool(taints=["a:NoSchedul"])]}}, "taints"),
        ({"scope": "cluster"}, "defaultMode: set it to"),
        ({"replicas": 3}, "replicas"),
        ({"policy": {"pool": []}}, "pool"),
        ({"tls": {"mode": "secret"}}, "tls.secretName"),
        ({"networkPolicy": {"enabled": True}}, "networkPolicy.from: list who may reach"),
        ({"networkPolicy": {"enabled": True, "monitorFrom": [{"podSelector": {}}]}}, "networkPolicy.from"),
    ],
)
def test_bad_values_are_refused(helm, values, words):
    done = helm(values)
    assert done.returncode != 0
    assert words in done.stderr


def test_check_takes_none_of_its_own_annotations_for_a_misspelling(helm):
    objects = filter(None, yaml.safe_load_all(helm({"monitor": {"enabled": True}}).stdout))
    pods = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    assert [list(near_misses(each, DEFAULT)) for each in pods] == [[], []]


def test_a_value_can_be_unset(render):
    assert list(own_pod(render(podAnnotations=None, affinity=None))["metadata"]["annotations"]) == [
        "accelgate.io/policy",
        "accelgate.io/policy-checksum",
    ]


def test_options(render):
    on, peers = {"enabled": True}, [{"ipBlock": {"cidr": "10.0.0.0/28"}}]
    objects = render(
        port=8443,
        hostNetwork=True,
        priorityClassName="high",
        dryRunEndpoint=False,
        tls={"mode": "cert-manager"},
        networkPolicy=on | {"from": peers},
        serviceMonitor=on | {"labels": {"a": "b"}},
        alerts=on,
    )
    spec = objects["Deployment"]["spec"]["template"]["spec"]
    assert (spec["hostNetwork"], spec["priorityClassName"]) == (True, "high")
    assert {"--port=8443", "--no-dry-run-route", "--tls-key=/etc/accelgate/tls/tls.key"} <= set(
        spec["containers"][0]["args"]
    )
    assert objects["NetworkPolicy"]["spec"]["ingress"] == [
        {"ports": [{"port": 8443, "protocol": "TCP"}], "from": peers}
    ]
    assert objects["Certificate"]["spec"]["secretName"] == spec["volumes"][1]["secret"]["secretName"]
    assert (
        objects["MutatingWebhookConfiguration"]["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
        == "own/accelgate"
    )
    assert objects["ServiceMonitor"]["metadata"]["labels"]["a"] == "b"
    assert objects["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert "secrets" not in str(objects["Role"])
    assert all(rule["resourceNames"] for rule in objects["ClusterRole"]["rules"] if "patch" in rule["verbs"])
