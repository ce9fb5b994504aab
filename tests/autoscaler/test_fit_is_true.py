"""No `yes` and no `no` of `fit` is contradicted by the real scheduler or Karpenter, on a seeded sample.

Each case is one pod and one place, which a label keeps apart from the others. FIT_BATCHES widens the sample.
"""

import os
import random
from collections import Counter

import pytest

from devcluster.instance_types import AWS, ZONES, all_sized_types, catalogue
from devcluster.karpenter import NODE_CLAIMS, NODE_POOLS, running_karpenter
from devcluster.kubelet import is_true, running_kubelet
from devcluster.objects import add_nodes, create_namespace, pods_in
from devcluster.plane import control_plane
from devcluster.process import wait_for
from tests.autoscaler.builders import CATEGORY, FAMILY, GPU_COUNT, GPU_TAINT, RESEARCH, ZONE, name_of, node_pool
from tests.autoscaler.cluster import NODES, PATIENCE
from tests.builders import DEFAULT, EVERYTHING, GPU, container, need, node, pod, required, snapshot, workload
from webhook.capacity.fit import Answer, fit
from webhook.capacity.needs import Needs
from webhook.kube import condition, dig
from webhook.kube.pods import pod_requests
from webhook.kube.selectors import ARCH, INSTANCE_TYPE, OS
from webhook.policy.model import with_discovery

BATCHES = range(int(os.environ.get("FIT_BATCHES", "1")))
NODEPOOLS, PLAIN_NODES = 36, 24  # in a batch
CPU, MEMORY, SIZE = (f"{AWS}/instance-{fact}" for fact in ("cpu", "memory", "size"))
NAMESPACE, SANDBOX = "fit", "sandbox"


def daemonset(name, cpu, memory, **spec):
    return workload("DaemonSet", pod(containers=[container(requests={"cpu": cpu, "memory": memory})], **spec), name)


DAEMONSETS = [
    daemonset("everywhere", "50m", "100Mi", tolerations=EVERYTHING, nodeSelector={"agents": "yes"}),
    daemonset("untainted", "400m", "1Gi", nodeSelector={"agents": "yes"}),
    daemonset("arm", "300m", "512Mi", tolerations=EVERYTHING, nodeSelector={"agents": "yes", ARCH: "arm64"}),
    daemonset("heavy", "1500m", "6Gi", tolerations=EVERYTHING, nodeSelector={"logs": "heavy"}),
]


def sometimes(dice, chance, *choices):
    return [dice.choice(choices)] if dice.random() < chance else []


def some_taints(dice):
    rather_not = {"key": "spare", "effect": "PreferNoSchedule"}
    return sometimes(dice, 0.3, GPU_TAINT, RESEARCH, RESEARCH | {"effect": "NoExecute"}, rather_not)


def some_nodepool(dice, name):
    hardware = dice.choice(
        [
            [need(FAMILY, "In", *dice.sample(["m5", "c6i", "r6g", "t3", "c7g", "m7a", "g5", "g4dn"], 2))],
            [need(INSTANCE_TYPE, "In", *dice.sample(["m5.large", "c5.2xlarge", "m6g.xlarge", "t3.medium"], 2))],
            [need(CATEGORY, "In", "c", "m", "r"), need(CPU, "In", *dice.sample(["2", "4", "8", "16"], 2))],
            [need(CATEGORY, "In", "c", "m"), need(CPU, dice.choice(["Lt", "Lte"]), dice.choice(["4", "9", "32"]))],
            [need(CATEGORY, "In", "m", "t"), need(SIZE, "In", "medium", "large", "xlarge")],
            [need(CATEGORY, "In", "c", "r"), need(MEMORY, "Lt", "20000")],
            [need(CATEGORY, "In", "c", "m", "r"), need(f"{AWS}/instance-generation", "Gt", "6")],
            [need(CATEGORY, "In", "g"), need(GPU_COUNT, dice.choice(["Gte", "Lte"]), "4")],
        ]
    )
    hardware += sometimes(dice, 0.3, need(ARCH, "In", "amd64"), need(ARCH, "In", "arm64"))
    hardware += sometimes(dice, 0.4, *[need(OS, "In", "linux")] * 3, need(OS, "In", "windows"))
    hardware += sometimes(dice, 0.3, need(ZONE, "In", ZONES[0]), need("team", "In", "a", "b"))
    labels = dict([("case", name), *sometimes(dice, 0.6, ("agents", "yes")), *sometimes(dice, 0.2, ("logs", "heavy"))])
    limits = sometimes(dice, 0.4, {"cpu": 7}, {"cpu": 12}, {"cpu": 100}, {"memory": "40Gi"}, {"nodes": 1}, {GPU: 0})
    return node_pool(name, *hardware, taints=some_taints(dice), labels=labels, limits=next(iter(limits), {}))


