"""Pools from NodePools and Nodes, and what pods get from them. tests/autoscaler asks the real Karpenter."""

import json

import pytest
import yaml

from tests.builders import (
    CORE,
    EFA,
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    NEURON,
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
    snapshot,
)
from tests.in_process import accelgate
from webhook.capacity.changes import Changes
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE
from webhook.kube.taints import Taint, Tolerations

NODEPOOL, GROUP, AWS = "karpenter.sh/nodepool", "eks.amazonaws.com/nodegroup", "karpenter.k8s.aws/instance-"
TAINT, RESEARCH = f"{GPU}:NoSchedule", "team=research:NoSchedule"
CPU = nodepool("cpu", families("m5", "c6i"))
G5 = nodepool("g5", families("g5"), taints=[TAINT])
TRN = nodepool("trn", families("trn1"), taints=[f"{NEURON}:NoSchedule"])
RESERVED = nodepool("p5", families("p5"), taints=[TAINT, RESEARCH])
UNTAINTED = nodepool("open", families("g5"), labels={"workload": "gpu"})
MIXED = nodepool("default", need(f"{AWS}category", "In", "c", "m", "g"))
GPU_POD = pod({GPU: 1})


def tolerates(result, taint):
    return Tolerations(result.pod["spec"].get("tolerations") or ()).tolerate(Taint.parse(taint))


def printed_policy(*objects):
    done = accelgate("pools", "-", stdin=json.dumps(objects))
    assert done.returncode == 0
    return yaml.safe_load(done.stdout), done.stderr


def test_a_gpu_pod_gets_one_term_that_names_the_wrong_nodepools_and_no_preference():
    result = judge(GPU_POD, discovered(CPU, G5, TRN, MIXED))
    assert result.pod["spec"]["affinity"] == required([need(NODEPOOL, "NotIn", "cpu", "trn")])
    assert result.admits("p5.48xlarge", {NODEPOOL: "added-later"})
    assert judge(pod({GPU: 64}), discovered(CPU, G5)).terms == [{"matchExpressions": [need(NODEPOOL, "NotIn", "cpu")]}]


@pytest.mark.parametrize(
    "requirements",
    [
        [],
        [need(f"{AWS}generation", "Gt", "8")],
        [need(f"{AWS}category", "NotIn", "g", "p")],
        [need(INSTANCE_TYPE, "In", "n1-standard-8")],
        [need("a", "Near")],
    ],
)
def test_a_nodepool_that_might_launch_gpus_is_never_excluded(requirements):
    assert "affinity" not in judge(GPU_POD, discovered(nodepool("maybe", *requirements), G5)).pod["spec"]


def test_a_nodepool_whose_cpu_type_turns_out_to_have_a_gpu_is_not_excluded():
    overlay = node("n", "m5.large", {NODEPOOL: "cpu", PRESENT: "true"}, devices={GPU: "1"})
    assert judge(GPU_POD, discovered(CPU, overlay)).terms is None


def test_the_marker_preference_stays_only_where_there_is_no_karpenter():
    off, by_node = policy(discovery=False), node("n", "m5.large", {NODEPOOL: "unlisted"})
    rules = [discovered(node("n", "m5.large")), discovered(G5), discovered(by_node), discovered(CPU, G5, rules=off)]
    assert ["affinity" in judge(GPU_POD, each).pod["spec"] for each in rules] == [True, False, False, False]
    assert rules[-1].pools == ()


def test_a_foreign_taint_is_a_reservation_until_the_nodepool_opens_it():
    opened = nodepool("p5", families("p5"), taints=[TAINT, RESEARCH], annotations={"accelgate.io/tolerate": "a, team"})
    assert not tolerates(judge(GPU_POD, discovered(G5, RESERVED)), RESEARCH)
    assert tolerates(judge(GPU_POD, discovered(G5, opened)), RESEARCH)
    alone = judge(GPU_POD, discovered(RESERVED))
    assert (alone.codes[-1], tolerates(alone, RESEARCH)) == ("no-pool", False)
    assert RESEARCH in alone.decision.reasons[-1].cause


