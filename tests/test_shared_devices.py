"""Devices that are shared, that no node advertises, or that a pod uses without requesting them."""

import json

import pytest

from tests.builders import EVERYTHING, GPU, container, node
from tests.scanned import (
    AUTOSCALER,
    CPU,
    GROUP,
    KARPENTER,
    NOW,
    TAINT,
    found,
    gpu_node,
    gpu_nodepool,
    plugin,
    running,
    scan,
    state_of,
)
from webhook.kube.sharing import HAMI_REGISTER, hami_gpus
from webhook.monitor.blockers import Blocked, eviction_blockers
from webhook.monitor.idle import IdleClock

MEMORY, PERCENT, CORES = f"{GPU}mem", f"{GPU}mem-percentage", f"{GPU}cores"
REGISTER = json.dumps([{"id": f"GPU-{number}", "count": 10, "devmem": 20000} for number in range(4)])
POOL = gpu_nodepool(disruption={"consolidationPolicy": "WhenEmpty", "consolidateAfter": "1m"})
DEVICE_CLASS = {"kind": "DeviceClass", "metadata": {"name": "gpu.nvidia.com"}, "spec": {"extendedResourceName": GPU}}
SIGNS = [
    {"runtimeClassName": "nvidia"},
    {"containers": [container(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "1"}])]},
    {"volumes": [{"name": "device", "hostPath": {"path": "/dev/nvidia2"}}]},
]


def hami_node():
    return gpu_node(GROUP, devices=40, annotations={HAMI_REGISTER: REGISTER})


def dra_node():
    return node("gpu", "g5.12xlarge", GROUP, [TAINT])


def by_dra(gpus, **more):
    made = running({GPU: gpus}, **more)
    made["status"]["extendedResourceClaimStatus"] = {"resourceClaimName": "made-by-the-scheduler"}
    return made


def in_group(made, group="one"):
    made["metadata"]["labels"]["runai-gpu-group"] = group
    return made


def tenant(namespace, annotations):
    return in_group(running(annotations=annotations, namespace=namespace))


def reservation():
    return in_group(running({GPU: 1}, owner=None, namespace="reservations"))


