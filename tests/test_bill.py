"""Causes, owners and savings. tests/autoscaler/test_savings.py applies the fixes beside Karpenter."""

import json
import shlex
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.builders import (
    CORE,
    EVERYTHING,
    GPU,
    GPU_TOLERATION,
    NEURON,
    container,
    families,
    need,
    node,
    nodepool,
    required,
)
from tests.in_process import accelgate
from tests.scanned import (
    CPU,
    DO_NOT_DISRUPT,
    GROUP,
    JUST_NOW,
    KARPENTER,
    OLD,
    PRICES,
    SAFE,
    TAINT,
    budget,
    gpu_node,
    namespace_in,
    running,
    state_of,
    status,
)
from webhook.capacity.offerings import CapacityType, Offering
from webhook.capacity.price_file import PriceFile, PriceRow
from webhook.capacity.prices import Prices
from webhook.cost.activity import Activity
from webhook.kube.selectors import INSTANCE_TYPE, PREFERRED
from webhook.monitor.metrics import Metrics
from webhook.scan.report import BillingOptions, build_report
from webhook.scan.report_json import report_json

SMALL, LARGE = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-3g.20gb"
CAPACITY, FOUR_GPUS, ONE_GPU = "karpenter.sh/capacity-type", 5.672, 1.006
PINNED = {"annotations": {DO_NOT_DISRUPT: "true"}}
CLAIM = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}


def on_demand_pool(*names, **spec):
    return nodepool("gpu", families("g5", *names), need(CAPACITY, "In", "on-demand"), taints=[TAINT], **spec)


POOL = on_demand_pool(disruption={"consolidationPolicy": "WhenEmpty", "consolidateAfter": "30s"})
SLOW_POOL = on_demand_pool(disruption={"consolidationPolicy": "WhenEmpty", "consolidateAfter": "90m"})


def user(on="gpu", gpus=1, name="w", kind="StatefulSet", quiet=False, labels=None, **more):
    made = running(gpus if isinstance(gpus, dict) else {GPU: gpus}, kind, nodeName=on, **more)
    made["spec"].setdefault("tolerations", [GPU_TOLERATION])
    made["metadata"]["labels"] |= (labels or {}) | ({"quiet": "yes"} if quiet else {})
    for owner in made["metadata"].get("ownerReferences", ()):
        owner["name"] = name
    return made


def crashing(made):
    made["status"]["containerStatuses"] = [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]
    return made


