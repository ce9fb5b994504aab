"""Which fence a stray gets. tests/cluster and tests/autoscaler compare the outcomes on the real programs."""

import copy

import jsonpatch
import pytest

from tests.builders import (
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
    workload,
)
from webhook.capacity.remembered import seen_among
from webhook.decision.existing import decide_update, restoring_patch
from webhook.decision.record import RECORD
from webhook.kube import dig
from webhook.kube.selectors import ARCH, HOSTNAME, INSTANCE_TYPE, PREFERRED, REQUIRED, ZONE
from webhook.kube.snapshot import Node
from webhook.policy.model import Policy, with_discovery

A, B, C = (f"us-east-1{letter}" for letter in "abc")
GROUP, NODEPOOL, AWS = "eks.amazonaws.com/nodegroup", "karpenter.sh/nodepool", "karpenter.k8s.aws/instance-"
EBS_ZONE = "topology.ebs.csi.aws.com/zone"
SIZE = {"cpu": "4", "memory": "16Gi"}


def cpu_node(name, zone, taints=(), **labels):
    labels = {ZONE: zone, EBS_ZONE: zone, HOSTNAME: name, ARCH: "amd64", GROUP: "web"} | labels
    return node(name, "m5.xlarge", labels, taints, SIZE)


def gpu_node(zone, **labels):
    labels = {ZONE: zone, EBS_ZONE: zone, HOSTNAME: "gpu", ARCH: "amd64", GROUP: "ml"} | labels
    return node("gpu", "g5.12xlarge", labels, (), {GPU: "4"})


CPU_POOL = nodepool("cpu", need(f"{AWS}category", "In", "c", "m", "r"))
GPU_POOL = nodepool("gpu", families("g5"))
GROUPS = [cpu_node("cpu-a", A), cpu_node("cpu-b", B), gpu_node(C)]
KARPENTER = [CPU_POOL, GPU_POOL, cpu_node("cpu-a", A, **{NODEPOOL: "cpu"}), cpu_node("cpu-b", B, **{NODEPOOL: "cpu"})]
WITH_A_GPU_ZONE = [*KARPENTER, gpu_node(C, **{NODEPOOL: "gpu"})]
both_clusters = pytest.mark.parametrize("cluster", [GROUPS, WITH_A_GPU_ZONE], ids=["groups", "karpenter"])


def admitted(raw, *objects, **how):
    return judge(raw, discovered(*objects), snapshot(*objects), **how)


def preferences(result):
    return dig(result.pod, "spec", "affinity", "nodeAffinity", PREFERRED) or []


def fence_of(result):
    """From the pod itself. It also checks that the verdict, the reasons and the record agree."""
    record = dig(result.pod, "metadata", "annotations", RECORD) or ""
    if not result.verdict.is_fenced:
        assert (result.decision.patch, bool(result.decision.reasons[-1].fix)) == ([], True)
        return "none"
    is_soft = "soft" in result.codes
    assert record.startswith("soft-fence=" if is_soft else "fence=")
    assert result.admits("g5.12xlarge", {NODEPOOL: "gpu", GROUP: "ml", ZONE: C, ARCH: "amd64"}) <= is_soft
    assert bool(preferences(result)) >= is_soft
    return "soft" if is_soft else "firm"


def sized(**requests):
    return pod(containers=[container(requests=requests)])


def mounting(claim="data", **more):
    return pod(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": claim}}], **more)


def claim(**spec):
    return {"kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "team"}, "spec": spec}


def bound(*expressions, labels=None):
    affinity = {"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": list(expressions)}]}}}
    metadata = {"name": "disk", "labels": labels or {}}
    volume = {"kind": "PersistentVolume", "metadata": metadata, "spec": affinity if expressions else {}}
    return [claim(volumeName="disk"), volume]


def storage_class(**more):
    usual = {"provisioner": "ebs.csi.aws.com", "volumeBindingMode": "WaitForFirstConsumer"}
    return {"kind": "StorageClass", "metadata": {"name": "gp3"}, **usual, **more}


def among_its_own(key, **more):
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": "web"}}, **more}


def spread(key=ZONE, when="DoNotSchedule", **more):
    return pod(topologySpreadConstraints=[among_its_own(key, maxSkew=1, whenUnsatisfiable=when, **more)])


