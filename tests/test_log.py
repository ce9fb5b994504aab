"""The log never waits for its reader."""

import json
import signal
import subprocess
import sys

import pytest

from devcluster import ROOT
from devcluster.process import clean_environment, wait_for
from devcluster.server import Server
from tests.builders import GPU, pod, review

pytestmark = pytest.mark.programs

DROPPED = "accelgate_log_lines_dropped_total"


class PipedServer(Server):
    def start(self):
        self.log.touch()
        self.popen = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=clean_environment()
        )

    def admit(self, count):
        body = json.dumps(review(pod({GPU: 1})))
        assert {self.http.post("/mutate/enforce", content=body).status_code for _ in range(count)} == {200}


@pytest.fixture
def piped(tmp_path):
    small_backlog = "from webhook import cli, limits; limits.LOG_LINES = 100; cli.main()"
    with PipedServer(["serve"], tmp_path / "log", program=[sys.executable, "-c", small_backlog]) as server:
        server.wait_until_ready()
        with server.popen.stdout:
            yield server


def events_in(output):
    assert output.endswith(b"\n")
    return [json.loads(line)["event"] for line in output.splitlines()]


def test_with_no_reader_it_serves_and_stops(piped):
    piped.admit(700)
    assert piped.metric(DROPPED) > 0
    assert 0 < piped.metric("accelgate_log_backlog_bytes") <= 2 * 100 * 400  # the queue, and the batch being written
    assert piped.http.get("/healthz").is_success
    piped.popen.send_signal(signal.SIGTERM)
    assert piped.popen.wait(30) == 0
    whole_lines = piped.popen.stdout.read().rpartition(b"\n")[0] + b"\n"
    assert set(events_in(whole_lines)) == {"serving", "admission"}


def test_a_reader_that_comes_late_gets_every_line_that_was_not_counted_as_dropped(piped):
    piped.admit(700)
    dropped = piped.metric(DROPPED)
    piped.popen.send_signal(signal.SIGTERM)
    assert events_in(piped.popen.stdout.read()).count("admission") == 700 - dropped


def test_a_normal_exit_loses_nothing(piped):
    piped.admit(50)
    piped.popen.send_signal(signal.SIGTERM)
    assert piped.popen.wait(30) == 0
    assert events_in(piped.popen.stdout.read()) == ["serving", *["admission"] * 50, "stopped"]


def test_lines_for_a_reader_that_has_left_are_counted(piped):
    piped.popen.stdout.readline()
    piped.popen.stdout.close()
    piped.admit(5)
    assert wait_for(lambda: piped.metric(DROPPED) == 5, "the count")


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=True).stdout


def test_threads_keep_their_lines_whole_and_in_order():
    output = run_python("""
from threading import Thread
from webhook.log import log, log_in_background
log_in_background(print)
def chatter(name):
    for number in range(300):
        log("info", name, number=number, text="x" * (70_000 if number == 7 else number * 10))
for name in "abcd":
    Thread(target=chatter, args=[name]).start()
""")
    lines = [json.loads(line) for line in output.splitlines()]
    for name in "abcd":
        assert [line["number"] for line in lines if line["event"] == name] == list(range(300))


def test_a_command_that_is_no_server_writes_at_once():
    output = run_python("import os; from webhook.log import log; log('info', 'last words'); os._exit(0)")
    assert events_in(output) == ["last words"]
