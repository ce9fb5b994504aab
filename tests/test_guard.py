"""Pods that request no accelerator."""

import pytest

from tests.builders import (
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    NEURON,
    PRESENT,
    container,
    example_policy,
    judge,
    need,
    node,
    owned_by,
    pod,
    policy,
    pool,
    required,
    snapshot,
)
from webhook.kube.pods import DAEMONSET_CONTROLLER, MIRROR_ANNOTATION
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, required_terms

NODES = snapshot(node("gpu-1", "g5.xlarge", {HOSTNAME: "gpu-host"}), node("cpu-1", "m5.large"))
UNTAINTED = example_policy("shared-cluster")
AIMED = {"tolerations": [GPU_TOLERATION]}


def pinned(name):
    return required({"matchFields": [need("metadata.name", "In", name)]})


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"nodeName": "gpu-1"}, "spec.nodeName"),
        ({"nodeSelector": {HOSTNAME: "gpu-host"}}, "spec.nodeSelector"),
        ({"nodeSelector": {PRESENT: "true"}}, "spec.nodeSelector"),
        *[
            ({"nodeSelector": {INSTANCE_TYPE: each}}, "spec.nodeSelector")
            for each in ("g6f.large", "ml.g5.8xlarge", "p9.48xlarge")
        ],
        ({"nodeSelector": {"karpenter.k8s.aws/instance-family": "trn1"}}, "spec.nodeSelector"),
        ({"nodeSelector": {"eks.amazonaws.com/instance-category": "g"}}, "spec.nodeSelector"),
        ({"affinity": pinned("gpu-1")}, "spec.affinity"),
        (
            {
                "affinity": required(
                    [need("karpenter.k8s.aws/instance-gpu-count", "Gt", "0")], [need(PRESENT, "Exists")]
                )
            },
            "spec.affinity",
        ),
        ({"tolerations": [{"key": "other"}, {"key": NEURON, "value": "true"}]}, "spec.tolerations[1]"),
    ],
)
def test_an_aimed_pod_is_rejected_naming_the_field_and_the_ways_out(spec, field):
    result = judge(pod(**spec), known=NODES)
    denial = result.decision.denial()
    assert (result.verdict, result.decision.patch) == ("rejected", [])
    assert denial.startswith(field)
    assert "accelgate.io/allow" in denial
    assert len(denial) < 320


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"nodeSelector": {PRESENT: "false"}},
        {"nodeName": "cpu-1", **AIMED},
        {"nodeSelector": {INSTANCE_TYPE: "m5.large"}, **AIMED},
        {"nodeSelector": {"karpenter.k8s.aws/instance-category": "c"}, "tolerations": EVERYTHING},
        {"affinity": pinned("cpu-1"), **AIMED},
        {"affinity": pinned("not-known"), "tolerations": EVERYTHING},
        {"nodeName": "not-known", "tolerations": EVERYTHING},
        {"affinity": required({}), "tolerations": EVERYTHING},
        {"affinity": required([need(INSTANCE_TYPE, "In", "m5.large", "g5.xlarge")])},
        {"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]},
    ],
)
def test_a_pod_that_cannot_get_there_is_untouched(spec):
    assert judge(pod(**spec), known=NODES).decision[::2] == ("untouched", [])


def test_a_pod_that_tolerates_everything_is_fenced_not_denied():
    result = judge(pod(tolerations=EVERYTHING))
    assert (result.verdict, result.codes) == ("fenced", ["tolerates-everything"])
    assert [
        result.admits("m5.large"),
        result.admits("g5.xlarge"),
        result.admits("trn1.2xlarge"),
        result.admits(labels={PRESENT: "true"}),
    ] == [True, False, False, False]


def test_a_fence_is_safe_for_karpenter():
    for each in judge(pod(tolerations=EVERYTHING)).terms[0]["matchExpressions"]:
        assert each["operator"] == ("NotIn" if each["key"] == INSTANCE_TYPE else "DoesNotExist")
        assert not each["key"].startswith(("karpenter", "eks.amazonaws.com"))


def test_a_toleration_that_the_api_server_added_for_zero_is_drift():
    assert judge(pod({GPU: "0"}, **AIMED)).codes == ["zero-request"]
    assert judge(pod({GPU: "0"}, tolerations=[{"key": GPU, "value": "true"}, GPU_TOLERATION])).verdict == "rejected"


