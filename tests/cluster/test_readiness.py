"""Lists and watches that fail, through a proxy. WATCH_FAULTS=all, or one fault's name, tries every resource."""

import contextlib
import json
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from devcluster.objects import CRDS, add_nodepool_kind, add_nodes, apply
from devcluster.process import free_port, wait_for
from devcluster.proxy import DEAD, running_proxy
from devcluster.release import FAIL_CLOSED, GROUPS, NAME, NAMESPACE, installed
from devcluster.server import Server
from tests.builders import accelgate, families, node, nodepool
from webhook.capacity.remembered import Memory
from webhook.cluster import watch
from webhook.cluster.client import Cluster
from webhook.errors import InputError
from webhook.kube.snapshot import VOLUME_CLAIM, Snapshot
from webhook.monitor.watching import Watching
from webhook.registration.keeper import KeeperSettings
from webhook.server import run
from webhook.server.state import State
from webhook.state.collect import collect_live

pytestmark = pytest.mark.slow

AGE, ERRORS = "accelgate_watch_age_seconds", "accelgate_watch_errors_total"
READABLE = "accelgate_monitor_cluster_readable"
RECORD, RESCUES = f"configmaps/{NAME}-groups", f"configmaps/{NAME}-rescue"
VOLUMES = ["persistentvolumeclaims", "persistentvolumes", "storageclasses"]
DRA = ["resourceclaims", "resourceclaimtemplates", "deviceclasses"]
OF_THE_POOLS = ["nodes", "nodepools", "daemonsets", *DRA, *VOLUMES, RECORD]
FAULTS = {"dead": DEAD, "403": 403, "429": 429, "503": 503}
CHOSEN_FAULTS = {name: fault for name, fault in FAULTS.items() if os.environ.get("WATCH_FAULTS") in ("all", name)}


@contextlib.contextmanager
def custom_kind(plane, group, kind, version):
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    spec = {
        "group": group,
        "scope": "Cluster" if group == "karpenter.sh" else "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
    }
    metadata = {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}}
    plane.call("POST", CRDS, {"metadata": metadata, "spec": spec})
    try:
        wait_for(lambda: plural in plane.http.get(f"/apis/{group}/{version}").text, "the kind")
        wait_for(lambda: f'/{version}"' in plane.http.get(f"/apis/{group}").text, "its version")
        yield
    finally:
        remove_kind(plane, metadata["name"])


def remove_kind(plane, name):
    plane.call("DELETE", f"{CRDS}/{name}")
    wait_for(lambda: plane.http.get(f"{CRDS}/{name}").is_error, "the kind to go")


@pytest.fixture(scope="module")
def release(plane):
    add_nodepool_kind(plane)
    apply(plane, "default", [nodepool("gpu", families("g5"))])
    values = FAIL_CLOSED | {"monitor": {"enabled": True}, "policy": {"packing": True}}
    with installed(plane, values, replicas=0) as running:
        yield running
    remove_kind(plane, "nodepools.karpenter.sh")


@pytest.fixture
def proxy(plane, release):
    with running_proxy(plane, plane.token_of(NAMESPACE, f"{NAME}-monitor")) as running:
        yield running


@pytest.fixture
def stop():
    event = threading.Event()
    yield event
    event.set()


def by_resource(server, name):
    series = re.findall(rf'^{name}{{resource="(.+)"}} (.+)$', server.http.get("/metrics").text, re.MULTILINE)
    return {resource: float(value) for resource, value in series}


def is_ready(server):
    return server.http.get("/readyz").is_success


def wait_for_errors(server, resources, before=None, seconds=60):
    def all_have_failed():
        errors = by_resource(server, ERRORS)
        return all(errors.get(resource, 0) > (before or {}).get(resource, 0) for resource in resources)

    wait_for(all_have_failed, f"errors of {resources}", seconds)


