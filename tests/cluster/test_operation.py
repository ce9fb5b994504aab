"""The installed chart: modes, certificates, outages and `accelgate verify`."""

import contextlib
import threading

import pytest

from certs.dev_certs import write_certificates
from devcluster.objects import add_nodes, pods_in
from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, NAME, NAMESPACE, installed
from devcluster.server import Server
from tests.builders import EVERYTHING, accelgate, node, pod, pool, review
from tests.cluster.helpers import (
    AIMED,
    MODES,
    NEURON_POD,
    NOTHING,
    SECRET,
    behaviour,
    bundles,
    create,
    dry_run,
    is_patched,
    served,
    set_bundles,
    stored_ca,
    wait_for_backstop,
    wait_for_snapshot,
)
from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.watch import Watch
from webhook.installation.probe import probe
from webhook.kube import dig
from webhook.kube.snapshot import NODE, Snapshot
from webhook.registration.objects import MUTATING, VALIDATING
from webhook.tls.certificates import from_pem

pytestmark = pytest.mark.slow


def test_install_modes_upgrade_and_uninstall(plane, new_namespace):
    namespaces = {label: new_namespace(label) for label in (*MODES, "off", None, "Off", "typo")}
    plane.tool("kubectl", "label", "namespace", "kube-system", "accelgate.io/mode=enforce", "--overwrite")

    def assert_modes(default):
        for label, namespace in namespaces.items():
            mode = default if label is None else label
            assert behaviour(plane, namespace) == MODES.get(mode, NOTHING)
            answers = dry_run(plane, namespace, pod(annotations={"accelgate.io/verify": "x"})).headers.get_list(
                "warning"
            )
            calls = [answer for answer in answers if "was called" in answer]
            assert [answer.rstrip('"').split()[-1] for answer in calls] == ([mode] * 2 if mode in MODES else [])
        assert behaviour(plane, "kube-system") == behaviour(plane, NAMESPACE) == NOTHING

    with installed(plane, {}) as release:
        release.wait_until_called(namespaces["audit"])
        assert_modes(default=None)
        before, writes = bundles(plane), len(release.replicas[0].events("ca-bundle-written"))
        release.upgrade({"timeoutSeconds": 4})
        assert bundles(plane) == before
        assert len(release.replicas[0].events("ca-bundle-written")) == writes

        assert "mode=off" in release.upgrade({"scope": "cluster", "defaultMode": "enforce"})
        release.wait_until_called(namespaces[None])
        assert bundles(plane) == before
        assert_modes(default="enforce")

        plane.tool(
            "kubectl",
            "delete",
            "mutatingwebhookconfigurations,validatingwebhookconfigurations",
            "-l",
            "app.kubernetes.io/name=accelgate",
        )
        wait_for(lambda: behaviour(plane, namespaces["enforce"]) == NOTHING, "the off switch")
        release.upgrade({})
        release.wait_until_called(namespaces["enforce"])
    assert plane.call("GET", MUTATING)["items"] == plane.call("GET", VALIDATING)["items"] == []


@contextlib.contextmanager
def steady_pods(plane, namespace):
    outcomes, stop = [], threading.Event()

    def keep_creating():
        while not stop.wait(0.05):
            response = create(plane, namespace, NEURON_POD)
            outcomes.append(is_patched(response) or response.text)

    thread = threading.Thread(target=keep_creating)
    thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        thread.join()


