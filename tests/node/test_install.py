"""One install of the pushed release, from `helm install` to `helm uninstall`. The tests run in order."""

import subprocess
import time
from collections import Counter

import pytest

from devcluster.process import wait_for
from scripts.release import added_bytes
from tests.builders import GPU, pod
from tests.cluster.helpers import (
    MODES,
    NOTHING,
    REGISTRATIONS,
    SECRET,
    behaviour,
    bundles,
    create,
    set_bundles,
)
from tests.node.cluster import TEAM
from webhook import __version__

VALUES = {"monitor": {"enabled": True, "interval": "2s"}}


def test_the_release_is_whole_and_small(cluster, record_property):
    dist = cluster.folder / "dist"
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=dist, check=True)
    [image], [sbom] = dist.glob("*.tar"), dist.glob("*.spdx.json")
    assert f"pkg:pypi/accelgate@{__version__}" in sbom.read_text()
    assert (dist / f"accelgate-{__version__}-py3-none-any.whl").exists()
    record_property("MB that the image adds to its base", round(added_bytes(image) / 1e6))
    assert added_bytes(image) <= 120e6


def test_it_installs_from_the_registry_and_patches_a_gpu_pod(cluster):
    cluster.deploy("install", VALUES)
    cluster.wait_until_guarding()
    verified = cluster.verify()
    assert verified.returncode == 0, verified.stdout
    created = create(cluster.plane, TEAM, pod(annotations={"accelgate.io/gpu": "1"})).json()
    assert created["spec"]["containers"][0]["resources"]["limits"] == {GPU: "1"}
    assert GPU in [it["key"] for it in created["spec"]["tolerations"]]


def test_the_monitor_reports_with_its_own_service_account(cluster):
    [monitor] = cluster.pods("accelgate-monitor")
    assert monitor["spec"]["serviceAccountName"] == "accelgate-monitor"
    name = monitor["metadata"]["name"]
    wait_for(lambda: "accelgate_monitor_cluster_readable 1" in cluster.get(name, 8443, "/metrics").text, "a turn")
    assert "ConfigMap accelgate/accelgate" in cluster.get(name, 8443, "/report").text


def test_at_rest_the_replicas_ask_little_of_the_api_server(cluster, record_property):
    def is_quiet():
        count = len(cluster.replica_requests())
        time.sleep(4)
        return count == len(cluster.replica_requests())

    wait_for(is_quiet, "the replicas to finish starting")
    before = len(cluster.replica_requests())
    minutes = 1.5  # every watch is renewed once in this time
    time.sleep(60 * minutes)
    made = cluster.replica_requests()[before:]
    record_property("API requests of two replicas in a minute at rest", round(len(made) / minutes))
    assert before
    assert len(made) / minutes <= 40, Counter(made)


@pytest.mark.parametrize("field", ["caBundle", "matchConditions"])
def test_a_changed_registration_is_repaired(cluster, field, record_property):
    plane = cluster.plane

    def state():
        return bundles(plane), [plane.call("GET", path)["webhooks"][0].get("matchConditions") for path in REGISTRATIONS]

    before, started = state(), time.monotonic()
    assert all(before[0]) and all(before[1])
    if field == "caBundle":
        set_bundles(plane, b"")
    else:
        plane.call("PATCH", REGISTRATIONS[0], [{"op": "remove", "path": "/webhooks/0/matchConditions"}])
    wait_for(lambda: state() == before, "the repair", 5)
    record_property(f"seconds to repair {field}", round(time.monotonic() - started, 1))


def test_the_off_switch_and_back(cluster):
    for enabled, expected in ((False, NOTHING), (True, MODES["enforce"])):
        cluster.deploy("upgrade", VALUES | {"enabled": enabled})
        wait_for(lambda expected=expected: behaviour(cluster.plane, TEAM) == expected, f"enabled: {enabled}")
        assert ("switched off" in cluster.verify().stdout) is not enabled


def test_an_uninstall_leaves_only_the_ca(cluster):
    cluster.helm("uninstall", "--wait")
    wait_for(lambda: behaviour(cluster.plane, TEAM) == NOTHING, "pods to be left alone")
    kinds = cluster.kubectl("api-resources", "--verbs=delete,list", "-o", "name").split()
    listed = ",".join(kind for kind in kinds if not kind.startswith("events"))

    def left():
        return [name for name in cluster.kubectl("get", listed, "-o", "name").split() if "accelgate" in name]

    wait_for(lambda: not cluster.pods() and not cluster.pods("accelgate-monitor"), "the pods to stop")
    assert sorted(left()) == ["namespace/accelgate", "secret/accelgate-ca"]
    cluster.plane.call("DELETE", SECRET)
