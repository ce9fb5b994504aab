"""Logins and made-up reviews, with the real API server's TokenReview, RBAC and Events."""

import asyncio
import contextlib
import json
import math
import ssl
import time

import httpx
import pytest
import yaml

from devcluster.monitor import running_monitor
from devcluster.objects import CRDS, add_nodes, clear_namespace, create_namespace
from devcluster.process import Process, free_port, wait_for
from devcluster.release import CHART, NAME, NAMESPACE, installed
from devcluster.server import api_calls, outside_client
from tests.builders import EVERYTHING, GPU, GPU_TOLERATION, node, pod, pool, review, workload
from tests.cluster.helpers import AIMED, SECRET
from webhook.review import PROBE_ANNOTATION
from webhook.server.access_cache import CHECKS_A_SECOND, CHECKS_AT_ONCE
from webhook.tls.shared_ca import secret_field

pytestmark = pytest.mark.slow

TENANT = "tenant-ruby"
MONITOR_SECRET = f"/api/v1/namespaces/{NAMESPACE}/secrets/{NAME}-monitor-tls"
VALUES = {
    "monitor": {"enabled": True, "interval": "1s"},
    "logins": {"readers": [{"kind": "ServiceAccount", "name": "reader", "namespace": TENANT}]},
    "policy": {"pools": [pool(instanceTypes=["g5.xlarge"], taints=[f"{GPU}:NoSchedule"], namespaces=[TENANT])]},
}


@pytest.fixture(scope="module")
def release(plane):
    """The tenant has a reserved pool, and a pod that holds its node."""
    create_namespace(plane, TENANT)
    plane.call("POST", f"/api/v1/namespaces/{TENANT}/serviceaccounts", {"metadata": {"name": "reader"}})
    add_nodes(plane, [node("g5", "g5.xlarge", devices={GPU: "1"})])
    plane.call("POST", f"/api/v1/namespaces/{TENANT}/pods", pod(tolerations=EVERYTHING, nodeName="g5"))
    with installed(plane, VALUES) as running:
        yield running
    plane.call("DELETE", f"/api/v1/namespaces/{TENANT}/pods", gracePeriodSeconds="0")
    plane.call("DELETE", "/api/v1/nodes")


@pytest.fixture(scope="module")
def monitor(release):
    with running_monitor(release, "--startup-time=0s") as running:
        wait_for(lambda: TENANT in running.http.get("/metrics").text, "the tenant's costs")
        yield running


def get(url, token="", **options):
    with outside_client(url, token) as client:
        return client.get(url, **options)


@pytest.mark.parametrize("path", ["/policy", "/report", "/metrics"])
def test_only_a_reader_gets_the_answer(plane, release, monitor, path):
    url = (release.replicas[0].url if path == "/policy" else f"https://127.0.0.1:{monitor.tls_port}") + path
    tokens = ["", "made-up", plane.token_of(TENANT, "default"), plane.token_of(TENANT, "reader")]
    answers = [get(url, token) for token in tokens]
    assert [(answer.status_code, TENANT in answer.text) for answer in answers] == [
        (401, False),
        (401, False),
        (403, False),
        (200, True),
    ]
    logs = release.replicas[0].log.read_text() + monitor.log.read_text()
    assert not any(token in logs for token in tokens[1:])


def test_plain_http_takes_no_token_and_the_probes_need_none(plane, release, monitor):
    refused = get(f"{monitor.url}/report", plane.token_of(TENANT, "reader"), headers={"X-Forwarded-Proto": "https"})
    assert (refused.status_code, TENANT in refused.text) == (403, False)
    webhook = release.replicas[0].url
    probes = [f"{monitor.url}/healthz", f"{webhook}/healthz", f"{webhook}/readyz"]
    assert [get(url).status_code for url in probes] == [200] * 3


def test_the_monitor_may_not_read_the_webhooks_ca(plane, release):
    login = {"Authorization": f"Bearer {plane.token_of(NAMESPACE, f'{NAME}-monitor')}"}
    assert [plane.http.get(path, headers=login).status_code for path in (SECRET, MONITOR_SECRET)] == [403, 200]


