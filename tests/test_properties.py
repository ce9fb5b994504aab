"""What holds for every pod. `judge` itself checks that the patch applies and that a second decision adds none."""

import copy
from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from tests.builders import EFA, GPU, judge, policy, snapshot
from tests.strategies import CPU_NODES, POOL_NODES, POOLS, pods, pool_sets
from webhook.kube.pods import effective_amounts, extended_asks
from webhook.kube.selectors import HOSTNAME, Selection, required_terms
from webhook.kube.snapshot import Node
from webhook.kube.taints import Tolerations

KNOWN = snapshot(*POOL_NODES.values(), *CPU_NODES)


@cache
def _policy(names, steering):
    return policy(*(each for each in POOLS if each["name"] in names), steering=steering)


def policy_of(pools, steering="open"):
    return _policy(frozenset(each["name"] for each in pools), steering)


def places(raw, nodes):
    """The nodes that the scheduler would accept. tests/cluster checks this model against the real one."""
    spec = raw["spec"]
    amounts = effective_amounts(extended_asks(spec))
    return {
        each.name
        for each in map(Node.of, nodes)
        if spec.get("nodeName") in (None, each.name)
        and Selection.of(spec, required_terms(spec)).admits(each.name, each.labels)
        and not Tolerations(spec.get("tolerations") or ()).stopped_by(each.taints)
        and all(each.devices.get(name, 0) >= amount for name, amount in amounts.items())
    }


def asks_by_annotation(raw):
    return any(key.startswith("accelgate.io/") for key in raw["metadata"].get("annotations", {}))


@given(pods(), pool_sets, st.sampled_from(["open", "declared"]))
def test_no_pod_is_stranded(raw, pools, steering):
    result = judge(raw, policy_of(pools, steering), KNOWN)
    if result.verdict == "accelerated" and not asks_by_annotation(raw):
        proper = [POOL_NODES[each["name"]] for each in pools] or list(POOL_NODES.values())
        if "gpu-fraction" in str(raw):  # KAI's scheduler wants a GPU, though no resource says so
            proper = [each for each in proper if GPU in each["status"]["allocatable"]]
        assert places(raw, proper) <= places(result.pod, proper)
    elif result.verdict == "rejected" and result.codes[0] in ("aimed-selector", "aimed-node"):
        assert not places(raw, CPU_NODES)
    elif result.verdict != "accelerated" and not asks_by_annotation(raw):
        assert places(raw, CPU_NODES) == places(result.pod, CPU_NODES)


@given(pods(), pool_sets)
def test_no_admitted_stray_can_reach_a_declared_pool(raw, pools):
    result = judge(raw, policy_of(pools), KNOWN)
    if result.verdict in ("fenced", "untouched"):
        assert not places(result.pod, [POOL_NODES[each["name"]] for each in pools])
    if result.verdict == "untouched" and EFA not in str(result.pod):
        assert not result.decision.patch


@given(pods(), pool_sets)
def test_only_a_pin_needs_the_snapshot(raw, pools):
    if not raw["spec"].get("nodeName") and HOSTNAME not in str(raw) and "matchFields" not in str(raw):
        assert judge(raw, policy_of(pools)) == judge(raw, policy_of(pools), KNOWN)


def _invent(value):
    """Adds a field to every object that has a fixed set of them. Returns how many."""
    if isinstance(value, list):
        return sum(map(_invent, value))
    if not isinstance(value, dict):
        return 0
    inner = sum(
        _invent(item) for key, item in value.items() if key not in ("requests", "limits", "nodeSelector", "annotations")
    )
    value["invented"] = "kept"
    return inner + 1


@given(pods(), pool_sets)
def test_unknown_fields_survive(raw, pools):
    raw = copy.deepcopy(raw)
    _invent(raw)
    result = judge(raw, policy_of(pools), KNOWN)
    assert str(result.pod).count("'invented': 'kept'") >= str(raw).count("'invented': 'kept'")
    assert all(operation["op"] == "add" for operation in result.decision.patch)
