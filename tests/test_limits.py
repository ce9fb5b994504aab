"""Past a limit the answer is a clear refusal, and the next review is answered. `make bench` times the same inputs."""

import json
import re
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


def statuses(server, data):
    with socket.create_connection((server.host, server.port), timeout=30) as connection:
        connection.sendall(data)
        return [int(each) for each in re.findall(rb"HTTP/1.1 (\d+)", connection.makefile("rb").read())]


@pytest.mark.parametrize(
    "partial", [b"GET /healthz HT", b"POST /mutate/enforce HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"]
)
@pytest.mark.parametrize("path", [b"/mutate/enforce", b"/mutate"])
def test_a_request_that_stalls_behind_a_whole_one_is_refused_in_its_turn(server, path, partial):
    body = json.dumps(review(pod())).encode() + b" " * 2 * limits.HEADER_BYTES
    whole = b"POST %s HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (path, len(body), body)
    assert statuses(server, whole + partial) == [200, 408]


def test_a_body_in_many_small_chunks_with_a_trailer_is_read(server):
    body = json.dumps(review(pod())).encode() + b" " * limits.HEADER_BYTES
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    head = b"POST /mutate/enforce HTTP/1.1\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"
    assert statuses(server, head + chunks + b"0\r\nchecksum: 1\r\n\r\n") == [200]


def test_the_largest_pod_that_kubernetes_accepts_is_admitted(server):
    commas = container({GPU: 1}, env=[{"name": "A", "value": "," * 3 * limits.MIB}])
    assert patch_of(server.http.post("/mutate/enforce", json=review(pod(containers=[commas]))).json()["response"])