def test_opening_one_pool_does_not_open_another_with_the_same_key():
    def beside_reserved(taint):
        return discovered(
            RESERVED, nodepool("g5", families("g5"), taints=[taint], annotations={"accelgate.io/tolerate": "team"})
        )

    assert not tolerates(judge(GPU_POD, beside_reserved("team:NoSchedule")), RESEARCH)
    authors = pod({GPU: 1}, tolerations=[{"key": "team", "value": "research"}])
    reached = [judge(raw, beside_reserved(RESEARCH)).admits(labels={NODEPOOL: "p5"}) for raw in (GPU_POD, authors)]
    assert reached == [False, True]


@pytest.mark.parametrize("taint", [f"{EFA}=true:NoSchedule", f"{GPU}=true:NoExecute"])
def test_a_dearer_pools_unusual_taint_is_tolerated_only_by_a_pod_that_needs_that_pool(taint):
    rules = discovered(
        nodepool("g4dn", families("g4dn"), taints=[TAINT]), nodepool("p5", families("p5"), taints=[taint])
    )
    needy = pod({GPU: 1}, nodeSelector={NODEPOOL: "p5"})
    assert [tolerates(judge(raw, rules), taint) for raw in (GPU_POD, needy)] == [False, True]


def test_efa_is_sized_from_a_nodepool_at_zero_nodes():
    assert judge(pod({CORE: 32}, annotations={"accelgate.io/efa": "auto"}), discovered(TRN)).limits()[EFA] == "8"


def test_open_steering_keeps_a_pools_namespaces_and_automatic_efa():
    rules = policy(
        pool("all", labels={"role": "gpu"}),
        pool("ml", labels={"role": "ml"}, namespaces=["ml"]),
        pool("trn", "neuron", instanceTypes=["trn1.32xlarge"], efa="auto"),
        steering="open",
    )
    outside, inside = (judge(GPU_POD, rules, namespace=each) for each in ("web", "ml"))
    assert [outside.admits(labels={"role": role}) for role in ("gpu", "ml", "new")] == [True, False, True]
    assert (inside.admits(labels={"role": "ml"}), inside.admits("trn1.32xlarge")) == (True, False)
    assert judge(pod({NEURON: 16}), rules).limits()[EFA] == "8"


def test_reserved_taints_of_a_declared_pool_are_left_to_authors():
    rules = policy(
        pool("a", labels={"role": "a"}), pool("b", labels={"role": "b"}, reservedTaints=[RESEARCH]), steering="declared"
    )
    authors = pod({GPU: 1}, tolerations=[{"key": "team", "operator": "Exists"}])
    assert [judge(raw, rules).admits(labels={"role": "b"}) for raw in (GPU_POD, authors)] == [False, True]
    assert not tolerates(judge(GPU_POD, rules), RESEARCH)


def test_plain_pods_are_fenced_off_an_untainted_nodepool_by_its_name():
    assert judge(pod(), discovered(CPU, UNTAINTED)).terms == [{"matchExpressions": [need(NODEPOOL, "NotIn", "open")]}]
    assert judge(pod(nodeSelector={"workload": "gpu"}), discovered(CPU, UNTAINTED)).verdict == "rejected"


def test_no_fence_makes_karpenter_invent_a_label():
    named = policy(pool(labels={"workload": "gpu", NODEPOOL: "open"}))
    typed = discovered(CPU, rules=policy(pool(labels={"workload": "gpu"}, instanceTypes=["g5.xlarge"])))
    assert all("workload" not in str(judge(pod(), rules).terms[0]) for rules in (named, typed))


def test_a_mixed_nodepool_gives_a_fence_by_instance_type():
    for raw in (pod(), pod(nodeSelector={NODEPOOL: "default"})):
        result = judge(raw, discovered(MIXED))
        assert [result.admits(each, {NODEPOOL: "default"}) for each in ("m5.large", "g5.xlarge", "g4ad.xlarge")] == [
            True,
            False,
            False,
        ]