def apart(key=HOSTNAME):
    return pod(affinity={"podAntiAffinity": {REQUIRED: [among_its_own(key)]}})


NEAR = {"podAffinity": {REQUIRED: [among_its_own(ZONE)]}}
ON_PORT_80 = pod(containers=[container(ports=[{"containerPort": 80, "hostPort": 80}])])
UNBOUND = claim(storageClassName="gp3")


@both_clusters
@pytest.mark.parametrize(
    ("raw", "objects", "expected"),
    [
        (pod(), [], "firm"),
        (pod(tolerations=EVERYTHING), [], "firm"),
        (pod(nodeSelector={ZONE: A}), [], "firm"),
        (pod(nodeSelector={ZONE: C}), [], "soft"),
        (mounting(), bound(need(ZONE, "In", B)), "firm"),
        (mounting(), bound(need(EBS_ZONE, "In", B)), "firm"),
        (mounting(), bound(), "firm"),
        (mounting(), bound(need(HOSTNAME, "In", "cpu-a")), "firm"),
        (mounting(), bound(need(ZONE, "In", C)), "soft"),
        (mounting(), bound(need(EBS_ZONE, "In", C)), "soft"),
        (mounting(), bound(labels={"failure-domain.beta.kubernetes.io/zone": C}), "soft"),
        (mounting(), bound(labels={ZONE: f"{A}__{C}"}), "firm"),
        (mounting(), bound(need(HOSTNAME, "In", "gpu")), "none"),
        (mounting(), [], "soft"),
        (mounting(), [claim(volumeName="unread")], "soft"),
        (mounting(), [UNBOUND, storage_class()], "firm"),
        (mounting(), [UNBOUND, storage_class(volumeBindingMode="Immediate")], "soft"),
        (mounting(), [UNBOUND, storage_class(provisioner="kubernetes.io/no-provisioner")], "soft"),
        (
            mounting(),
            [UNBOUND, storage_class(allowedTopologies=[{"matchLabelExpressions": [{"key": ZONE, "values": [C]}]}])],
            "soft",
        ),
        (pod(volumes=[{"name": "v", "ephemeral": {"volumeClaimTemplate": UNBOUND}}]), [storage_class()], "firm"),
        (pod(affinity=NEAR), [], "soft"),
        (pod(affinity={"podAffinity": {REQUIRED: [among_its_own(HOSTNAME)]}}), [], "none"),
        (spread(minDomains=3), [], "soft"),
        (spread(nodeAffinityPolicy="Ignore"), [], "soft"),
        (spread("example.com/rack"), [], "soft"),
        (spread(when="ScheduleAnyway", nodeAffinityPolicy="Ignore"), [], "firm"),
        (spread(HOSTNAME), [], "firm"),
        (apart(ZONE), [], "soft"),
        (pod(runtimeClassName="nvidia"), [], "none"),
        (pod(containers=[container(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}])]), [], "none"),
    ],
)
def test_the_fence_follows_the_doubt(cluster, raw, objects, expected):
    assert fence_of(admitted(raw, *cluster, *objects)) == expected


def test_only_karpenter_counts_a_zone_that_the_fence_closes():
    assert fence_of(admitted(spread(), *GROUPS)) == "firm"
    assert fence_of(admitted(spread(), *WITH_A_GPU_ZONE)) == "soft"
    named = nodepool("more", families("g6"), need(ZONE, "In", C))
    assert fence_of(admitted(spread(), *KARPENTER, named)) == "soft"


@pytest.mark.parametrize("raw", [spread(), apart(ZONE)])
def test_an_accelerator_nodepool_that_lists_no_zones_may_have_one_without_cpu_types(raw):
    in_cpu_zones = nodepool("gpu", families("g5"), need(ZONE, "In", A, B))
    selecting = raw | {"spec": raw["spec"] | {"nodeSelector": {ZONE: A}}}
    assert fence_of(admitted(raw, *KARPENTER)) == "soft"
    assert fence_of(admitted(raw, *KARPENTER, in_cpu_zones)) == "firm"
    assert fence_of(admitted(selecting, *KARPENTER)) == "firm"


@pytest.mark.parametrize("key", [ZONE, HOSTNAME])
def test_a_spread_counts_a_cpu_node_that_the_pod_cannot_use(key):
    tainted = cpu_node("system", C, ["system=true:NoSchedule"], **{GROUP: "system"})
    assert fence_of(admitted(spread(key), *GROUPS, tainted)) == "soft"


