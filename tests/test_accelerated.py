"""What a pod that requests an accelerator gets."""

import re

import pytest

from tests.builders import (
    CORE,
    DEFAULT,
    EFA,
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    NEURON,
    PRESENT,
    container,
    example_policy,
    judge,
    need,
    owned_by,
    pod,
    policy,
    pool,
    required,
    snapshot,
)
from webhook.decision.record import RECORD
from webhook.kube.pods import DAEMONSET_CONTROLLER
from webhook.kube.selectors import INSTANCE_TYPE, PREFERRED

FLYTE, TRAINIUM = example_policy("flyte"), example_policy("trainium-efa")
T4 = {"k8s.amazonaws.com/accelerator": "nvidia-tesla-t4"}
ONE_POOL = policy(
    pool(labels={"role": "gpu"}, instanceTypes=["g5.12xlarge"], taints=["dedicated=gpu:NoSchedule"]),
    steering="declared",
)


@pytest.mark.parametrize(
    ("resource", "taint"),
    [
        *[
            (name, GPU)
            for name in (
                GPU,
                "nvidia.com/gpu.shared",
                "nvidia.com/mig-1g.5gb",
                "nvidia.com/gpumem",
                "volcano.sh/vgpu-number",
                "deviceclass.resource.kubernetes.io/gpu.nvidia.com",
            )
        ],
        *[(name, NEURON) for name in (NEURON, CORE, "aws.amazon.com/neurondevice")],
        ("amd.com/cpx_nps4", "amd.com/gpu"),
        ("habana.ai/gaudi", "habana.ai/gaudi"),
        ("google.com/tpu", "google.com/tpu"),
    ],
)
def test_each_resource_gets_its_accelerators_toleration(resource, taint):
    result = judge(pod({resource: "1"}))
    assert result.verdict == "accelerated"
    assert {"key": taint, "operator": "Exists", "effect": "NoSchedule"} in result.pod["spec"]["tolerations"]


@pytest.mark.parametrize(
    "limits", [{GPU: "0"}, {GPU: "0m"}, {"vpc.amazonaws.com/pod-eni": 1}, {"nvidia.com/priority": 1}]
)
def test_these_are_no_accelerator_request(limits):
    assert judge(pod(limits)).decision == ("untouched", [], [])


def test_an_init_container_counts():
    assert judge(pod(initContainers=[container({GPU: 1}, "init")])).verdict == "accelerated"


def test_a_kai_pod_is_accelerated_and_never_gets_a_limit():
    result = judge(pod(annotations={"gpu-fraction": "0.5", "accelgate.io/gpu": "1"}))
    assert (result.verdict, result.tolerated, result.limits()) == ("accelerated", [GPU], None)
    assert judge(pod(annotations={"gpu-fraction": "0.0"})).verdict == "untouched"


def test_all_of_neurons_taints_are_tolerated():
    assert judge(pod({NEURON: 1})).tolerated == [NEURON, CORE, "aws.amazon.com/neurondevice"]


@pytest.mark.parametrize("own", [EVERYTHING, [GPU_TOLERATION], [{"key": GPU, "operator": "Exists"}]])
def test_no_toleration_is_added_again(own):
    assert judge(pod({GPU: 1}, tolerations=own)).pod["spec"]["tolerations"] == own


def test_without_a_pool_no_label_is_required():
    result = judge(pod({GPU: 1}))
    assert result.pod["spec"]["affinity"] == {
        "nodeAffinity": {PREFERRED: [{"weight": 1, "preference": {"matchExpressions": [need(PRESENT, "Exists")]}}]}
    }


def test_a_pod_with_two_kinds_of_accelerator_gets_tolerations_only():
    result = judge(pod({GPU: 1}, annotations={"accelgate.io/neuron": "1"}))
    assert {GPU, NEURON} <= set(result.tolerated)
    assert "affinity" not in result.pod["spec"]


def test_no_preference_joins_several_required_terms():
    affinity = required([need("zone", "In", "a")], [need("zone", "In", "b")])
    assert judge(pod({GPU: 1}, affinity=affinity)).pod["spec"]["affinity"] == affinity