@pytest.mark.parametrize(
    ("others", "raw"),
    [
        ([], pod()),
        ([], pod(tolerations=EVERYTHING)),
        ([nodepool("cpu", families("m5"), taints=["system:NoSchedule"])], pod()),
        ([nodepool("cpu", families("m5"), limits={"cpu": 0})], pod()),
        ([nodepool("cpu", families("m5"), limits={"cpu": "0"})], pod()),
        ([CPU], pod(nodeSelector={"disk": "nvme"})),
        ([CPU], pod(affinity=required([need(INSTANCE_TYPE, "In", "r5.large", "g5.xlarge")]))),
        ([CPU], pod(nodeSelector={"eks.amazonaws.com/capacityType": "ON_DEMAND"})),
        ([nodepool("cpu", families("m5"), limits={"nodes": 0})], pod()),
        ([CPU | {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}], pod()),
        ([nodepool("block", need("karpenter.sh/capacity-type", "In", "reserved"))], pod()),
        ([node("n", "t3.medium", devices={"cpu": "2", "memory": "4Gi"})], pod({"cpu": 1, "memory": "64Gi"})),
        ([node("n", "m5.large", taints=["node.kubernetes.io/unschedulable:NoSchedule"])], pod()),
        ([node("n", "m5.large", {"kubernetes.io/arch": "arm64"})], pod(nodeSelector={"kubernetes.io/arch": "amd64"})),
        ([node("n", None, {"eks.amazonaws.com/compute-type": "fargate"})], pod(tolerations=EVERYTHING)),
    ],
)
def test_a_pod_with_nowhere_else_to_go_is_not_fenced_and_is_told(others, raw):
    result = judge(raw, discovered(UNTAINTED, *others))
    assert (result.verdict, result.codes[-1]) == ("untouched", "no-cpu-nodes")
    assert result.pod["spec"].get("affinity") == raw["spec"].get("affinity")
    assert result.decision.reasons[-1].fix


@pytest.mark.parametrize(
    ("other", "raw"), [(CPU, pod({EFA: 1})), (node("n", "m5.large", {"kubernetes.io/os": "windows"}), pod())]
)
def test_a_pod_that_may_have_nowhere_else_to_go_is_softly_fenced(other, raw):
    result = judge(raw, discovered(UNTAINTED, other))
    assert (result.verdict, "soft" in result.codes, result.terms) == ("fenced", True, None)


def test_a_declared_pool_strands_no_pod_either():
    result = judge(pod(), discovered(UNTAINTED, rules=policy(pool(labels={NODEPOOL: "open"}))))
    assert (result.verdict, result.codes) == ("untouched", ["no-cpu-nodes"])


def test_a_discovered_pool_never_has_plain_pods_denied():
    rules = discovered(MIXED, rules=policy(guard={"drifting": "reject"}))
    assert [judge(raw, rules).verdict for raw in (pod(), pod(tolerations=EVERYTHING))] == ["fenced", "rejected"]


def test_cpu_nodes_that_carry_a_marker_are_not_fenced_off():
    cpu, raw = node("n", "m5.large", {PRESENT: "false"}), pod(tolerations=EVERYTHING)
    result = judge(raw, discovered(cpu))
    assert [result.admits("m5.large", {PRESENT: value}) for value in ("false", "true")] == [True, False]
    # Karpenter would give a new CPU node a random value for a label that a pod mentions with NotIn.
    for objects in ([G5, cpu], [G5, CPU, node("n", "m5.large", {PRESENT: "false", NODEPOOL: "cpu"})]):
        result = judge(raw, discovered(*objects))
        assert (PRESENT in str(result.terms), result.admits("g5.xlarge")) == (False, False)


