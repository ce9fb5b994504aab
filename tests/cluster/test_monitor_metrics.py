"""The monitor's counters over real time, and a real Prometheus that scrapes it and the webhook."""

import contextlib
import json
import signal
import time

import httpx
import pytest

from devcluster.monitor import running_monitor
from devcluster.objects import add_nodes, apply, settled_pods
from devcluster.process import Process, free_port, wait_for
from devcluster.release import CHART, NAMESPACE, installed
from tests.backfilled import backfilled_prometheus, gpu_series
from tests.builders import EVERYTHING, GPU, node, pod, workload
from tests.cluster.helpers import NEURON_POD, create
from webhook.kube.times import written

INTERVAL, DOLLARS, READABLE = 0.5, "accelgate_held_cost_dollars_total", "accelgate_monitor_cluster_readable"
BILL = "accelgate_cost_dollars_total"


@pytest.fixture(scope="module")
def release(plane):
    with installed(plane, {"monitor": {"enabled": True}}) as running:
        yield running


@pytest.fixture(scope="module")
def monitor(release):
    with running_monitor(release, f"--interval={INTERVAL}s") as running:
        yield running


@pytest.fixture
def holder(plane, monitor, new_namespace):
    """A namespace whose bare pod holds a p5.48xlarge. Its own annotation holds a g5.xlarge."""
    namespace, kept = new_namespace(), {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}
    add_nodes(plane, [node("p5", "p5.48xlarge", devices={GPU: "8"}), node("g5", "g5.xlarge", annotations=kept)])
    apply(plane, namespace, [pod(tolerations=EVERYTHING, nodeName="p5")])
    settled_pods(plane, namespace, 1)
    wait_for(lambda: monitor.metric(DOLLARS, namespace=namespace), "the first cent")
    return namespace


def next_turn(monitor, namespace):
    """The counter once a turn has raised it, and the earliest and latest time at which that was."""
    earliest, before = time.monotonic(), monitor.metric(DOLLARS, namespace=namespace)
    wait_for(lambda: monitor.metric(DOLLARS, namespace=namespace) > before, "a turn")
    return monitor.metric(DOLLARS, namespace=namespace), earliest, time.monotonic()


def test_dollars_are_price_times_time(monitor, holder):
    first, *began = next_turn(monitor, holder)
    time.sleep(6 * INTERVAL)
    last, *ended = next_turn(monitor, holder)
    seconds = (last - first) / 55.04 * 3600
    assert ended[0] - began[1] - INTERVAL <= seconds <= ended[1] - began[0] + INTERVAL
    report = monitor.http.get("/report").json()
    assert report["totals"]["heldHourlyCostByNamespace"] == {holder: 55.04, "": 1.006}
    assert (report["policy"], report["nodes"][0]["eviction"]["wouldFree"]) == ("ConfigMap accelgate/accelgate", False)
    assert [gap for gap in report["unchecked"] if gap["forbidden"]] == []
    assert {"scale-down-blocked", "stray-pod"} <= {finding["code"] for finding in report["findings"]}


def test_nothing_accrues_while_the_cluster_cannot_be_read(plane, monitor, holder):
    plane.api_server.popen.send_signal(signal.SIGSTOP)  # its watches stay open, and say nothing
    try:
        wait_for(lambda: not monitor.metric(READABLE), "the monitor to notice")
        before = monitor.metric(DOLLARS, namespace=holder)
        time.sleep(2 * INTERVAL)
        assert (monitor.metric(DOLLARS, namespace=holder), monitor.metric("accelgate_nodes")) == (before, 0)
        assert [monitor.http.get(path).status_code for path in ("/report", "/healthz")] == [503, 200]
    finally:
        restored = time.monotonic()
        plane.api_server.popen.send_signal(signal.SIGCONT)
    after, _, now = next_turn(monitor, holder)
    assert (after - before) / 55.04 * 3600 <= now - restored + INTERVAL


