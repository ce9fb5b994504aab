"""Dry runs are done by another process, and are bounded. `make bench` times the reviews beside them."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.dry_runs import long_report, nested_aliases, workflow
from devcluster.process import wait_for
from devcluster.server import Server
from tests.builders import DEFAULT, GPU, node, pod, policy, pool, review, snapshot
from webhook import limits
from webhook.errors import ReportedBug
from webhook.server.app import log_bug
from webhook.server.dry_run import DryRuns
from webhook.server.dry_run_process import Job
from webhook.server.state import Metrics

pytestmark = [pytest.mark.programs, pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")]

ENDLESS = workflow(nested_aliases(5), steps=1_900)


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**changed):
            program = [
                sys.executable,
                "-c",
                f"from webhook import cli, limits; vars(limits).update({changed}); cli.main()",
            ]
            server = stack.enter_context(Server(["serve"], tmp_path / "log", program=program))
            server.wait_until_ready()
            return server

        yield start


def workers(server):
    pid = server.popen.pid
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def has_ended(pid):
    return state_of(pid) in (None, "Z")


def verdict(server):
    return server.http.post("/mutate", json=pod({GPU: 1})).json()["results"][0]["verdict"]


def started_worker(server):
    assert verdict(server) == "accelerated"
    [pid] = workers(server)
    return pid


def send(server, body, length=None):
    connection = socket.create_connection((server.host, server.port), timeout=60)
    connection.sendall(
        f"POST /mutate HTTP/1.1\r\nhost: a\r\ncontent-length: {length or len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def status_of(connection):
    return int(connection.recv(12).split()[1])


def test_one_process_of_low_priority_is_started_on_demand_and_ends_when_idle(serve):
    server = serve(DRY_RUN_IDLE_SECONDS=3)
    assert workers(server) == []
    first = started_worker(server)
    assert os.getpriority(os.PRIO_PROCESS, first) == min(os.getpriority(os.PRIO_PROCESS, server.popen.pid) + 5, 19)
    assert server.http.post("/mutate", content="{").status_code == 400
    assert started_worker(server) == first
    wait_for(lambda: not workers(server), "the idle worker to end")
    assert started_worker(server) != first


@pytest.mark.parametrize("body", [json.dumps(pod()), workflow(nested_aliases(2)), workflow("a: [1, 1]")], ids=len)
def test_reviews_go_on_while_even_a_small_dry_run_is_held_up(serve, body):
    server = serve()
    worker = started_worker(server)
    os.kill(worker, signal.SIGSTOP)
    with send(server, body) as waiting:
        try:
            for _ in range(20):
                assert "patch" in server.http.post("/mutate/enforce", json=review(pod({GPU: 1}))).json()["response"]
            assert server.metric("accelgate_dry_runs_total") == 1
        finally:
            os.kill(worker, signal.SIGCONT)
        assert status_of(waiting) == 200


def test_a_worker_that_takes_too_long_is_replaced(serve):
    server = serve(DRY_RUN_SECONDS=6)
    first = started_worker(server)
    response = server.http.post("/mutate", content=ENDLESS)
    assert (response.status_code, "more than 6 s" in response.text) == (413, True)
    wait_for(lambda: first not in workers(server), "the slow worker to end")
    assert started_worker(server) != first


def test_a_worker_that_dies_is_replaced(serve):
    server = serve()
    os.kill(started_worker(server), signal.SIGKILL)
    wait_for(lambda: not workers(server), "the idle worker to end")
    busy = started_worker(server)
    with send(server, ENDLESS) as waiting:
        wait_for(lambda: all(state_of(busy) == "R" for _ in range(500)), "the job to start")
        os.kill(busy, signal.SIGKILL)
        assert status_of(waiting) == 500
    assert "status -9" in server.events("internal-error")[0]["type"]
    assert started_worker(server) != busy


def test_a_dry_run_cannot_use_up_the_containers_memory(serve):
    server = serve(DRY_RUN_SECONDS=50)
    raw = json.loads(workflow(""))
    raw["spec"]["templates"] = [{"container": {"args": ["{{workflow.parameters.p}}" * 300] * 1_000}}]
    raw["spec"]["arguments"] = {"parameters": [{"name": "p", "value": "\U0001f600" * 256}]}
    response = server.http.post("/mutate", json=raw)
    assert (response.status_code, "more than 256 MiB" in response.text) == (413, True)
    assert verdict(server) == "accelerated"


@pytest.mark.parametrize(("how", "busy"), [(signal.SIGTERM, False), (signal.SIGKILL, False), (signal.SIGKILL, True)])
def test_the_worker_ends_with_the_server(serve, how, busy):
    server = serve()
    worker = started_worker(server)
    with send(server, ENDLESS) if busy else contextlib.nullcontext():
        wait_for(lambda: not busy or all(state_of(worker) == "R" for _ in range(500)), "the job to start")
        server.popen.send_signal(how)
        assert server.popen.wait(30) == (0 if how == signal.SIGTERM else -how)
        wait_for(lambda: has_ended(worker), "the worker to end", 20)
    assert server.events("library") == []


@pytest.mark.parametrize(("padding", "served"), [(0, 8), (600_000, 3)])
def test_the_queue_is_bounded(serve, padding, served):
    server, body = serve(DRY_RUN_QUEUE_BYTES=2 * limits.MIB), json.dumps(pod()) + " " * padding
    worker = started_worker(server)
    os.kill(worker, signal.SIGSTOP)
    with ThreadPoolExecutor(12) as threads:
        try:
            answers = [threads.submit(server.http.post, "/mutate", content=body) for _ in range(12)]
            wait_for(lambda: sum(each.done() for each in answers) >= 12 - served, "the refusals", 15)
        finally:
            os.kill(worker, signal.SIGCONT)
    assert sorted(each.result().status_code for each in answers) == [200] * served + [429] * (12 - served)


def test_uploads_of_dry_runs_leave_room_for_a_large_review(serve):
    server = serve(BUFFERED_BYTES=limits.MIB, DRY_RUN_QUEUE_BYTES=2 * limits.MIB, STALL_SECONDS=30)
    with contextlib.ExitStack() as uploads:

        def fills_the_queue():
            """If the probe gets in first, it is the upload that is refused."""
            uploads.enter_context(send(server, " " * 1_000_000, length=2_000_000))
            return server.http.post("/mutate", content=" " * 600_000).status_code == 429

        wait_for(fills_the_queue, "the upload")
        assert server.http.post("/mutate/enforce", content=json.dumps(review(pod())) + " " * 600_000).is_success


def test_unread_reports_do_not_pile_up(serve, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # as many images set it
    server = serve(DRY_RUN_SECONDS=50)
    with send(server, long_report()) as unread:
        assert status_of(unread) == 200
        assert "too many dry runs" in server.http.post("/mutate", content=long_report()).json()["detail"]
        assert verdict(server) == "accelerated"
    assert len(server.http.post("/mutate", content=long_report()).json()["results"]) == 20


def in_process(scenario):
    async def run():
        dry_runs = DryRuns()

        async def ask(raw, rules, known):
            answer = await dry_runs.run(Job(json.dumps(raw).encode(), {}), rules, known)
            return answer.verdicts[0]

        try:
            await scenario(ask)
        finally:
            dry_runs._worker.stop()
            await dry_runs._worker._process.wait()

    asyncio.run(run())


def test_the_worker_follows_the_policy_and_the_nodes():
    known, pinned = snapshot(*(node(f"n{number}", "g5.xlarge") for number in range(600))), pod(nodeName="n599")
    with_pool = policy(pool(labels={"a": "b"}))

    async def scenario(ask):
        assert await ask(pinned, DEFAULT, known) == "rejected"
        known.drop("Node", node("n599"))
        assert await ask(pinned, DEFAULT, known) != "rejected"
        assert await ask([node("n599", "g5.xlarge"), pinned], DEFAULT, known) == "rejected"
        assert await ask(pinned, DEFAULT, known) != "rejected"
        known.put("Node", node("n599", labels={"a": "b"}))
        assert await ask(pinned, DEFAULT, known) != "rejected"
        assert await ask(pinned, with_pool, known) == "rejected"

    in_process(scenario)


def test_a_cancelled_dry_run_does_not_answer_the_next():
    async def scenario(ask):
        assert await ask(pod(), DEFAULT, snapshot()) == "untouched"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ask(json.loads(ENDLESS), DEFAULT, snapshot()), 0.2)
        assert await ask(pod({GPU: 1}), DEFAULT, snapshot()) == "accelerated"

    in_process(scenario)


def test_a_bug_in_the_worker_is_logged_with_its_own_trace(capfd):
    broken = snapshot()
    broken._summaries["DeviceClass"]["a"] = "hunter2"

    async def scenario(ask):
        with pytest.raises(ReportedBug) as bug:
            await ask(pod({"example.com/device": 1}), DEFAULT, broken)
        log_bug(bug.value, Metrics())

    in_process(scenario)
    output = capfd.readouterr()
    assert (json.loads(output.out)["type"], output.err) == ("AttributeError", "")
    assert "snapshot.py" in output.out
    assert "hunter2" not in output.out