def test_other_accelerator_nodes_are_pools_while_they_exist():
    nodes = [node("gpu", "g5.xlarge", {GROUP: "ml"}, ["readiness.k8s.io/driver:NoSchedule"]), node("cpu", "m5.large")]
    [found] = (rules := discovered(*nodes)).pools
    assert (found.name, found.source, found.all_taints) == ("ml", "nodes", ())
    assert judge(pod(), rules).terms == [{"matchExpressions": [need(INSTANCE_TYPE, "NotIn", "g5.xlarge")]}]
    assert judge(pod(nodeSelector={GROUP: "at-zero"}, tolerations=[GPU_TOLERATION]), rules).verdict == "rejected"


def test_nodes_of_a_nodepool_that_cannot_be_read_do_not_claim_its_name():
    nodes = [node("gpu", "g5.xlarge", {NODEPOOL: "default"}), node("cpu", "m5.large")]
    assert judge(pod(nodeSelector={NODEPOOL: "default"}), discovered(*nodes)).verdict == "untouched"


@pytest.mark.parametrize(
    ("requirement", "types"),
    [
        (need(f"{AWS}gpu-count", "Gte", "8"), {"g5.48xlarge"}),
        (need(f"{AWS}gpu-count", "Lte", "4"), {"g5.xlarge", "g5.12xlarge"}),
        (need(f"{AWS}gpu-memory", "Gt", "20000"), {"g5.xlarge", "g5.12xlarge", "g5.48xlarge"}),
    ],
)
def test_a_requirement_on_a_device_gives_one_pool_and_no_warning(requirement, types):
    written, warnings = printed_policy(nodepool("gpu", requirement, taints=[TAINT]))
    [found] = written["pools"]
    assert (found["accelerator"], warnings) == ("nvidia", "")
    assert set(found["instanceTypes"]) & {"g5.xlarge", "g5.12xlarge", "g5.48xlarge"} == types


def test_a_custom_label_under_requirements_is_on_the_nodes():
    [found] = discovered(nodepool("gpu", families("g5"), need("workload", "In", "gpu"))).pools
    assert found.labels == {"workload": "gpu", NODEPOOL: "gpu"}


def test_a_nodepool_that_cannot_be_understood_costs_only_itself():
    rules = discovered(nodepool("odd", need("a", "Near", "1")), {"kind": "NodePool", "metadata": {"name": "empty"}}, G5)
    assert [each.name for each in rules.pools] == ["g5"]
    assert [note.split(":")[0] for note in rules.inventory.notes] == [
        f"NodePool {name} is passed over" for name in ("empty", "odd")
    ]


def test_pools_writes_the_safe_forms():
    written, warnings = printed_policy(CPU, G5, RESERVED, MIXED)
    by_name = {each["name"]: each for each in written["pools"]}
    assert (by_name["p5"]["taints"], by_name["p5"]["reservedTaints"]) == ([TAINT], [RESEARCH])
    assert (by_name["default-nvidia"].get("labels"), by_name["default-nvidia"]["sharedLabels"]) == (
        None,
        {NODEPOOL: "default"},
    )
    assert f"p5: {RESEARCH} looks like a reservation" in warnings
    assert printed_policy(RESERVED)[0]["pools"][0]["reservedTaints"] == [RESEARCH]  # though every pool has it
    rules = discovered(CPU, G5, RESERVED, MIXED, rules=policy(*written["pools"], steering="declared"))
    assert (rules.inventory.pools, rules.inventory.drift) == ((), ())


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([G5], None),
        ([G5, TRN], "the neuron pool trn is not declared"),
        (
            [nodepool("g5", families("g5"), taints=[TAINT, RESEARCH])],
            f"g5 has the taint {RESEARCH}, which pool g5 lacks",
        ),
        ([node("n", "g4dn.xlarge", {GROUP: "old", "role": "gpu"})], None),
        ([node("n", "g4dn.xlarge", {GROUP: "old", "role": "renamed"})], "the nvidia pool old is not declared"),
    ],
)
def test_drift_from_declared_pools(objects, words):
    pools = pool("g5", labels={NODEPOOL: "g5"}, taints=[TAINT]), pool("old", labels={"role": "gpu"})
    drift = discovered(*objects, rules=policy(*pools, steering="declared")).inventory.drift
    assert [each.message for each in drift] == ([words] if words else [])
    assert discovered(*objects, rules=policy(*pools)).inventory.drift == ()