def test_tolerations_are_matched_against_the_pools_real_taint():
    no_execute = policy(pool(labels={"role": "gpu"}, taints=["gpu=yes:NoExecute"]))
    tolerations = (
        {"operator": "Exists", "effect": "NoExecute"},
        {"key": "gpu", "value": "yes"},
        {"key": "gpu", "value": "no"},
    )
    assert [judge(pod(tolerations=[each]), no_execute).verdict for each in tolerations] == [
        "fenced",
        "fenced",
        "untouched",
    ]


def test_an_untainted_pool_fences_plain_pods_and_spares_cpu_nodes_that_share_its_key():
    result = judge(pod(), UNTAINTED)
    assert result.terms == [{"matchExpressions": [need("role", "NotIn", "gpu")]}]
    assert judge(pod(nodeSelector={"role": "cpu"}, **AIMED), UNTAINTED).verdict == "untouched"
    assert judge(pod(nodeSelector={"role": "gpu"}), UNTAINTED).verdict == "rejected"


def test_a_taint_or_label_that_cpu_nodes_share_proves_nothing():
    task = pod(
        nodeSelector={"flyte.org/node-role": "worker"}, tolerations=[{"key": "flyte.org/node-role", "value": "worker"}]
    )
    assert judge(task, example_policy("flyte")).verdict == "untouched"
    spot = policy(pool(instanceTypes=["g5.xlarge"], labels={"karpenter.sh/capacity-type": "spot"}))
    assert judge(pod(nodeSelector={"karpenter.sh/capacity-type": "spot"}), spot).admits(
        "m5.large", {"karpenter.sh/capacity-type": "spot"}
    )


def test_a_pool_on_a_cpu_type_does_not_fence_that_type():
    assert judge(pod(tolerations=EVERYTHING), example_policy("elastic-inference")).admits(
        "c5.large", {"nodegroup": "general"}
    )


def test_a_fence_never_contradicts_the_pods_way_to_cpu_nodes():
    labels = {"k8s.amazonaws.com/accelerator": "none"}
    assert judge(pod(nodeSelector=labels, tolerations=EVERYTHING)).admits("m5.large", labels)


def test_a_pod_that_tries_to_stay_off_is_not_rejected():
    assert judge(pod(affinity=required([need(PRESENT, "DoesNotExist")]), **AIMED)).verdict == "fenced"


@pytest.mark.parametrize("own", [None, required([need(INSTANCE_TYPE, "NotIn", "g4dn.xlarge")], {})])
def test_our_fence_alone_is_lifted_when_a_gpu_is_added_later(own):
    fenced = judge(pod(tolerations=EVERYTHING, affinity=own)).pod
    theirs = need(INSTANCE_TYPE, "NotIn", "p2.xlarge")
    if own:
        required_terms(fenced["spec"])[0]["matchExpressions"].append(theirs)
    fenced["spec"]["containers"] = [container({GPU: 1})]
    result = judge(fenced)
    assert result.terms == (own and [{"matchExpressions": [need(INSTANCE_TYPE, "NotIn", "g4dn.xlarge"), theirs]}, {}])
    assert "fence=" not in result.pod["metadata"]["annotations"]["accelgate.io/applied"]


def test_a_fenced_pod_that_is_then_aimed_is_rejected_not_stranded():
    fenced = judge(pod(tolerations=EVERYTHING)).pod
    fenced["spec"]["nodeSelector"] = {PRESENT: "true"}
    assert judge(fenced).verdict == "rejected"


def test_the_policy_can_swap_the_actions_where_a_fence_can_work():
    swapped = policy(guard={"aimed": "fence", "drifting": "reject"})
    specs = (AIMED, {"nodeSelector": {PRESENT: "true"}}, {"nodeName": "gpu-1"}, {"tolerations": EVERYTHING})
    assert [judge(pod(**spec), swapped, NODES).verdict for spec in specs] == [
        "fenced",
        "rejected",
        "rejected",
        "rejected",
    ]


@pytest.mark.parametrize("namespace", ["kube-system", "calico-system", "extra"])
def test_an_excluded_namespace_is_exempt_even_with_a_gpu(namespace):
    assert judge(pod({GPU: 1}), policy(excludedNamespaces=["extra"]), namespace=namespace).decision[::2] == (
        "exempt",
        [],
    )


def test_node_bound_mountpoint_pods_are_left_alone():
    assert judge(pod(affinity=pinned("gpu-1"), tolerations=EVERYTHING), known=NODES, namespace="mount-s3").decision[
        ::2
    ] == ("exempt", [])


