"""Groups at zero nodes. tests/cluster/test_groups.py runs the replicas."""

import json

import pytest

from tests.builders import (
    DEFAULT,
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    families,
    judge,
    need,
    node,
    nodepool,
    pod,
    policy,
    pool,
    snapshot,
)
from tests.scanned import NOW, state_of
from webhook.capacity import remembered
from webhook.capacity.remembered import KEPT_SECONDS, Memory, read_record
from webhook.decision.existing import decide_update
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, ZONE
from webhook.kube.snapshot import Node
from webhook.policy.model import describe_policy, with_discovery

GROUP = "eks.amazonaws.com/nodegroup"
GPU_NODE = node("g", "g5.xlarge", {GROUP: "ml", "role": "gpu", HOSTNAME: "g"}, devices={GPU: "1"})
CPU_NODE = node("c", "m5.large", {GROUP: "web"}, devices={"cpu": "1930m", "memory": "7Gi"})
# What release 0.2.0 stores. Every later release must read it.
STORED = {
    "ml.g5.xlarge": '{"allocatable":{"nvidia.com/gpu":1.0},"labels":{"eks.amazonaws.com/nodegroup":"ml",'
    '"node.kubernetes.io/instance-type":"g5.xlarge","role":"gpu"},"lastSeen":"2026-01-02T00:00:00Z","taints":[],"version":1}'
}


class Replica:
    def __init__(self, data):
        self.data, self.memory = data, Memory()

    def sees(self, *nodes, at=NOW, nodepools=()):
        """Returns the keys that it writes."""
        self.memory.load(self.data)
        self.memory.note(map(Node.of, nodes), snapshot(*nodepools).all("NodePool"), at)
        self.memory.remembered(at)
        changes = self.memory.changes(at)
        for key, text in changes.items():
            self.data.update({key: text}) if text else self.data.pop(key)
        return sorted(changes)


def record_of(*nodes):
    Replica(data := {}).sees(*nodes)
    return data


def after(gone, *present, rules=DEFAULT, at=NOW):
    return with_discovery(rules, snapshot(*present), read_record(record_of(*gone)).current(at))


def test_the_stored_format():
    assert record_of(GPU_NODE) == STORED
    [seen] = read_record(STORED).current(NOW)
    assert (seen.node.instance_type, seen.last_seen) == ("g5.xlarge", NOW)


def test_a_gpu_group_at_zero_is_fenced_by_its_instance_type_for_30_days():
    rules = after([GPU_NODE], CPU_NODE, at=NOW + KEPT_SECONDS - 1)
    assert judge(pod(), rules).terms == [{"matchExpressions": [need(INSTANCE_TYPE, "NotIn", "g5.xlarge")]}]
    [described] = describe_policy(rules)["pools"]
    assert (described["source"], described["lastSeen"]) == ("remembered", "2026-01-02T00:00:00Z")
    assert judge(pod(), after([GPU_NODE], CPU_NODE, at=NOW + KEPT_SECONDS)).verdict == "untouched"


@pytest.mark.parametrize(
    "rules", [DEFAULT, policy(pool(labels={"a": "b"}, taints=["a:NoSchedule"]), guard={"drifting": "reject"})]
)
@pytest.mark.parametrize(
    "raw",
    [
        pod(),
        pod(nodeSelector={"role": "gpu"}),
        pod(nodeSelector={GROUP: "ml"}),
        pod(nodeSelector={"a": "other"}, tolerations=[GPU_TOLERATION]),
        pod({GPU: 8}, annotations={"accelgate.io/efa": "auto"}, nodeSelector={INSTANCE_TYPE: "p5.48xlarge"}),
    ],
)
def test_a_remembered_group_causes_no_denial(raw, rules):
    without, remembering = (judge(raw, after(gone, CPU_NODE, rules=rules)) for gone in ([], [GPU_NODE]))
    assert (remembering.verdict == "rejected") == (without.verdict == "rejected")
    assert after([GPU_NODE], CPU_NODE, rules=rules).inventory.drift == ()


def test_a_remembered_group_causes_no_denial_of_an_update():
    tainted = node("g", "g5.xlarge", {GROUP: "ml"}, ["team=ml:NoSchedule"])
    update = pod(), pod(tolerations=[{"key": "team", "operator": "Exists"}]), "team", "me"
    rules = after([], tainted, CPU_NODE), after([tainted], CPU_NODE)
    assert [decide_update(*update, each, snapshot()).verdict for each in rules] == ["rejected", "untouched"]


@pytest.mark.parametrize("raw", [pod(), pod(tolerations=EVERYTHING)])
def test_a_cpu_group_at_zero_keeps_a_soft_fence_on(raw):
    result = judge(raw, after([CPU_NODE], GPU_NODE))
    assert (result.verdict, result.codes[0]) == ("fenced", "soft")
    assert judge(pod({"cpu": 3}), after([CPU_NODE], GPU_NODE)).verdict == "untouched"


def test_a_label_that_differs_between_a_groups_nodes_may_have_any_value():
    nodes = [node(zone, "m5.large", {GROUP: "web", ZONE: zone}) for zone in "ab"]
    assert judge(pod(nodeSelector={ZONE: "c"}), after(nodes, GPU_NODE)).verdict == "fenced"


def test_nodes_that_a_nodepool_describes_and_fargates_are_not_recorded():
    nodes = [
        node("k", "g5.xlarge", {"karpenter.sh/nodepool": "gpu"}),
        node("f", None, {"eks.amazonaws.com/compute-type": "fargate"}),
    ]
    assert Replica({}).sees(*nodes, nodepools=[nodepool("gpu", families("g5"))]) == []