def test_pool_affinity_is_anded_into_each_term_that_is_not_empty():
    linux, zone = need("kubernetes.io/os", "In", "linux"), need("zone", "In", "a")
    result = judge(pod({GPU: 1}, affinity=required([linux], {}, [zone])), ONE_POOL)
    role = need("role", "In", "gpu")
    assert result.terms == [{"matchExpressions": [linux, role]}, {}, {"matchExpressions": [zone, role]}]


def test_no_affinity_unless_a_pool_provably_meets_the_pods_selection():
    result = judge(pod({GPU: 1}, nodeSelector={"zone": "a"}), ONE_POOL)
    assert (result.terms, result.tolerated) == (None, [GPU, "dedicated"])


def test_the_authors_choice_of_other_nodes_wins():
    result = judge(pod({GPU: 1}, nodeSelector={INSTANCE_TYPE: "p5.48xlarge"}), ONE_POOL)
    assert (result.terms, result.tolerated, result.codes[-1]) == (None, [GPU], "no-pool")


def test_only_pools_that_can_hold_the_pod_are_required():
    result = judge(pod({GPU: 4}), policy(*FLYTE.settings.as_written()["pools"], steering="declared"))
    assert result.tolerated == [GPU, "flyte.org/node-role"]
    assert [result.admits(each, T4) for each in ("g4dn.xlarge", "g4dn.12xlarge", None)] == [False, True, True]


@pytest.mark.parametrize("limits", [{GPU: 8}, {"nvidia.com/mig-1g.5gb": 1}, {GPU: 1, EFA: 2}])
def test_a_pod_that_no_pool_can_hold_is_warned_and_not_steered(limits):
    result = judge(pod(limits), FLYTE)
    assert (result.terms, result.codes[-1]) == (None, "no-pool")
    assert "flyte.org/node-role" in result.tolerated


def test_a_pools_own_figures_beat_the_table():
    sliced = policy(pool(instanceTypes=["g4dn.xlarge"], resources={GPU: 4}), steering="declared")
    assert judge(pod({GPU: 4}), sliced).terms == [{"matchExpressions": [need(INSTANCE_TYPE, "In", "g4dn.xlarge")]}]


def test_a_fractional_gpu_type_holds_one_gpu():
    assert judge(pod({GPU: 1}), policy(pool(instanceTypes=["g6f.large"]), steering="declared")).terms


def test_pools_with_different_labels_are_alternatives_up_to_a_limit():
    two = policy(pool("a", labels={"a": "1"}), pool("b", labels={"b": "1"}), steering="declared")
    result = judge(pod({GPU: 1}), two)
    assert [result.admits(labels=each) for each in ({"a": "1"}, {"b": "1"}, {})] == [True, True, False]
    many = required(*[[need("kubernetes.io/os", "In", "linux")]] * 51)
    assert judge(pod({GPU: 1}, affinity=many), two).pod["spec"]["affinity"] == many


@pytest.mark.parametrize("own", [[], [{"key": "team-3", "operator": "Exists"}]])
def test_each_of_many_pools_taints_is_tolerated_once(own):
    teams = [f"team-{number}" for number in range(12)]
    many = policy(*(pool(team, labels={"team": team}, taints=[f"{team}:NoSchedule"]) for team in teams))
    assert sorted(judge(pod({GPU: 1}, tolerations=[GPU_TOLERATION, *own]), many).tolerated) == sorted([GPU, *teams])


def test_a_reserved_pool_serves_only_its_namespaces():
    pools = policy(
        pool("open", labels={"role": "gpu"}),
        pool("ml", labels={"role": "ml"}, taints=["ml:NoSchedule"], namespaces=["ml-*"]),
    )
    inside, outside = (judge(pod({GPU: 1}), pools, namespace=each) for each in ("ml-1", "web"))
    assert (inside.tolerated, inside.admits(labels={"role": "ml"})) == ([GPU, "ml"], True)
    assert (outside.tolerated, outside.admits(labels={"role": "ml"})) == ([GPU], False)


