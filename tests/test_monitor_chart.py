"""What the chart renders for the monitor. tests/cluster runs it with these rights."""

import json
import subprocess

import pytest
import yaml

from devcluster.process import clean_environment
from devcluster.release import CHART
from tests.alerts import assert_firing
from webhook.capacity.offerings import Offering
from webhook.capacity.prices import load_prices
from webhook.cluster.owners import EVENT_OWNERS
from webhook.kube.selectors import label_selector_matches

ON = {"enabled": True}
MONITORED = {"monitor": ON, "serviceMonitor": ON}
EVERYTHING_ON = dict.fromkeys(["monitor", "dashboard", "serviceMonitor", "alerts"], ON) | {
    "networkPolicy": ON | {"from": [{"namespaceSelector": {}}]}
}


@pytest.fixture
def render(tools):
    def by_kind_and_name(values, chart=CHART):
        command = [tools / "helm", "template", "accelgate", chart, "-n", "own", "--kube-version=1.30.0", "-f", "-"]
        output = subprocess.check_output(command, input=json.dumps(values), text=True, env=clean_environment())
        return {(it["kind"], it["metadata"]["name"]): it for it in yaml.safe_load_all(output) if it}

    return by_kind_and_name


def test_it_is_off_by_default_and_may_evict_only_when_asked(render):
    def rights(**monitor):
        rules = render({"monitor": ON | monitor})["ClusterRole", "accelgate-monitor"]["rules"]
        return {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}

    def writes(granted):
        return {right for right in granted if right[0] not in ("get", "list", "watch")}

    assert not [name for _, name in render({}) if name.endswith(("monitor", "dashboard"))]
    always = {("create", resource) for resource in ("events", "tokenreviews", "subjectaccessreviews")}
    assert writes(rights()) == always
    assert writes(rights(evictAfter="1h")) == always | {("create", "pods"), ("create", "pods/eviction")}


def test_nothing_of_the_webhooks_selects_the_monitor_and_it_has_the_same_fence(render):
    objects = render(EVERYTHING_ON | {"podLabels": {"app.kubernetes.io/name": "accelgate"}})
    monitor, webhook = (objects["Deployment", name]["spec"]["template"] for name in ("accelgate-monitor", "accelgate"))
    selectors = [objects[kind, "accelgate"]["spec"]["selector"] for kind in ("Deployment", "PodDisruptionBudget")]
    selectors.append({"matchLabels": objects["Service", "accelgate"]["spec"]["selector"]})
    assert not any(label_selector_matches(selector, monitor["metadata"]["labels"]) for selector in selectors)
    assert objects["Service", "accelgate-monitor"]["spec"]["selector"].items() <= monitor["metadata"]["labels"].items()
    assert monitor["spec"]["affinity"] == webhook["spec"]["affinity"]
    assert monitor["spec"]["serviceAccountName"] != webhook["spec"]["serviceAccountName"]


def test_it_renders_with_the_values_of_the_released_chart(render, chart_with_old_defaults):
    """As under `helm upgrade --reuse-values`, which leaves out the new defaults."""
    old_defaults = {"host": "0.0.0.0", "resources": {"requests": {"memory": "128Mi"}}}
    for values in ({}, EVERYTHING_ON):
        assert render(values, chart_with_old_defaults) == render(values | old_defaults)


@pytest.mark.parametrize("prices", [{"g5.xlarge": 0.5}, "instance_type,usd_per_hour\ng5.xlarge,0.5\n"])
def test_prices_arrive(render, prices, tmp_path):
    objects = render({"monitor": ON | {"prices": prices}})
    (tmp_path / "prices.csv").write_text(objects["ConfigMap", "accelgate-monitor"]["data"]["prices.csv"])
    assert load_prices(str(tmp_path / "prices.csv")).of(Offering("g5.xlarge")).hourly == 0.5
    spec = objects["Deployment", "accelgate-monitor"]["spec"]["template"]["spec"]
    assert (
        f"--prices={spec['containers'][0]['volumeMounts'][0]['mountPath']}/prices.csv" in spec["containers"][0]["args"]
    )


