"""Pending pods whose autoscaler's words mislead, causes that name something else, and many Pending pods at once."""

import json
import random

import pytest

from tests.builders import GPU, container, families, need, node, nodepool
from tests.scanned import CPU, GROUP, JUST_NOW, KARPENTER, OLD, TAINT, gpu_node, gpu_nodepool, running, state_of, status
from tests.test_explain import NO_CAPACITY, UNHEALTHY, claim, event, explained, not_triggered, waiting
from webhook.capacity.fit import fit
from webhook.capacity.needs import Needs
from webhook.kube.selectors import HOSTNAME, REQUIRED, ZONE
from webhook.pending import candidates
from webhook.pending.diagnosis import pending
from webhook.pending.lookups import Lookups
from webhook.pending.scheduler_message import parse_scheduler_message

NOMINATED = event("Nominated", "Pod should schedule on: nodeclaim/gpu-abcde", at="2026-01-01T23:57:00Z")
NO_TYPE = "no instance type has enough resources, requirements=..."
NO_AFFINITY = "0/1 nodes are available: 1 node(s) didn't match pod affinity rules."


def refused(why):
    return event("FailedScheduling", f"Failed to schedule pod, {why}")


def failure(error, at="2026-01-01T23:57:00Z"):
    return event("InsufficientCapacityError", error, "NodeClaim", "gpu-abcde", at=at)


def selecting(*requirements):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": list(requirements)}]}}}


@pytest.mark.parametrize("nomination", [[NOMINATED], []])
@pytest.mark.parametrize("refusal", [NO_TYPE, "did not tolerate taint (taint=other:NoSchedule)"])
@pytest.mark.parametrize(("error", "fix"), [("VcpuLimitExceeded", "quota"), (NO_CAPACITY, "more instance types")])
def test_a_mismatch_just_after_a_failed_launch_is_that_failure(nomination, refusal, error, fix):
    answer = explained(waiting(), gpu_nodepool(), *nomination, failure(error), refused(refusal))
    assert error in answer["cause"]
    assert fix in answer["fix"]


@pytest.mark.parametrize(
    "events",
    [
        [failure("VcpuLimitExceeded", at="2026-01-01T23:00:00Z"), refused(NO_TYPE)],
        [failure("VcpuLimitExceeded"), refused("unsatisfiable topology constraint for topology spread")],
    ],
)
def test_a_failed_launch_explains_neither_a_much_later_refusal_nor_one_of_another_kind(events):
    assert "VcpuLimitExceeded" not in explained(waiting(), gpu_nodepool(), *events)["cause"]


@pytest.mark.parametrize(
    ("since", "joined", "cause"),
    [
        ("2026-01-01T20:00:00Z", "2026-01-01T21:00:00Z", "on its way"),
        ("2026-01-01T20:00:00Z", OLD, "Failed to register"),
        ("2025-12-20T00:00:00Z", "2025-12-19T00:00:00Z", "on its way"),
    ],
)
def test_a_nodepools_failure_is_doubted_once_a_node_has_joined_or_it_is_old(since, joined, cause):
    unhealthy = gpu_nodepool() | {"status": {"conditions": [UNHEALTHY | {"lastTransitionTime": since}]}}
    starting = claim("Registered", "NodeNotFound", "", created=JUST_NOW)
    objects = [waiting(created=JUST_NOW), unhealthy, starting, NOMINATED, gpu_node(KARPENTER, created=joined)]
    assert cause in explained(*objects)["cause"]


def groups(**states):
    listed = []
    for name, state in states.items():
        health = {"cloudProviderTarget": 2, "maxSize": 2 if state == "full" else 5}
        backoff = {} if state in ("full", "fine") else {"errorCode": state}
        listed.append({"name": name, "health": health, "scaleUp": {"backoffInfo": backoff}})
    return status() | {"data": {"status": json.dumps({"nodeGroups": listed})}}


WEB = node("web", "m5.large", {"eks.amazonaws.com/nodegroup": "web"})
AT_MAXIMUM, IN_BACKOFF = "max node group size reached", "in backoff after failed scale-up"
BOTH = f"{IN_BACKOFF}, 1 {AT_MAXIMUM}"


@pytest.mark.parametrize(
    ("objects", "said", "cause", "fix"),
    [
        ([groups(web="full", gpu="fine")], f"{AT_MAXIMUM}, 1 Insufficient {GPU}", "No group that is at", "If a group"),
        ([groups(web="Quota", gpu="full"), gpu_node(GROUP)], BOTH, "gpu is at its maximum of 2", "Raise that max"),
        ([groups(web="full", gpu="Quota"), gpu_node(GROUP)], BOTH, "launch of gpu failed", "Raise the account"),
        ([groups(gpu="placeholder-cannot-be-fulfilled")], IN_BACKOFF, "launch of gpu failed", "EC2 refused"),
        ([gpu_node(GROUP)], AT_MAXIMUM, AT_MAXIMUM, "If the pod's own group"),
        (
            [groups(web="Quota"), gpu_node(GROUP, taints=["team:NoSchedule"])],
            IN_BACKOFF,
            "tolerate team",
            "If the pod b",
        ),
    ],
)
def test_only_a_group_that_may_suit_the_pod_is_blamed(objects, said, cause, fix):
    answer = explained(waiting(), WEB, not_triggered(said), *objects)
    assert cause in answer["cause"]
    assert answer["fix"].startswith(fix)
    assert "\n" not in answer["fix"]