def occupant(nodepool):
    """A node that takes no pod, and counts against the NodePool's limits."""
    name = name_of(nodepool)
    made = node(f"in-{name}", "m5.xlarge", {"karpenter.sh/nodepool": name}, ["busy:NoSchedule"])
    made["spec"]["providerID"] = f"fake://{name}"
    return made | {"status": {"allocatable": {"cpu": "4", "memory": "16Gi"}}}


def some_node(dice, name):
    labels = {"case": name, ARCH: dice.choice(["amd64", "arm64"]), ZONE: dice.choice(ZONES[:2])}
    labels |= dict([*sometimes(dice, 0.1, (OS, "windows")), *sometimes(dice, 0.3, ("team", "a"))])
    cpus = dice.choice([2, 4, 8, 32])
    size = {"cpu": f"{cpus * 1000 - 70}m", "memory": f"{cpus * dice.choice([1700, 3600])}Mi"}
    made = node(
        name, "m5.large", labels, devices=size | dict(sometimes(dice, 0.3, (GPU, "1"), (GPU, "4"), ("pods", "1")))
    )
    made["spec"] |= {"taints": some_taints(dice), "unschedulable": dice.random() < 0.05}
    return made


def some_requests(dice):
    """Most are small. The others are near the size of some node, or far beyond it."""
    cpus, memory = ["50m", "100m", "250m", "500m", "1"], ["64Mi", "256Mi", "512Mi", "1Gi", "2Gi"]
    cpus += sometimes(dice, 0.7, "1500m", "1800m", "2", "3", "3800m", "7", "15", "40") * 4
    memory += sometimes(dice, 0.7, "3Gi", "6Gi", "7Gi", "13Gi", "14Gi", "30Gi", "150Gi") * 4
    return {"cpu": dice.choice(cpus), "memory": dice.choice(memory)}


def some_pod(dice, name):
    spec = {
        "containers": [
            container(dict(sometimes(dice, 0.15, (GPU, 1), (GPU, 2), (GPU, 16))), requests=some_requests(dice))
        ]
    }
    always = {"restartPolicy": "Always"}
    shape = dice.choice(["plain"] * 4 + ["init", "sidecar", "both", "pod-level", "limits", "overhead"])
    if shape in ("sidecar", "both"):
        spec["initContainers"] = [container(None, "sidecar", some_requests(dice), **always)]
    if shape in ("init", "both"):
        spec["initContainers"] = [*spec.get("initContainers", ()), container(None, "init", some_requests(dice))]
    if shape == "pod-level":
        spec = {"containers": [container()], "resources": {"requests": some_requests(dice)}}
    if shape == "limits":
        spec = {"containers": [container(some_requests(dice))]}
    if shape == "overhead":
        spec["runtimeClassName"] = SANDBOX
    selectors = [(ARCH, "amd64"), (ARCH, "arm64"), (OS, "linux"), (OS, "linux"), (OS, "windows"), ("team", "a")]
    spec["nodeSelector"] = dict([("case", name), *sometimes(dice, 0.35, *selectors)])
    spec["tolerations"] = dice.choice([[], [], [RESEARCH], [GPU_TAINT], EVERYTHING])
    terms = [
        [need(INSTANCE_TYPE, "NotIn", "m5.large", "t3.medium")],
        [need(CATEGORY, "In", "m", "g")],
        [need(CPU, "Gt", "4")],
        [need(GPU_COUNT, "DoesNotExist")],
        [need(ZONE, "In", ZONES[1])],
        [need("team", "NotIn", "a")],
        [need("disk", "Exists")],
    ]
    if dice.random() < 0.3:
        spec["affinity"] = required(*dice.sample(terms, dice.randint(1, 2)))
    return pod(metadata={"name": name}, **spec)


def is_ordinary(raw):
    """A Linux pod of at most 4 CPUs and 16 GiB."""
    requests = pod_requests(raw["spec"])
    return requests["cpu"] <= 4 and requests["memory"] <= 16 * 2**30 and "windows" not in str(raw["spec"])


