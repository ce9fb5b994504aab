"""Generated pods that the API server accepts, and the clusters that they are judged against."""

import copy

from hypothesis import strategies as st

from tests.builders import CORE, EFA, GPU, NEURON, PRESENT, container, need, node, pod, pool, required
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE

GPU_TAINT = f"{GPU}=true:NoSchedule"
POOLS = [
    pool("small", instanceTypes=["g4dn.xlarge"], labels={PRESENT: "true"}, taints=[GPU_TAINT]),
    pool(
        "large",
        instanceTypes=["p4d.24xlarge"],
        labels={PRESENT: "true"},
        taints=[GPU_TAINT, "team=ml:NoExecute"],
        efa="auto",
        hugepages2Mi="64Mi",
    ),
    pool("own-taint", instanceTypes=["g5.12xlarge"], labels={"role": "gpu"}, taints=["dedicated=gpu:NoSchedule"]),
    pool("untainted", labels={"workload": "ml"}, sharedLabels={"zone": "a"}),
    pool("trn", "neuron", instanceTypes=["trn1.32xlarge"], taints=[f"{NEURON}=true:NoSchedule"], efa="auto"),
]
TAINTED_POOLS = [each for each in POOLS if each.get("taints")]
POOL_NODES = {
    "small": node("small", "g4dn.xlarge", {PRESENT: "true", "zone": "a"}, POOLS[0]["taints"], {GPU: 1}),
    "large": node(
        "large",
        "p4d.24xlarge",
        {PRESENT: "true", "zone": "b"},
        POOLS[1]["taints"],
        {GPU: 8, EFA: 4, "nvidia.com/mig-1g.5gb": 7},
    ),
    "own-taint": node("own-taint", "g5.12xlarge", {"role": "gpu", "zone": "b"}, POOLS[2]["taints"], {GPU: 4, EFA: 1}),
    "untainted": node("untainted", "g6.48xlarge", {"workload": "ml", "zone": "a"}, (), {GPU: 8, EFA: 1}),
    "trn": node("trn", "trn1.32xlarge", {"zone": "a"}, POOLS[4]["taints"], {NEURON: 16, CORE: 32, EFA: 8}),
}
CPU_NODES = [
    node("cpu-a", "m5.large", {"role": "cpu", "zone": "a"}),
    node("cpu-b", "c5n.18xlarge", {"zone": "b"}, (), {EFA: 1}),
]
for each in (*POOL_NODES.values(), *CPU_NODES):
    each["metadata"]["labels"] |= {HOSTNAME: each["metadata"]["name"], "kubernetes.io/os": "linux"}

_LABELS = {
    INSTANCE_TYPE: ["m5.large", "g4dn.xlarge", "p4d.24xlarge", "trn1.32xlarge"],
    PRESENT: ["true"],
    "role": ["gpu", "cpu"],
    "workload": ["ml"],
    "zone": ["a", "b"],
    "kubernetes.io/os": ["linux"],
    "karpenter.k8s.aws/instance-family": ["g5", "m5"],
    HOSTNAME: ["cpu-a", "small"],
}
_keys = st.sampled_from(list(_LABELS))


def _sometimes(strategy):
    return st.one_of(st.none(), st.none(), strategy)


@st.composite
def _expressions(draw):
    key, operator = draw(_keys), draw(st.sampled_from(["In", "In", "NotIn", "Exists", "DoesNotExist"]))
    values = draw(st.lists(st.sampled_from(_LABELS[key]), min_size=1, unique=True)) if "In" in operator else []
    return need(key, operator, *values)


_terms = st.one_of(
    st.lists(_expressions(), min_size=1, max_size=2),
    st.sampled_from(
        [
            {},
            {"matchFields": [need("metadata.name", "In", "cpu-a")]},
            {"matchFields": [need("metadata.name", "In", "large")]},
        ]
    ),
)
_tolerations = st.sampled_from(
    [
        {"operator": "Exists"},
        {"operator": "Exists", "effect": "NoSchedule"},
        {"operator": "Exists", "effect": "NoExecute"},
        {"key": GPU, "operator": "Exists", "effect": "NoSchedule"},
        {"key": GPU, "value": "present", "effect": "NoSchedule"},
        {"key": NEURON, "operator": "Exists"},
        {"key": "dedicated", "value": "gpu"},
        {"key": "dedicated", "value": "other"},
        {"key": "team", "operator": "Exists"},
    ]
)
_amounts = st.dictionaries(
    st.sampled_from([GPU, GPU, NEURON, CORE, EFA, "nvidia.com/mig-1g.5gb", "example.com/dongle"]),
    st.sampled_from(["0", "1", "1", "4", "8", "16"]),
    max_size=2,
)
_annotations = st.sampled_from(
    [
        {"accelgate.io/gpu": "1"},
        {"accelgate.io/gpu": "some"},
        {"accelgate.io/neuron": "16", "accelgate.io/container": "c0"},
        {"accelgate.io/efa": "auto"},
        {"accelgate.io/efa": "1"},
        {"accelgate.io/allow": "debugging"},
        {"accelgate.io/allow": "debugging", "accelgate.io/allow-until": "2999-01-01"},
        {"accelgate.io/model": "a100"},
        {"gpu-fraction": "0.5"},
        {"other": "text"},
    ]
)


@st.composite
def _containers(draw, name):
    amounts = draw(_sometimes(_amounts)) or {}
    limits = amounts if draw(st.integers(0, 3)) else {}
    return container(limits, name, {"cpu": "10m", **amounts})


@st.composite
def pods(draw):
    spec = {
        "containers": [draw(_containers(f"c{position}")) for position in range(draw(st.integers(1, 2)))],
        "initContainers": draw(_sometimes(_containers("init").map(lambda it: [it | {"restartPolicy": "Always"}]))),
        "tolerations": draw(st.none() | st.lists(_tolerations, max_size=2)),
        "nodeSelector": draw(
            _sometimes(_keys.flatmap(lambda key: st.fixed_dictionaries({key: st.sampled_from(_LABELS[key])})))
        ),
        "affinity": draw(_sometimes(st.lists(_terms, min_size=1, max_size=3).map(lambda terms: required(*terms)))),
        "nodeName": draw(st.sampled_from([None] * 12 + ["cpu-a", "small"])),
    }
    keep_nulls = draw(st.booleans())
    return pod(
        annotations=draw(_sometimes(_annotations)), **{key: value for key, value in spec.items() if value or keep_nulls}
    )


pool_sets = st.lists(st.sampled_from(POOLS), unique_by=lambda each: each["name"])
steerings = st.sampled_from(["open", "declared"])


@st.composite
def sized_pods(draw):
    """Pods that ask for up to 40 CPUs. Half are made into plain pods that could drift onto any node."""
    raw = draw(pods())
    if draw(st.booleans()):
        raw = pod(tolerations=[{"operator": "Exists"}], affinity=raw["spec"].get("affinity"))
    resources = raw["spec"]["containers"][0].setdefault("resources", {"requests": {}})
    resources["requests"]["cpu"] = draw(st.sampled_from(["100m", "3", "12", "40"]))
    return raw


@st.composite
def sized_cpu_nodes(draw):
    """The CPU nodes, each with as many CPUs as its instance type has or fewer."""
    nodes = copy.deepcopy(CPU_NODES)
    for cpu_node, sizes in zip(nodes, (["1", "2"], ["2", "8", "32", "72"]), strict=True):
        cpu_node["status"]["allocatable"]["cpu"] = draw(st.sampled_from(sizes))
    return nodes