@pytest.mark.parametrize("raw", [apart(), ON_PORT_80])
def test_a_pod_that_needs_a_node_of_its_own_needs_a_nodepool_that_can_launch_one(raw):
    at_its_limit = copy.deepcopy(CPU_POOL) | {"status": {"resources": {"cpu": "8"}}}
    at_its_limit["spec"]["limits"] = {"cpu": 8}
    clusters = KARPENTER, GROUPS, [at_its_limit, GPU_POOL]
    assert [fence_of(admitted(raw, *cluster)) for cluster in clusters] == ["firm", "soft", "soft"]


@pytest.mark.parametrize(
    "agent", [ON_PORT_80, pod(hostNetwork=True, containers=[container(ports=[{"containerPort": 80}])])]
)
def test_a_daemonset_has_the_port_on_every_new_node(agent):
    result = admitted(ON_PORT_80, *KARPENTER, workload("DaemonSet", agent))
    assert (fence_of(result), "host port 80" in result.decision.reasons[0].cause) == ("soft", True)


@pytest.mark.parametrize("taints", [[], ["karpenter.sh/unregistered:NoExecute"]])
def test_a_node_that_lacks_the_taint_of_its_nodepool_is_not_counted_on(taints):
    reserved = nodepool("cpu", families("m5"), taints=["team=search:NoSchedule"])
    assert fence_of(admitted(pod(), reserved, GPU_POOL, cpu_node("up", A, taints, **{NODEPOOL: "cpu"}))) == "soft"


@pytest.mark.parametrize(("minimum", "expected"), [(2, "firm"), (3, "soft")])
def test_min_values_count_only_the_types_that_the_fence_leaves(minimum, expected):
    types = need(INSTANCE_TYPE, "In", "m5.large", "c5.large", "g5.12xlarge") | {"minValues": minimum}
    assert fence_of(admitted(sized(cpu="1"), nodepool("all", types))) == expected
    running = cpu_node("up", A, **{NODEPOOL: "all"})
    assert fence_of(admitted(sized(cpu="1"), nodepool("all", types), running)) == expected


@pytest.mark.parametrize(
    ("bound_on_size", "requests", "expected"),
    [
        (need(f"{AWS}memory", "Lt", "40000"), {"memory": "60Gi"}, "none"),
        (need(f"{AWS}cpu", "Lt", "9"), {"cpu": "12"}, "none"),
        (need(f"{AWS}category", "In", "t"), {"memory": "60Gi"}, "soft"),
        (need(f"{AWS}category", "In", "m"), {"ephemeral-storage": "900Gi"}, "soft"),
        (need(f"{AWS}category", "In", "m"), {"memory": "60Gi"}, "firm"),
    ],
)
def test_a_size_that_no_known_type_has(bound_on_size, requests, expected):
    cpu = nodepool("cpu", bound_on_size, need(f"{AWS}gpu-count", "DoesNotExist"))
    assert fence_of(admitted(sized(**requests), cpu, GPU_POOL)) == expected


def test_a_limit_hides_no_doubt():
    full = nodepool("cpu", families("m5"), limits={"cpu": 100}) | {"status": {"resources": {"cpu": "100"}}}
    assert admitted(sized(cpu="1"), full, GPU_POOL).codes[0] == "may-stay-pending"
    assert fence_of(admitted(sized(cpu="1", **{"ephemeral-storage": "900Gi"}), full, GPU_POOL)) == "soft"


def test_a_group_whose_memory_is_too_close_to_tell():
    small = node("small", "m5.xlarge", {GROUP: "web"}, (), {"memory": "15800Mi"})
    assert fence_of(admitted(sized(memory="15850Mi"), small, gpu_node(C))) == "soft"


def test_without_discovery_the_cpu_places_still_count():
    rules = policy(pool(instanceTypes=["g5.12xlarge"]), discovery=False)
    results = [judge(sized(cpu=cpus), discovered(*GROUPS, rules=rules), snapshot(*GROUPS)) for cpus in ("1", "30")]
    assert list(map(fence_of, results)) == ["firm", "none"]


