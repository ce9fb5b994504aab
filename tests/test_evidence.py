"""What the cluster says outranks the model, and a dump is judged at its own time."""

import json

import pytest

from tests.builders import EVERYTHING, GPU, families, node, nodepool, pod, workload
from tests.in_process import accelgate
from tests.scanned import (
    AUTOSCALER,
    CPU,
    GROUP,
    KARPENTER,
    NOW,
    budget,
    gpu_node,
    gpu_nodepool,
    namespace_in,
    running,
    scan,
    state_of,
    status,
)
from webhook.kube.times import written
from webhook.monitor.blockers import eviction_blockers
from webhook.state.autoscaler_records import EventReason, read_event

MINUTE, HOUR = 60, 3600
AGENT = running(owner="DaemonSet", namespace="kube-system")
POOL = gpu_nodepool(disruption={"consolidateAfter": "10m"})
STRAY = running(tolerations=EVERYTHING)
NOMINATED = "Node is nominated for a pending pod"


def ago(seconds):
    return written(NOW - seconds)


def claim(last_pod_event, node_name="gpu"):
    status = {"nodeName": node_name, "lastPodEventTime": ago(last_pod_event)}
    return {"kind": "NodeClaim", "metadata": {"name": node_name}, "status": status}


def event(message, first, last, reason="DisruptionBlocked"):
    about = {"involvedObject": {"kind": "Node", "name": "gpu"}, "reason": reason, "message": message}
    return {
        "kind": "Event",
        "metadata": {"name": "e"},
        "firstTimestamp": ago(first),
        "lastTimestamp": ago(last),
    } | about


def tainted(key, seconds):
    return gpu_node(GROUP, taints=[f"{GPU}:NoSchedule", f"{key}={NOW - seconds:.0f}:PreferNoSchedule"])


def probed(seconds):
    group = {"name": "gpu", "health": {"cloudProviderTarget": 1, "lastProbeTime": ago(seconds)}}
    return status() | {"data": {"status": json.dumps({"nodeGroups": [group]})}}


def row_of(*objects):
    report = scan(CPU, POOL, gpu_node(KARPENTER), AGENT, *objects)
    return next(row for row in report["nodes"] if row["name"] == "gpu")


@pytest.mark.parametrize(
    ("objects", "state", "words"),
    [
        ([], "free", ""),
        ([claim(9 * MINUTE)], "free", ""),
        ([claim(11 * MINUTE)], "free", ""),
        ([claim(15 * MINUTE)], "unknown", "its delay ended at 2026-01-01T23:55"),
        ([claim(HOUR)], "held", "empty since 2026-01-01T23:00:00Z, though its delay is 10m"),
        ([claim(HOUR), STRAY], "unknown", "why Karpenter hasn't removed it"),
        ([claim(HOUR), gpu_node(KARPENTER, name="first", deletionTimestamp=ago(60))], "unknown", "hasn't removed"),
        ([gpu_node(KARPENTER, deletionTimestamp=ago(60)), claim(HOUR)], "free", ""),
        ([gpu_node(KARPENTER, deletionTimestamp=ago(HOUR))], "held", "its deletion began at 2026-01-01T23:00"),
        ([event(NOMINATED, HOUR, MINUTE)], "held", NOMINATED),
        ([event(f"(combined from similar events): {NOMINATED}", HOUR, MINUTE)], "held", f'saying "{NOMINATED}'),
        ([event("Pdb prevents pod evictions", HOUR, MINUTE), STRAY], "held", "Pdb prevents"),
        ([event(NOMINATED, 3 * MINUTE, MINUTE)], "free", ""),  # brief
        ([event(NOMINATED, HOUR, 10 * MINUTE)], "free", ""),  # over
        ([event(NOMINATED, HOUR, 3 * MINUTE), claim(2 * MINUTE)], "free", ""),  # from before its last pod left
        ([event("Can't replace", HOUR, 14 * MINUTE, "Unconsolidatable"), STRAY], "held", "team/"),
        ([gpu_node({"karpenter.sh/nodepool": "gpu"}, created=ago(MINUTE))], "unknown", "still starting"),
        ([gpu_node(GROUP, devices=0, created=ago(MINUTE)), AUTOSCALER], "unknown", "still starting"),
        ([gpu_node(GROUP, created=ago(MINUTE)), AUTOSCALER], "free", ""),
        ([gpu_node(GROUP), probed(MINUTE)], "free", ""),
        ([gpu_node(GROUP), probed(HOUR)], "unknown", "its status is from 2026-01-01T23:00"),
        ([tainted("DeletionCandidateOfClusterAutoscaler", 5 * MINUTE), AUTOSCALER], "free", ""),
        ([tainted("DeletionCandidateOfClusterAutoscaler", 2 * HOUR), AUTOSCALER], "unknown", "unneeded since"),
        ([tainted("ToBeDeletedByClusterAutoscaler", HOUR), AUTOSCALER], "held", "its deletion began"),
    ],
)
def test_a_node_is_free_only_if_nothing_says_otherwise(objects, state, words):
    row = row_of(*objects)
    assert row["state"] == state
    assert words in " ".join(row["heldBy"] + row["unseen"])


