"""The monitor's rules. tests/cluster/test_eviction.py runs it against a real API server."""

import json

import pytest

from tests.builders import (
    DEFAULT,
    EVERYTHING,
    GPU,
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
    snapshot,
    workload,
)
from tests.in_process import accelgate
from tests.scanned import (
    CPU,
    DO_NOT_DISRUPT,
    GROUP,
    JUST_NOW,
    KARPENTER,
    NOW,
    OLD,
    PRICES,
    SAFE,
    budget,
    gpu_node,
    gpu_nodepool,
    namespace_in,
    running,
    state_of,
    states,
    status,
)
from webhook.kube.selectors import ARCH, HOSTNAME, INSTANCE_TYPE, PREFERRED, REQUIRED
from webhook.monitor.blockers import Blocked, eviction_blockers
from webhook.monitor.idle import IdleClock
from webhook.monitor.metrics import OTHER, Metrics
from webhook.scan.report import build_report
from webhook.state.cluster_state import ClusterState
from webhook.state.pod_summary import summarise_pod

WHEN_EMPTY = gpu_nodepool(disruption={"consolidationPolicy": "WhenEmpty"})
SCRATCH, AGENT = [{"name": "scratch", "emptyDir": {}}], running(owner="DaemonSet")
APART = {
    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "kubernetes.io/hostname"}]}
}


def stray(**more):
    return running(**{"tolerations": EVERYTHING, **more})


USUAL = [CPU, gpu_node(KARPENTER), WHEN_EMPTY, namespace_in("enforce"), budget(0, namespace="other")]


def why_not_evicted(*objects, **more):
    """Empty if eviction would free the node. Later objects replace earlier ones of the same name."""
    blocker = eviction_blockers(state_of(*USUAL, *objects, **more), set()).get("gpu")
    return blocker.message if blocker else ""


@pytest.mark.parametrize(
    "objects",
    [
        [stray(), AGENT],
        [stray(owner="StatefulSet")],
        [running()],  # the node was tainted after it came
        [stray(), stray(), budget(2)],
        [stray(volumes=SCRATCH, annotations={SAFE: "true"})],
        [stray(volumes=SCRATCH, annotations={f"{SAFE}-local-volumes": "scratch"})],
        [stray(affinity=APART), CPU | {"spec": {"unschedulable": True}}, nodepool("cpu", families("m5"))],
    ],
)
def test_eviction_would_free_the_node(objects):
    assert why_not_evicted(*objects) == ""


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([stray(), running({GPU: 1})], "a device is in use"),
        ([AGENT], "no stray"),
        ([stray(nodeSelector={PRESENT: "true"})], "would be denied"),
        ([stray(owner=None)], "no controller"),
        ([stray(owner="Job")], "a Job may not replace it"),
        ([stray(), budget(0)], "too few disruptions"),
        ([stray(), stray(), budget(1)], "too few disruptions"),
        ([stray(), budget(5), budget(5, "c")], "more than one"),
        ([stray(annotations={DO_NOT_DISRUPT: "true"})], "do-not-disrupt"),
        ([stray(annotations={SAFE: "false"})], "safe-to-evict"),
        ([stray(annotations={"accelgate.io/allow": "cache"})], "exempt"),
        ([stray(annotations={SAFE: "on-completion"})], "on-completion"),
        ([stray(runtimeClassName="nvidia")], "may use a device"),
        ([stray(containers=[container(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}])])], "may use a device"),
        ([stray(), gpu_node(KARPENTER | {"karpenter.sh/capacity-type": "reserved"})], "reserved capacity"),
        ([stray(), gpu_node()], "whether cluster-autoscaler manages it"),
        ([stray(volumes=SCRATCH)], "local data (scratch)"),
        ([stray(volumes=[{"name": "a", "ephemeral": {}}])], "local data (a)"),
        ([stray(volumes=[{"name": "a", "persistentVolumeClaim": {}}])], "its volume"),
        ([stray(affinity=APART)], "only softly fenced: its anti-affinity"),
        ([stray(), namespace_in("warn")], "mode warn"),
        ([stray(), stray(namespace="unseen")], "mode unknown"),
        ([stray(), stray(owner=None)], "no controller"),
        ([stray(), stray(nodeName=None)], "waiting for a node"),
        ([stray(nodeSelector={"disk": "ssd"})], "nowhere to run"),
        (
            [stray(containers=[container({"cpu": 3})]), node("cpu", "m5.large", devices={"cpu": 2})],
            "no CPU node has room",
        ),
        ([stray(), gpu_nodepool(disruption={"consolidateAfter": "Never"})], "still be held"),
        ([stray(), running(owner="DaemonSet", annotations={DO_NOT_DISRUPT: "true"})], "still be held"),
    ],
)
def test_what_speaks_against_eviction(objects, words):
    assert words in why_not_evicted(*objects)