@pytest.mark.parametrize("rules", [DEFAULT, ONE_POOL])
def test_daemonset_and_nodename_pods_get_no_affinity(rules):
    daemon = judge(pod({GPU: 1}, metadata=owned_by("DaemonSet")), rules, requester=DAEMONSET_CONTROLLER)
    pinned = judge(pod({GPU: 1}, nodeName="n", annotations={"accelgate.io/model": "a10g"}), rules)
    for result in (daemon, pinned):
        assert GPU in result.tolerated
        assert "affinity" not in result.pod["spec"]


def test_a_request_gets_its_limit_and_unequal_values_are_left():
    assert judge(pod(containers=[container(requests={GPU: "2"})])).limits() == {GPU: "2"}
    unequal = judge(pod(containers=[container({GPU: 3}, requests={GPU: 1})]))
    assert (unequal.pod["spec"]["containers"], unequal.codes[-1]) == (
        [container({GPU: 3}, requests={GPU: 1})],
        "unequal-amounts",
    )


ARGO = [container(name="wait"), container(name="main")]


@pytest.mark.parametrize(
    ("containers", "annotations", "position"),
    [
        ([container()], {}, 0),
        (ARGO, {"accelgate.io/container": "main"}, 1),
        (ARGO, {"kubectl.kubernetes.io/default-container": "main"}, 1),
        ([container(name="wait"), container({EFA: 1})], {"kubectl.kubernetes.io/default-container": "wait"}, 1),
    ],
)
def test_a_count_annotation_sets_request_and_limit(containers, annotations, position):
    result = judge(pod(containers=containers, annotations={"accelgate.io/gpu": "2", **annotations}))
    resources = result.pod["spec"]["containers"][position]["resources"]
    assert resources["requests"][GPU] == resources["limits"][GPU] == "2"


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        *[(pod(annotations={"accelgate.io/gpu": bad}), "accelgate.io/gpu") for bad in ("two", "-1", "1.5", "", "1e9")],
        (pod(annotations={"accelgate.io/efa": "all"}), '"auto"'),
        (
            pod(containers=ARGO, annotations={"accelgate.io/gpu": "1"}),
            "wait, main. Name one in the annotation accelgate.io/container",
        ),
        (pod(annotations={"accelgate.io/gpu": "1", "accelgate.io/container": "mian"}), "Name one of main"),
        (pod({GPU: 1}, annotations={"accelgate.io/gpu": "2"}), "Make them equal"),
        (pod({GPU: 1}, annotations={"accelgate.io/model": "a1000"}), "nearest known one is a100"),
        (pod({GPU: 1}, annotations={"accelgate.io/model": "trainium"}), "not a model of nvidia"),
        (pod({NEURON: 16}, annotations={"accelgate.io/efa": "auto"}), "any instance type"),
        (pod(annotations={"accelgate.io/efa": "auto"}), "requests no accelerator"),
    ],
)
def test_a_request_that_cannot_be_met_is_denied_with_the_reason(raw, words):
    result = judge(raw)
    assert (result.verdict, result.decision.patch) == ("rejected", [])
    assert words in result.decision.denial()


def test_a_model_requires_its_instance_types():
    result = judge(pod({GPU: 1}, annotations={"accelgate.io/model": "A100, h100"}))
    assert result.terms == [
        {"matchExpressions": [need(INSTANCE_TYPE, "In", "p4d.24xlarge", "p4de.24xlarge", "p5.48xlarge", "p5.4xlarge")]}
    ]


def test_a_model_yields_to_the_authors_selector():
    result = judge(pod({GPU: 1}, annotations={"accelgate.io/model": "h100"}, nodeSelector={INSTANCE_TYPE: "g5.xlarge"}))
    assert (result.terms, result.codes[-1]) == (None, "model-ignored")


def test_a_model_outside_the_declared_pools_is_not_tied_to_them():
    assert judge(pod({GPU: 1}, annotations={"accelgate.io/model": "h100"}), FLYTE).admits("p5.48xlarge")


