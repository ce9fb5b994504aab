"""Declaring a pool closes no other, and `steering: declared` takes one required term under Karpenter."""

import pytest

from tests.builders import (
    EFA,
    GPU,
    discovered,
    example_policy,
    families,
    judge,
    need,
    node,
    nodepool,
    pod,
    policy,
    pool,
)
from webhook.kube.nodepools import NODEPOOL_LABEL as NODEPOOL
from webhook.kube.selectors import INSTANCE_TYPE

GROUP, TAINT, RESEARCH = "eks.amazonaws.com/nodegroup", f"{GPU}:NoSchedule", "team=research:NoSchedule"
ONE_GPU = pod({GPU: 1})

CPU = nodepool("cpu", families("m5"))
SMALL = nodepool("small", families("g6"), labels={"size": "small"}, taints=[TAINT])
BIG = nodepool("big", need(INSTANCE_TYPE, "In", "p4d.24xlarge"), labels={"fabric": "efa"}, taints=[TAINT])
OTHER = nodepool("other", families("g5"), taints=[TAINT])
BY_SIZE, BY_FABRIC = pool("small", labels={"size": "small"}), pool("big", labels={"fabric": "efa"})


def declared(*pools, **more):
    return policy(*pools, steering="declared", **more)


def test_declaring_a_pool_leaves_the_others_open():
    rules = discovered(SMALL, BIG, rules=policy(pool(instanceTypes=["p4d.24xlarge"])))
    assert judge(ONE_GPU, rules).terms is None


def test_a_declared_pool_gives_efa_and_hugepages_to_a_pod_that_fits_no_other():
    small = nodepool("small", need(INSTANCE_TYPE, "In", "g6.xlarge"))
    big = pool(instanceTypes=["p4d.24xlarge"], efa="auto", hugepages2Mi="1Gi")
    rules = discovered(small, BIG, rules=policy(big))
    assert judge(pod({GPU: 8, "cpu": 1}), rules).limits() == {GPU: 8, "cpu": 1, EFA: "4", "hugepages-2Mi": "1Gi"}
    assert judge(pod({GPU: 1, "cpu": 1}), rules).limits() == {GPU: 1, "cpu": 1}


def test_a_pod_that_also_fits_a_pool_without_automatic_efa_is_told_that_it_gets_none():
    big = pool(instanceTypes=["p4d.24xlarge"], efa="auto", hugepages2Mi="1Gi")
    result = judge(pod({GPU: 8, "cpu": 1}), discovered(SMALL, BIG, rules=policy(big)))
    assert (result.limits(), result.codes[-1]) == ({GPU: 8, "cpu": 1}, "efa-unsized")


@pytest.mark.parametrize("beside", [[], [CPU]], ids=["node-groups", "karpenter"])
def test_a_pool_that_is_known_by_its_group_serves_only_its_namespaces(beside):
    nodes = [node("a", "g5.xlarge", {GROUP: "all"}), node("b", "p4d.24xlarge", {GROUP: "ml"})]
    rules = discovered(*nodes, *beside, rules=policy(pool(labels={GROUP: "ml"}, namespaces=["ml"])))
    inside, outside = (judge(ONE_GPU, rules, namespace=name) for name in ("ml", "web"))
    assert inside.admits("p4d.24xlarge", {GROUP: "ml"})
    assert not outside.admits("p4d.24xlarge", {GROUP: "ml"})
    assert outside.admits("g5.xlarge", {GROUP: "all"})


def test_an_accelerator_with_no_resource_is_steered_to_its_pool():
    result = judge(pod(annotations={"example.com/inference": "1"}), example_policy("elastic-inference"))
    assert result.admits("c5.large", {"nodegroup": "elastic-inference"})
    assert not result.admits("c5.large")


@pytest.mark.parametrize("discovery", [True, False])
def test_under_karpenter_pools_with_different_keys_take_one_term(discovery):
    rules = discovered(CPU, SMALL, BIG, OTHER, rules=declared(BY_FABRIC, BY_SIZE, discovery=discovery))
    assert judge(ONE_GPU, rules).terms == [{"matchExpressions": [need(NODEPOOL, "NotIn", "cpu", "other")]}]


def test_with_nothing_to_rule_out_there_is_no_term():
    assert judge(ONE_GPU, discovered(SMALL, BIG, rules=declared(BY_FABRIC, BY_SIZE))).terms is None


def test_a_declared_nodepool_that_cannot_grow_stays_open():
    stopped = SMALL | {"spec": SMALL["spec"] | {"limits": {"cpu": 0}}}
    static = BIG | {"spec": BIG["spec"] | {"replicas": 2}}
    rules = discovered(stopped, static, OTHER, rules=declared(BY_FABRIC, BY_SIZE))
    assert judge(ONE_GPU, rules).terms == [{"matchExpressions": [need(NODEPOOL, "NotIn", "other")]}]


@pytest.mark.parametrize(
    "part", [pool(instanceTypes=["g5.xlarge"]), pool(labels={"karpenter.k8s.aws/instance-family": "g5"})]
)
def test_of_a_nodepool_only_the_declared_types_stay_open(part):
    wide = nodepool("wide", families("g5", "p5"))
    result = judge(ONE_GPU, discovered(SMALL, wide, rules=declared(BY_SIZE, part)))
    assert len(result.terms) == 1
    assert [result.admits(name, {NODEPOOL: "wide"}) for name in ("g5.xlarge", "p5.48xlarge")] == [True, False]
    assert result.admits("g6.12xlarge", {NODEPOOL: "small"})


def test_an_undeclared_group_is_ruled_out_unless_a_declared_one_may_have_its_type():
    cluster = (SMALL, BIG, node("n", "g4dn.xlarge", {GROUP: "old"}))
    unseen = pool("unseen", labels={"role": "new"})
    known, unknown = (discovered(*cluster, rules=declared(BY_SIZE, other)) for other in (BY_FABRIC, unseen))
    assert not judge(ONE_GPU, known).admits("g4dn.xlarge", {GROUP: "old"})
    assert judge(ONE_GPU, unknown).admits("g4dn.xlarge", {"role": "new"})


@pytest.mark.parametrize("closed", [{"namespaces": ["ml"]}, {"reservedTaints": [RESEARCH]}])
def test_the_one_term_keeps_a_pod_off_a_group_that_is_for_others(closed):
    theirs = pool("theirs", labels={"role": "ml"}, **closed)
    group = node("n", "g6.xlarge", {GROUP: "ml", "role": "ml"})
    rules = discovered(SMALL, BIG, group, rules=declared(BY_SIZE | {"taints": [RESEARCH]}, BY_FABRIC, theirs))
    result = judge(ONE_GPU, rules)
    assert len(result.terms) == 1
    assert not result.admits("g6.xlarge", {GROUP: "ml", "role": "ml"})
    assert result.admits("g6.xlarge", {NODEPOOL: "small", "size": "small"})


def test_a_nodepool_that_is_for_others_is_named_and_not_its_label():
    """Karpenter gives a new node a random value for a custom label that a pod constrains with NotIn."""
    theirs = nodepool("theirs", families("g6"), labels={"role": "ml"})
    closed = pool("theirs", labels={"role": "ml"}, namespaces=["ml"])
    rules = discovered(SMALL, BIG, theirs, rules=declared(BY_SIZE, BY_FABRIC, closed))
    assert judge(ONE_GPU, rules).terms == [{"matchExpressions": [need(NODEPOOL, "NotIn", "theirs")]}]