def test_a_stray_that_got_past_its_fence_is_left_even_after_a_restart():
    fenced = judge(stray(nodeName=None), discovered(CPU, gpu_node(KARPENTER), WHEN_EMPTY)).pod
    fenced["spec"]["nodeName"] = "gpu"
    assert "although it was fenced" in why_not_evicted(fenced)


def test_idle_time_starts_again_after_any_use_and_after_a_blind_spell():
    clock, job = IdleClock(), running({GPU: 1})

    def idle_for(seconds, *pods):
        clock.observe(state_of(gpu_node(), *pods, now=NOW + seconds))
        since = clock.since("gpu")
        return since and NOW + seconds - since

    assert [idle_for(0), idle_for(60), idle_for(120, job), idle_for(180), idle_for(240)] == [0, 60, None, 0, 60]
    clock.note("Pod", summarise_pod(stray()), None)
    assert idle_for(300) == 120
    clock.note("Pod", summarise_pod(job), None)  # it came and went between two turns
    assert [idle_for(360), idle_for(420)] == [0, 60]
    clock.forget()
    assert idle_for(480) == 0


def test_only_karpenters_record_carries_idle_time_over_a_restart():
    done = running({GPU: 1}, phase="Succeeded")
    done["status"]["containerStatuses"] = [{"state": {"terminated": {"exitCode": 0, "finishedAt": OLD}}}]
    claim = {"kind": "NodeClaim", "metadata": {"name": "c"}, "status": {"nodeName": "gpu", "lastPodEventTime": OLD}}
    for evidence, seconds in ((done, 0), (claim, 24 * 3600)):
        clock = IdleClock()
        clock.observe(state_of(gpu_node(), evidence))
        assert NOW - clock.since("gpu") == seconds


def test_labels_are_bounded_and_no_dollar_is_lost():
    report = build_report(state_of(gpu_node(), *(running(namespace=f"n{it}", owner=None) for it in range(500))), "")
    metrics = Metrics()
    metrics.accrue(report, 1800)
    metrics.show(report)
    samples = [sample for family in metrics.registry.collect() for sample in family.samples]
    namespaces = {sample.labels["namespace"] for sample in samples if "namespace" in sample.labels}
    assert (len(namespaces), OTHER in namespaces) == (201, True)
    assert sum(it.value for it in samples if it.name == "accelgate_held_cost_dollars_total") == pytest.approx(5.672 / 2)
    assert sum(it.value for it in samples if it.name == "accelgate_held_seconds_total") == pytest.approx(1800)


@pytest.mark.parametrize("flag", ["--interval=0s", "--evict-after=soon", "--evict-after=", "--prices=absent.csv"])
def test_a_bad_flag_is_one_line(flag):
    done = accelgate("monitor", flag)
    assert (done.returncode, done.stderr.count("\n"), "kubeconfig" in done.stderr) == (2, 1, False)


def asking(**requests):
    return stray(containers=[container(requests=requests)])


