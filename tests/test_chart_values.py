"""The values that platform teams expect of any chart."""

import json
import shutil
import subprocess

import pytest
import yaml

from devcluster.process import clean_environment
from devcluster.release import CHART
from webhook import __version__
from webhook.kube.selectors import label_selector_matches

ON = {"enabled": True}
EVERYTHING = dict.fromkeys(["dashboard", "serviceMonitor", "alerts"], ON) | {
    "networkPolicy": ON | {"from": [{"namespaceSelector": {}}]},
    "monitor": ON | {"evictAfter": "1h"},
    "policy": {"discovery": False},
}


@pytest.fixture
def render(tools):
    def objects(chart=CHART, **values):
        command = [tools / "helm", "template", "gate", chart, "-n", "own", "--kube-version=1.30.0", "-f", "-"]
        given = json.dumps(EVERYTHING | values if chart == CHART else values)
        output = subprocess.check_output(command, input=given, text=True, env=clean_environment())
        return [it for it in yaml.safe_load_all(output) if it]

    return objects


def of_kind(objects, *kinds):
    return sorted((it for it in objects if it["kind"] in kinds), key=lambda it: it["metadata"]["name"])


def pods(objects):
    return [it["spec"]["template"] for it in of_kind(objects, "Deployment", "Job")]


@pytest.mark.parametrize(("key", "name"), [("fullnameOverride", "guard"), ("nameOverride", "gate-guard")])
def test_every_name_can_be_overridden(render, key, name):
    objects = render(**{key: "guard"})
    assert all(it["metadata"]["name"].removeprefix("zz-").startswith(name) for it in objects)
    assert "gate-accelgate" not in str(objects)


def test_common_labels_are_on_everything_and_replace_none_of_ours(render):
    objects = render(commonLabels={"team": "true", "app.kubernetes.io/name": "other"})
    labels = [it["metadata"]["labels"] for it in objects + pods(objects)]
    assert all(it["team"] == "true" and it["app.kubernetes.io/name"].startswith("accelgate") for it in labels)


def test_service_accounts_of_ones_own_get_the_rights(render):
    objects = render(
        serviceAccount={"create": False, "name": "mine"},
        monitor=EVERYTHING["monitor"] | {"serviceAccount": {"name": "watcher", "annotations": {"a": "b"}}},
    )
    [created] = of_kind(objects, "ServiceAccount")
    assert (created["metadata"]["name"], created["metadata"]["annotations"]) == ("watcher", {"a": "b"})
    assert [it["spec"]["serviceAccountName"] for it in pods(objects)[:2]] == ["mine", "watcher"]
    bindings = of_kind(objects, "RoleBinding", "ClusterRoleBinding")
    assert sorted(it["subjects"][0]["name"] for it in bindings) == ["mine"] * 4 + ["watcher"] * 2
    policies = str(of_kind(objects, "ValidatingAdmissionPolicy"))
    assert all(f"system:serviceaccount:own:{name}" in policies for name in ("mine", "watcher"))


def test_every_pod_takes_the_shared_values(render):
    digest, env = "sha256:" + "0" * 64, [{"name": "TZ", "value": "UTC"}]
    objects = render(
        image={"digest": digest},
        extraEnv=env,
        nodeSelector={"role": "system"},
        podSecurityContext={"runAsUser": None, "runAsGroup": None, "fsGroup": 7},
        securityContext={"readOnlyRootFilesystem": False},
    )
    for spec in (it["spec"] for it in pods(objects)):
        [container] = spec["containers"]
        assert (container["image"], container["env"]) == (f"accelgate:{__version__}@{digest}", env)
        assert spec["nodeSelector"] == {"role": "system", "kubernetes.io/os": "linux"}
        assert spec["securityContext"].keys() == {"runAsNonRoot", "seccompProfile", "fsGroup"}
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert container["securityContext"]["readOnlyRootFilesystem"] is False


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [{"maxUnavailable": 1}]),
        ({"maxUnavailable": "50%"}, [{"maxUnavailable": "50%"}]),
        ({"minAvailable": 0}, [{"minAvailable": 0}]),
        ({"enabled": False}, []),
    ],
)
def test_the_disruption_budget(render, given, expected):
    specs = [it["spec"] for it in of_kind(render(podDisruptionBudget=given), "PodDisruptionBudget")]
    assert [{key: it[key] for key in it if key.startswith(("min", "max"))} for it in specs] == expected


