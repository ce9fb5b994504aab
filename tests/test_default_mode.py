"""Under `scope: cluster`, the registrations, the backstop, `verify` and the scan agree on each namespace's mode."""

import json
import subprocess

import pytest
import yaml

from devcluster.process import clean_environment
from devcluster.release import CHART
from tests.scanned import state_of
from webhook.decision.result import MODE_LABEL, MODES
from webhook.installation.diagnosis import unknown_mode
from webhook.kube.selectors import label_selector_matches

NO_MODES = ("off", "Off", "disabled", "enforced", "")


def namespace(label):
    labels = {"kubernetes.io/metadata.name": "team"} | ({} if label is None else {MODE_LABEL: label})
    return {"kind": "Namespace", "metadata": {"name": "team", "labels": labels}}


def render(tools, **values):
    command = [tools / "helm", "template", "gate", CHART, "-n", "own", "--kube-version=1.30.0", "-f", "-"]
    output = subprocess.check_output(command, input=json.dumps(values), text=True, env=clean_environment())
    return [raw for raw in yaml.safe_load_all(output) if raw]


def selecting(matchers, label):
    labels = namespace(label)["metadata"]["labels"]
    return [matcher for matcher in matchers if label_selector_matches(matcher["namespaceSelector"], labels)]


@pytest.mark.parametrize(
    ("scope", "default", "tls"),
    [
        ("cluster", "enforce", "self"),
        ("cluster", "audit", "self"),
        ("cluster", "warn", "cert-manager"),
        ("namespace", "enforce", "self"),
    ],
)
def test_the_default_mode_covers_only_namespaces_with_no_label(tools, scope, default, tls):
    objects = render(tools, scope=scope, defaultMode=default, tls={"mode": tls})
    registrations = [raw for raw in objects if "webhooks" in raw]
    webhooks = [webhook for raw in registrations for webhook in raw["webhooks"]]
    bound = [raw["spec"] for raw in objects if raw["kind"] == "ValidatingAdmissionPolicyBinding"]
    bindings = [spec["matchResources"] for spec in bound if spec["policyName"] == "gate-accelgate"]

    def calls(label):
        """What each webhook that selects such a namespace does, whatever its name."""
        return [webhook | {"name": "", "namespaceSelector": {}} for webhook in selecting(webhooks, label)]

    expected = {mode: mode for mode in MODES} | dict.fromkeys(NO_MODES, "off")
    expected[None] = default if scope == "cluster" else "off"
    for label, mode in expected.items():
        paths = {webhook["clientConfig"]["service"]["path"] for webhook in calls(label)}
        assert paths == (set() if mode == "off" else {f"/mutate/{mode}", f"/validate/{mode}"}), label
        assert calls(label) == calls(mode), label
        assert len(selecting(bindings, label)) == (mode == "enforce"), label
        assert state_of(namespace(label), *registrations).mode_of("team") == mode, label


def test_the_off_switch_needs_no_default_mode(tools):
    assert render(tools, scope="cluster", enabled=False)


@pytest.mark.parametrize(
    ("label", "advice"),
    [
        ("Off", f"{MODE_LABEL}=off --overwrite"),
        ("audti", f"{MODE_LABEL}=audit --overwrite"),
        *[(label, "one of enforce, redirect, warn, audit, off") for label in ("disabled", "false", "no-enforce", "")],
    ],
)
def test_verify_names_an_unknown_value_and_guesses_only_at_a_near_miss(label, advice):
    problem = unknown_mode(namespace(label))
    assert f'team: its label {MODE_LABEL} is "{label}"' in problem
    assert problem.endswith(advice)