def test_the_open_routes_name_no_other_tenant(release):
    pods = [pod({GPU: 1}), pod({GPU: 64}), AIMED, pod(nodeName="g5"), pod(annotations={PROBE_ANNOTATION: "true"})]
    with outside_client(release.replicas[0].url) as client:
        answers = [client.post("/mutate", json=raw) for raw in pods]
        for route in ("/mutate", "/mutate/enforce", "/validate/warn"):
            answers += [client.post(route, json=review(raw, dryRun=True)) for raw in pods]
        answers += [client.get(path) for path in ("/metrics", "/readyz", "/openapi.json")]
    assert {(answer.status_code, TENANT in answer.text) for answer in answers} == {(200, False)}


def scrape_config(plane, endpoint, port, token_file):
    """As the Prometheus Operator makes it from a ServiceMonitor's endpoint."""
    tls = endpoint["tlsConfig"]
    assert (tls.keys(), endpoint["port"], "bearerTokenFile" in endpoint) == ({"ca", "serverName"}, "https", True)
    secret = plane.call("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets/{tls['ca']['secret']['name']}")
    ca_file = token_file.with_name("ca.crt")
    ca_file.write_bytes(secret_field(secret, tls["ca"]["secret"]["key"]))
    return {
        "job_name": "monitor",
        "scheme": endpoint["scheme"],
        "honor_labels": endpoint["honorLabels"],
        "bearer_token_file": str(token_file),
        "tls_config": {"ca_file": str(ca_file), "server_name": tls["serverName"]},
        "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
    }


def test_prometheus_logs_in_to_a_second_monitor_with_the_first_ones_ca(plane, release, monitor, prometheus, tmp_path):
    flags = ["--set=monitor.enabled=true,serviceMonitor.enabled=true", "-s", "templates/monitor-monitoring.yaml"]
    rendered = plane.tool("helm", "template", NAME, CHART, "-n", NAMESPACE, "--kube-version=1.30.0", *flags)
    [endpoint] = yaml.safe_load(rendered)["spec"]["endpoints"]
    (tmp_path / "token").write_text(plane.token_of(TENANT, "reader"))
    stored, address = plane.call("GET", MONITOR_SECRET)["data"], f"127.0.0.1:{free_port()}"

    def scraped():
        with contextlib.suppress(httpx.TransportError):
            query = {"query": f'accelgate_findings{{namespace="{TENANT}"}}'}
            answer = httpx.get(f"http://{address}/api/v1/query", params=query, trust_env=False)
            return answer.is_success and answer.json()["data"]["result"]

    # Prometheus can't be told to call from 127.0.0.2.
    with running_monitor(release, "--startup-time=0s", "--no-trust-loopback") as strict:
        assert strict.http.get("/metrics").status_code == 403
        scrape = scrape_config(plane, endpoint, strict.tls_port, tmp_path / "token")
        (tmp_path / "config").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}))
        flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
        with Process([prometheus / "prometheus", *flags, f"--web.listen-address={address}"], tmp_path / "log") as run:
            wait_for(lambda: run.check_alive() and scraped(), "a scrape")
    assert plane.call("GET", MONITOR_SECRET)["data"] == stored


def test_an_emptied_secret_gives_the_monitor_a_new_certificate(plane, monitor):
    old_ca = secret_field(plane.call("GET", MONITOR_SECRET), "ca.crt")
    plane.call("PATCH", MONITOR_SECRET, {"data": None})
    new_ca = wait_for(lambda: secret_field(plane.call("GET", MONITOR_SECRET), "ca.crt"), "a new CA")

    def is_verified_by(ca):
        trust, name = ssl.create_default_context(cadata=ca.decode()), f"{NAME}-monitor.{NAMESPACE}.svc"
        with (
            contextlib.suppress(httpx.ConnectError),
            outside_client(f"https://127.0.0.1:{monitor.tls_port}", verify=trust) as client,
        ):
            return client.get("/healthz", extensions={"sni_hostname": name}).is_success

    wait_for(lambda: is_verified_by(new_ca), "the new certificate")
    assert not is_verified_by(old_ca)