def test_a_replica_waits_for_its_pools_and_verify_fails_while_it_is_blind(plane, release, new_namespace):
    namespace = new_namespace("enforce")
    entry = {"version": 1, "lastSeen": "9000-01-01", "labels": {}, "taints": [], "allocatable": {"memory": "9e999"}}
    plane.call("PATCH", GROUPS, {"data": {"damaged": json.dumps(entry)}})

    def verify():
        return accelgate("verify", "--kubeconfig", plane.kubeconfig, "-n", namespace)

    with running_proxy(plane, plane.token_of(NAMESPACE, NAME)) as proxy:
        proxy.fail(["nodepools"], 503)
        proxy.fail([RECORD, "pods"], 403)  # rescue watches pods, and holds nothing up
        with release.start_replica(f"--kubeconfig={proxy.kubeconfig}") as server:
            server.wait_until_ready("/healthz")
            wait_for_errors(server, ["nodepools", RECORD])
            assert not is_ready(server)
            del proxy.faults["nodepools"]
            wait_for(lambda: any(line["kind"] == "NodePool" for line in server.events("listed")), "the NodePools")
            time.sleep(0.5)
            assert "the cluster's pools" in server.http.get("/readyz").text
            del proxy.faults[RECORD]
            server.wait_until_ready()
            assert [pool["name"] for pool in server.http.get("/policy").json()["pools"]] == ["gpu"]

            errors = by_resource(server, ERRORS)
            proxy.fail(["nodepools"], 429)
            wait_for_errors(server, ["nodepools"], errors)
            done = wait_for(lambda: (done := verify()) and "nodepools (HTTP 429)" in done.stdout and done, "verify")
            assert (done.returncode, is_ready(server)) == (1, True)
            assert by_resource(server, AGE)["nodepools"] > 10
    release.replicas.clear()
    plane.call("PATCH", GROUPS, {"data": None})


def test_only_a_lasting_refusal_of_claims_is_done_without(plane, proxy, stop, new_namespace, monkeypatch):
    monkeypatch.setattr(watch, "_REFUSAL_SECONDS", 0.1)
    monkeypatch.setattr(watch, "_LONGEST_DELAY", 0.2)
    namespace, known = new_namespace(), Snapshot()
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
    plane.call("POST", path, {"metadata": {"name": "data"}, "spec": spec})
    claims = watch.Watch(Cluster(str(proxy.kubeconfig)), VOLUME_CLAIM, known, stop)
    proxy.fail(["persistentvolumeclaims"], 503)
    claims.start()
    wait_for(lambda: claims.errors >= 3, "some tries")
    assert not claims.ready
    proxy.fail(["persistentvolumeclaims"], 403)
    wait_for(lambda: claims.ready, "it to go on")
    proxy.mend()
    wait_for(lambda: claims.in_step and known.get(VOLUME_CLAIM.name, f"{namespace}/data"), "the claim")
    proxy.fail(["persistentvolumeclaims"], 403)
    wait_for(lambda: not known.all(VOLUME_CLAIM.name), "the stale claim to be forgotten")
    plane.call("DELETE", path)


def test_the_monitor_takes_no_view_from_a_dead_or_refused_watch(plane, proxy, stop, new_namespace, monkeypatch):
    monkeypatch.setattr("webhook.monitor.watching._FRESH_SECONDS", 0)
    watching = Watching(Cluster(str(proxy.kubeconfig)), stop)
    wait_for(lambda: not watching.is_starting, "the watches")
    assert {"Node", "NodePool"} <= watching.collected().known

    proxy.fail(["nodepools"], 403)
    with pytest.raises(InputError, match="403"):
        watching.collected()
    proxy.mend()

    proxy.silence(["nodes"])
    add_nodes(plane, [node("unseen", "g5.xlarge")])
    with pytest.raises(InputError, match="nodes: its connection is dead"):
        watching.collected()