def unready(made):
    made["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
    return made


def report_of(*objects, group_by=""):
    """tests/test_activity.py shows which pods are unused. Here a label says it."""
    quiet = [it["metadata"] for it in objects if "quiet" in it["metadata"].get("labels", ())]
    activity = Activity(frozenset(f"{it['namespace']}/{it['name']}" for it in quiet), 7200)
    with patch("webhook.scan.report.measure", return_value=activity):
        return build_report(state_of(*objects), "test", BillingOptions(object(), group_by=group_by))


def scan(*objects, **more):
    return report_json(report_of(*objects, **more))


def shares(*objects, **more):
    totals = scan(*objects, **more)["totals"]
    owners = totals["hourlyCostByOwner"]
    return {(it, cause): cost / totals["hourlyCost"] for it in owners for cause, cost in owners[it].items()}


def savings(*objects):
    return [(it["code"], it["nodes"], round(it["hourlySaving"], 3)) for it in scan(*objects)["savings"]]


def karpenters(*names, **labels):
    return [gpu_node(KARPENTER | {"kubernetes.io/hostname": name} | labels, name=name) for name in names]


def test_what_nobody_requests_is_charged_to_the_nodes_pods_by_their_devices():
    pods = [user(namespace="a", gpus=2, quiet=True), crashing(user(namespace="b", quiet=True)), running(namespace="c")]
    assert shares(gpu_node(), *pods) == pytest.approx(
        {("a", "unused"): 2 / 4, ("a", "unallocated"): 1 / 6, ("b", "stuck"): 1 / 4, ("b", "unallocated"): 1 / 12}
    )


@pytest.mark.parametrize(
    ("instance_type", "offered", "asked", "share"),
    [
        ("p4d.24xlarge", {SMALL: 7, LARGE: 2, GPU: 6}, {LARGE: 1}, 3 / 55),
        ("p4d.24xlarge", {SMALL: 7, LARGE: 2, GPU: 6}, {GPU: 1}, 7 / 55),
        ("g5.12xlarge", {GPU: 40}, {GPU: 1}, 1 / 40),
        ("trn1.32xlarge", {NEURON: 16, CORE: 32}, {CORE: 1}, 1 / 32),
        ("trn1.32xlarge", {NEURON: 16, CORE: 32}, {NEURON: 4}, 1 / 4),
    ],
)
def test_a_share_of_the_devices(instance_type, offered, asked, share):
    objects = [node("gpu", instance_type, devices=offered), crashing(user(gpus=asked))]
    assert shares(*objects) == pytest.approx({("team", "stuck"): share, ("team", "unallocated"): 1 - share})
    [finding] = [it for it in scan(*objects)["findings"] if it["code"] == "stuck-on-device"]
    assert finding["hourlyCost"] == pytest.approx(share * PRICES.of(Offering(instance_type)).hourly)


def test_a_claim_takes_what_the_others_leave():
    assert shares(gpu_node(), user(namespace="a"), running(namespace="b", **CLAIM)) == pytest.approx(
        {("a", "requested"): 1 / 4, ("b", "requested"): 3 / 4}
    )


@pytest.mark.parametrize(
    ("request_", "annotations", "share"),
    [
        ({}, None, 1 / 4),
        ({"count": 3}, None, 3 / 4),
        ({"allocationMode": "All"}, None, 1),
        (None, {"gpu-fraction": "0.5"}, 1 / 8),
        (None, {"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"}, 1 / 4),
        (None, {"gpu-memory": "2000"}, 1 / 4),
    ],
)
def test_a_claim_or_a_fraction_hides_no_idle_device(request_, annotations, share):
    spec = {"devices": {"requests": [{"exactly": {"deviceClassName": "gpu.nvidia.com", **(request_ or {})}}]}}
    claim = {"kind": "ResourceClaim", "metadata": {"name": "gpu", "namespace": "team"}, "spec": spec}
    holder = running(annotations=annotations) if annotations else running(**CLAIM)
    assert shares(gpu_node(), claim, holder)["team", "requested"] == pytest.approx(share)


WORKS, UNREADY = {"ready": True, "state": {"running": {}}}, {"ready": False, "state": {"running": {}}}
CRASHES = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}}
DONE = {"state": {"terminated": {"exitCode": 0, "finishedAt": OLD}}}


