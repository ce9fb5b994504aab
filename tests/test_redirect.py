"""The mode `redirect`. `judge` itself checks that the patch applies and that a second pass changes nothing."""

import copy
import json

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import (
    DEFAULT,
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    PRESENT,
    container,
    discovered,
    families,
    judge,
    need,
    node,
    nodepool,
    owned_by,
    pod,
    policy,
    pool,
    required,
    snapshot,
)
from tests.strategies import CPU_NODES, POOL_NODES, pods, pool_sets
from tests.test_properties import KNOWN, asks_by_annotation, places, policy_of
from webhook.decision.existing import decide_update, restoring_patch
from webhook.decision.record import TAKEN_OUT
from webhook.kube.selectors import ARCH, HOSTNAME, INSTANCE_TYPE, REQUIRED, Requirement, required_terms
from webhook.kube.snapshot import Snapshot

ZONE = "topology.kubernetes.io/zone"
ON_GPUS = {"nodeSelector": {PRESENT: "true"}, "tolerations": [GPU_TOLERATION]}
ADMITTED = {"labels": {"kueue.x-k8s.io/podset": "main"}}
WAITING = {
    "metadata": {"labels": {"kueue.x-k8s.io/managed": "true"}},
    "schedulingGates": [{"name": "kueue.x-k8s.io/admission"}, {"name": "kueue.x-k8s.io/topology"}],
}
GPU_NODE = node("gpu-1", "g5.xlarge", {HOSTNAME: "gpu-1"}, [f"{GPU}:NoSchedule"])


def redirected(raw, rules=DEFAULT, known=None):
    return judge(raw, rules, known, mode="redirect")


def warned(result):
    return [reason.code for reason in result.decision.reasons if reason.fix]


def with_a_gpu(raw):
    raw = copy.deepcopy(raw)
    raw["spec"]["containers"].append(container({GPU: "1"}, "added"))
    return raw


def test_a_toleration_stays_and_the_pod_is_fenced():
    result = redirected(pod(tolerations=[GPU_TOLERATION]))
    assert (result.verdict, warned(result), result.tolerated) == ("redirected", ["aimed-toleration"], [GPU])
    assert [result.admits(each) for each in ("m5.large", "g5.xlarge")] == [True, False]


def test_only_what_needs_an_accelerator_node_is_taken_out():
    affinity = required([need(INSTANCE_TYPE, "In", "g5.xlarge"), need("disk", "In", "ssd")])
    result = redirected(pod(nodeSelector={PRESENT: "true", ZONE: "a"}, affinity=affinity))
    assert (result.verdict, result.pod["spec"]["nodeSelector"]) == ("redirected", {ZONE: "a"})
    assert [result.admits("m5.large", {ZONE: "a", "disk": disk}) for disk in ("ssd", "hdd")] == [True, False]
    assert json.loads(result.pod["metadata"]["annotations"][TAKEN_OUT])["nodeSelector"] == {PRESENT: "true"}


def test_a_term_that_allows_cpu_nodes_is_the_only_way_there():
    affinity = required([need(PRESENT, "Exists")], [need("team", "In", "a")])
    result = redirected(pod(affinity=affinity, **ON_GPUS))
    assert [result.admits("m5.large", {"team": team}) for team in "ab"] == [True, False]


def beside(app):
    return {"podAffinity": {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": app}}}]}}


@pytest.mark.parametrize(
    ("spec", "code"),
    [
        ({"nodeName": "gpu-1"}, "pinned"),
        ({"nodeSelector": {HOSTNAME: "gpu-1"}}, "pinned"),
        ({"nodeSelector": {HOSTNAME: "not-known-yet"}}, "pinned"),
        ({"affinity": required({"matchFields": [need("metadata.name", "In", "gpu-1")]})}, "pinned"),
        ({"affinity": beside("trainer")}, "tied-to-a-pod"),
        ({"affinity": beside("run"), "metadata": {"labels": {"app": "run"}}}, "tied-to-a-pod"),
        ({"affinity": {"podAffinity": {REQUIRED: [{"topologyKey": "nvidia.com/gpu.clique"}]}}}, "tied-to-a-pod"),
        ({"topologySpreadConstraints": [{"topologyKey": "nvidia.com/gpu.product"}]}, "tied-to-a-pod"),
        ({"runtimeClassName": "nvidia"}, "device-sign"),
        ({"containers": [container(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}])]}, "device-sign"),
        ({"volumes": [{"name": "a", "hostPath": {"path": "/dev/nvidia0"}}]}, "device-sign"),
        ({"annotations": {"large": "x" * 261_000}}, "annotations-full"),
    ],
)
def test_a_pod_that_may_need_its_node_is_admitted_unchanged_with_a_warning(spec, code):
    result = redirected(pod(**ON_GPUS | spec), known=snapshot(GPU_NODE))
    assert (result.verdict, result.decision.patch, warned(result)) == ("untouched", [], [code])