@pytest.mark.parametrize("version", ["v1beta1", "v1alpha1"])
def test_a_kind_is_found_outside_its_groups_preferred_version(plane, version):
    group = "autoscaling.x-k8s.io"
    with custom_kind(plane, group, "Other", "v1"), custom_kind(plane, group, "CapacityBuffer", version):
        buffer = {"apiVersion": f"{group}/{version}", "kind": "CapacityBuffer", "metadata": {"name": "spare"}}
        plane.call("POST", f"/apis/{group}/{version}/namespaces/default/capacitybuffers", buffer)
        found = collect_live(Cluster(str(plane.kubeconfig)), lambda *_: None)
    assert list(found.store.all("CapacityBuffer")) == ["default/spare"]


@contextlib.contextmanager
def behind_a_proxy(release, deployment, resources, fault):
    """Starts a replica or the monitor, with these resources failing from the start."""
    plane = release.plane
    template = plane.call("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{deployment}")["spec"]["template"]
    given = [argument for argument in template["spec"]["containers"][0]["args"] if argument != "--in-cluster"]
    arguments = [argument.replace("=/etc/", f"={plane.folder}/etc/") for argument in given]
    with running_proxy(plane, plane.token_of(NAMESPACE, deployment)) as proxy:
        proxy.fail(resources, fault)
        log = plane.folder / f"proxied-{free_port()}.log"
        arguments += [] if deployment == NAME else ["--interval=10s"]
        with Server([*arguments, f"--kubeconfig={proxy.kubeconfig}"], log) as server:
            wait_for(lambda: log.read_text(), "a line in its log", 300)
            server.wait_until_ready("/healthz")
            yield server, proxy


def seconds_until(condition, what):
    started = time.monotonic()
    wait_for(lambda: condition() or time.sleep(1), what, 120)
    return time.monotonic() - started


def seconds_to_show(server, resources, before):
    def all_have_failed():
        errors = by_resource(server, ERRORS)
        return all(errors.get(resource, 0) > before.get(resource, 0) for resource in resources)

    return seconds_until(all_have_failed, f"errors of {resources}")


def seconds_to_recover(server, proxy, resources):
    proxy.mend()
    mended_at = time.monotonic()

    def all_have_heard():
        seconds, ages = time.monotonic() - mended_at, by_resource(server, AGE)
        return all(ages[resource] < seconds for resource in resources)

    return seconds_until(all_have_heard, f"{resources} to recover")


def fail_a_replica(release, resources, fault):
    """Returns the seconds that each step took."""
    goes_on = fault == 403 and RESCUES in resources
    seconds = {}
    with behind_a_proxy(release, NAME, resources, fault) as (server, proxy):
        if goes_on:
            seconds_until(lambda: is_ready(server), "readiness")
        seconds["at start: shown"] = seconds_to_show(server, resources, {})
        for _ in range(0 if goes_on else 10):
            assert not is_ready(server), f"ready without {resources}"
            time.sleep(1)
        seconds["at start: recovered"] = seconds_to_recover(server, proxy, resources)
        server.wait_until_ready()
        assert [pool["name"] for pool in server.http.get("/policy").json()["pools"]] == ["gpu"]

        errors = by_resource(server, ERRORS)
        proxy.fail(resources, fault)
        seconds["later: shown"] = seconds_to_show(server, resources, errors)
        assert is_ready(server)
        seconds["later: recovered"] = seconds_to_recover(server, proxy, resources)
    return seconds


def fail_one_list(plane, token, resource, fault):
    """Runs only a replica's watches, in this process, since a replica for each resource would take too much."""
    stop, settings = threading.Event(), KeeperSettings(NAMESPACE, f"{NAME}-board", NAME, True, True)
    with running_proxy(plane, token) as proxy, contextlib.ExitStack() as stack:
        stack.callback(stop.set)
        proxy.fail([resource], fault)
        cluster = Cluster(str(proxy.kubeconfig))
        has_listed = run._watch(State(), cluster, settings, Memory(), stop)
        [failing] = [started for started in cluster.watches if started.kind.resource == resource]
        seconds = {"at start: shown": seconds_until(lambda: failing.errors, "an error")}
        assert not has_listed()
        seconds_until(lambda: all(other.ready for other in cluster.watches if other is not failing), "the others")
        if fault == 403 and resource in VOLUMES:
            return seconds | {"at start: done without": seconds_until(has_listed, "it to go on")}
        time.sleep(30)  # longer than a refusal takes to count as lasting
        assert not has_listed()
        proxy.mend()
        return seconds | {"at start: recovered": seconds_until(has_listed, "the list")}


