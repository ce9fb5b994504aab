"""What holds for every pod. `judge` itself checks that the patch applies and that a second decision adds none."""

import copy
import math
from functools import cache

from hypothesis import given

from tests.builders import EFA, GPU, discovered, judge, policy, snapshot
from tests.strategies import CPU_NODES, POOL_NODES, POOLS, pods, pool_sets, sized_cpu_nodes, sized_pods, steerings
from webhook.kube import dig
from webhook.kube.pods import effective_amounts, extended_asks
from webhook.kube.quantity import parse_quantity
from webhook.kube.selectors import HOSTNAME, Selection, required_terms
from webhook.kube.snapshot import Node
from webhook.kube.taints import Tolerations

KNOWN = snapshot(*POOL_NODES.values(), *CPU_NODES)


@cache
def _policy(names, steering):
    return policy(*(each for each in POOLS if each["name"] in names), steering=steering)


def policy_of(pools, steering="open"):
    return _policy(frozenset(each["name"] for each in pools), steering)


def cpus_of(raw):
    containers = raw["spec"]["containers"] + (raw["spec"].get("initContainers") or [])  # those are all sidecars
    requests = [dig(container, "resources", "requests", "cpu") or "0" for container in containers]
    return sum(parse_quantity(request) for request in requests)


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
        and cpus_of(raw) <= each.allocatable.get("cpu", math.inf)
    }


def asks_by_annotation(raw):
    return any(key.startswith("accelgate.io/") for key in raw["metadata"].get("annotations", {}))


def assert_keeps_its_nodes(raw, result, pools, cpu_nodes):
    """An accelerator pod keeps its pools' nodes, and any other pod its CPU nodes."""
    if result.verdict == "accelerated" and not asks_by_annotation(raw):
        proper = [POOL_NODES[each["name"]] for each in pools] or list(POOL_NODES.values())
        if "gpu-fraction" in str(raw):  # KAI's scheduler wants a GPU, though no resource says so
            proper = [each for each in proper if GPU in each["status"]["allocatable"]]
        assert places(raw, proper) <= places(result.pod, proper)
    elif result.verdict == "rejected" and result.codes[0] in ("aimed-selector", "aimed-node"):
        assert not places(raw, cpu_nodes)
    elif result.verdict != "accelerated" and not asks_by_annotation(raw):
        assert places(raw, cpu_nodes) == places(result.pod, cpu_nodes)


@given(pods(), pool_sets, steerings)
def test_no_pod_loses_its_nodes_when_the_policy_has_seen_none(raw, pools, steering):
    assert_keeps_its_nodes(raw, judge(raw, policy_of(pools, steering), KNOWN), pools, CPU_NODES)


def another_like(node):
    """Return the next node that an autoscaler would add to this one's group."""
    twin = copy.deepcopy(node)
    twin["metadata"]["name"] = twin["metadata"]["labels"][HOSTNAME] = f"{node['metadata']['name']}-2"
    return twin


def test_no_pod_is_stranded():
    """The policy has seen the nodes, so a pod is fenced only if `fit` finds a CPU place for it."""
    fenced, too_large = [], []

    @given(sized_pods(), pool_sets, steerings, sized_cpu_nodes())
    def check(raw, pools, steering, cpu_nodes):
        pool_nodes = [POOL_NODES[pool["name"]] for pool in pools] or list(POOL_NODES.values())
        nodes = [*pool_nodes, *cpu_nodes]
        result = judge(raw, discovered(*nodes, rules=policy_of(pools, steering)), snapshot(*nodes))
        assert_keeps_its_nodes(raw, result, pools, cpu_nodes)
        if result.verdict not in ("fenced", "untouched") or not places(raw, nodes) or asks_by_annotation(raw):
            return
        assert places(result.pod, [*nodes, *map(another_like, cpu_nodes)])
        if result.terms != required_terms(raw["spec"]):
            fenced.append(raw)
        if all(cpus_of(raw) > int(node["status"]["allocatable"]["cpu"]) for node in cpu_nodes):
            too_large.append(raw)

    check()
    # Without pods of both kinds, a fence that never looked for a CPU place could pass.
    assert len(fenced) >= 5
    assert len(too_large) >= 5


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