def owned_by(owner, kind, **changes):
    """A pod whose warning quotes its own text."""
    reference = {"apiVersion": owner["apiVersion"], "kind": kind, "controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")} | changes
    return pod(metadata={"ownerReferences": [reference]}, nodeSelector={"nvidia.com/gpu.product": "call-this-number"})


@pytest.fixture
def workflow(plane):
    """Without Argo, and without its schema."""
    namespace = create_namespace(plane, "tenant-jade")
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec = {
        "group": "argoproj.io",
        "scope": "Namespaced",
        "names": {"kind": "Workflow", "plural": "workflows"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    plane.call("POST", CRDS, {"metadata": {"name": "workflows.argoproj.io"}, "spec": spec})
    path = f"/apis/argoproj.io/v1alpha1/namespaces/{namespace}/workflows"
    wait_for(lambda: plane.http.get(path).is_success, "the Workflow kind")
    raw = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": "w"}}
    yield plane.call("POST", path, raw)
    clear_namespace(plane, namespace)
    plane.call("DELETE", f"{CRDS}/workflows.argoproj.io")
    wait_for(lambda: plane.http.get(f"{CRDS}/workflows.argoproj.io").status_code == 404, "the kind to go")


def test_a_made_up_review_writes_none_of_its_text(plane, release, workflow):
    namespace = workflow["metadata"]["namespace"]
    idle = workload("Deployment", pod(tolerations=[GPU_TOLERATION]))
    idle["spec"]["replicas"] = 0
    deployment = plane.call("POST", f"/apis/apps/v1/namespaces/{namespace}/deployments", idle)
    account = plane.call("GET", f"/api/v1/namespaces/{namespace}/serviceaccounts/default")
    pods = [
        owned_by(deployment, "Deployment", uid="made-up"),
        owned_by(deployment, "Deployment", name="../deployments/w"),
        owned_by(deployment, "Deployment", apiVersion="call-this-number/v1"),
        owned_by(deployment, ["Deployment"]),
        owned_by(account, "ServiceAccount"),
        owned_by(deployment, "Deployment"),
        owned_by(workflow, "Workflow"),
    ]
    with outside_client(release.replicas[0].url) as client:
        for raw in pods:
            assert "call-this-number" in client.post("/validate/warn", json=review(raw, namespace=namespace)).text

    def events():
        return plane.call("GET", f"/api/v1/namespaces/{namespace}/events", fieldSelector="source=accelgate")["items"]

    wait_for(lambda: "Workflow" in str(events()), "the last Event")
    about = sorted(event["involvedObject"]["uid"] for event in events())
    assert about == sorted(owner["metadata"]["uid"] for owner in (deployment, workflow))
    assert "call-this-number" not in str(events())
    assert all("would be denied in enforce mode (aimed-selector)" in event["message"] for event in events())


def test_a_flood_makes_few_api_calls_and_a_known_reader_still_gets_in(plane, release):
    url, reader = release.replicas[0].url, plane.token_of(TENANT, "reader")
    assert get(f"{url}/policy", reader).is_success

    async def flood():
        transport = httpx.AsyncHTTPTransport(verify=False, local_address="127.0.0.3")
        async with httpx.AsyncClient(transport=transport, timeout=60, trust_env=False) as client:
            logins = [{"Authorization": f"Bearer bad-{number}"} for number in range(100)]
            return await asyncio.gather(*(client.get(f"{url}/policy", headers=login) for login in logins))

    before, started = api_calls(plane.http, "tokenreviews"), time.monotonic()
    assert {answer.status_code for answer in asyncio.run(flood())} <= {401, 429}
    allowed = CHECKS_AT_ONCE + math.ceil(CHECKS_A_SECOND * (time.monotonic() - started))
    assert 0 < api_calls(plane.http, "tokenreviews") - before <= allowed
    assert get(f"{url}/policy", reader).is_success