def fail_the_monitor(release, resources, fault):
    seconds = {}
    with behind_a_proxy(release, f"{NAME}-monitor", resources, fault) as (server, proxy):
        seconds["at start: shown"] = seconds_to_show(server, resources, {})
        assert not server.metric(READABLE)
        seconds["at start: recovered"] = seconds_to_recover(server, proxy, resources)
        seconds_until(lambda: server.metric(READABLE), "a report")

        errors = by_resource(server, ERRORS)
        proxy.fail(resources, fault)
        seconds["later: unreadable"] = seconds_until(lambda: not server.metric(READABLE), "the monitor to notice")
        seconds["later: shown"] = seconds["later: unreadable"] + seconds_to_show(server, resources, errors)
        seconds["later: recovered"] = seconds_to_recover(server, proxy, resources)
        seconds["later: readable again"] = seconds_until(lambda: server.metric(READABLE), "a report")
    return seconds


def watched_by(release, deployment, last_to_start):
    with behind_a_proxy(release, deployment, [], DEAD) as (server, proxy):
        wait_for(lambda: last_to_start in by_resource(server, AGE), "the watches")
        wait_for(lambda: len(set(proxy.open_watches.values())) >= len(by_resource(server, AGE)) - len(DRA), "most")
        time.sleep(5)
        return sorted(set(proxy.open_watches.values()))  # without the kinds that the cluster lacks


@pytest.mark.skipif(not CHOSEN_FAULTS, reason="it takes minutes; set WATCH_FAULTS=all")
def test_every_fault_of_every_watch_shows_and_passes(plane, release):
    with (
        custom_kind(plane, "karpenter.sh", "NodeClaim", "v1"),
        custom_kind(plane, "autoscaling.x-k8s.io", "CapacityBuffer", "v1beta1"),
        ThreadPoolExecutor(60) as threads,
    ):
        of_the_monitor = threads.submit(watched_by, release, f"{NAME}-monitor", "pods")
        of_a_replica = watched_by(release, NAME, "resourcequotas")
        of_the_pools = [resource for resource in of_a_replica if resource in OF_THE_POOLS]
        others = [resource for resource in of_a_replica if resource not in OF_THE_POOLS]
        trials, token = {}, plane.token_of(NAMESPACE, NAME)
        for name, fault in CHOSEN_FAULTS.items():
            trials["monitor", name, "all"] = threads.submit(fail_the_monitor, release, of_the_monitor.result(), fault)
            trials["replica", name, "pools"] = threads.submit(fail_a_replica, release, of_the_pools, fault)
            trials["replica", name, "others"] = threads.submit(fail_a_replica, release, others, fault)
            for resource in of_the_pools:
                time.sleep(3)
                trials["one list", name, resource] = threads.submit(fail_one_list, plane, token, resource, fault)
        failures = [f"{key}: {trial.exception()!r}" for key, trial in trials.items() if trial.exception()]

    longest = {}
    for (program, name, _), trial in trials.items():
        for step, seconds in ({} if trial.exception() else trial.result()).items():
            longest[program, name, step] = max(seconds, longest.get((program, name, step), 0))
    print(f"\n{len(of_a_replica)} resources of a replica, and {len(of_the_monitor.result())} of the monitor")
    for key, seconds in longest.items():
        print(*key, f"{seconds:.0f} s")
    assert not failures, "\n".join(failures)