@pytest.mark.parametrize(
    ("metadata", "requester"),
    [(owned_by("DaemonSet"), DAEMONSET_CONTROLLER), ({"annotations": {MIRROR_ANNOTATION: "x"}}, "system:node:gpu-1")],
)
def test_owners_and_mirrors_are_trusted_only_from_their_requester(metadata, requester):
    raw = pod(metadata=metadata, **AIMED)
    assert judge(raw, requester=requester).decision[::2] == ("exempt", [])
    assert judge(raw).verdict == "rejected"


def test_a_daemonset_pod_is_not_denied_even_for_a_malformed_annotation():
    raw = pod(metadata=owned_by("DaemonSet"), annotations={"accelgate.io/gpu": "x"})
    assert judge(raw, requester=DAEMONSET_CONTROLLER).verdict == "exempt"


@pytest.mark.parametrize(
    "more",
    [
        {"annotations": {"accelgate.io/allow": "pre-pulls images"}},
        {"metadata": {"name": "node-debugger-gpu-1-x"}},
        {"serviceAccountName": "nvidia-operator-validator"},
    ],
)
def test_self_declared_exemptions_can_be_switched_off(more):
    raw, strict = pod(nodeName="gpu-1", **more), policy(guard={"selfDeclaredExemptions": False})
    assert judge(raw, known=NODES).verdict == "exempt"
    assert "ask for an exemption" in judge(raw, strict, NODES).decision.denial()


def test_nvidias_validator_is_known_by_its_requester():
    raw, strict = (
        pod(serviceAccountName="nvidia-operator-validator", **AIMED),
        policy(guard={"selfDeclaredExemptions": False}),
    )
    assert judge(raw, strict, requester="system:serviceaccount:team:nvidia-operator-validator").verdict == "exempt"


def test_an_empty_reason_allows_nothing():
    assert judge(pod(annotations={"accelgate.io/allow": " "}, **AIMED)).verdict == "rejected"


def test_an_operators_exemption_needs_all_of_its_parts():
    rules = policy(exemptions=[{"namespaces": ["te*"], "labels": {"app": "warm"}}])
    warm = pod(metadata={"labels": {"app": "warm"}}, **AIMED)
    verdicts = [judge(warm, rules), judge(warm, rules, namespace="web"), judge(pod(**AIMED), rules)]
    assert [each.verdict for each in verdicts] == ["exempt", "rejected", "rejected"]


def test_a_pod_with_very_many_terms_is_softly_fenced():
    result = judge(pod(tolerations=EVERYTHING, affinity=required(*[[need("zone", "In", "a")]] * 101)))
    assert (result.verdict, result.codes) == ("fenced", ["soft", "tolerates-everything"])


def test_one_accelerators_pool_says_nothing_of_anothers_nodes():
    neuron_only = policy(pool("trn", "neuron", labels={"karpenter.sh/nodepool": "trn"}, taints=["a:NoSchedule"]))
    assert judge(pod(nodeSelector={"karpenter.sh/nodepool": "gpu"}, **AIMED), neuron_only).verdict == "rejected"


def test_a_marker_that_cpu_nodes_have_is_fenced_by_value():
    result = judge(
        pod(affinity=required([need(PRESENT, "In", "false", "true")])), policy(pool(labels={PRESENT: "true"}))
    )
    assert [result.admits(labels={PRESENT: value}) for value in ("false", "true")] == [True, False]


@pytest.mark.parametrize(
    "wanted", [need("vpc.amazonaws.com/efa.present", "Exists"), need("karpenter.k8s.aws/instance-category", "In", "dl")]
)
def test_a_pod_with_no_way_to_cpu_nodes_is_rejected_not_fenced(wanted):
    assert (
        judge(pod(affinity=required([wanted]), tolerations=EVERYTHING), example_policy("trainium-efa")).verdict
        == "rejected"
    )


def test_no_fence_is_added_that_could_not_be_lifted():
    assert judge(pod(tolerations=EVERYTHING, annotations={"a": "x" * (256 * 1024 - 10)})).codes == ["annotations-full"]


def test_a_deleted_node_leaves_its_replacements_hostname():
    old, new = (node(name, "g5.xlarge", {HOSTNAME: "host"}) for name in ("old", "new"))
    known = snapshot(old, new)
    known.drop("Node", old)
    assert judge(pod(nodeSelector={HOSTNAME: "host"}), known=known).verdict == "rejected"