def test_no_request_fails_across_rotations_a_reload_and_a_deleted_secret(plane, new_namespace):
    plane.http.delete(SECRET)
    namespace, values = new_namespace("enforce"), FAIL_CLOSED | {"tls": {"caLifetime": "40s", "leafLifetime": "15s"}}
    with installed(plane, values, replicas=2) as release:

        def agreed():
            """Also checks what a new connection to either replica would see: the API server keeps its own open."""
            issuers = {served(each).issuer for each in release.replicas}
            assert all(issuers <= {ca.subject for ca in from_pem(bundle)} for bundle in bundles(plane))
            return (ca := stored_ca(plane)) and issuers == {ca.subject} and ca

        first_ca, first_leaf = agreed(), served(release.replicas[0])
        assert first_ca
        assert sum(len(each.events("ca-created")) for each in release.replicas) == 1
        release.wait_until_called(namespace)
        with steady_pods(plane, namespace) as outcomes:
            wait_for(lambda: served(release.replicas[0]) != first_leaf, "a new leaf")
            release.use_policy({"pools": [pool("trn", "neuron", labels={"a": "b"}, taints=["a:NoSchedule"])]}, values)
            second_ca = wait_for(lambda: (ca := agreed()) != first_ca and ca, "a new CA")
            plane.call("DELETE", SECRET)
            wait_for(lambda: (ca := agreed()) != second_ca and ca, "a new Secret")
        assert set(outcomes) == {True}
        print(f"{len(outcomes)} pods created")

        set_bundles(plane, b"")
        wait_for(
            lambda: b"" not in bundles(plane) and is_patched(dry_run(plane, namespace, NEURON_POD)), "caBundle to heal"
        )
    plane.http.delete(SECRET)


def test_a_stored_ca_is_reused_and_a_damaged_one_is_never_overwritten(plane):
    with installed(plane, {}):
        ca = stored_ca(plane)
    with installed(plane, {}) as release:
        assert served(release.replicas[0]).issuer == ca.subject
        plane.call("PATCH", SECRET, {"data": {"ca.key": "eA=="}})
        assert (
            "delete it"
            in wait_for(lambda: release.replicas[0].events("certificate-failed"), "the complaint")[0]["error"]
        )
        assert (stored_ca(plane), release.replicas[0].http.get("/readyz").status_code) == (ca, 200)
    plane.http.delete(SECRET)


def assert_a_stale_watch_lists_again(plane, name):
    """After a restart, the API server knows no earlier version."""
    cluster, known, stop = Cluster(str(plane.kubeconfig)), Snapshot(), threading.Event()
    with pytest.raises(ClusterError) as error:
        list(cluster.events("/api/v1/nodes", "1"))
    assert error.value.status == 410
    watch = Watch(cluster, NODE, known, stop)
    watch._path, watch._version = "/api/v1/nodes", "1"
    watch.start()
    try:
        wait_for(lambda: known.node(name), "the list")
    finally:
        stop.set()


def test_admission_outlives_the_api_server_and_the_watch_recovers(plane, new_namespace):
    namespace = new_namespace("enforce")
    with installed(plane, FAIL_CLOSED) as release, contextlib.ExitStack() as stack:
        server = release.replicas[0]
        add_nodes(plane, [node("before", "g5.xlarge")])
        wait_for_snapshot(release, "before")
        plane.api_server.kill()
        try:
            late = stack.enter_context(Server(["serve", "--kubeconfig", plane.kubeconfig], plane.folder / "late.log"))
            late.wait_until_ready("/healthz")
            wait_for(lambda: server.events("watch-failed"), "the watch to notice")
            assert (late.http.get("/readyz").status_code, server.http.get("/readyz").status_code) == (503, 200)
            assert not server.http.post("/validate/enforce", json=review(pod(nodeName="before"))).json()["response"][
                "allowed"
            ]
        finally:
            plane.api_server.start()
            plane.wait_until_ready()
        late.wait_until_ready()
        add_nodes(plane, [node("after", "g5.xlarge")])
        plane.call("DELETE", "/api/v1/nodes/before")
        wait_for(
            lambda: (
                [dry_run(plane, namespace, pod(nodeName=name)).status_code for name in ("before", "after")]
                == [201, 403]
            ),
            "the watch",
        )
        assert len(server.events("watch-failed")) < 60  # it backed off
        assert_a_stale_watch_lists_again(plane, "after")