def apart(key, **more):
    terms = [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": "a"}}}]
    return stray(affinity={"podAntiAffinity": {REQUIRED: terms}}, **more)


NO_CPU_NODE, M5 = CPU | {"spec": {"unschedulable": True}}, nodepool("m5", families("m5"))
NEARLY_FULL = nodepool("m5", families("m5"), limits={"cpu": 100}) | {"status": {"resources": {"cpu": "90"}}}
SMALL = nodepool("m5", need(INSTANCE_TYPE, "In", "m5.2xlarge"))
DATABASE = apart(HOSTNAME, nodeName="cpu")
DATABASE["metadata"]["labels"] = {"app": "db"}


@pytest.mark.parametrize(
    "objects",
    [
        [NO_CPU_NODE, NEARLY_FULL, asking(cpu=12)],
        [NO_CPU_NODE, NEARLY_FULL, asking(cpu=6), asking(cpu=6)],
        [NO_CPU_NODE, SMALL, asking(memory="64Gi")],
        [NO_CPU_NODE, M5, asking(**{"hugepages-2Mi": "1Gi"})],
        [NO_CPU_NODE, M5, asking(**{"example.com/fuse": 1})],
        [NO_CPU_NODE, M5, apart("topology.kubernetes.io/zone")],
        [DATABASE, stray()],
        [stray(schedulerName="volcano")],
    ],
)
def test_a_pod_that_may_find_no_other_node_is_not_evicted_and_its_node_is_not_called_free(objects):
    assert "replacement" in why_not_evicted(*objects)
    assert states(CPU, gpu_node(KARPENTER), gpu_nodepool(), *objects)["gpu"] in ("held", "unknown")


def test_pods_that_need_two_new_nodes_hold_theirs_until_they_are_evicted():
    one, two = [NO_CPU_NODE, SMALL, asking(cpu=6)], asking(cpu=6)
    assert [states(gpu_node(KARPENTER), gpu_nodepool(), *each)["gpu"] for each in (one, [*one, two])] == [
        "free",
        "held",
    ]
    assert why_not_evicted(*one, two) == ""


def test_a_node_that_is_not_ready_uses_up_its_nodepools_budget():
    broken = gpu_node(KARPENTER, name="broken") | {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    cluster = [CPU, gpu_node(KARPENTER), broken, stray()]
    pools = [gpu_nodepool(), gpu_nodepool(disruption={"budgets": [{"nodes": "2"}]})]
    assert [states(*cluster, each)["gpu"] for each in pools] == ["held", "free"]
    assert "not Ready" in why_not_evicted(broken, stray())


def test_a_status_that_is_no_longer_written_shows_no_autoscaler():
    group = {"name": "gpu", "health": {"cloudProviderTarget": 1, "lastProbeTime": OLD}}
    stale = status() | {"data": {"status": json.dumps({"nodeGroups": [group]})}}
    found = state_of(
        CPU, gpu_node(GROUP), stale, namespace_in("enforce"), budget(0, namespace="other"), stray()
    ).collected
    found.live = True
    assert eviction_blockers(ClusterState(found, DEFAULT, PRICES, NOW - 24 * 3600), set()) == {}
    later = eviction_blockers(ClusterState(found, DEFAULT, PRICES, NOW), set())["gpu"]
    assert (later.why, "whether cluster-autoscaler still runs" in later.message) == (Blocked.STILL_HELD, True)


def neighbour(cpu, **more):
    made = running(containers=[container(requests={"cpu": cpu})], **{"nodeName": "cpu", **more})
    made["metadata"] |= owned_by("ReplicaSet", "neighbour")
    return made


TERMINATING = neighbour(3)
TERMINATING["metadata"]["deletionTimestamp"] = OLD
FOUR_CPUS, AMD64 = node("cpu", "m5.xlarge", devices={"cpu": 4}), gpu_node(KARPENTER | {ARCH: "amd64"})
XLARGE = nodepool("m5", need(INSTANCE_TYPE, "In", "m5.xlarge"), limits={"cpu": 7})
ARM = node("arm", "m7g.large", {ARCH: "arm64"})


@pytest.mark.parametrize(
    ("cluster", "obstacle"),
    [
        ([FOUR_CPUS], TERMINATING),
        ([FOUR_CPUS], neighbour(3, nodeName=None)),
        ([FOUR_CPUS], node("cpu", "m5.xlarge", {"kubernetes.io/os": "windows"}, devices={"cpu": 4})),
        ([NO_CPU_NODE, XLARGE], XLARGE | {"status": {"resources": {"cpu": "4"}}}),
        ([NO_CPU_NODE, XLARGE], neighbour(3, nodeName=None)),
        ([NO_CPU_NODE, XLARGE], workload("DaemonSet", pod(containers=[container(requests={"cpu": 2})]))),
        ([AMD64, node("cpu", "m5.large", {ARCH: "amd64"})], ARM),
        ([AMD64, NO_CPU_NODE, M5], nodepool("graviton", families("m7g"), weight=10)),
        ([AMD64, NO_CPU_NODE, M5], nodepool("m5", families("m6i", "m6g"))),
        (
            [
                AMD64,
                NO_CPU_NODE,
                nodepool("m5", need("karpenter.k8s.aws/instance-category", "In", "m"), need(ARCH, "In", "amd64")),
            ],
            nodepool("m5", need("karpenter.k8s.aws/instance-category", "In", "m")),
        ),
    ],
)
def test_room_that_only_seems_to_be_there(cluster, obstacle):
    assert why_not_evicted(*cluster, asking(cpu=2)) == ""
    assert "replacement" in why_not_evicted(*cluster, obstacle, asking(cpu=2))


def test_a_pod_that_names_its_architecture_may_move_beside_other_ones():
    assert (
        why_not_evicted(AMD64, ARM, node("cpu", "m5.large", {ARCH: "amd64"}), stray(nodeSelector={ARCH: "amd64"})) == ""
    )


def urgent(**more):
    return stray(containers=[container(requests={"cpu": 2})], priority=1000, **more)


@pytest.mark.parametrize(
    ("objects", "could_preempt"),
    [
        ([urgent(), neighbour(3)], True),
        ([urgent(preemptionPolicy="PreemptLowerPriority"), neighbour(3)], True),
        ([asking(cpu=2), neighbour(3, priority=-1)], True),
        ([urgent(), urgent(), neighbour(1)], True),  # only the first has room
        ([urgent(preemptionPolicy="Never"), neighbour(3)], False),
        ([urgent(), neighbour(3, priority=1000)], False),
        ([urgent(), neighbour(1)], False),
        ([urgent(), neighbour(1), node("cpu", "m5.large", devices={"cpu": 1})], False),  # too small even when empty
    ],
)
def test_a_replacement_must_not_preempt_although_a_node_could_be_launched(objects, could_preempt):
    why_not = why_not_evicted(FOUR_CPUS, M5, *objects)
    assert "could preempt a pod on cpu" in why_not if could_preempt else why_not == ""


def g4dn(instance_type="g4dn.xlarge", **labels):
    """It costs $0.526 an hour."""
    return gpu_node(KARPENTER | {INSTANCE_TYPE: instance_type} | labels)


def preferring(instance_type):
    term = {"weight": 1, "preference": {"matchExpressions": [need(INSTANCE_TYPE, "In", instance_type)]}}
    return stray(affinity={"nodeAffinity": {PREFERRED: [term]}})


SPOT = {"karpenter.sh/capacity-type": "spot"}
HUGE = nodepool("huge", need(INSTANCE_TYPE, "In", "m5.12xlarge"), weight=10)


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([g4dn(), asking(cpu=1)], ""),
        ([g4dn(), asking(cpu=1), HUGE], "m5.12xlarge at $2.30 an hour, and this node costs $0.53"),
        ([g4dn(), asking(cpu=1), HUGE, CPU], ""),  # a running node has room
        ([g4dn(), asking(cpu=6)], ""),
        ([g4dn(), asking(cpu=6), asking(cpu=6)], "m5.2xlarge and m5.2xlarge at $0.77"),
        ([g4dn(), *(asking(cpu="100m") for _ in range(8))], ""),  # they share one new node
        ([g4dn(), preferring("m5.4xlarge")], "m5.4xlarge at $0.77"),
        ([g4dn(), preferring("c5.large")], ""),  # Karpenter gives up a preference that it can't meet
        ([g4dn(), asking(cpu=1), nodepool("m5", families("m5", "c5") | {"minValues": 2})], ""),
        ([g4dn(**SPOT), asking(cpu=6)], "this spot node may cost as little as $0.05"),
        ([gpu_node(KARPENTER | SPOT), asking(cpu=1)], ""),
        ([g4dn("g99.xlarge"), asking(cpu=1)], "the price of this one is not known"),
        ([g4dn("g99.xlarge"), asking(cpu=1), CPU], ""),
    ],
)
def test_the_new_nodes_must_cost_less_than_the_one_that_is_freed(objects, words):
    why_not = why_not_evicted(NO_CPU_NODE, M5, *objects)
    assert words in why_not if words else why_not == ""


