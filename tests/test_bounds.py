"""No pod and no crowd of connections can hold up a replica. The benchmarks measure the times."""

import contextlib
import socket

import pytest

from devcluster.process import wait_for
from tests.builders import (
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    PRESENT,
    discovered,
    families,
    judge,
    need,
    node,
    nodepool,
    pod,
    policy,
    pool,
    required,
    review,
)
from webhook import limits
from webhook.capacity import fit
from webhook.capacity.instances import instance_table, names_of, types_meeting
from webhook.kube.selectors import Requirement
from webhook.server.connections import Connections

MEMORY = "karpenter.k8s.aws/instance-memory"
NODEPOOLS = discovered(
    *(nodepool(f"cpu-{number}", families("m5")) for number in range(50)),
    *(nodepool(f"gpu-{number}", families("g5"), taints=[f"{GPU}:NoSchedule"]) for number in range(50)),
)
GROUPS = discovered(node("cpu", "m5.large"), node("gpu", "g5.xlarge"))


def picky(terms):
    return required(*([need(MEMORY, "Gt", str(90_000_000 + number))] for number in range(terms)))


@pytest.mark.parametrize("terms", [100, 2_200])
def test_one_budget_covers_all_the_places_of_a_review(monkeypatch, terms):
    looks, look = [], fit._on_template
    monkeypatch.setattr(fit, "_on_template", lambda *arguments: looks.append(1) or look(*arguments))
    result = judge(pod({GPU: 1}, affinity=picky(terms)), NODEPOOLS)
    assert (result.verdict, result.tolerated) == ("accelerated", [GPU])
    assert len(looks) < 1_000  # of 50 places times the terms, in each of two reviews


def test_a_stray_that_uses_up_the_budget_is_in_doubt():
    sizes = {f"example.com/thing-{number}": 0 for number in range(limits.REVIEW_STEPS // 10)}
    result = judge(pod(sizes, tolerations=EVERYTHING), NODEPOOLS)
    assert (result.verdict, result.codes[0], result.terms) == ("fenced", "soft", None)


@pytest.mark.parametrize("mode", ["enforce", "redirect"])
def test_a_selection_that_is_too_long_is_left_as_it_is_and_never_denied(mode):
    selector = {PRESENT: "true"} | {f"key-{number}": "value" for number in range(300)}
    raw = pod(nodeSelector=selector, tolerations=[GPU_TOLERATION], annotations={"accelgate.io/taken-out": "{}"})
    for rules in (GROUPS, policy(pool(labels={PRESENT: "true"}), guard={"drifting": "reject"})):
        result = judge(raw, rules, mode=mode)
        assert (result.verdict, result.codes) == ("fenced", ["soft", "too-many-terms"])
        assert (result.pod["spec"]["nodeSelector"], result.terms) == (selector, None)


@pytest.mark.parametrize("operator", ["Gt", "Lt"])
@pytest.mark.parametrize("bound", ["-1", "0", "8", "9", "100000", "many"])
def test_a_bound_selects_the_types_that_meet_it(operator, bound):
    wanted = Requirement("karpenter.k8s.aws/instance-cpu", operator, (bound,))
    expected = [name for name, row in instance_table().items() if wanted.accepts(str(row.cpus))]
    assert names_of(types_meeting(wanted)) == expected


def is_closed(client):
    client.setblocking(False)
    try:
        return client.recv(1) == b""
    except BlockingIOError:
        return False


def test_the_oldest_unused_connection_makes_room_first():
    connections, pairs = Connections(most=4), [socket.socketpair() for _ in range(7)]
    for number, (ours, _) in enumerate(pairs):
        connections.add(ours, "10.0.0.1")
        if number == 0:
            connections.note_request(ours)
    assert [is_closed(theirs) for _, theirs in pairs] == [False, True, True, True, False, False, False]


def test_a_flood_from_one_address_closes_and_delays_only_its_own_connections():
    connections = Connections(most=4)
    (api_server, its_end), *flood = [socket.socketpair() for _ in range(7)]
    connections.add(flood[0][0], "10.0.0.2")
    connections.add(api_server, "10.0.0.1")
    for ours, _ in flood[1:]:
        connections.add(ours, "10.0.0.2")
    assert not is_closed(its_end)
    assert [is_closed(theirs) for _, theirs in flood] == [True, True, True, False, False, False]
    opened = list(iter(connections.next_to_open, None))
    assert opened == [flood[5][0], api_server, flood[4][0], flood[3][0]]


def test_a_crowd_of_idle_connections_turns_no_caller_away(server):
    assert server.http.get("/healthz").is_success
    with contextlib.ExitStack() as stack:
        address = server.host, server.port
        crowd = [stack.enter_context(socket.create_connection(address)) for _ in range(limits.CONNECTIONS + 50)]
        wait_for(lambda: is_closed(crowd[0]), "the oldest connection to be closed")
        assert not is_closed(crowd[-1])
        assert server.http.post("/mutate/enforce", json=review(pod())).is_success