def test_prometheus_token_and_ca_come_from_a_secret(render):
    def pod_spec(**prometheus):
        values = {"prices": {"g5.xlarge": 1}, "groupBy": "example.com/team", "unusedAfter": "4h"}
        objects = render({"monitor": ON | values | {"prometheus": {"url": "https://prometheus", **prometheus}}})
        return objects["Deployment", "accelgate-monitor"]["spec"]["template"]["spec"]

    spec = pod_spec(secretName="reader", tokenKey="bearer", caKey="root.pem")
    [container], [_, volume] = spec["containers"], spec["volumes"]
    [folder] = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == volume["name"]]
    files = {item["key"]: f"{folder}/{item['path']}" for item in volume["secret"]["items"]}
    assert volume["secret"]["secretName"] == "reader"
    assert container["args"][-5:] == [
        *("--group-by=example.com/team", "--prometheus=https://prometheus", "--unused-after=4h"),
        *(f"--prometheus-token-file={files['bearer']}", f"--prometheus-ca-file={files['root.pem']}"),
    ]
    assert len(pod_spec()["volumes"]) == 1
    with pytest.raises(subprocess.CalledProcessError):
        pod_spec(tokenKey="bearer")


def test_the_dashboard_arrives_whole(render):
    data = render({"dashboard": ON})["ConfigMap", "accelgate-dashboard"]["data"]
    assert data == {"accelgate.json": (CHART / "files/dashboard.json").read_text()}


def test_the_alerts(render, prometheus, tmp_path):
    own = 'namespace="own",service="accelgate-monitor"'
    series = {
        f'accelgate_nodes{{{own},pool="g5",state="held"}}': "1x59 0x19 1x139 0x60",
        f'accelgate_nodes{{{own},pool="g5",state="busy"}}': "1x280",
        f"accelgate_monitor_cluster_readable{{{own}}}": "1x249 0x30",
        f"accelgate_eviction_halted{{{own}}}": "0x9 1x19 0x250",
    }
    expected = {9: [], 13: ["AccelgateEvictionHalted"], 35: []}
    expected |= {59: [], 190: [], 205: ["AccelgateNodeHeld"], 240: [], 260: [], 270: ["AccelgateMonitorBlind"]}
    rules = render(EVERYTHING_ON)["PrometheusRule", "accelgate-monitor"]["spec"]
    assert_firing(prometheus, tmp_path, rules, series, expected)


def secret_rights(objects):
    rules = objects["Role", "accelgate-monitor"]["rules"] + objects["ClusterRole", "accelgate-monitor"]["rules"]
    return [(rule["resourceNames"], rule["verbs"]) for rule in rules if "secrets" in rule["resources"]]


@pytest.mark.parametrize(
    ("values", "distrusting"),
    [
        ({}, []),
        ({"hostNetwork": True}, ["accelgate"]),  # the monitor keeps a network of its own
        ({"logins": {"trustLoopback": False}}, ["accelgate", "accelgate-monitor"]),
    ],
)
def test_where_loopback_needs_a_login(render, values, distrusting):
    objects = render(MONITORED | values)
    pods = {
        name: objects["Deployment", name]["spec"]["template"]["spec"] for name in ("accelgate", "accelgate-monitor")
    }
    assert [name for name, pod in pods.items() if "--no-trust-loopback" in pod["containers"][0]["args"]] == distrusting
    assert "hostNetwork" not in pods["accelgate-monitor"]


def test_the_monitor_and_its_scrape_are_the_same_in_every_tls_mode(render):
    def of_the_monitor(**tls):
        return {key: raw for key, raw in render(MONITORED | {"tls": tls}).items() if "-monitor" in key[1]}

    objects = of_the_monitor(mode="self")
    assert objects == of_the_monitor(mode="cert-manager") == of_the_monitor(mode="secret", secretName="a", caBundle="b")
    assert secret_rights(objects) == [(["accelgate-monitor-tls"], ["get", "list", "watch", "update"])]


def test_secrets_of_ones_own(render):
    objects = render(MONITORED | {"monitor": ON | {"tlsSecretName": "pair"}, "logins": {"scrapeTokenSecret": "login"}})
    [endpoint] = objects["ServiceMonitor", "accelgate-monitor"]["spec"]["endpoints"]
    assert endpoint["authorization"] == {"credentials": {"name": "login", "key": "token"}}
    assert ("bearerTokenFile" in endpoint, endpoint["tlsConfig"]["ca"]["secret"]["name"]) == (False, "pair")
    assert secret_rights(objects) == [(["pair"], ["get", "list", "watch"])]
    assert "Secret" not in [kind for kind, _ in objects]
    with pytest.raises(subprocess.CalledProcessError):
        render({"monitor": ON | {"tlsSecretName": "accelgate-ca"}})


def test_the_server_may_get_exactly_the_owners_that_get_events(render):
    rules = render({})["ClusterRole", "accelgate"]["rules"]
    only_get = [rule for rule in rules if rule["verbs"] == ["get"]]
    granted = {(rule["apiGroups"][0], resource) for rule in only_get for resource in rule["resources"]}
    assert granted == {(version.rpartition("/")[0], plural) for (version, _), plural in EVENT_OWNERS.items()}
    assert "*" not in str(rules)