@pytest.mark.parametrize(
    ("owner", "facts", "expected"),
    [
        ("StatefulSet", {}, "soft"),
        ("ReplicaSet", {"can_rescue": True}, "soft"),  # which may be an operator's
        ("Deployment", {"can_rescue": True}, "soft"),  # which replaces no pod that only names it as its owner
        ("StatefulSet", {"can_rescue": True}, "firm"),
        ("Job", {"can_rescue": True}, "soft"),
        ("Job", {"autoscaled_groups": frozenset(["web"])}, "firm"),
        ("Job", {"autoscaled_groups": frozenset(["other"])}, "soft"),
    ],
)
def test_a_cpu_group_that_is_only_remembered(owner, facts, expected):
    known = snapshot(gpu_node(C))
    vars(known).update(facts)
    remembered = list(seen_among([Node.of(cpu_node("cpu-a", A))], {}, 1).values())
    rules = with_discovery(Policy(), known, remembered)
    assert fence_of(judge(pod(metadata=owned_by(owner)), rules, known)) == expected

    of_a_deployment = owned_by("ReplicaSet", "web-5d8f") | {"labels": {"pod-template-hash": "5d8f"}}
    known.autoscaled_groups = frozenset()  # so the group was deleted, which makes no new policy
    assert fence_of(judge(pod(metadata=of_a_deployment), rules, known)) == ("firm" if known.can_rescue else "soft")


def test_a_cordoned_node_that_the_pod_names_is_no_place():
    raw, cordoned = pod(affinity=required([need(HOSTNAME, "In", "cpu-a", "gpu")])), cpu_node("cpu-a", A)
    assert fence_of(admitted(raw, *GROUPS)) == "firm"
    cordoned["spec"]["unschedulable"] = True
    assert fence_of(admitted(raw, cordoned, *GROUPS[1:])) == "none"


def test_a_rescued_controllers_pods_get_the_soft_fence_until_its_record_ends():
    rules, known = discovered(*GROUPS), snapshot(*GROUPS)
    known.rescued = frozenset(["1"])
    rescued = judge(pod(metadata=owned_by("ReplicaSet")), rules, known)
    assert (fence_of(rescued), rescued.pod["metadata"]["annotations"][RECORD][-12:]) == ("soft", "rescued=true")
    assert fence_of(judge(pod(), rules, known)) == "firm"

    later = judge(rescued.pod, rules, snapshot(*GROUPS))
    assert (fence_of(later), preferences(later), "rescued" in str(later.pod)) == ("firm", [], False)


def preferring(*weights):
    terms = [{"weight": it, "preference": {"matchExpressions": [need(f"wish-{it}", "Exists")]}} for it in weights]
    return {"nodeAffinity": {PREFERRED: terms}}


def test_under_karpenter_the_soft_fence_joins_the_heaviest_preference():
    raw = pod(affinity=NEAR | preferring(10, 100))
    keys = [
        [it["key"] for it in term["preference"]["matchExpressions"]] for term in preferences(admitted(raw, *KARPENTER))
    ]
    assert keys == [["wish-100", NODEPOOL], [NODEPOOL], ["wish-10"], ["wish-100"]]
    assert len(preferences(admitted(raw, *GROUPS))) == 3


def test_under_karpenter_a_pod_with_several_terms_gets_no_preference():
    raw = pod(affinity=NEAR | required([need(ZONE, "In", A)], [need(ZONE, "In", B)]))
    assert admitted(raw, *KARPENTER).codes == ["no-safe-fence"]
    assert fence_of(admitted(raw, *GROUPS)) == "soft"


@both_clusters
def test_the_soft_fence_is_lifted_when_a_later_webhook_adds_a_device(cluster):
    raw = pod(affinity=NEAR | preferring(10))
    softened, untouched = admitted(raw, *cluster).pod, copy.deepcopy(raw)
    for each in (softened, untouched):
        each["spec"]["containers"][0]["resources"] = {"limits": {GPU: 1}}
    assert admitted(softened, *cluster).pod == admitted(untouched, *cluster).pod


def test_applying_the_pod_again_keeps_its_soft_fence():
    raw = pod(affinity=NEAR | preferring(10))
    stored = admitted(raw, *KARPENTER).pod
    applied = stored | {"spec": raw["spec"]}
    assert jsonpatch.apply_patch(applied, restoring_patch(stored, applied)) == stored


