"""A turn of the monitor judges again only what changed, and says what a new monitor would."""

import itertools
from unittest.mock import patch

import pytest

from tests.builders import DEFAULT, EVERYTHING, GPU, container, families, need, node, nodepool, policy, required
from tests.scanned import CPU, KARPENTER, NOW, gpu_node, gpu_nodepool, namespace_in, running, state_of
from webhook.decision.engine import decide
from webhook.kube.selectors import ZONE
from webhook.monitor.blockers import eviction_blockers
from webhook.scan.report import build_report
from webhook.scan.report_json import report_json
from webhook.state import pod_cache
from webhook.state.pod_cache import CycleMemory

ENDS_TODAY = {"accelgate.io/allow": "debugging", "accelgate.io/allow-until": "2026-01-02"}
PODS = {
    "plain": running(tolerations=EVERYTHING),
    "exempt today": running(tolerations=EVERYTHING, annotations=ENDS_TODAY),
    "pinned": running(tolerations=EVERYTHING, affinity=required([need("kubernetes.io/hostname", "In", "other")])),
    "large": running(tolerations=EVERYTHING, containers=[container(requests={"cpu": "500"})]),
    "claiming": running(resourceClaims=[{"name": "c", "resourceClaimName": "c"}]),
    "custom resource": running({"example.com/card": 1}),
    "accelerated": running({GPU: 1}, tolerations=EVERYTHING),
    "pending": running({GPU: 16}, nodeName="", phase="Pending"),
}


def claim(is_admin):
    request = {"name": "r", "exactly": {"deviceClassName": "gpu.nvidia.com", "adminAccess": is_admin}}
    spec = {"devices": {"requests": [request]}}
    return {"kind": "ResourceClaim", "metadata": {"name": "c", "namespace": "team"}, "spec": spec}


CPU_POOL = nodepool("cpu", families("m5"), limits={"cpu": 1000})
START = {
    "namespace": namespace_in("enforce"),
    "cpu pool": CPU_POOL,
    "other": gpu_node(KARPENTER | {"kubernetes.io/hostname": "other"}, name="other"),
    "claim": claim(is_admin=False),
    "class": {"kind": "DeviceClass", "metadata": {"name": "gpu.nvidia.com"}},
    "rules": DEFAULT,
    "now": NOW,
}
CHANGES = {
    "namespace": namespace_in("redirect"),
    "cpu pool": nodepool("cpu", families("m5"), taints=["only=some:NoSchedule"]),
    "other": node("other", "m5.large", {"kubernetes.io/hostname": "other", "karpenter.sh/nodepool": "cpu"}),
    "claim": claim(is_admin=True),
    "class": START["class"] | {"spec": {"extendedResourceName": "example.com/card"}},
    "rules": policy(exemptions=[{"namespaces": ["team"]}]),
    "now": NOW + 2 * 86400,
}
FULL = CPU_POOL | {"status": {"resources": {"cpu": 1000}}}


def turn(pods, memory=None, *, rules, now, **objects):
    facts = state_of(gpu_nodepool(), gpu_node(KARPENTER), *objects.values(), *pods, rules=rules, now=now, memory=memory)
    return report_json(build_report(facts, "test")), eviction_blockers(facts, {})


@pytest.mark.parametrize("name", PODS)
def test_it_says_what_a_new_monitor_would(name):
    memory = CycleMemory()
    for change in [*({key: value} for key, value in CHANGES.items()), {"cpu pool": FULL}]:
        for state in (START, START | change):
            assert turn([PODS[name]], memory, **state) == turn([PODS[name]], **state), change


def volume_in(zone):
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [need(ZONE, "In", zone)]}]}}
    return {"kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": {"nodeAffinity": affinity}}


def launched(name, **labels):
    return node(name, "m5.large", {"karpenter.sh/nodepool": "cpu", ZONE: "us-east-1a"} | labels, devices={"cpu": 2})


BOUND = {
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "data", "namespace": "team"},
    "spec": {"volumeName": "disk"},
}
MOUNTS = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
SPREADS = {"topologySpreadConstraints": [{"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]}


@pytest.mark.parametrize(
    ("spec", "before", "after"),
    [
        (MOUNTS, volume_in("us-east-1a"), volume_in("us-east-1b")),
        (SPREADS, *(gpu_node(KARPENTER | {ZONE: zone}, name="far") for zone in ("us-east-1a", "us-east-1b"))),
        ({"nodeSelector": {"agent": "up"}}, launched("b", agent="up"), launched("b")),
    ],
    ids=["a volume", "a zone of accelerator nodes", "a label that only a running node shows"],
)
def test_a_fence_that_rests_on_volumes_or_running_nodes_is_judged_again(spec, before, after):
    def said(changing, memory=None):
        objects = {"namespace": namespace_in("enforce"), "pool": CPU_POOL, "a": launched("a"), "claim": BOUND}
        return turn([pod], memory, **objects, changing=changing, rules=DEFAULT, now=NOW)[0]["findings"]

    pod, memory = running(tolerations=EVERYTHING, **spec), CycleMemory()
    assert said(before, memory) != said(after)
    assert said(after, memory) == said(after)
    assert said(before, memory) == said(before)


def test_only_new_pods_are_judged_and_those_that_are_gone_are_forgotten():
    pods, memory = [running(tolerations=EVERYTHING, annotations={"n": str(it)}) for it in range(11)], CycleMemory()
    turn(pods[:10], memory, **START)
    with patch("webhook.decision.existing.decide", wraps=decide) as judged:
        turn(pods[1:], memory, **START | {"now": NOW + 60})
    assert (judged.call_count, len(memory.pods)) == (1, 10)


def test_past_its_bound_it_keeps_no_more_and_says_the_same(monkeypatch):
    pods, memory = [*itertools.islice(PODS.values(), 4)], CycleMemory()
    whole = turn(pods, cpu=CPU, **START)
    monkeypatch.setattr(pod_cache, "_MOST_KEPT_BYTES", 1)
    assert (turn(pods, memory, cpu=CPU, **START), len(memory.pods)) == (whole, 1)
