"""Where a pod can run, and what admission and the scan make of that. tests/autoscaler asks the real programs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import (
    EFA,
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    NEURON,
    PRESENT,
    container,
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
    workload,
)
from tests.scanned import KARPENTER, running, scan
from webhook.capacity.changes import Changes
from webhook.capacity.fit import Answer, fit
from webhook.capacity.instances import instance_table, names_of
from webhook.capacity.needs import Needs
from webhook.kube.pods import effective_amounts, extended_asks, pod_requests
from webhook.kube.selectors import ARCH, HOSTNAME, INSTANCE_TYPE, OS, ZONE, Requirement
from webhook.kube.snapshot import Node

AWS, AUTO, GROUP = "karpenter.k8s.aws/instance-", "eks.amazonaws.com/instance-", "eks.amazonaws.com/nodegroup"
TAINT, CAPACITY_TYPE = f"{GPU}:NoSchedule", "karpenter.sh/capacity-type"
GENERAL, UP_TO_8 = need(f"{AWS}category", "In", "c", "m", "r"), need(f"{AWS}cpu", "Lt", "9")
UNTAINTED = nodepool("gpu", families("g5"))


def sized(cpu="100m", memory="64Mi", **more):
    return pod(containers=[container(requests={"cpu": cpu, "memory": memory})], **more)


def cpu(*requirements, used=None, provider=None, **spec):
    made = nodepool("cpu", *(requirements or [GENERAL]), **spec) | {"status": {"resources": used or {}}}
    if provider:
        made["spec"]["template"]["spec"]["nodeClassRef"] = {"group": provider, "name": "default"}
    return made


def agent(cpus, **spec):
    return workload("DaemonSet", sized(cpus, **spec), "agent")


def best(raw, *objects):
    places, known = discovered(*objects).inventory.templates, snapshot(*objects)
    return min((fit(Needs.of(raw["spec"]), it, known.usage(it.name)) for it in places), key=lambda it: it.rank)


def admitted(raw, *objects, **more):
    return judge(raw, discovered(*objects, **more), snapshot(*objects))


@pytest.mark.parametrize(
    ("spec", "cpus"),
    [
        ({"initContainers": [container({"cpu": 3}, "init")]}, 3),
        ({"initContainers": [container({"cpu": 3}, "side", restartPolicy="Always")]}, 4),
        ({"initContainers": [container({"cpu": 2}, "a", restartPolicy="Always"), container({"cpu": 3}, "b")]}, 5),
        ({"resources": {"requests": {"cpu": 6}}}, 6),
        ({"resources": {"limits": {"cpu": 6}}}, 1),
        ({"resources": {"limits": {"cpu": 6}}, "containers": [container()]}, 6),
        ({"overhead": {"cpu": "250m"}}, 1.25),
    ],
)
def test_a_pods_whole_request(spec, cpus):
    assert pod_requests(pod({"cpu": 1}, **spec)["spec"]) == {"cpu": cpus, "pods": 1}


@pytest.mark.parametrize(
    ("raw", "objects", "code"),
    [
        (sized("7"), [cpu(GENERAL, UP_TO_8)], "fits"),
        (sized("7800m"), [cpu(GENERAL, UP_TO_8)], "tight"),
        (sized("8"), [cpu(GENERAL, UP_TO_8)], "too-large"),
        (sized("7"), [cpu(GENERAL, UP_TO_8), agent("1")], "too-large"),
        (sized("7"), [cpu(GENERAL, UP_TO_8), agent("1", nodeSelector={"role": "other"})], "fits"),
        (sized("7"), [cpu(GENERAL, UP_TO_8), agent("1", nodeSelector={ARCH: "arm64"})], "tight"),
        (sized("9"), [cpu(GENERAL, need(f"{AWS}size", "In", "large", "xlarge"))], "too-large"),
        (sized(memory="500Gi"), [cpu(families("c5"))], "too-large"),
        # A type that the table lacks never causes a no.
        (sized("2000"), [cpu()], "no-known-type"),
        (sized("100"), [cpu(families("m99"))], "unknown-type"),
        (sized("100"), [cpu(need(INSTANCE_TYPE, "In", "m5.large", "m99.large"))], "unknown-type"),
        (sized(nodeSelector={INSTANCE_TYPE: "m99.large"}), [cpu()], "unknown-type"),
        (sized(nodeSelector={INSTANCE_TYPE: "x99.large"}), [cpu()], "no-type"),
        (sized(nodeSelector={ARCH: "arm64"}), [cpu(families("m5"))], "no-type"),
        (pod({GPU: 1}), [cpu()], "too-large"),
        (pod({GPU: 1}), [nodepool("small", families("g6f"))], "uncounted"),
        (pod({"example.com/dongle": 1}), [cpu()], "uncounted"),
        (pod({EFA: 1}), [cpu()], "uncounted"),
        (pod({"ephemeral-storage": "50Gi"}), [cpu()], "disk"),
        # The limit must leave a whole node, and not only the pod.
        (sized("2"), [cpu(families("m5"), limits={"cpu": 7}, used={"cpu": 4})], "at-limit"),
        (sized("1"), [cpu(families("m5"), limits={"cpu": 7}, used={"cpu": 4})], "fits"),
        (sized("5"), [cpu(families("m5"), limits={"cpu": 7})], "over-limit"),
        (sized(), [cpu(limits={"nodes": 2}, used={"nodes": 2})], "at-limit"),
        (sized(), [cpu(replicas=2)], "static"),
        (sized(), [cpu(GENERAL | {"minValues": 3})], "fits"),
        (sized(), [cpu(need(f"{AWS}category", "In", "c", "m", "x0") | {"minValues": 3})], "min-values"),
        (sized(), [cpu(GENERAL, need(OS, "In", "windows"))], "operating-system"),
        (sized(nodeSelector={OS: "windows"}), [cpu()], "operating-system"),
        (sized(nodeSelector={ZONE: "eu-west-1a"}), [cpu()], "unknown-label"),
        (sized(nodeSelector={ZONE: "eu-west-1a"}), [cpu(GENERAL, need(ZONE, "In", "eu-west-1a"))], "fits"),
        (sized(volumes=[{"name": "a", "persistentVolumeClaim": {}}]), [cpu()], "unmodelled"),
        (sized(), [node("n", "m5.large")], "node-group"),
    ],
)
def test_the_reason_for_a_pool(raw, objects, code):
    assert best(raw, *objects).code == code


@pytest.mark.parametrize(
    ("raw", "more", "code", "answer"),
    [
        (sized("1"), {}, "fits", "yes"),
        (sized("2"), {}, "full", "no"),
        (sized("2", priority=1), {}, "preemption", "maybe"),
        (sized("5"), {}, "too-large", "no"),
        (sized(), {"taints": ["a:NoSchedule"]}, "taint", "no"),
        (sized(), {"taints": ["node.kubernetes.io/not-ready:NoSchedule"]}, "not-ready", "no"),
        (sized(), {"labels": {OS: "windows"}}, "operating-system", "maybe"),
        (sized(nodeSelector={"a": "b"}), {}, "selector", "no"),
        (pod(containers=[container(ports=[{"hostPort": 80}])]), {}, "unmodelled", "maybe"),
    ],
)
def test_the_reason_for_a_node(raw, more, code, answer):
    found = fit(Needs.of(raw["spec"]), Node.of(node("n", devices={"cpu": 4}, **more)), {"cpu": 3})
    assert (found.code, found.answer, "{" in found.message) == (code, answer, False)


@pytest.mark.parametrize(
    ("raw", "place"),
    [
        (sized("12"), cpu(GENERAL, UP_TO_8)),
        (pod(resources={"requests": {"cpu": "12"}}), cpu(GENERAL, UP_TO_8)),
        (sized("4", initContainers=[container({"cpu": 4}, "a", restartPolicy="Always")]), cpu(GENERAL, UP_TO_8)),
        (sized(nodeSelector={"eks.amazonaws.com/compute-type": "hybrid"}), cpu(provider="eks.amazonaws.com")),
        (sized(nodeSelector={"eks.amazonaws.com/compute-type": "auto"}), cpu(provider="karpenter.k8s.aws")),
        (sized(nodeSelector={f"{AUTO}generation": "5"}), cpu(provider="karpenter.k8s.aws")),
        (sized(nodeSelector={"karpenter.k8s.aws/ec2nodeclass": "big-disks"}), cpu(provider="karpenter.k8s.aws")),
        (sized(), cpu(need("karpenter.k8s.aws/capacity-reservation-type", "In", "capacity-block"))),
        (sized(), cpu(need(INSTANCE_TYPE, "Exists"), provider="karpenter.sagemaker.amazonaws.com")),
    ],
)
def test_a_pod_that_no_cpu_pool_can_take_is_not_fenced(raw, place):
    result = admitted(raw, UNTAINTED, place)
    assert (result.verdict, result.codes, result.decision.patch) == ("untouched", ["no-cpu-nodes"], [])


@pytest.mark.parametrize(
    "selector", [{ZONE: "basement"}, {CAPACITY_TYPE: "reserved"}, {"karpenter.k8s.aws/capacity-reservation-id": "cr-1"}]
)
def test_a_pod_that_no_cpu_pool_is_known_to_take_is_softly_fenced(selector):
    result = admitted(sized(nodeSelector=selector), UNTAINTED, cpu())
    assert (result.verdict, result.codes[0], result.terms) == ("fenced", "soft", None)


def test_a_declared_pool_strands_no_pod_beside_karpenters_cpu_pools():
    declared = policy(pool(labels={"karpenter.sh/nodepool": "gpu"}))
    assert admitted(sized("12"), UNTAINTED, cpu(GENERAL, UP_TO_8), rules=declared).verdict == "untouched"


@pytest.mark.parametrize("hidden", [{"provider": "karpenter.sagemaker.amazonaws.com"}, {}])
def test_a_nodepool_that_hides_its_types_is_a_cpu_place_once_a_cpu_node_is_seen(hidden):
    place = cpu(need(INSTANCE_TYPE, "Exists") if hidden else need(CAPACITY_TYPE, "In", "reserved"), **hidden)
    seen = node("n", "ml.m5.large" if hidden else "m5.large", {"karpenter.sh/nodepool": "cpu"})
    assert admitted(sized(), UNTAINTED, place, seen).codes == ["untainted-pool"]


def test_a_cpu_pool_at_its_limit_still_counts_and_the_author_is_told():
    full = cpu(limits={"cpu": 8}, used={"cpu": 8})
    result = admitted(sized(), UNTAINTED, full)
    assert (result.verdict, result.codes) == ("fenced", ["may-stay-pending", "untainted-pool"])
    assert "cpu: it is at its limit of 8 CPUs" in result.decision.reasons[0].cause
    assert admitted(sized(), UNTAINTED, full, nodepool("spare", families("m5"))).codes == ["untainted-pool"]


def test_a_nodepools_usage_rebuilds_no_policy_but_a_daemonset_does():
    known = snapshot(cpu(used={"cpu": 2}))
    changes = Changes(known)
    changes.take()
    known.put("NodePool", cpu(used={"cpu": 4}))
    assert (changes.take(), known.usage("cpu")) == (False, {"cpu": 4})
    known.put("DaemonSet", agent("1"))
    assert changes.take()


def test_a_pod_that_names_a_cpu_node_among_others_is_fenced():
    nodes = [node(name, kind, {HOSTNAME: name}) for name, kind in (("a", "g5.xlarge"), ("b", "m5.large"))]
    nodes[1]["metadata"]["labels"]["karpenter.sh/nodepool"] = "cpu"
    raw = sized(affinity=required([need(HOSTNAME, "In", "a", "b")]))
    assert admitted(raw, cpu(), *nodes).codes == ["untainted-pool"]


@pytest.mark.parametrize("label", [{"workload": "training"}, {"team": "vision"}, {"spot": "false"}])
def test_a_label_that_only_accelerator_nodepools_have_is_aim_whatever_its_wording(label):
    gpu, raw = nodepool("gpu", families("g5"), labels=label), sized(nodeSelector=label)
    assert admitted(raw, gpu, cpu()).codes == ["aimed-selector"]
    assert admitted(raw, gpu, cpu(labels=label)).verdict == "fenced"
    assert admitted(raw, gpu, cpu(), node("n", "m5.large", label)).verdict == "fenced"
    assert admitted(raw, gpu, node("n", "m5.large")).verdict == "untouched"  # a CPU group at zero may have it


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (pod({GPU: 8}), None),
        (pod({GPU: 16}), "gpu: it can't hold 16 nvidia.com/gpu"),
        (pod(annotations={"accelgate.io/gpu": "16"}), "can't hold 16 nvidia.com/gpu"),
        (pod({GPU: 1, "memory": "2Ti"}), "can't hold 2048 GiB of memory"),
        (pod({GPU: 1}, annotations={"accelgate.io/model": "a100"}), "no instance type meets"),
        (pod({GPU: 1}, nodeSelector={"card": "big"}), "card=big"),
        (pod({NEURON: 1}), "no known pool has neuron devices"),
        (pod({"nvidia.com/gpu.shared": 40}), None),
    ],
)
def test_a_pod_that_no_discovered_pool_can_take_is_warned(raw, words):
    result = admitted(raw, cpu(), nodepool("gpu", families("g5"), taints=[TAINT]))
    assert [words in it.cause for it in result.decision.reasons if it.code == "no-pool"] == ([True] if words else [])
    assert result.verdict == "accelerated"


def test_a_pool_at_its_limit_or_a_node_that_is_booting_is_no_reason_to_warn():
    full = nodepool("gpu", families("g5"), limits={GPU: 1}) | {"status": {"resources": {GPU: 1}}}
    checked = "sagemaker.amazonaws.com/node-health-status=Unschedulable:NoSchedule"
    booting = node("n", "g5.12xlarge", {GROUP: "gpu"}, [TAINT, checked, "example.com/driver-not-ready:NoSchedule"])
    assert [admitted(pod({GPU: 1}), each).codes for each in (full, booting)] == [["resource"], ["resource"]]


def test_declared_steering_beside_karpenter_holds_while_the_marker_is_false():
    declared = policy(pool(labels={PRESENT: "true"}, taints=[TAINT]), steering="declared")
    assert admitted(pod({GPU: 1}), cpu(), rules=declared).terms == [{"matchExpressions": [need(PRESENT, "Exists")]}]


def test_names_from_windows_auto_mode_and_fargate():
    windows = node("w", "g5.xlarge", {OS: "windows", GROUP: "win"})
    directx = pod({"directx.microsoft.com/display": 1}, tolerations=[GPU_TOLERATION])
    assert admitted(directx, windows).verdict == "unknown"
    assert admitted(sized(nodeSelector={OS: "windows"}), windows, cpu()).codes[0] == "soft"
    assert judge(sized(nodeSelector={f"{AUTO}accelerator-manufacturer": "aws"})).verdict == "rejected"
    assert admitted(sized(schedulerName="fargate-scheduler"), UNTAINTED).codes == []
    assert discovered(cpu(need(f"{AWS}gpu-count", "DoesNotExist"), need(f"{AWS}category", "In", "g", "m"))).pools == ()


def test_a_nodepools_types_follow_its_bounds_on_size():
    [found] = discovered(nodepool("gpu", families("g5", "p3"), UP_TO_8)).pools
    assert found.instance_types == ("g5.2xlarge", "g5.xlarge", "p3.2xlarge")


_requirements = st.sampled_from(
    [
        [GENERAL],
        [GENERAL, UP_TO_8],
        [families("m5", "t3")],
        [families("c7g")],
        [families("m99")],
        [GENERAL, need(OS, "In", "windows")],
        [GENERAL, need(ZONE, "In", "us-east-1a")],
        [need(CAPACITY_TYPE, "In", "reserved")],
    ]
)
_cpu_pools = st.builds(
    lambda requirements, more: cpu(*requirements, weight=50, **more),
    _requirements,
    st.sampled_from(
        [
            {},
            {"limits": {"cpu": 7}},
            {"limits": {"cpu": 64}, "used": {"cpu": 62}},
            {"taints": ["team=a:NoSchedule"]},
            {"labels": {"disk": "fast"}},
            {"replicas": 1},
        ]
    ),
)
_choices = st.sampled_from(
    [{}, {ARCH: "amd64"}, {OS: "linux"}, {"disk": "fast"}, {ZONE: "us-east-1a"}, {ZONE: "dc1"}, {f"{AWS}cpu": "48"}]
)
_sizes = st.tuples(st.sampled_from(["100m", "3", "7800m", "12", "40"]), st.sampled_from(["1Gi", "30Gi", "150Gi"]))


@given(_cpu_pools, _sizes, _choices, st.sampled_from([[], EVERYTHING]), st.sampled_from([[], [agent("1")]]))
def test_admission_and_the_scan_give_one_answer(place, size, selector, tolerations, agents):
    """Admission asks if a fenced pod has a CPU place, and the scan if a stray could move to one."""
    raw = sized(*size, nodeSelector=selector, tolerations=tolerations)
    gpu = nodepool("gpu", families("g5"), labels={"disk": "fast"} if place["spec"].get("replicas") else {})
    result = admitted(raw, gpu, place, *agents)
    if result.verdict == "rejected" or not result.codes:  # it is aimed, or can't reach the GPU pool
        return
    held = node("gpu", "g5.48xlarge", KARPENTER, devices={GPU: 8})
    [row] = scan(held, gpu, place, running(**raw["spec"]), *agents)["nodes"]
    at_limit = "at its limit" in result.decision.reasons[0].cause
    expected = {
        "no-cpu-nodes": {"held"},
        "may-stay-pending": {"held"} if at_limit else {"unknown"},
        "soft": {"held", "unknown", "free"},  # a NodePool may name a zone in which no CPU node has been seen
    }
    assert row["state"] in expected.get(result.codes[0], {"free", "unknown"})
    assert result.codes[0] != "soft" or row["state"] != "free" or ZONE in selector
    assert (row["state"] == "free") == (
        best(raw, place, *agents).answer is Answer.YES if row["state"] != "held" else False
    )


_accelerator_needs = st.sampled_from(
    [
        need(INSTANCE_TYPE, "In", "g5.xlarge", "p5.48xlarge"),
        need(INSTANCE_TYPE, "NotIn", "g5.xlarge"),
        need(f"{AWS}gpu-count", "Gt", "1"),
        need(f"{AWS}gpu-count", "In", "0"),
        need(f"{AWS}gpu-name", "NotIn", "t4"),
        need(f"{AWS}gpu-memory", "Gt", "30000"),
        need(f"{AWS}generation", "Lt", "5"),
        need(f"{AWS}cpu", "Lt", "9"),
        need(ARCH, "In", "arm64"),
        need("role", "In", "ml"),
        need("role", "DoesNotExist"),
    ]
)
_WIDE = discovered(
    nodepool("a", need(f"{AWS}gpu-manufacturer", "In", "nvidia"), labels={"role": "ml"}, taints=[TAINT]),
    nodepool("b", families("g5", "g5g", "g6f")),
)


@given(
    st.lists(st.lists(_accelerator_needs, min_size=1, max_size=2), min_size=1, max_size=2),
    st.sampled_from([0, 1, 4, 8]),
    st.sampled_from([[], [GPU_TOLERATION]]),
)
def test_the_index_rules_out_no_shape_that_fit_allows(terms, gpus, tolerations):
    spec = pod({GPU: gpus}, affinity=required(*terms), tolerations=tolerations)["spec"]
    needs, index = Needs.of(spec), _WIDE.index
    shapes = index.selected(needs.selection).possibly & index.tolerated(needs.tolerations) & index.in_pools
    shapes &= index.holding(effective_amounts(extended_asks(spec)))
    left = {(shape.pool.name, shape.instance_type) for shape in index.members(shapes)}
    for place in _WIDE.inventory.templates:
        for name in names_of(place.types):
            one_type = needs._replace(selection=needs.selection._replace(selector=[_is(name)]))
            assert (place.name, name) in left or fit(one_type, place).answer is Answer.NO


def _is(instance_type):
    return Requirement(INSTANCE_TYPE, "In", (instance_type,))


@pytest.mark.parametrize("key", ["topology.k8s.aws/zone-id", "topology.ebs.csi.aws.com/zone"])
def test_a_label_that_any_nodepool_can_set_is_no_aim(key):
    gpu = nodepool("gpu", families("p5"), need(key, "In", "use1-az4"), taints=[TAINT])
    assert admitted(sized(nodeSelector={key: "use1-az4"}), gpu, cpu()).verdict == "untouched"


def test_a_label_in_karpenters_domain_that_it_does_not_set_is_not_counted_on():
    raw = sized(nodeSelector={"karpenter.sh/provisioner-name": "old"})
    assert admitted(raw, UNTAINTED, cpu()).codes == ["no-cpu-nodes"]


def test_a_nodepools_running_nodes_are_places_too():
    offers = {"hugepages-2Mi": "1Gi", "ephemeral-storage": "95Gi"}
    running_cpu = node("c", "m5.large", {"karpenter.sh/nodepool": "cpu"}, devices=offers)
    pages, disk = (pod({name: "1Gi" if "huge" in name else "20Gi"}) for name in offers)
    assert [admitted(raw, UNTAINTED, cpu(), running_cpu).codes[0] for raw in (pages, disk)] == [
        "soft",
        "untainted-pool",
    ]
    one_gpu = nodepool("gpu", need(INSTANCE_TYPE, "In", "g5.xlarge"))
    sliced = node("g", "g5.xlarge", {"karpenter.sh/nodepool": "gpu"}, devices={GPU: 4})
    assert [admitted(pod({GPU: 2}), one_gpu, *up).codes[-1] for up in ([], [sliced])] == ["no-pool", "resource"]


def test_the_nodes_of_a_group_need_not_be_alike():
    small = node("a", "m5.large", {"disk": "ssd", HOSTNAME: "a"}, devices={"cpu": 2})
    others = [node("b", "m5.large", devices={"cpu": 2}), node("c", "m5.4xlarge", devices={"cpu": 16})]
    cluster = [node("g", "g5.4xlarge", {"disk": "ssd", HOSTNAME: "g"}, devices={"cpu": 16}), small, *others]
    pods = [
        sized("1", affinity=required([need("disk", "NotIn", "ssd"), need(INSTANCE_TYPE, "NotIn", "m5.4xlarge")])),
        sized("8", nodeSelector={"disk": "ssd"}),
        sized("8", affinity=required([need(HOSTNAME, "In", "a", "g")])),
    ]
    assert [admitted(raw, *cluster).verdict for raw in pods] == ["fenced", "untouched", "untouched"]
    assert admitted(sized("15"), *cluster, agent("2", nodeSelector={HOSTNAME: "g"})).verdict == "fenced"


def test_a_selection_that_is_too_long_is_not_worked_through():
    values = [f"v{number}" for number in range(10_000)]
    assert (
        best(sized(affinity=required([need("a", "In", *values), need("a", "NotIn", *values)])), cpu()).code
        == "too-long"
    )
    every_type = need(INSTANCE_TYPE, "In", *instance_table())
    assert best(sized(affinity=required([every_type])), cpu()).code == "fits"


def test_a_pod_is_held_to_the_architecture_that_its_caller_names():
    [place] = discovered(cpu(families("m6g"))).inventory.templates
    assert [fit(Needs.of(sized()["spec"])._replace(arch=it), place).answer for it in ("arm64", "amd64")] == [
        "yes",
        "no",
    ]


def test_an_answer_for_one_replica_does_not_outlast_its_pools_usage():
    empty, full = (cpu(limits={"cpu": 8}, used={"cpu": used}) for used in (0, 8))
    rules = discovered(UNTAINTED, empty)
    turns = [(sized(), empty), (sized(), full), (sized(), empty), (sized("9"), empty)]
    codes = [judge(raw, rules, snapshot(pool)).codes[0] for raw, pool in turns]
    assert codes == ["untainted-pool", "may-stay-pending", "untainted-pool", "no-cpu-nodes"]