@pytest.mark.parametrize("present", [[], [nodepool("gpu", families("g5")), nodepool("cpu", families("c5"))]])
def test_the_nodes_of_a_deleted_nodepool_are_not_held_against_a_new_one(present):
    orphans = [
        node("g", "p5.48xlarge", {"karpenter.sh/nodepool": "gpu"}, ["team=old:NoSchedule"]),
        node("c", "m5.large", {"karpenter.sh/nodepool": "cpu"}),
    ]
    assert after(orphans, *present).inventory == after([], *present).inventory


def test_writes_are_rare():
    replica = Replica({})
    relabelled = node("g", "g5.xlarge", {GROUP: "ml", "tick": "1"})
    seen = [(GPU_NODE, 0), (GPU_NODE, 3599), (GPU_NODE, 3600), (relabelled, 3601), (relabelled, 3660)]
    assert [bool(replica.sees(each, at=NOW + seconds)) for each, seconds in seen] == [True, False, True, False, True]
    assert [replica.sees(at=NOW + seconds) for seconds in (3700.5, 3701)] == [["ml.g5.xlarge"], []]
    assert (replica.sees(at=NOW + 3700 + KEPT_SECONDS), replica.data) == (["ml.g5.xlarge"], {})


def test_removing_a_key_forgets_the_group():
    replica = Replica({})
    for nodes in ([GPU_NODE], [], []):
        replica.sees(*nodes)
    replica.data.clear()
    assert (replica.sees(), replica.memory.remembered(NOW)) == ([], [])


def test_a_replica_that_cannot_write_still_remembers():
    memory = Memory()
    for nodes in ([Node.of(GPU_NODE)], []):
        memory.note(nodes, {}, NOW)
    assert [seen.node.name for seen in memory.remembered(NOW + 3600)] == ["ml.g5.xlarge"]


def test_the_record_stays_within_a_configmap():
    labels = {f"example.com/label-{number}": "x" * 60 for number in range(100)}
    data = record_of(*(node("n", "m5.large", labels | {GROUP: f"g{number}"}) for number in range(200)))
    assert 700_000 < sum(len(key) + len(text) for key, text in data.items()) < 2**20


def test_a_full_record_forgets_the_groups_that_were_seen_longest_ago(monkeypatch):
    monkeypatch.setattr(remembered, "_MOST_BYTES", 600)  # three entries
    replica, nodes = Replica({}), [node(name, "m5.large", {GROUP: name}) for name in "dcbaz"]
    for position, each in enumerate(nodes[:4]):
        replica.sees(each, at=NOW + 100 * position)
    assert (sorted(key[0] for key in replica.data), replica.memory.is_full) == (["a", "b", "c"], True)

    replica.sees(*nodes, at=NOW + 1000)
    assert (replica.sees(*nodes, at=NOW + 1001), len(replica.data), replica.memory.is_full) == ([], 3, True)


@pytest.mark.parametrize(
    "change",
    [
        {"lastSeen": "yesterday"},
        {"labels": {INSTANCE_TYPE: "g5.xlarge, or so"}},
        {"labels": {INSTANCE_TYPE: "*"}},
        {"labels": None},
        {"taints": ["no effect"]},
        {"allocatable": {"cpu": "many"}},
        {"allocatable": {"memory": "1e999"}},
        {"allocatable": {"memory": 1.7e308}},
        {"allocatable": {"cpu": -1}},
        {"version": "one"},
    ],
)
def test_a_damaged_entry_costs_only_itself(change):
    entry = json.loads(STORED["ml.g5.xlarge"])
    others = {"bad": json.dumps(entry | change), "cut": '{"ver', "list": "[]", "later": json.dumps({"version": 2})}
    record = read_record(STORED | others)
    assert (list(record.entries), record.damaged) == (["ml.g5.xlarge"], ["bad", "cut", "list"])


def test_the_scan_reads_the_record_from_a_dump():
    metadata = {"name": "accelgate-groups", "namespace": "accelgate", "labels": {"accelgate.io/record": "groups"}}
    facts = state_of({"kind": "ConfigMap", "metadata": metadata, "data": STORED}, CPU_NODE)
    assert [each.name for each in facts.policy.pools] == ["ml"]


def test_a_groups_last_node_is_not_all_that_is_remembered():
    replica = Replica({})
    in_a, in_b = (node(zone, "m5.large", {GROUP: "web", ZONE: zone}) for zone in "ab")
    drained = node("a", "m5.large", {GROUP: "web", ZONE: "a"}, ["maintenance:NoSchedule"])
    for seconds, nodes in enumerate([[in_a, in_b], [in_a], [drained], []]):
        replica.sees(*nodes, at=NOW + 100 * seconds)
    [seen] = read_record(replica.data).current(NOW)
    assert (seen.node.labels[ZONE], seen.node.taints) == ("*", ())
    for seconds in (400, 4000):
        replica.sees(drained, at=NOW + seconds)
    assert "maintenance" in replica.data["web.m5.large"]


def test_an_entry_that_could_not_be_read_back_is_not_written():
    assert Replica({}).sees(node("n", "m5.large", {"a" * 64 + ".example.com/b": "c"})) == []


def test_a_label_that_varies_on_cpu_nodes_does_not_hide_a_gpu_groups_value():
    nodes = [node(role, "m5.large", {GROUP: "web", "role": role}) for role in ("a", "b")]
    assert judge(pod(nodeSelector={"role": "gpu"}), after(nodes, GPU_NODE)).verdict == "rejected"