def test_only_a_new_sort_of_node_counts_as_a_change():
    def worker(name, **labels):
        return node(name, "m5.large", {HOSTNAME: name, **labels})

    known = snapshot()
    changes = Changes(known)
    known.put("Node", worker("a"))
    assert (changes.take(), changes.take()) == (True, False)
    known.put("Node", worker("b"))
    known.drop("Node", worker("a"))
    assert (changes.take(), len(changes.distinct_nodes())) == (False, 1)
    known.put("Node", worker("b", role="web"))
    assert (changes.take(), [each.labels["role"] for each in changes.distinct_nodes()]) == (True, ["web"])


def test_check_and_scan_find_the_pools_in_their_input():
    checked = accelgate("check", "-", "-o", "json", stdin=json.dumps([MIXED, RESERVED, pod()]))
    assert [each["verdict"] for each in json.loads(checked.stdout)["results"]] == ["fenced"]
    dump = json.dumps([node("n", "g5.xlarge", {NODEPOOL: "default"}, devices={GPU: 1}), MIXED])
    report = json.loads(accelgate("scan", "--from", "-", "-o", "json", stdin=dump).stdout)
    assert report["nodes"][0]["pool"] == "default-nvidia"
    assert "a NodePool of their own" in next(each["fix"] for each in report["findings"] if each["code"] == "untainted")


def test_a_type_that_cpu_nodes_share_identifies_no_pool():
    nodes = [node("gpu", "k3s", devices={GPU: "1"}), node("cpu", "k3s")]
    rules = discovered(*nodes)
    assert (rules.pools, judge(pod(nodeName="cpu"), rules, snapshot(*nodes)).verdict) == ((), "untouched")
    assert "can't be told from CPU nodes" in rules.inventory.notes[0]


def test_another_clouds_nodepool_is_not_taken_to_launch_ec2_types():
    assert discovered(nodepool("aks", need("karpenter.azure.com/sku-family", "In", "D"))).pools == ()


@pytest.mark.parametrize(
    "bad", [nodepool("a", need(INSTANCE_TYPE, "In", "m5.large", "g5.*")), nodepool("a" * 64, families("m5"))]
)
def test_a_nodepools_invalid_value_gets_into_no_pod(bad):
    rules = discovered(bad, G5)
    assert [judge(raw, rules).terms for raw in (pod(), GPU_POD)] == [None, None]
    assert "is passed over" in rules.inventory.notes[0]


def test_a_policy_that_changes_accelerators_excludes_no_pool_that_has_the_device():
    narrowed = policy(accelerators={"nvidia": {"instanceTypes": ["g5.xlarge"]}})
    assert judge(GPU_POD, discovered(CPU, nodepool("g6", families("g6")), rules=narrowed)).terms is None
    shares = policy(
        pool("s", "shares", instanceTypes=["g5.xlarge"], labels={"s": "1"}),
        accelerators={"shares": {"resources": ["a.io/b"]}},
    )
    assert judge(GPU_POD, discovered(G5, rules=shares)).admits("g5.xlarge", {NODEPOOL: "g5"})


@pytest.mark.parametrize("steering", ["open", "declared"])
@pytest.mark.parametrize("taint", [RESEARCH, "team:NoSchedule"])
def test_our_own_toleration_is_not_taken_for_the_authors_in_a_second_call(steering, taint):
    rules = policy(
        pool("a", labels={"role": "a"}, taints=[taint]),
        pool("b", labels={"role": "b"}, reservedTaints=[taint]),
        steering=steering,
    )
    assert [judge(GPU_POD, rules).admits(labels={"role": role}) for role in "ab"] == [True, False]
    shared_claim = pod({GPU: 1}, resourceClaims=[{"name": "a", "resourceClaimName": "a"}])  # so it gets no affinity
    assert not tolerates(judge(shared_claim, rules), taint)