@pytest.fixture(scope="module")
def plane(tools):
    types = catalogue(all_sized_types(), ZONES[:2])
    with control_plane() as plane, running_karpenter(plane, types) as karpenter, running_kubelet(plane):
        plane.start_controllers()
        create_namespace(plane, NAMESPACE)
        sandbox = {
            "metadata": {"name": SANDBOX},
            "handler": "x",
            "overhead": {"podFixed": {"cpu": "1", "memory": "2Gi"}},
        }
        plane.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", sandbox)
        for each in DAEMONSETS:
            plane.call("POST", f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets", each)
        yield plane, karpenter


@pytest.fixture(scope="module")
def tally():
    counts = Counter()
    yield counts
    print("\nfit's answers:", *(f"{' '.join(key)}: {count}" for key, count in sorted(counts.items())), sep="\n  ")


def items(plane, path, kind):
    return [each | {"kind": kind} for each in plane.call("GET", path)["items"]]


def set_up_places(plane, dice, batch):
    nodepools = [some_nodepool(dice, f"pool-{batch}-{number}") for number in range(NODEPOOLS)]
    nodes = [some_node(dice, f"node-{batch}-{number}") for number in range(PLAIN_NODES)]
    occupied = [each for each in nodepools if each["spec"]["limits"] and dice.random() < 0.6]
    for each in nodepools:
        plane.call("POST", NODE_POOLS, each)
    add_nodes(plane, [*nodes, *map(occupant, occupied)])
    for each in dice.sample(nodes, len(nodes) // 2):
        size = {"cpu": dice.choice(["500m", "1500m"]), "memory": "2Gi"}
        filler = pod(size, metadata={"name": f"on-{name_of(each)}"}, nodeName=name_of(each), tolerations=EVERYTHING)
        plane.call("POST", f"/api/v1/namespaces/{NAMESPACE}/pods", filler)

    def settled():
        stored = {name_of(each): each for each in items(plane, NODE_POOLS, "NodePool")}
        counted = all(dig(stored[name_of(each)], "status", "resources", "cpu") == "4" for each in occupied)
        return counted and all(is_true(each, "Ready") for each in stored.values()) and "not-ready" not in taint_keys()

    def taint_keys():
        return str([each["spec"].get("taints") for each in items(plane, NODES, "Node")])

    wait_for(settled, "the NodePools and nodes to be ready", PATIENCE)
    return list(map(name_of, [*nodepools, *nodes]))


def predictor(plane):
    """It sees the cluster as it is before any pod comes."""
    daemonsets = items(plane, "/apis/apps/v1/daemonsets", "DaemonSet")
    known = snapshot(*items(plane, NODE_POOLS, "NodePool"), *items(plane, NODES, "Node"), *daemonsets)
    places, bound = with_discovery(DEFAULT, known).inventory.templates, pods_in(plane, NAMESPACE)

    def predict(raw):
        name, needs = name_of(raw), Needs.of(raw["spec"])
        if place := known.node(name):
            used = sum((Counter(pod_requests(it["spec"])) for it in bound if it["spec"]["nodeName"] == name), Counter())
            return fit(needs, place, used)
        fits = [fit(needs, it, known.usage(name)) for it in places if it.karpenter and it.name == name]
        return min(fits, key=lambda it: (it.answer is Answer.NO, it.rank))

    return predict


def outcomes(plane, karpenter, names):
    """For each pod, whether it got a node."""

    def outcome(raw, launched):
        if raw["spec"].get("nodeName"):
            return True
        is_refused = condition(raw, "PodScheduled") and (name_of(raw).startswith("node") or karpenter.refusals(raw))
        return False if is_refused and name_of(raw) not in launched else None

    def all_known():
        pods = [each for each in pods_in(plane, NAMESPACE) if name_of(each) in names]
        launched = {each["metadata"]["labels"]["case"] for each in items(plane, NODE_CLAIMS, "NodeClaim")}
        found = {name_of(each): outcome(each, launched) for each in pods}
        return None not in found.values() and found

    return wait_for(all_known, "each pod to be bound or refused", PATIENCE)


def clear(plane, karpenter):
    with karpenter.paused():
        plane.call("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods", gracePeriodSeconds="0")
        for path in (NODE_POOLS, NODE_CLAIMS, NODES):
            plane.call("DELETE", path)
            for each in plane.call("GET", path)["items"]:
                headers = {"Content-Type": "application/merge-patch+json"}
                plane.http.patch(f"{path}/{name_of(each)}", json={"metadata": {"finalizers": None}}, headers=headers)
        wait_for(
            lambda: not plane.call("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods", gracePeriodSeconds="0")["items"],
            "no pods",
        )


@pytest.mark.parametrize("batch", BATCHES)
def test_no_yes_and_no_no_is_contradicted(plane, tally, batch):
    (plane, karpenter), dice = plane, random.Random(batch)
    clear(plane, karpenter)
    names = set_up_places(plane, dice, batch)
    predict = predictor(plane)
    with karpenter.paused():
        pods = [plane.call("POST", f"/api/v1/namespaces/{NAMESPACE}/pods", some_pod(dice, name)) for name in names]
    ran, said = outcomes(plane, karpenter, names), {name_of(raw): predict(raw) for raw in pods}

    for raw in pods:
        answer, name = said[name_of(raw)].answer, name_of(raw)
        tally.update(
            [("all", answer), (name[:4], answer), ("because", said[name].code, "ran" if ran[name] else "did not run")]
        )
        tally.update([("ordinary", answer)] if is_ordinary(raw) else [])
    contradicted = {name: it for name, it in said.items() if it.answer is (Answer.NO if ran[name] else Answer.YES)}
    assert contradicted == {}, [raw["spec"] for raw in pods if name_of(raw) in contradicted]
    ordinary = [said[name_of(raw)].answer for raw in pods if is_ordinary(raw)]
    assert {Answer.YES, Answer.NO} <= set(ordinary)
    if batch == BATCHES[-1]:
        assert tally["ordinary", Answer.MAYBE] < sum(tally["ordinary", answer] for answer in Answer) / 5