@pytest.mark.parametrize(
    ("limits", "annotation", "interfaces"),
    [
        ({NEURON: 16}, None, "8"),
        ({CORE: 32}, None, "8"),
        ({NEURON: 8}, None, None),
        ({NEURON: 8}, "auto", "4"),
        ({NEURON: 16}, "0", None),
        ({NEURON: 16}, "2", "2"),
        ({NEURON: 16, EFA: "1"}, "auto", "1"),
    ],
)
def test_efa_is_sized_from_the_policy_with_no_nodes(limits, annotation, interfaces):
    result = judge(pod(limits, annotations=annotation and {"accelgate.io/efa": annotation}), TRAINIUM)
    assert result.limits() == limits | ({EFA: interfaces} if interfaces else {})
    assert "env" not in result.pod["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("instance_type", "limits", "interfaces"),
    [("trn1n.32xlarge", {NEURON: 16}, "16"), ("ml.p5.48xlarge", {GPU: 2}, "8")],
)
def test_efa_is_sized_from_the_instance_type_that_a_pod_selects(instance_type, limits, interfaces):
    raw = pod(limits, annotations={"accelgate.io/efa": "auto"}, nodeSelector={INSTANCE_TYPE: instance_type})
    assert judge(raw).limits()[EFA] == interfaces


def test_efa_that_cannot_be_sized_denies_only_a_pod_that_asked():
    mixed = policy(pool("trn", "neuron", instanceTypes=["trn1.32xlarge", "trn1n.32xlarge"], efa="auto"))
    unasked = judge(pod({NEURON: 16}), mixed)
    assert (unasked.verdict, unasked.limits(), unasked.codes[-1]) == ("accelerated", {NEURON: 16}, "efa-unsized")
    assert (
        "8 on trn1.32xlarge, 16 on trn1n.32xlarge"
        in judge(pod({NEURON: 16}, annotations={"accelgate.io/efa": "auto"}), mixed).decision.denial()
    )
    assert (
        "less than one" in judge(pod({NEURON: 1}, annotations={"accelgate.io/efa": "auto"}), TRAINIUM).decision.denial()
    )


def test_a_pools_efa_count_and_hugepages():
    own = policy(
        pool("trn", "neuron", instanceTypes=["trn2.48xlarge"], efa="auto", resources={EFA: 15}, hugepages2Mi="5120Mi")
    )
    assert judge(pod({NEURON: 16, "cpu": 1}), own).limits() == {
        NEURON: 16,
        "cpu": 1,
        EFA: "15",
        "hugepages-2Mi": "5120Mi",
    }
    assert judge(pod({NEURON: 16}), own).codes[-1] == "hugepages-skipped"
    assert judge(pod({CORE: 64}, annotations={"accelgate.io/efa": "auto"}), own).verdict == "rejected"


def test_efa_does_not_imply_a_gpu():
    result = judge(pod(containers=[container(requests={EFA: "1"})]), TRAINIUM)
    assert (result.verdict, result.limits(), result.tolerated) == ("untouched", {EFA: "1"}, [EFA, "aws.amazon.com/efa"])
    assert "affinity" not in result.pod["spec"]
    assert judge(pod({EFA: 1}, tolerations=[GPU_TOLERATION])).verdict == "rejected"
    assert judge(pod({EFA: 1}, tolerations=EVERYTHING)).verdict == "fenced"


def test_null_parents_are_created():
    raw = {
        "metadata": None,
        "spec": {
            "containers": [{"resources": {"requests": {GPU: 1}, "limits": None}}],
            "tolerations": None,
            "affinity": {"nodeAffinity": None},
        },
    }
    result = judge(raw, ONE_POOL)
    assert (result.limits(), result.tolerated, len(result.terms)) == ({GPU: 1}, [GPU, "dedicated"], 1)


def test_one_annotation_records_what_was_done_if_there_is_room():
    result = judge(pod(annotations={"accelgate.io/gpu": "1"}), ONE_POOL)
    record = re.sub("@[0-9a-f]{8}", "", result.pod["metadata"]["annotations"][RECORD])
    assert record == f"pools=gpu; affinity=role; tolerations={GPU}, dedicated; limits={GPU}"
    full = judge(pod({GPU: 1}, annotations={"a": "x" * (256 * 1024 - 10)}))
    assert (list(full.pod["metadata"]["annotations"]), full.tolerated) == (["a"], [GPU])