def test_a_pod_that_rescue_would_not_help_moves_only_to_a_running_node():
    of_a_rollout = stray()
    of_a_rollout["metadata"]["labels"]["rollouts-pod-template-hash"] = "abc"
    assert why_not_evicted(of_a_rollout) == ""
    assert "rescue can't help" in why_not_evicted(NO_CPU_NODE, M5, of_a_rollout)


def admitted_to(node_name, raw, *cluster, rescued=()):
    known = snapshot(*cluster)
    known.rescued = frozenset(rescued)
    admitted = judge(raw, discovered(*cluster), known).pod
    assert "soft-fence=" in admitted["metadata"]["annotations"]["accelgate.io/applied"]
    admitted["spec"]["nodeName"] = node_name
    return admitted


def test_a_softly_fenced_stray_goes_only_once_its_replacement_would_be_firmly_fenced():
    soft = admitted_to("gpu", stray(nodeName=None, affinity=APART), CPU, gpu_node(KARPENTER), WHEN_EMPTY)
    assert "only softly fenced" in why_not_evicted(soft)
    assert why_not_evicted(soft, M5) == ""


@pytest.mark.parametrize("node_name", ["gpu", "cpu"])
def test_a_rescued_workload_is_left_alone_for_a_day_by_its_pods_record_alone(node_name):
    cluster = [CPU, gpu_node(KARPENTER), WHEN_EMPTY]
    rescued = admitted_to(node_name, stray(nodeName=None, created=JUST_NOW), *cluster, rescued=["1"])
    assert "left alone until 2026-01-02T23:58" in why_not_evicted(rescued, stray(), now=NOW + 23 * 3600)
    assert why_not_evicted(rescued, stray(), now=NOW + 24 * 3600) == ""


def test_a_node_that_cannot_be_emptied_leaves_its_room_to_the_next():
    two_cpus = node("cpu", "m5.large", devices={"cpu": 2})
    earlier = gpu_node(KARPENTER, name="earlier")
    too_large = [stray(containers=[container(requests={"cpu": "1500m"})], nodeName="earlier") for _ in range(2)]
    small = [asking(cpu="800m"), asking(cpu="800m")]
    blockers = eviction_blockers(state_of(*USUAL, two_cpus, earlier, *too_large, *small), set())
    assert {name: blocker.why for name, blocker in blockers.items()} == {"earlier": Blocked.NO_SAFE_PLACEMENT}


def test_two_nodes_never_count_on_the_same_room():
    two_cpus = node("cpu", "m5.large", devices={"cpu": 2})
    earlier = gpu_node(KARPENTER, name="earlier")
    first = stray(containers=[container(requests={"cpu": "1500m"})], nodeName="earlier")
    blockers = eviction_blockers(state_of(*USUAL, two_cpus, earlier, first, asking(cpu="1500m")), set())
    assert {name: blocker.why for name, blocker in blockers.items()} == {"gpu": Blocked.NO_SAFE_PLACEMENT}