def waiting(limits, message, **spec):
    made = running(limits, phase="Pending", nodeName=None, tolerations=EVERYTHING, **spec)
    made["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "message": message}]
    return made


def requested_gpus(report):
    """Return for how many of the node's four GPUs each owner pays as `requested`."""
    totals = report["totals"]
    owners = totals["hourlyCostByOwner"]
    return {owner: 4 * costs.get("requested", 0) / totals["hourlyCost"] for owner, costs in owners.items()}


def in_use(report):
    [row] = report["nodes"]
    return row["devicesUsed"], row["devicesTotal"]


def says_a_share_is_unknown(report):
    return "DeviceShare" in [gap["kind"] for gap in report["unchecked"]]


@pytest.mark.parametrize(
    ("register", "gpus"),
    [
        ('[{"id":"GPU-a","count":10,"devmem":15360,"devcore":100}]', (15360,)),
        ("GPU-a-1,10,32768,100,NVIDIA-Tesla V100,0,true:GPU-b-2,10,16384,100,NVIDIA-Tesla T4,0,true:", (32768, 16384)),
        ("something else", ()),
    ],
)
def test_hamis_register_in_both_its_forms(register, gpus):
    assert hami_gpus(register) == gpus


@pytest.mark.parametrize(
    ("containers", "gpus", "rounded"),
    [
        ([{GPU: 1}], 1, 1),
        ([{GPU: 2, MEMORY: 5000}], 0.5, 1),
        ([{GPU: 1, MEMORY: 5000, CORES: 60}], 0.6, 1),
        ([{GPU: 4, PERCENT: 75}], 3, 3),
        ([{MEMORY: 2000}], 0.1, 1),
        ([{GPU: 1, MEMORY: 10000}, {GPU: 2, MEMORY: 20000}], 2.5, 3),
    ],
)
def test_under_hami_a_pod_pays_for_its_part_of_each_real_gpu(containers, gpus, rounded):
    pod = running(containers=[container(limits, f"c{number}") for number, limits in enumerate(containers)])
    report = scan(hami_node(), pod)
    assert requested_gpus(report) == pytest.approx({"team": gpus})
    assert (in_use(report), says_a_share_is_unknown(report)) == ((rounded, 4), False)


def test_without_hamis_register_a_part_is_unknown_and_at_most_the_whole_gpu():
    report = scan(gpu_node(devices=40), running({GPU: 2, MEMORY: 5000}))
    assert requested_gpus(report) == pytest.approx({"team": 2})
    assert says_a_share_is_unknown(report)


@pytest.mark.parametrize(
    ("labels", "second", "gpus", "is_unknown"),
    [
        ({}, {"gpu-fraction": "0.5"}, 0.5, False),
        ({"nvidia.com/gpu.memory": "20000"}, {"gpu-memory": "2000"}, 0.1, False),
        ({}, {"gpu-memory": "2000"}, 0.75, True),
        ({}, {"gpu-fraction": "nan"}, 0.75, True),
    ],
)
def test_kais_tenants_pay_and_its_reservation_pod_does_not(labels, second, gpus, is_unknown):
    report = scan(gpu_node(labels), reservation(), tenant("a", {"gpu-fraction": "0.25"}), tenant("b", second))
    assert requested_gpus(report) == pytest.approx({"a": 0.25, "b": gpus})
    assert (in_use(report), says_a_share_is_unknown(report)) == ((1, 4), is_unknown)


def test_a_reservation_pod_with_no_tenant_pays_for_its_gpu():
    assert requested_gpus(scan(gpu_node(), reservation())) == pytest.approx({"reservations": 1})


def test_gpus_that_dra_serves_as_a_resource_are_counted():
    report = scan(dra_node(), by_dra(1, namespace="a"), by_dra(2, namespace="b"))
    assert requested_gpus(report) == pytest.approx({"a": 1, "b": 2})
    assert (in_use(report), report["findings"]) == ((3, 4), [])


@pytest.mark.parametrize("sign", SIGNS)
def test_a_node_with_a_device_sign_is_not_idle(sign):
    objects = [CPU, POOL, gpu_node(KARPENTER), running(**sign), running()]
    report = scan(*objects)
    [row] = report["nodes"]
    assert (row["state"], list(row["hourlyCostByCause"]), report["savings"]) == ("unknown", ["unknown"], [])
    assert "could take the device away" in row["unseen"][0]
    assert "scale-down-blocked" not in [finding["code"] for finding in report["findings"]]

    state, clock = state_of(*objects), IdleClock()
    clock.observe(state)
    assert (clock.since("gpu"), eviction_blockers(state, ())["gpu"].why) == (None, Blocked.IN_USE)


@pytest.mark.parametrize("sign", SIGNS)
def test_a_daemonsets_sign_means_nothing(sign):
    assert scan(CPU, POOL, gpu_node(KARPENTER), running(owner="DaemonSet", **sign))["nodes"][0]["state"] == "free"


def test_a_pod_with_a_sign_that_came_and_went_restarts_the_idle_clock():
    clock = IdleClock()
    clock.observe(state_of(gpu_node()))
    [summary] = state_of(gpu_node(), running(**SIGNS[0])).collected.store.all("Pod").values()
    clock.note("Pod", summary, None)
    clock.observe(state_of(gpu_node(), now=NOW + 60))
    assert clock.since("gpu") == NOW + 60


def test_beside_a_device_sign_no_device_is_called_unallocated():
    report = scan(gpu_node(), running({GPU: 1}), running(**SIGNS[0]))
    [row] = report["nodes"]
    assert (row["state"], list(row["hourlyCostByCause"])) == ("busy", ["requested", "unknown"])
    assert says_a_share_is_unknown(report)


def test_an_unfamiliar_resource_is_named_with_the_way_to_declare_it():
    its_node = node("gpu", "g5.12xlarge", KARPENTER, [TAINT], {GPU: 4, "acme.io/vram": 96})
    [row] = scan(CPU, POOL, its_node, running({"acme.io/vram": 8}))["nodes"]
    assert row["state"] == "unknown"
    assert "acme.io/vram" in row["unseen"][0]
    assert "accelerators.nvidia.resources" in row["unseen"][0]


@pytest.mark.parametrize(
    ("memory", "reason", "words"),
    [
        (8000, "4/4 CardInsufficientMemory", "other pods have taken the memory"),
        (8000, "4/4 CardInsufficientCore", "other pods have taken the cores"),
        (30000, "4/4 CardInsufficientMemory", "the largest that HAMi shares out has 20000 MiB"),
        (8000, "NodeUnfitPod", "NodeUnfitPod"),
    ],
)
def test_why_a_pod_waits_under_hami(memory, reason, words):
    pod = waiting({GPU: 1, MEMORY: memory}, f"0/1 nodes are available: 1 {reason}.", schedulerName="hami-scheduler")
    [finding] = found("pending-pod", hami_node(), AUTOSCALER, running({GPU: 4, MEMORY: 15000}), pod)
    assert words in finding["message"]
    assert "advertises" not in finding["message"]


@pytest.mark.parametrize("classes", [[], [DEVICE_CLASS]])
def test_why_a_pod_waits_under_dra(classes):
    pod = waiting({GPU: 2}, "0/1 nodes are available: 1 cannot allocate all claims.")
    [finding] = found("pending-pod", dra_node(), by_dra(3), pod, *classes)
    assert "other pods have taken the devices of gpu" in finding["message"]
    assert "plugin" not in finding["fix"]


def test_auto_mode_is_never_told_to_install_or_mend_a_plugin():
    its_node = gpu_node(KARPENTER | {"eks.amazonaws.com/compute-type": "auto"}, devices=0)
    pod = waiting({GPU: 1}, f"0/1 nodes are available: 1 Insufficient {GPU}.")
    findings = scan(POOL, its_node, pod, plugin(tolerations=[]))["findings"]
    assert {finding["code"] for finding in findings} == {"devices-missing", "pending-pod"}
    assert all("Auto Mode has its own" in finding["fix"] for finding in findings)