def test_the_monitors_report_can_have_other_readers_than_the_webhook(render):
    def peers(**given):
        return [it["spec"]["ingress"][0]["from"] for it in of_kind(render(networkPolicy=ON | given), "NetworkPolicy")]

    plane, scraper = [{"ipBlock": {"cidr": "10.0.0.0/28"}}], [{"namespaceSelector": {}}]
    assert peers(**{"from": plane}) == [plane, plane]
    assert peers(**{"from": plane, "monitorFrom": scraper}) == [plane, scraper]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_off_switch_selects_no_namespace_and_stops_eviction(render, enabled):
    objects = render(enabled=enabled, scope="cluster", defaultMode="enforce")
    matchers = [webhook for it in objects for webhook in it.get("webhooks", ())]
    matchers.append(of_kind(objects, "ValidatingAdmissionPolicyBinding")[0]["spec"]["matchResources"])
    labels = {"kubernetes.io/metadata.name": "team"}
    assert any(label_selector_matches(it["namespaceSelector"], labels) for it in matchers) is enabled
    assert ("--evict-after=1h" in str(objects)) is enabled


def test_a_parent_chart_can_switch_it_with_a_condition(render, tmp_path):
    shutil.copytree(CHART, tmp_path / "charts" / "accelgate")
    dependency = {"name": "accelgate", "version": __version__, "condition": "accelgate.enabled"}
    parent = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    assert of_kind(render(tmp_path, accelgate=ON), "Deployment")
    assert not render(tmp_path, accelgate={"enabled": False})


@pytest.mark.parametrize(
    ("values", "hooks"),
    [
        ({}, ["pre-upgrade"]),
        ({"validating": {"failurePolicy": "Fail"}}, ["pre-install,pre-upgrade"]),
        ({"policy": {"version": 1}}, []),
        ({"enabled": False}, []),
    ],
)
def test_helm_waits_for_the_policy_check_only_where_it_helps(render, values, hooks):
    assert [it["metadata"]["annotations"]["helm.sh/hook"] for it in of_kind(render(**values), "Job")] == hooks


def test_the_policy_check_gets_a_new_name_whenever_its_pod_changes(render):
    def name(**values):
        [job] = of_kind(render(fullnameOverride="n" * 63, **values), "Job")
        return job["metadata"]["name"]

    names = [name(), name(policy={"packing": True}), name(image={"tag": "next"}), name(commonLabels={"team": "ml"})]
    assert len(set(names)) == len(names)
    assert name(replicaCount=3) == names[0]
    assert len(names[0]) <= 63  # it becomes a label of the pod


def test_cert_manager_gets_a_ca_that_keeps_its_key_unless_an_issuer_is_given(render):
    objects = render(tls={"mode": "cert-manager"})
    issuers = {issuer["metadata"]["name"]: issuer["spec"] for issuer in of_kind(objects, "Issuer")}
    serving, authority = (certificate["spec"] for certificate in of_kind(objects, "Certificate"))
    assert issuers[serving["issuerRef"]["name"]] == {"ca": {"secretName": authority["secretName"]}}
    assert issuers[authority["issuerRef"]["name"]] == {"selfSigned": {}}
    assert (authority["isCA"], authority["privateKey"]["rotationPolicy"]) == (True, "Never")

    own = {"name": "company", "kind": "ClusterIssuer"}
    [only] = of_kind(render(tls={"mode": "cert-manager", "issuerRef": own}), "Issuer", "Certificate")
    assert only["spec"]["issuerRef"] == own