@pytest.mark.parametrize("group", ["containerStatuses", "initContainerStatuses"])
@pytest.mark.parametrize(
    ("main", "helper", "cause"),
    [
        (WORKS, CRASHES, "requested"),
        (WORKS, UNREADY, "requested"),
        (WORKS, DONE, "requested"),
        (UNREADY, DONE, "stuck"),
        (CRASHES, WORKS, "stuck"),
        (DONE, WORKS, "stuck"),
    ],
)
def test_a_pod_is_stuck_by_the_container_that_has_the_device(main, helper, cause, group):
    made = user(containers=[container({GPU: 4}), container(name="helper")])
    made["status"] |= {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": OLD}]}
    made["status"]["containerStatuses"] = [main | {"name": "main"}]
    made["status"].setdefault(group, []).append(helper | {"name": "helper"})
    assert shares(gpu_node(), made) == {("team", cause): 1}


def test_idle_nodes_are_nobodys_unless_a_pod_holds_them():
    objects = [POOL, *karpenters("free", "held"), gpu_node(name="unseen"), running(nodeName="held")]
    assert shares(*objects) == pytest.approx({("", "waiting"): 1 / 3, ("team", "held"): 1 / 3, ("", "unknown"): 1 / 3})


def test_the_owner_is_the_pods_label_or_its_namespaces_or_the_namespace():
    labelled = {"kind": "Namespace", "metadata": {"name": "b", "labels": {"team": "vision"}}}
    pods = [user(namespace="b", labels={"team": "speech"}, gpus=2), user(namespace="b"), user(namespace="c")]
    assert shares(gpu_node(), labelled, *pods, group_by="team") == pytest.approx(
        {("speech", "requested"): 1 / 2, ("vision", "requested"): 1 / 4, ("c", "requested"): 1 / 4}
    )


def test_pods_move_to_the_fuller_node_and_stay_off_idle_ones():
    [saving] = scan(POOL, *karpenters("a", "b", "idle"), user("a"), user("b", 2, "other"))["savings"]
    assert (saving["nodes"], saving["workloads"], saving["hourlySaving"]) == (["a"], ["StatefulSet team/w"], FOUR_GPUS)
    assert saving["commands"] == [
        "kubectl cordon '--selector=kubernetes.io/hostname in (a,idle)'",
        "kubectl drain node/a --ignore-daemonsets",
        "kubectl rollout status -n team statefulset/w",
        "kubectl delete node/a --ignore-not-found",
        "kubectl uncordon '--selector=kubernetes.io/hostname in (a,idle)'",
    ]


def test_a_node_shrinks_to_the_cheapest_type_that_holds_all_its_pods():
    def asking(cpus):
        return user("a", containers=[container({GPU: 1}, requests={"cpu": cpus})])

    assert savings(POOL, *karpenters("a"), asking(1)) == [("repack", ["a"], round(FOUR_GPUS - ONE_GPU, 3))]
    assert savings(POOL, *karpenters("a"), asking(6)) == [("repack", ["a"], round(FOUR_GPUS - 1.212, 3))]
    assert savings(POOL, *karpenters("a"), asking(1), asking(1)) == []


@pytest.mark.parametrize(("labels", "offered"), [({}, 16), ({"nvidia.com/gpu.sharing-strategy": "mps"}, 4)])
def test_a_whole_gpu_is_not_traded_for_a_slice(labels, offered):
    def saved(source, target):
        nodes = [
            gpu_node(GROUP | source[0], devices=source[1], name="a"),
            gpu_node(GROUP | target[0], devices=target[1]),
        ]
        return savings(status(("gpu", 2, 0)), *nodes, user("a"), user(name="other", **PINNED))

    assert saved(({}, 4), (labels, offered)) == []
    assert saved((labels, offered), (labels, offered)) == [("repack", ["a"], FOUR_GPUS)]


@pytest.mark.parametrize(("cores", "going"), [(32, []), (30, [["a"]])])
def test_neuron_devices_and_cores_are_the_same_room(cores, going):
    nodes = [node(name, "trn1.32xlarge", GROUP, devices={NEURON: 16, CORE: 32}) for name in "ab"]
    pods = [user("a", {NEURON: 1}), user("b", {CORE: cores - 1}, "other", **PINNED)]
    assert [names for _, names, _ in savings(status(("gpu", 2, 0)), *nodes, *pods)] == going


def test_idle_reserved_capacity_is_used_before_a_node_is_bought():
    [saving] = scan(POOL, *karpenters("a"), *karpenters("paid", **{CAPACITY: "reserved"}), user("a"))["savings"]
    assert (saving["hourlySaving"], "would fit on paid" in saving["message"]) == (FOUR_GPUS, True)
    assert "paid" not in saving["fix"]


def test_no_pod_is_moved_to_another_architecture():
    amd64 = {"kubernetes.io/arch": "amd64"}
    objects = [POOL, node("arm", "g5g.16xlarge", taints=[TAINT], devices={GPU: 2}), user("arm", kind="Job")]
    [saving] = scan(*objects, *karpenters("a", **amd64), user("a"))["savings"]
    assert (saving["nodes"], saving["hourlySaving"], saving["commands"]) == ([], 0, [])
    assert "kubernetes.io/arch" in saving["fix"]
    pinned = savings(*objects, *karpenters("a", **amd64), user("a", nodeSelector=amd64))
    assert pinned == [("repack", ["a"], round(FOUR_GPUS - ONE_GPU, 3))]


VOLUME = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
SAME_TYPE, SMALLER_TYPE = (need(INSTANCE_TYPE, "In", name) for name in ("g5.12xlarge", "g5.xlarge"))
PREFERENCE = {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": {"matchExpressions": [SAME_TYPE]}}]}}
STAYS = {
    "it prefers the type": [POOL, *karpenters("a"), user("a", affinity=PREFERENCE)],
    "its first term has the type": [POOL, *karpenters("a"), user("a", affinity=required([SAME_TYPE], [SMALLER_TYPE]))],
    "the node isn't Ready": [
        on_demand_pool(disruption={"budgets": [{"nodes": "5"}]}),
        unready(*karpenters("a")),
        user("a"),
    ],
    "a job": [POOL, *karpenters("a"), user("a", kind="Job")],
    "no controller": [POOL, *karpenters("a"), user("a", kind=None)],
    "do-not-disrupt": [POOL, *karpenters("a"), user("a", annotations={DO_NOT_DISRUPT: "true"})],
    "not safe to evict": [POOL, *karpenters("a"), user("a", annotations={SAFE: "false"})],
    "a spent budget": [POOL, *karpenters("a"), user("a"), budget(0)],
    "it tolerates a cordon": [POOL, *karpenters("a"), user("a", tolerations=EVERYTHING)],
    "data on the host": [POOL, *karpenters("a"), user("a", volumes=[{"name": "d", "hostPath": {"path": "/mnt"}}])],
    "a pod waits for such a node": [POOL, *karpenters("a"), user("a"), user("", 4, "waits", phase="Pending")],
    "a volume": [POOL, *karpenters("a"), user("a", volumes=VOLUME)],
    "it crashes": [POOL, *karpenters("a"), crashing(user("a"))],
    "it selects the type": [
        POOL,
        *karpenters("a"),
        user("a", nodeSelector={"node.kubernetes.io/instance-type": "g5.12xlarge"}),
    ],
    "a stray that can't move": [POOL, CPU, *karpenters("a"), user("a"), running(nodeName="a", owner=None)],
    "a stray that would be denied": [
        *(POOL, CPU, *karpenters("a"), user("a"), namespace_in("enforce")),
        running(nodeName="a", tolerations=[GPU_TOLERATION]),
    ],
    "reserved": [POOL, *karpenters("a", **{CAPACITY: "reserved"}), user("a")],
    "spot, which may be cheaper already": [POOL, *karpenters("a", **{CAPACITY: "spot"}), user("a")],
    "a NodePool at its limit": [
        on_demand_pool(limits={GPU: 4}) | {"status": {"resources": {GPU: 4}}},
        *karpenters("a"),
        user("a"),
    ],
    "a NodePool that removes nothing": [
        on_demand_pool(disruption={"consolidateAfter": "Never"}),
        *karpenters("a"),
        user("a"),
    ],
}


@pytest.mark.parametrize("case", STAYS)
def test_a_node_that_would_not_go_saves_nothing(case):
    assert savings(*STAYS[case]) == []


def test_a_stray_moves_too_and_its_new_node_counts_against_the_saving():
    objects = [POOL, *karpenters("a", "b"), user("a"), user("b", 2, "other", **PINNED), running(nodeName="a")]
    assert savings(*objects) == []
    assert savings(*objects, CPU) == [("repack", ["a"], FOUR_GPUS)]
    assert savings(*objects, nodepool("cpu", families("m5"))) == [("repack", ["a"], round(FOUR_GPUS - 0.096, 3))]


@pytest.mark.parametrize(("minimum", "going"), [(0, 2), (2, 1), (3, 0)])
def test_a_node_group_shrinks_only_to_its_minimum(minimum, going):
    objects = [each for name in "abc" for each in (gpu_node(GROUP, name=name), user(name, name=name))]
    found = savings(status(("gpu", 3, minimum)), *objects)
    assert sum(len(nodes) for _, nodes, _ in found) == going


def test_a_long_delay():
    nodes = [*karpenters("a", "b"), running(nodeName="cpu"), *karpenters("paid", **{CAPACITY: "reserved"})]
    assert savings(POOL, *nodes) == []
    assert savings(SLOW_POOL, *nodes) == [("shorter-delay", ["a", "b"], 0)]
    [saving] = scan(SLOW_POOL, *karpenters("a", **{CAPACITY: "spot"}), running(nodeName="cpu"))["savings"]
    assert all(words in saving["message"] for words in ("for 1h30m", "1 node at an estimated price"))


def terminating(made):
    made["metadata"]["deletionTimestamp"] = OLD
    return made


@pytest.mark.parametrize(
    "objects",
    [
        [gpu_node({"karpenter.sh/nodepool": "gpu"}, created=JUST_NOW)],
        [terminating(gpu_node(KARPENTER))],
        [gpu_node(KARPENTER), terminating(user())],
        [gpu_node(KARPENTER), user("", phase="Pending")],
    ],
    ids=["starting", "going", "its last pod is ending", "a pod waits for it"],
)
def test_a_shorter_delay_saves_no_node_that_is_not_waiting_for_it(objects):
    assert savings(SLOW_POOL, running(nodeName="cpu"), *objects) == []


def test_an_unused_device_saves_only_a_node_that_would_go():
    notebook, nodes = user("a", 4, "notebook", quiet=True), karpenters("a")
    assert savings(POOL, *nodes, notebook) == [("unused-device", ["a"], FOUR_GPUS)]
    assert savings(POOL, *nodes, user("a", quiet=True), user("a", name="x", quiet=True)) == savings(
        POOL, *nodes, notebook
    )
    nothing = [("unused-device", [], 0)]
    assert savings(POOL, *nodes, user("a", 2, quiet=True), user("a", 2, "works")) == nothing
    assert savings(POOL, *nodes, notebook, CPU, running(nodeName="a")) == nothing
    assert savings(POOL, *karpenters("a", **{CAPACITY: "reserved"}), notebook) == nothing


@pytest.mark.parametrize(
    ("pods", "commands"),
    [
        ([user("a", 4, quiet=True), user("b", 4)], []),
        ([user("a", 4, kind="Job", quiet=True)], ["patch"]),
        ([user("a", 4, kind=None, quiet=True)], []),
        ([user("a", 4, kind="PyTorchJob", quiet=True)], []),
        ([user("a", 4, name="--all", quiet=True)], []),
    ],
)
def test_no_command_stops_a_pod_that_works(pods, commands):
    [saving] = scan(POOL, *karpenters("a", "b"), *pods)["savings"]
    assert [command.split()[1] for command in saving["commands"]] == commands


def test_users_text_stays_text(tmp_path):
    name = "a; touch $(x)\x1b[2J"
    (tmp_path / "dump").write_text(json.dumps([POOL, *karpenters(name), user(name, labels={"team": "\x1b[2J"})]))
    arguments = ["scan", "--from", tmp_path / "dump", "--context=my prod", "--group-by=team"]
    [saving] = json.loads(accelgate(*arguments, "-o", "json").stdout)["savings"]
    assert shlex.split(saving["commands"][1])[2:] == [f"node/{name}", "--ignore-daemonsets", "--context=my prod"]
    done = accelgate(*arguments)
    assert (done.returncode, "\x1b" in done.stdout) == (0, False)
    assert done.stdout.startswith("The bill for 1 accelerator node: $5.67 an hour, $4,141 a month. The cost is an")


OWN_TAINT = [GPU_TOLERATION]
HARDWARE = [
    ("g5.12xlarge", {GPU: 4}),
    ("g5.48xlarge", {GPU: 8}),
    ("g5.xlarge", {GPU: 1}),
    ("g5.12xlarge", {GPU: 16}),  # time-sliced
    ("g5.12xlarge", {}),  # DRA
    ("p4d.24xlarge", {SMALL: 14, LARGE: 4, GPU: 4}),
    ("trn1.32xlarge", {NEURON: 16, CORE: 32}),
    ("g99.xlarge", {GPU: 4}),  # no price
    ("g5.12xlarge", {GPU: 40}),  # HAMi, where it has a register
    ("g4dn.xlarge", {"k8s.amazonaws.com/vgpu": 10}),
    ("g5.xlarge", {"acme.io/vram": 24}),
]
REGISTER = {"hami.io/node-nvidia-register": json.dumps([{"devmem": 23028}] * 4)}
KAI_GROUP = {"runai-gpu-group": "one"}
# The arguments of `user` for each way to share a device. Any of them may meet any node.
SHARING = [
    {"gpus": {GPU: 2, f"{GPU}mem": 9000}},
    {"gpus": {GPU: 1, f"{GPU}mem-percentage": 30, f"{GPU}cores": 100}},
    {"gpus": 1, "labels": KAI_GROUP},
    {"gpus": {}, "labels": KAI_GROUP, "annotations": {"gpu-fraction": "1"}},
    {"gpus": {}, "labels": KAI_GROUP, "annotations": {"gpu-memory": "4000"}},
    {"gpus": {}, "annotations": {"gpu-fraction": "0.3", "gpu-fraction-num-devices": "2"}},
    {"gpus": {}, "runtimeClassName": "nvidia"},
]


@st.composite
def a_pod(draw, on, offered):
    more = {
        "namespace": draw(st.sampled_from("ab")),
        "labels": draw(st.sampled_from([{}, {"team": "x"}, {"team": "y"}])),
        "kind": draw(st.sampled_from(["StatefulSet", "StatefulSet", "ReplicaSet", "Job", None])),
        "name": draw(st.sampled_from("uvwxyz")),
        "tolerations": draw(st.sampled_from([OWN_TAINT, OWN_TAINT, EVERYTHING])),
    }
    resource = draw(st.sampled_from([*offered, *offered, "claim", "stray", "shared", "shared", "by DRA"]))
    if resource == "shared":
        return user(on, quiet=draw(st.booleans()), **more | draw(st.sampled_from(SHARING)))
    if resource == "by DRA":
        made = user(on, draw(st.integers(1, 4)), **more)
        made["status"]["extendedResourceClaimStatus"] = {"resourceClaimName": "gpu"}
        return made
    if resource == "stray":
        return user(on, {}, **more)
    asks = {} if resource == "claim" else {resource: draw(st.sampled_from([1, 1, 2, 4]))}
    made = user(on, asks, quiet=draw(st.booleans()), **more, **({} if asks else CLAIM))
    return crashing(made) if draw(st.integers(0, 9)) == 9 else made


@st.composite
def clusters(draw):
    objects = [CPU, draw(st.sampled_from([POOL, SLOW_POOL])), status(("gpu", 9, 0))]
    for number, (instance_type, offered) in enumerate(
        draw(st.lists(st.sampled_from(HARDWARE), min_size=3, max_size=7))
    ):
        labels = draw(st.sampled_from([KARPENTER, KARPENTER, GROUP, {}]))
        capacity = draw(st.sampled_from(["on-demand", "on-demand", "spot", "reserved"]))
        labels = labels | {CAPACITY: capacity}
        annotations = draw(st.sampled_from([REGISTER, REGISTER, {}])) if offered == {GPU: 40} else {}
        objects.append(node(f"n{number}", instance_type, labels, [TAINT], offered, annotations=annotations))
        objects += draw(st.lists(a_pod(f"n{number}", offered), max_size=3))
    return objects


@st.composite
def price_sources(draw):
    """The built-in prices, with any of them replaced by a file's or by Karpenter's."""
    types = st.sampled_from(["g5.xlarge", *(hardware[0] for hardware in HARDWARE)])
    offerings = st.builds(Offering, types, st.sampled_from([None, *CapacityType]))
    hourly = st.dictionaries(offerings, st.floats(0.01, 100), max_size=12)
    rows = {offering: PriceRow(2, offering, price) for offering, price in draw(hourly).items()}
    return Prices(PriceFile("ours.csv", rows), karpenter=draw(hourly))


@settings(max_examples=150)
@given(clusters(), st.sampled_from(["", "team"]), price_sources())
def test_the_causes_add_up_and_no_node_is_saved_twice(objects, group_by, sources):
    with patch("tests.scanned.PRICES", sources):
        whole = report_of(*objects, group_by=group_by)
    report, nodes = report_json(whole), {it["metadata"]["name"]: it for it in objects if it["kind"] == "Node"}
    totals, prices = report["totals"], {row["name"]: row["hourlyCost"] or 0 for row in report["nodes"]}
    by_node, by_owner = Counter(), Counter()
    for row in report["nodes"]:
        assert sum(row["hourlyCostByCause"].values()) == pytest.approx(prices[row["name"]])
        assert min(row["hourlyCostByCause"].values(), default=1) > 0
        by_node.update(row["hourlyCostByCause"])
    for costs in totals["hourlyCostByOwner"].values():
        by_owner.update(costs)
    assert totals["hourlyCost"] == pytest.approx(sum(prices.values()))
    for cause, cost in totals["hourlyCostByCause"].items():
        assert (by_node[cause], by_owner[cause]) == pytest.approx((cost, cost))
    assert totals["hourlyCostByCause"]["held"] == pytest.approx(totals["heldHourlyCost"])

    metrics = Metrics()
    metrics.accrue(whole, 3600)
    samples = [it for family in metrics.registry.collect() for it in family.samples]
    counted = sum(it.value for it in samples if it.name == "accelgate_cost_dollars_total")
    assert counted == pytest.approx(totals["hourlyCost"])

    saved = [name for saving in report["savings"] for name in saving["nodes"]]
    assert len(saved) == len(set(saved))
    assert all(prices[name] and nodes[name]["metadata"]["labels"][CAPACITY] != "reserved" for name in saved)
    for saving in report["savings"]:
        assert 0 <= saving["hourlySaving"] <= sum(map(prices.get, saving["nodes"])) + 1e-6


def test_the_bill_the_totals_and_the_exemptions_split_a_held_node_alike():
    """Two namespaces hold the node. One of them has three holders, each with an owner of its own."""
    holders = [running(owner=None, namespace=namespace) for namespace in ("a", *["kube-system"] * 3)]
    for owner, holder in zip("wxyz", holders, strict=True):
        holder["metadata"]["labels"] = {"team": owner}

    report = report_of(gpu_node(), *holders, group_by="team")

    half, sixth = report.cost / 2, report.cost / 6
    assert report.held_cost_by_namespace == pytest.approx({"a": half, "kube-system": half})
    by_owner = {charge.owner: charge.hourly_cost for charge in report.charges}
    assert by_owner == pytest.approx({"w": half, "x": sixth, "y": sixth, "z": sixth})
    assert [exemption.hourly_cost for exemption in report.exemptions] == pytest.approx([sixth] * 3)
