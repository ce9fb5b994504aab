"""Bugs and passing failures that must not leave a replica ready and blind. tests/cluster/test_readiness.py has more."""

import threading
from types import SimpleNamespace

import pytest

from devcluster.process import wait_for
from tests.builders import node
from tests.test_scan_input import page, serving  # noqa: F401
from webhook.cluster.client import Cluster
from webhook.kube.snapshot import Snapshot
from webhook.server import run
from webhook.server.state import State


def test_a_bug_in_building_the_policy_keeps_a_replica_unready_and_is_reported():
    state, stop, source = State(), threading.Event(), SimpleNamespace(refresh=lambda: 1 / 0)
    try:
        built = run._follow_policy(state, source, lambda: True, stop)
        wait_for(lambda: "discovery" in state.problems, "the problem")
        assert [is_ready() for is_ready in state.readiness.values()] == [False]
        source.refresh = lambda: None
        assert (built.wait(60), state.problems) == (True, {})
    finally:
        stop.set()


def test_a_listener_that_failed_hears_of_the_object_again():
    known, heard = Snapshot(), []
    known.listeners.append(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        known.put("Node", node("a", "g5.xlarge"))
    known.listeners[-1] = lambda _kind, _old, new: heard.append(new.name)
    known.put("Node", node("a", "g5.xlarge"))
    assert heard == ["a"]


def test_a_failed_page_is_asked_for_again(serving):  # noqa: F811
    answers, tokens = iter([page("ab", "second"), (503, {}), page("c")]), []

    def answer(_path, query):
        tokens.append(query.get("continue", [""])[0])
        return next(answers)

    assert [len(listed["items"]) for listed in Cluster(serving(answer)).pages("/api/v1/nodes")] == [2, 1]
    assert tokens == ["", "second", "second"]