def claim(kind, request):
    spec = {"devices": {"requests": [request]}}
    return {
        "kind": kind,
        "metadata": {"name": "c", "namespace": "team"},
        "spec": {"spec": spec} if "Template" in kind else spec,
    }


@pytest.mark.parametrize(
    ("request_", "verdict"),
    [
        ({"exactly": {"deviceClassName": "gpu.nvidia.com"}}, "accelerated"),
        ({"deviceClassName": "neuron.aws.com"}, "accelerated"),
        ({"deviceClassName": "big-gpus"}, "accelerated"),
        (
            {"firstAvailable": [{"deviceClassName": "gpu.nvidia.com"}, {"deviceClassName": "mig.nvidia.com"}]},
            "accelerated",
        ),
        (
            {"firstAvailable": [{"deviceClassName": "gpu.nvidia.com"}, {"deviceClassName": "cpu.example.com"}]},
            "unknown",
        ),
        ({"deviceClassName": "efa.networking.k8s.aws"}, "unknown"),
    ],
)
@pytest.mark.parametrize("kind", ["ResourceClaim", "ResourceClaimTemplate"])
def test_dra_claims(kind, request_, verdict):
    custom = {
        "kind": "DeviceClass",
        "metadata": {"name": "big-gpus"},
        "spec": {"selectors": [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]},
    }
    raw = pod(resourceClaims=[{"name": "x", f"r{kind[1:]}Name": "c"}], tolerations=[GPU_TOLERATION])
    known = snapshot(claim(kind, request_), custom)
    assert judge(raw, known=known).verdict == verdict
    assert judge(raw, known=known, namespace="other").verdict == "unknown"


@pytest.mark.parametrize("selector", [T4, {"nvidia.com/gpu.product": "Tesla-T4"}, {"kubernetes.io/hostname": "n"}])
def test_a_model_yields_to_a_chosen_pool_product_or_node(selector):
    result = judge(pod({GPU: 1}, annotations={"accelgate.io/model": "a100"}, nodeSelector=selector), FLYTE)
    assert "model-ignored" in result.codes
    assert "p4d" not in str(result.terms)


def test_efa_is_sized_for_a_pod_that_selects_a_zone():
    zone = {"topology.kubernetes.io/zone": "a"}
    assert judge(pod({NEURON: 16}, nodeSelector=zone | {INSTANCE_TYPE: "trn1.32xlarge"}), TRAINIUM).limits()[EFA] == "8"
    assert (
        judge(pod({NEURON: 16}, nodeSelector=zone, annotations={"accelgate.io/efa": "auto"}), TRAINIUM).limits()[EFA]
        == "8"
    )
    assert judge(pod({NEURON: 16}, nodeSelector=zone), TRAINIUM).limits()[EFA] == "8"
    # A pod that selects a label which the policy doesn't mention is not steered, so it may leave the declared pools.
    declared = policy(*TRAINIUM.settings.as_written()["pools"], steering="declared")
    assert judge(pod({NEURON: 16}, nodeSelector=zone), declared).codes[-1] == "efa-unsized"


def test_an_allowed_pod_still_gets_the_efa_that_it_asks_for():
    result = judge(pod(annotations={"accelgate.io/efa": "1", "accelgate.io/allow": "network test"}))
    assert (result.verdict, result.limits()) == ("exempt", {EFA: "1"})


def test_our_pool_affinity_is_withdrawn_when_a_later_webhook_selects_other_nodes():
    steered = judge(pod({GPU: 1}), ONE_POOL).pod
    steered["spec"]["nodeSelector"] = {"role": "other"}
    assert judge(steered, ONE_POOL).terms is None


@pytest.mark.parametrize("raw", [pod({GPU: 1}, annotations={"accelgate.io/model": "t4"}), pod(tolerations=EVERYTHING)])
def test_editing_a_patch_does_not_change_the_next_one(raw):
    def wreck(value):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list):
                wreck(item)
        value.clear()

    first = judge(raw, FLYTE)
    wreck(first.decision.patch)
    assert judge(raw, FLYTE).pod == first.pod
