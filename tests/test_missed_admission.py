"""The scan finds the pods that got in during an outage without what their annotations ask for."""

import pytest

from tests.builders import EFA, GPU
from tests.scanned import CPU, found, gpu_node, namespace_in, running


def missed(raw, mode="enforce"):
    return found("missed-admission", CPU, gpu_node(), namespace_in(mode), raw)


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (running(annotations={"accelgate.io/gpu": "1"}, nodeName="cpu"), f"none of the {GPU}"),
        (running({GPU: 1}, annotations={"accelgate.io/efa": "auto"}), f"none of the {EFA}"),
        (running({GPU: 1}, annotations={"accelgate.io/efa": "1"}), f"none of the {EFA}"),
        (running({GPU: 1}, annotations={"accelgate.io/model": "l40s"}), "runs on the model a10g"),
    ],
)
def test_a_pod_that_lacks_what_it_asked_for(raw, words):
    [finding] = missed(raw)
    assert (words in finding["message"], "accelgate verify -n team" in finding["fix"]) == (True, True)


@pytest.mark.parametrize(
    "raw",
    [
        running({GPU: 1}, annotations={"accelgate.io/gpu": "1"}),
        running({GPU: 1}, annotations={"accelgate.io/model": "l40s,a10g"}),
        running({GPU: 1}, annotations={"accelgate.io/model": "l40s", "accelgate.io/applied": "seen=true"}),
        running(annotations={"accelgate.io/gpu": "0"}, nodeName="cpu"),
        running(annotations={"accelgate.io/gpu": "1"}, nodeName="cpu", phase="Succeeded"),
    ],
)
def test_a_pod_that_has_what_it_asked_for_or_was_seen(raw):
    assert missed(raw) == []


def test_in_a_namespace_that_is_not_patched_the_fix_is_to_opt_in():
    [finding] = missed(running(annotations={"accelgate.io/gpu": "1"}, nodeName="cpu"), "audit")
    assert "accelgate.io/mode=warn" in finding["fix"]