@pytest.mark.parametrize("rules", [DEFAULT, policy(pool(instanceTypes=["g5.xlarge"], taints=[f"{GPU}:NoSchedule"]))])
def test_a_pod_with_no_cpu_place_is_left_where_it_can_run(rules):
    only_gpus = discovered(nodepool("gpu", families("g5"), taints=[f"{GPU}:NoSchedule"]), rules=rules)
    result = redirected(pod(**ON_GPUS), only_gpus)
    assert (result.verdict, result.decision.patch, warned(result)) == ("untouched", [], ["no-cpu-nodes"])


def group(name, instance_type, *taints, **labels):
    labels = {"eks.amazonaws.com/nodegroup": name, ARCH: "amd64", ZONE: "a", "team": "ml", **labels}
    return node(name, instance_type, labels, taints, {"cpu": "4"})


@pytest.mark.parametrize("taints", [[f"{GPU}:NoSchedule"], ["dedicated=ml:NoSchedule"], []])
def test_a_label_that_speaks_of_accelerators_and_that_only_their_group_has_is_taken_out(taints):
    labels = {"work": "training", "nvidia.com/device-plugin.config": "shared"}
    rules = discovered(group("web", "m5.xlarge"), group("big", "g5.xlarge", *taints, **labels))
    tolerations = [{"key": each.partition(":")[0].partition("=")[0], "operator": "Exists"} for each in taints]
    selector = {"nvidia.com/device-plugin.config": "shared", "team": "ml"}
    result = redirected(pod(nodeSelector=selector, tolerations=tolerations), rules)
    assert (result.verdict, result.pod["spec"]["nodeSelector"]) == ("redirected", {"team": "ml"})
    other = redirected(pod(affinity=required([need("work", "Exists")]), tolerations=tolerations), rules)
    assert (other.verdict, other.decision.patch, warned(other)) == ("untouched", [], ["no-cpu-nodes"])


def test_with_no_node_known_a_label_that_stays_is_named():
    result = redirected(pod(nodeSelector={"work": "training"}, tolerations=[GPU_TOLERATION]))
    assert warned(result) == ["may-stay-pending", "aimed-toleration"]


@pytest.mark.parametrize(
    "more",
    [
        {"nodeSelector": {ARCH: "arm64"}},
        {"nodeSelector": {"on": "no-node"}},
        {"containers": [container(requests={"cpu": "12"})]},
    ],
)
def test_a_pod_whose_architecture_label_or_size_no_cpu_node_has_is_left_alone(more):
    on_arm = group("arm", "g5g.4xlarge", f"{GPU}:NoSchedule", **{ARCH: "arm64", ZONE: "b"})
    result = redirected(pod(tolerations=[GPU_TOLERATION], **more), discovered(group("web", "m5.xlarge"), on_arm))
    assert (result.verdict, result.decision.patch) == ("untouched", [])


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        (owned_by("Workflow", "nightly-7"), "Workflow nightly-7"),
        (owned_by("ReplicaSet", "web-5d4f") | {"labels": {"pod-template-hash": "5d4f"}}, "Deployment web;"),
    ],
)
def test_a_denial_names_what_the_author_wrote_and_mentions_redirect(metadata, named):
    denial = judge(pod(metadata=metadata, **ON_GPUS)).decision.denial()
    assert (f"Look for it in {named}" in denial, "mode redirect" in denial) == (True, True)


def test_a_drifting_pod_is_fenced_even_where_the_policy_rejects_those():
    assert redirected(pod(tolerations=EVERYTHING), policy(guard={"drifting": "reject"})).verdict == "fenced"


def test_kueues_cpu_pod_is_redirected_unless_it_has_a_topology():
    assert redirected(pod(metadata=ADMITTED, **ON_GPUS)).verdict == "redirected"
    topology = {"kueue.x-k8s.io/podset-unconstrained-topology": "true"}
    result = redirected(pod(metadata=ADMITTED, annotations=topology, **ON_GPUS))
    assert (result.verdict, result.decision.patch, warned(result)) == ("exempt", [], ["kueue"])


def updated(old, new):
    assert not restoring_patch(old, new)
    decision = decide_update(old, new, "team", "kueue", DEFAULT, Snapshot(), mode="redirect")
    return decision, jsonpatch.apply_patch(new, decision.patch)