def test_an_overdue_node_gets_no_advice_to_shorten_its_delay():
    def savings(idle_for):
        return [saving["code"] for saving in scan(POOL, gpu_node(KARPENTER), AGENT, claim(idle_for))["savings"]]

    assert (savings(MINUTE), savings(HOUR)) == (["shorter-delay"], [])


@pytest.mark.parametrize(
    ("evidence", "evicts"),
    [
        (event(NOMINATED, HOUR, MINUTE), False),
        (gpu_node(KARPENTER, deletionTimestamp=ago(HOUR)), False),
        (event("Can't replace with a cheaper node", HOUR, MINUTE, "Unconsolidatable"), True),  # the stray is the cause
    ],
)
def test_eviction_heeds_the_evidence_that_would_outlast_the_strays(evidence, evicts):
    usual = [CPU, POOL, gpu_node(KARPENTER), AGENT, STRAY, namespace_in("enforce"), budget(0, namespace="other")]
    assert ("gpu" not in eviction_blockers(state_of(*usual, evidence), set())) == evicts


def test_a_combined_event_is_read_like_any_other():
    message = "(combined from similar events): Failed to schedule pod, no offering"
    read = read_event(
        {"involvedObject": {"kind": "Pod", "name": "p"}, "reason": "FailedScheduling", "message": message}
    )
    assert (read.reason, read.message) == (EventReason.FAILED_SCHEDULING, "no offering")


def scan_dump(*objects, output="json"):
    return accelgate("scan", "--from", "-", "-o", output, stdin=json.dumps(objects))


def with_heartbeat(raw, at):
    return raw | {
        "status": raw["status"] | {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": at}]}
    }


def test_a_dump_is_judged_at_its_own_time():
    starting = with_heartbeat(gpu_node({"karpenter.sh/nodepool": "gpu"}, devices=0, created=ago(MINUTE)), ago(0))
    wrong_clock = with_heartbeat(CPU, "2999-01-01T00:00:00Z")
    done = scan_dump(POOL, starting, wrong_clock, AGENT)
    report = json.loads(done.stdout)
    assert (done.returncode, report["takenAt"], report["findings"]) == (0, ago(0), [])
    assert f"as of {ago(0)}" in scan_dump(POOL, starting, AGENT, output="text").stdout


AUTO_MODE = nodepool("general", families("m6i"))
AUTO_MODE["spec"]["template"]["spec"]["nodeClassRef"] = {"group": "eks.amazonaws.com", "kind": "NodeClass"}
KUBE_SYSTEM, ON_A_CPU = namespace_in(None, "kube-system"), running(nodeName="cpu", namespace="default")
SYSTEM_DAEMONSET = workload("DaemonSet", pod(), "proxy")
SYSTEM_DAEMONSET["metadata"]["namespace"] = "kube-system"
REAL_NODE = node("real", "m5.large") | {"spec": {"providerID": "aws:///a/i-1"}}
REAL_NODE["status"]["nodeInfo"] = {"kubeletVersion": "v1.34.1"}


@pytest.mark.parametrize(
    ("objects", "is_partial"),
    [
        ([KUBE_SYSTEM, ON_A_CPU], True),
        ([REAL_NODE, ON_A_CPU], True),
        ([KUBE_SYSTEM, ON_A_CPU, AGENT], False),
        ([KUBE_SYSTEM, ON_A_CPU, budget(1)], False),
        ([KUBE_SYSTEM, ON_A_CPU, AUTO_MODE], False),
        ([KUBE_SYSTEM, ON_A_CPU, SYSTEM_DAEMONSET], True),
        ([KUBE_SYSTEM, namespace_in(None), AGENT], True),
        ([KUBE_SYSTEM, AGENT], False),
    ],
)
def test_a_dump_of_one_namespace_frees_no_node(objects, is_partial):
    report = scan(CPU, POOL, gpu_node(KARPENTER), claim(MINUTE), *objects)
    assert report["nodes"][0]["state"] == ("unknown" if is_partial else "free")
    assert any("-A" in gap["message"] for gap in report["unchecked"]) == is_partial
    assert bool(report["savings"]) != is_partial


@pytest.mark.parametrize(("kind", "meant"), [("pod", "Pod"), ("Pods", "Pod"), ("node", "Node"), ("PodTemplate", None)])
def test_a_misspelt_kind_is_an_error(kind, meant):
    done = scan_dump(POOL, gpu_node(KARPENTER), AGENT, running({GPU: 1}) | {"apiVersion": "v1", "kind": kind})
    assert (done.returncode == 2, f"did you mean {meant}?" in done.stderr) == (bool(meant), bool(meant))


def test_auto_mode_may_have_no_node_at_all():
    done = scan_dump(AUTO_MODE, output="text")
    assert (done.returncode, "No accelerator node is up" in done.stdout) == (0, True)
    in_use = AUTO_MODE | {"status": {"resources": {"cpu": "4"}}}
    assert [scan_dump(pool).returncode for pool in (in_use, POOL)] == [2, 2]