def tied(key=HOSTNAME, **more):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": "a"}}}
    return waiting(affinity={"podAffinity": {REQUIRED: [term]}}, **more)


def test_the_pod_that_an_affinity_ties_to_is_named():
    cpu = node("cpu", "m5.large", {HOSTNAME: "cpu"})
    partner, stranger = running(nodeName="cpu"), running(nodeName="cpu", namespace="other")
    answer = explained(tied(), partner, stranger, cpu, gpu_nodepool())
    assert f"the node of the pod team/{partner['metadata']['name']} (on cpu), where no known" in answer["cause"]


def test_a_tie_that_a_pool_can_meet_is_no_cause():
    cpu = node("cpu", "m5.large", {ZONE: "us-east-1a"})
    assert explained(tied(ZONE), running(nodeName="cpu"), cpu, gpu_nodepool())["cause"] is None


@pytest.mark.parametrize(
    "objects",
    [
        [tied(said=NO_AFFINITY), gpu_node(GROUP)],
        [tied(), gpu_nodepool(), refused("unsatisfiable topology constraint for pod affinity, key=x")],
    ],
)
def test_an_affinity_with_no_partner_names_the_labels(objects):
    assert "a pod with app=a, and none is seen to run" in explained(*objects)["cause"]


AMD = nodepool("radeon", families("g4ad"))


@pytest.mark.parametrize(
    "objects",
    [[waiting(), AMD], [waiting(nodeSelector={"karpenter.sh/nodepool": "radeon"}), AMD, gpu_nodepool()]],
)
def test_another_vendors_gpus_are_named(objects):
    answer = explained(*objects)
    assert "NodePool radeon is amd, not nvidia" in answer["cause"]
    assert "request amd.com/gpu" in answer["fix"]


def test_another_vendors_pool_that_the_pod_does_not_choose_is_left_out():
    assert "amd" not in explained(waiting({GPU: 64}), AMD, gpu_nodepool())["cause"]


def test_the_successor_of_neurondevice_is_named_unless_a_node_still_has_it():
    old, new = "aws.amazon.com/neurondevice", "aws.amazon.com/neuron"
    assert explained(waiting({old: 1}), node("n", "inf2.xlarge", devices={new: 1}))["fix"] == f"Request {new} instead."
    assert "instead" not in explained(waiting({old: 1}), node("n", "inf2.xlarge", devices={old: 1}))["fix"]


@pytest.mark.parametrize(
    ("names", "words"), [(("a", "b"), "a, b, none of which exists"), (("a", "cpu"), "selects the label")]
)
def test_several_nodepools_are_looked_up_one_by_one(names, words):
    pod = waiting(affinity=selecting(need("karpenter.sh/nodepool", "In", *names)))
    assert words in explained(pod, gpu_nodepool(), nodepool("cpu", families("m5")))["cause"]


def varied_nodes(count):
    chance = random.Random(1)
    for number in range(count):
        labels = {ZONE: chance.choice("ab"), HOSTNAME: f"host-{number}"}
        taints = chance.choice([[TAINT], [TAINT, "team:NoSchedule"]])
        amounts = {GPU: chance.choice([1, 4]), "memory": 10**10 + number}
        yield node(f"n-{number}", "g5.12xlarge", GROUP | labels, taints, amounts)


@pytest.mark.parametrize(
    "spec",
    [
        {"nodeSelector": {ZONE: "a"}},
        {"nodeSelector": {HOSTNAME: "host-0"}},
        {"affinity": selecting(need(HOSTNAME, "NotIn", "host-1", "host-2"))},
        {"containers": [container({GPU: 2, "memory": 10**10 + 20})]},
    ],
)
def test_judging_nodes_by_sort_gives_each_its_own_answer(spec):
    state = state_of(waiting(**spec), CPU, *varied_nodes(40))
    pod = state.pending[0]
    needs = Needs.of(pod.spec)
    found = candidates.candidates_for(pod, needs, parse_scheduler_message(""), Lookups(state))
    by_node = {member.name: candidate.fit for candidate in found if candidate.samples for member in candidate.members}
    assert by_node == {name: fit(needs, state.nodes[name]) for name in state.accelerator_nodes}


def test_more_nodes_of_the_same_sorts_take_no_more_fits(monkeypatch):
    calls = []
    monkeypatch.setattr(candidates, "fit", lambda *arguments: calls.append(1) or fit(*arguments))
    counts = []
    for nodes in (50, 500):
        calls.clear()
        assert len(list(pending(state_of(waiting(), *varied_nodes(nodes))))) == 1
        counts.append(len(calls))
    assert counts[0] == counts[1]