@pytest.mark.parametrize("own", [{}, ON_GPUS])
def test_a_pod_that_waits_in_a_queue_is_fenced_only_once_it_has_its_flavor(own):
    stored = redirected(pod(**WAITING, **own)).pod
    assert not stored["spec"].keys() & {"nodeSelector", "affinity"}
    admitted = stored | {"spec": stored["spec"] | ON_GPUS | {"schedulingGates": []}}
    decision, after = updated(stored, admitted)
    assert (decision.verdict, "nodeSelector" in after["spec"]) == ("redirected", False)
    assert required_terms(after["spec"])
    assert updated(stored, after)[0].patch == []


@pytest.mark.parametrize(
    ("old", "added"),
    [
        (pod(), {"tolerations": [GPU_TOLERATION]}),
        (pod(), {"tolerations": EVERYTHING}),
        (pod(nodeSelector={PRESENT: "true"}, schedulingGates=[{"name": "a"}]), {"tolerations": [GPU_TOLERATION]}),
    ],
)
def test_an_update_that_comes_too_late_is_admitted_with_a_warning(old, added):
    decision, _ = updated(old, old | {"spec": old["spec"] | added})
    assert (decision.verdict, decision.patch, decision.reasons[0].code) == ("untouched", [], "too-late-to-fence")


def test_applying_a_redirected_pod_again_changes_nothing():
    written = pod(affinity=required([need(PRESENT, "Exists")]), **ON_GPUS)
    stored = redirected(written).pod
    applied = written | {"metadata": stored["metadata"]}
    assert jsonpatch.apply_patch(applied, restoring_patch(stored, applied)) == stored


@pytest.mark.parametrize(
    "text",
    ["{", "[1]", "null", '{"nodeSelector": 3}', '{"affinity": [{}]}', '{"affinity": [{"term": 7, "position": 0}]}'],
)
def test_a_damaged_record_puts_nothing_back(text):
    result = redirected(pod({GPU: 1}, annotations={TAKEN_OUT: text}))
    assert (result.verdict, result.terms, "nodeSelector" in result.pod["spec"]) == ("accelerated", None, False)


# Few generated pods are aimed and request nothing, so these are made so.
@st.composite
def strays(draw):
    raw = draw(pods())
    aim = draw(st.sampled_from([{}, {PRESENT: "true"}, {"role": "gpu"}, {INSTANCE_TYPE: "g4dn.xlarge"}]))
    spec = raw["spec"] | {"containers": [container()], "initContainers": None}
    spec["tolerations"] = [*(spec.get("tolerations") or ()), *draw(st.sampled_from([[], [GPU_TOLERATION]]))]
    spec["nodeSelector"] = (spec.get("nodeSelector") or {}) | aim
    return pod(**spec)


@given(pods(), pool_sets)
def test_it_differs_from_enforce_only_for_aimed_pods_and_denies_no_stray(raw, pools):
    strict, result = judge(raw, policy_of(pools), KNOWN), redirected(raw, policy_of(pools), KNOWN)
    if not any(code.startswith("aimed-") for code in strict.codes):
        assert result == strict
    assert result.verdict != "rejected" or asks_by_annotation(raw)


def constraints(raw):
    expressions = [it for term in required_terms(raw["spec"]) or () for it in term.get("matchExpressions") or ()]
    return [need(key, "In", value) for key, value in (raw["spec"].get("nodeSelector") or {}).items()] + expressions


@given(strays(), pool_sets)
def test_a_redirected_pod_keeps_all_that_a_cpu_node_can_meet_and_reaches_no_pool(raw, pools):
    result = redirected(raw, policy_of(pools), KNOWN)
    if result.verdict != "redirected":
        assert result.verdict == "fenced" or not result.decision.patch
        return
    for lost in (Requirement.of(it) for it in constraints(raw) if it not in constraints(result.pod)):
        assert not any(lost.accepts(each["metadata"]["labels"].get(lost.key)) for each in CPU_NODES)
    assert places(raw, CPU_NODES) <= places(result.pod, CPU_NODES)
    assert not places(result.pod, [POOL_NODES[each["name"]] for each in pools])


@given(strays(), pool_sets)
def test_a_device_that_a_later_webhook_adds_brings_the_placement_back(raw, pools):
    rules = policy_of(pools)
    late = redirected(with_a_gpu(redirected(raw, rules, KNOWN).pod), rules, KNOWN)
    from_the_start = redirected(with_a_gpu(raw), rules, KNOWN)
    assert (late.terms, late.tolerated) == (from_the_start.terms, from_the_start.tolerated)
    assert (late.pod["spec"].get("nodeSelector") or {}) == raw["spec"]["nodeSelector"]
    assert TAKEN_OUT not in late.pod["metadata"].get("annotations", {})