@pytest.mark.parametrize("values", [{}, FAIL_CLOSED], ids=["ignore", "fail"])
def test_with_every_replica_dead_pods_are_still_created(plane, new_namespace, values):
    namespace, unlabelled, misspelt = new_namespace("enforce"), new_namespace(), new_namespace("Off")
    everywhere = {"scope": "cluster", "defaultMode": "enforce"}
    add_nodes(plane, [node("cpu", "m5.large"), node("gpu", "g5.xlarge")])
    # The annotation gives its ReplicaSet a new name. The controller can stall on one that has just been deleted.
    with installed(plane, values | everywhere | {"podAnnotations": {"test": namespace}}) as release:
        release.wait_until_called(namespace)
        release.wait_until_in_force()
        assert "affinity" in dry_run(plane, namespace, pod()).json()["spec"]  # the GPU node has no taint
        release.replicas[0].kill()
        assert create(plane, namespace, pod()).status_code == 201
        if not values:
            wait_for_backstop(plane, namespace)
        assert create(plane, namespace, AIMED).status_code == (500 if values else 403)  # the backstop's
        assert create(plane, namespace, pod(tolerations=EVERYTHING)).status_code == (500 if values else 201)
        assert dry_run(plane, unlabelled, AIMED).status_code == (500 if values else 403)
        assert dry_run(plane, unlabelled, pod()).status_code == 201
        assert dry_run(plane, misspelt, AIMED).status_code == 201
        assert create(plane, "kube-system", AIMED, dryRun="All").status_code == 201

        plane.tool(
            "kubectl", "label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted", "--overwrite"
        )
        wait_for(lambda: dry_run(plane, NAMESPACE, pod()).status_code == 403, "the restricted profile")

        def nodes_of_own_pods():
            own = [it for it in pods_in(plane, NAMESPACE) if dig(it, "metadata", "annotations", "test") == namespace]
            return {it["metadata"]["uid"]: it["spec"].get("nodeName") for it in own}

        def new_pods_are_bound():
            return [name for uid, name in nodes_of_own_pods().items() if uid not in old] == ["cpu"] * 2

        wait_for(lambda: list(nodes_of_own_pods().values()) == ["cpu"] * 2, "its first pods")
        old = nodes_of_own_pods()
        plane.call("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods", gracePeriodSeconds="0")
        wait_for(new_pods_are_bound, "its own pods")


def test_verify_names_the_likely_cause(plane, new_namespace, tmp_path):
    def verify(*arguments):
        done = accelgate("verify", "--kubeconfig", plane.kubeconfig, *arguments)
        assert done.returncode == ("not called" in done.stdout)
        return done.stdout

    namespace, unlabelled = new_namespace("audit"), new_namespace()
    assert "no registration" in verify()
    with installed(plane, {}) as release:
        release.wait_until_called(namespace)
        assert f"{namespace}: both webhooks are called, in mode audit" in verify()
        assert f"kubectl label namespace {unlabelled}" in verify("-n", unlabelled)
        assert "excludes this namespace" in verify("-n", "kube-system")
        assert pods_in(plane, namespace) == []

        release.replicas[0].kill()
        assert not probe(Cluster(str(plane.kubeconfig)), namespace).modes
        assert "no ready endpoints" in verify("-n", namespace)
        # Only listed: this API server calls the Service's own loopback address.
        endpoints = {
            "addressType": "FQDN",
            "endpoints": [{"addresses": ["replica.invalid"]}],
            "ports": [{"port": 9443}],
        }
        slices = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"
        plane.call(
            "POST", slices, endpoints | {"metadata": {"name": "ready", "labels": {"kubernetes.io/service-name": NAME}}}
        )
        assert "open port 9443 to the control plane in the nodes' security group" in verify("-n", namespace)
        write_certificates(tmp_path)
        set_bundles(plane, (tmp_path / "ca.crt").read_bytes())
        assert "caBundle doesn't have the CA" in verify("-n", namespace)
        set_bundles(plane, b"")
        assert "caBundle is empty" in verify("-n", namespace)
        plane.call("DELETE", f"{slices}/ready")