@pytest.mark.parametrize(("gates", "verdict"), [([{"name": "a/gate"}], "fenced"), ([], "untouched")])
def test_an_update_in_doubt_is_never_denied(gates, verdict):
    objects = CPU_POOL, nodepool("gpu", families("g5"), taints=[f"{GPU}:NoSchedule"])
    old, new = (pod(affinity=NEAR, schedulingGates=gates, tolerations=it) for it in ([], EVERYTHING))
    decision = decide_update(old, new, "team", "me", discovered(*objects), snapshot(*objects))
    assert (decision.verdict, PREFERRED in str(decision.patch)) == (verdict, bool(gates))


@pytest.mark.parametrize("resource", ["k8s.amazonaws.com/vgpu", "example.com/gpu-memory"])
def test_a_resource_that_only_gpu_nodes_have_makes_no_stray(resource):
    shared = node("gpu", "g5.xlarge", taints=[f"{GPU}:NoSchedule"], devices={resource: "10", "example.com/fuse": "5"})
    cpu = node("cpu", "m5.large", devices={"example.com/fuse": "5"})
    verdicts = [
        admitted(pod({it: 1}, tolerations=[GPU_TOLERATION]), shared, cpu).verdict
        for it in (resource, "example.com/fuse")
    ]
    assert verdicts == ["accelerated" if "vgpu" in resource else "unknown", "rejected"]


@pytest.mark.parametrize("mode", ["enforce", "redirect"])
def test_tektons_affinity_assistant_is_exempt(mode):
    labels = {"app.kubernetes.io/component": "affinity-assistant"}
    assert judge(pod(metadata={"labels": labels}, nodeSelector={PRESENT: "true"}), mode=mode).verdict == "exempt"


AIMED = {"nodeSelector": {NODEPOOL: "gpu"}}


@pytest.mark.parametrize(
    ("cpu_families", "verdict", "architectures"),
    [
        (["m5"], "redirected", ["amd64", "arm64"]),
        (["m5", "m6g"], "redirected", ["amd64"]),
        (["m6g"], "untouched", []),
    ],
)
def test_a_redirected_pod_keeps_its_architecture(cpu_families, verdict, architectures):
    result = admitted(pod(**AIMED), nodepool("cpu", families(*cpu_families)), GPU_POOL, mode="redirect")
    admits = [arch for arch in ("amd64", "arm64") if result.admits("any", {ARCH: arch, NODEPOOL: "cpu"})]
    assert (result.verdict, admits) == (verdict, architectures)


@pytest.mark.parametrize("label", [{"eks.amazonaws.com/capacityType": "ON_DEMAND"}, {"pci": "true"}])
def test_redirect_keeps_a_label_that_says_nothing_of_accelerators(label):
    result = admitted(pod(nodeSelector=label), cpu_node("cpu", A), gpu_node(A, **label), mode="redirect")
    assert (result.verdict, result.codes[-1], result.decision.patch) == ("untouched", "no-cpu-nodes", [])


@pytest.mark.parametrize(
    ("objects", "verdict"),
    [
        ([], "untouched"),
        ([UNBOUND, storage_class()], "untouched"),
        ([claim(storageClassName="gp3", accessModes=["ReadWriteMany"]), storage_class()], "redirected"),
        (bound(need(ZONE, "In", A)), "redirected"),
    ],
)
def test_redirect_lets_no_step_make_a_shared_volume_away_from_the_gpus(objects, verdict):
    assert admitted(mounting(**AIMED), *KARPENTER, *objects, mode="redirect").verdict == verdict


def test_a_softly_redirected_pod_has_no_empty_term_and_gets_its_aim_back():
    raw = pod(affinity=NEAR | required([need(NODEPOOL, "In", "gpu")]))
    objects = nodepool("cpu", families("m5")), GPU_POOL
    result = admitted(raw, *objects, mode="redirect")
    assert (result.verdict, fence_of(result), result.admits("m5.large")) == ("redirected", "soft", True)

    result.pod["spec"]["containers"][0]["resources"] = {"limits": {GPU: 1}}
    restored = admitted(result.pod, *objects, mode="redirect")
    assert (restored.terms[0]["matchExpressions"][0], preferences(restored)) == (need(NODEPOOL, "In", "gpu"), [])