def test_the_owner_of_an_unused_device_is_told_and_nothing_is_stopped(
    plane, release, new_namespace, prometheus, tmp_path
):
    namespace, now = new_namespace(), time.time()
    add_nodes(plane, [node("g5", "g5.xlarge", devices={GPU: "1"})])
    apply(plane, namespace, [workload("StatefulSet", pod({GPU: "1"}, nodeName="g5"), "notebook")])
    settled_pods(plane, namespace, 1)
    path = f"/api/v1/namespaces/{namespace}/pods/notebook-0"
    status = {
        "phase": "Running",
        "startTime": written(now - 86400),
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    before = plane.call("PATCH", f"{path}/status", {"status": status})["metadata"]["uid"]

    def events():
        return plane.call("GET", f"/api/v1/namespaces/{namespace}/events", fieldSelector="reason=DeviceUnused")["items"]

    with (
        backfilled_prometheus(prometheus, tmp_path, gpu_series(namespace, "notebook-0"), now) as url,
        running_monitor(release, f"--interval={INTERVAL}s", f"--prometheus={url}") as measuring,
    ):
        wait_for(events, "the Event")
        wait_for(lambda: measuring.metric(BILL, namespace=namespace, cause="unused"), "the next turn")
        assert measuring.http.get("/report").json()["totals"]["hourlyCostByOwner"] == {namespace: {"unused": 1.006}}
    [event] = events()
    assert (event["involvedObject"]["kind"], event["involvedObject"]["name"]) == ("StatefulSet", "notebook")
    assert event["message"].endswith(f"\nkubectl scale --replicas=0 -n {namespace} statefulset/notebook")
    after = plane.call("GET", path)["metadata"]
    assert (after["uid"], "deletionTimestamp" in after) == (before, False)


def scrape_config(server, service, **more):
    """With the labels that the operator gives it. test_logins.py scrapes the monitor's TLS port."""
    target = {"targets": [f"{server.host}:{server.port}"], "labels": {"namespace": NAMESPACE, "service": service}}
    return {"job_name": service, "static_configs": [target], **more}


def test_every_query_of_the_dashboard_returns_data(
    plane, release, monitor, holder, new_namespace, prometheus, tmp_path
):
    guarded, address = new_namespace("enforce"), f"127.0.0.1:{free_port()}"
    release.wait_until_called(guarded)
    create(plane, guarded, NEURON_POD).raise_for_status()
    scrapes = [
        scrape_config(release.replicas[0], "accelgate", scheme="https", tls_config={"insecure_skip_verify": True}),
        scrape_config(monitor, "accelgate-monitor", honor_labels=True),
    ]
    (tmp_path / "config").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": scrapes}))
    flags = [
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]

    def results(query):
        with contextlib.suppress(httpx.TransportError):
            filled = query.replace("$__rate_interval", "1m").replace("$__range", "7d")
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": filled}, trust_env=False)
            assert answer.status_code in (200, 503), answer.text
            return answer.is_success and answer.json()["data"]["result"]

    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = {panel["title"]: target["expr"] for panel in panels for target in panel["targets"]}

    def held_dollars_rise():
        by_cause = results(queries["Dollars an hour, by cause"]) or ()
        return any(row["metric"] == {"cause": "held"} and float(row["value"][1]) > 0 for row in by_cause)

    with Process([prometheus / "prometheus", *flags], tmp_path / "log") as process:
        wait_for(held_dollars_rise, "two scrapes with a turn between them")
        data = {
            title: wait_for(lambda query=query: process.check_alive() and results(query), title)
            for title, query in queries.items()
        }
    assert len(data) == len(panels)
    assert {holder, "(own settings)"} <= {
        it["metric"]["namespace"] for it in data["Held dollars an hour, by namespace"]
    }
    [held] = [it for it in data["Dollars an hour, by cause"] if it["metric"] == {"cause": "held"}]
    assert float(held["value"][1]) > 0
    assert {holder, "(nobody)"} <= {it["metric"]["namespace"] for it in data["Dollars an hour, by namespace"]}
    assert data["Nodes held now"][0]["value"][1] == "2"
