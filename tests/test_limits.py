"""Past a limit the answer is a clear refusal, and the next review is answered. `make bench` times the same inputs."""

import socket

import pytest

from benchmarks.oversized import CASES, SLOW_CASES, send_raw
from tests.builders import GPU, container, patch_of, pod, review
from webhook import limits


def assert_still_admits(server):
    assert patch_of(server.http.post("/mutate/enforce", json=review(pod({GPU: 1}))).json()["response"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_extreme_body_gets_a_clear_answer(server, case):
    response = server.http.post(case.path, content=case.body())
    assert response.status_code == case.status
    assert case.words in response.text
    assert_still_admits(server)


@pytest.mark.parametrize(("name", "data", "status"), SLOW_CASES, ids=[name for name, _, _ in SLOW_CASES])
def test_a_request_that_never_ends_is_refused(server, name, data, status):
    assert send_raw(server, data) == status
    assert_still_admits(server)


def test_an_idle_connection_is_not_taken_for_a_stalled_one(server):
    with socket.create_connection((server.host, server.port)) as connection:
        for _ in range(2):
            connection.sendall(b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n")
            answer = b""
            while not answer.endswith(b"ok\n"):
                answer += connection.recv(1000) or pytest.fail("closed")
            assert send_raw(server, b"GET /healthz HT") == 408  # which takes as long as a stall may


def test_the_largest_pod_that_kubernetes_accepts_is_admitted(server):
    commas = container({GPU: 1}, env=[{"name": "A", "value": "," * 3 * limits.MIB}])
    assert patch_of(server.http.post("/mutate/enforce", json=review(pod(containers=[commas]))).json()["response"])
