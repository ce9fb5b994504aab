"""The mode `redirect`, Events for authors and exemptions that end, on the real API server."""

import pytest
from hypothesis import given, settings

from devcluster.objects import add_nodes, apply, settled_pods
from devcluster.other_webhook import other_webhook
from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, NAME
from tests.builders import GPU, GPU_TOLERATION, discovered, need, pod, policy, required, workload
from tests.cluster.helpers import AIMED, create, dry_run
from tests.cluster.test_admission import NODES, add_a_gpu, essence
from tests.cluster.test_preflight import cron_job
from tests.in_process import accelgate
from tests.strategies import POOLS
from tests.test_properties import KNOWN
from tests.test_redirect import strays
from webhook.check.report import Assumptions, judge_all
from webhook.check.submit import clone
from webhook.decision.record import TAKEN_OUT
from webhook.documents.objects import Inputs, Object
from webhook.kube import dig
from webhook.policy.model import describe_policy

ON_GPUS = pod(
    nodeSelector={"nvidia.com/gpu.present": "true", "zone": "a"},
    affinity=required([need("node.kubernetes.io/instance-type", "In", "g4dn.xlarge")]),
    tolerations=[GPU_TOLERATION],
)


@pytest.fixture
def in_mode(release, new_namespace):
    release.forget_groups()

    def make(mode):
        namespace = new_namespace(mode)
        release.wait_until_called(namespace)
        return namespace

    return make


def test_generated_strays_are_all_admitted_valid_and_as_predicted(plane, release, in_mode):
    add_nodes(plane, NODES)
    release.use_policy({"pools": POOLS}, FAIL_CLOSED)
    namespace, rules, verdicts = in_mode("redirect"), discovered(*NODES, rules=policy(*POOLS)), []
    expected = describe_policy(rules)["cpuPools"]
    wait_for(lambda: release.replicas[0].http.get("/policy").json()["cpuPools"] == expected, "discovery")

    @settings(max_examples=150)
    @given(strays())
    def replay(raw):
        assume = Assumptions(rules, KNOWN, namespace, mode="redirect")
        [predicted] = judge_all(Inputs([Object("pod", 1, clone(raw))], []), assume)
        stored = dry_run(plane, namespace, raw).raise_for_status().json()
        assert essence(stored) == essence(predicted.pod)
        assert stored["spec"].get("nodeSelector", {}) == (predicted.pod["spec"].get("nodeSelector") or {})
        verdicts.append(predicted.verdict)

    replay()
    assert verdicts.count("redirected") > 20


def test_a_later_webhooks_gpu_brings_the_placement_back(plane, in_mode):
    add_nodes(plane, NODES)
    namespace = in_mode("redirect")
    with other_webhook(plane, namespace, add_a_gpu):
        wait_for(lambda: "limits" in dry_run(plane, namespace, pod()).text, "the other webhook")
        create(plane, namespace, ON_GPUS).raise_for_status()
    [stored] = settled_pods(plane, namespace, 1)
    assert (stored["spec"]["nodeName"], stored["spec"]["nodeSelector"]) == ("small", ON_GPUS["spec"]["nodeSelector"])
    assert TAKEN_OUT not in stored["metadata"]["annotations"]


def test_a_redirected_pod_runs_on_a_cpu_node_and_can_be_applied_again(plane, release, in_mode):
    add_nodes(plane, NODES)
    namespace, server = in_mode("redirect"), release.replicas[0]
    wait_for(lambda: server.http.get("/policy").json()["cpuPools"], "discovery")
    for flags in ((), (), ("--server-side", "--force-conflicts")):
        apply(plane, namespace, [ON_GPUS], *flags)
        assert settled_pods(plane, namespace, 1)[0]["spec"]["nodeName"] == "cpu-a"
    assert server.metric("accelgate_admissions_total", webhook="mutate", mode="redirect", verdict="redirected")
    assert server.http.post("/mutate?mode=redirect", json=ON_GPUS).json()["results"][0]["verdict"] == "redirected"
    assert server.http.post("/mutate?mode=warn", json=ON_GPUS).status_code == 422


def our_events(plane, namespace):
    events = plane.call("GET", f"/api/v1/namespaces/{namespace}/events")["items"]
    ours = [it for it in events if dig(it, "source", "component") == "accelgate"]
    return sorted(f"{it['involvedObject']['kind']} {it['reason']}" for it in ours)


def three_replicas():
    raw = workload("Deployment", AIMED)
    return raw | {"spec": raw["spec"] | {"replicas": 3}}


@pytest.mark.parametrize(("mode", "reason"), [("warn", "PodWouldBeDenied"), ("redirect", "PodRedirected")])
def test_the_workload_that_the_author_wrote_gets_one_event(plane, in_mode, mode, reason):
    namespace, silent = in_mode(mode), in_mode("audit")
    apply(plane, silent, [three_replicas()])
    settled_pods(plane, silent, 3)
    answer = plane.http.post(f"/apis/apps/v1/namespaces/{namespace}/deployments", json=three_replicas())
    assert ("its pods will be redirected" in answer.headers["warning"]) is (mode == "redirect")
    settled_pods(plane, namespace, 3)
    apply(plane, namespace, [cron_job("nightly", AIMED)])
    plane.tool("kubectl", "create", "job", "-n", namespace, "once", "--from=cronjob/nightly")
    wait_for(lambda: f"CronJob {reason}" in our_events(plane, namespace), "the Events")
    assert (our_events(plane, namespace), our_events(plane, silent)) == (
        [f"CronJob {reason}", f"Deployment {reason}"],
        [],
    )
    assert f"tolerates the accelerator taint {GPU}" in plane.tool("kubectl", "describe", "-n", namespace, "deploy/w")
    plane.tool("kubectl", "delete", "-n", namespace, "cronjob/nightly", "--wait=false")


def test_pods_are_redirected_all_the_same_where_events_are_forbidden(plane, release, in_mode):
    namespace, role = in_mode("redirect"), f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{NAME}"
    rules = plane.call("GET", role)["rules"]
    plane.call("PATCH", role, {"rules": [it for it in rules if it["resources"] not in (["events"], ["replicasets"])]})
    try:
        apply(plane, namespace, [three_replicas()])
        assert all("affinity" in each["spec"] for each in settled_pods(plane, namespace, 3))
        assert len(wait_for(lambda: release.replicas[0].events("event-failed"), "the log line")) == 1
    finally:
        plane.call("PATCH", role, {"rules": rules})


def test_an_allowed_pod_is_logged_and_an_ended_exemption_is_explained(plane, release, in_mode):
    namespace = in_mode("enforce")

    def until(day):
        annotations = {"accelgate.io/allow": "profiling", "accelgate.io/allow-until": day}
        return create(plane, namespace, pod(annotations=annotations, tolerations=[GPU_TOLERATION]))

    assert until("2999-01-01").is_success
    assert "the exemption ended with 2001-01-01" in until("2001-01-01").json()["message"]
    logged = [it for it in release.replicas[0].events("admission") if it["namespace"] == namespace]
    assert [it["verdict"] for it in logged] == ["exempt", "rejected"]
    assert "profiling" in logged[0]["exemption"]


def test_verify_reports_a_misspelt_mode(plane, in_mode, new_namespace):
    good, misspelt = in_mode("redirect"), new_namespace("enforced")
    done = accelgate("verify", "--kubeconfig", plane.kubeconfig)
    assert (done.returncode, f"{good}: both webhooks are called, in mode redirect" in done.stdout) == (1, True)
    assert f"kubectl label namespace {misspelt} accelgate.io/mode=enforce --overwrite" in done.stdout
