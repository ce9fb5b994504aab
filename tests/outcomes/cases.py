"""Generated CPU workloads. Each has one or two traits that bear on where its pods can run."""

from dataclasses import dataclass, field

from tests.autoscaler.builders import ZONE, one_to_a_node, preferring, rather_one_to_a_node
from tests.builders import EVERYTHING, GPU, GPU_TOLERATION, container, need, pod, required, workload
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.selectors import ARCH, HOSTNAME, REQUIRED

CPU_ZONE, OTHER_CPU_ZONE, GPU_ZONE = ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")
GPU_NODE = "gpu-in-gpu-zone"  # where nodes are fixed
GPU_NODEPOOL = "g5"  # where Karpenter launches them
ON_CPU_NODES = need("karpenter.k8s.aws/instance-category", "In", "c", "m", "r")

# Every pod has this label. A subject is under test, and scenery is what a subject has to live with.
ROLE, SUBJECT, SCENERY = "role", "subject", "scenery"


@dataclass
class Case:
    """One workload, in a namespace of its own."""

    name: str
    namespace: str
    kind: str
    replicas: int
    port: int  # a host port that no other case uses
    starts_in_order: bool = False  # a StatefulSet's default
    traits: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)
    spec: dict = field(default_factory=lambda: {"containers": [container(requests={"cpu": "10m"})], "affinity": {}})
    volume_place: dict | None = None  # the requirement that its volumes have of a node
    scenery: list = field(default_factory=list)

    def __str__(self):
        traits = " and ".join(trait.__name__ for trait in self.traits)
        return f"{self.kind} {self.namespace}/{self.name} ({self.replicas} replicas, {traits})"

    @property
    def requests(self):
        return self.spec["containers"][0]["resources"]["requests"]

    @property
    def claim_names(self):
        if not self.volume_place:
            return []
        if self.kind == "StatefulSet":
            return [f"data-{self.name}-{ordinal}" for ordinal in range(self.replicas)]
        return [f"data-{self.name}"]

    def manifest(self):
        made = _workload(self.kind, self.name, self.spec, self.labels | {ROLE: SUBJECT})
        spec, pod_spec = made["spec"], made["spec"]["template"]["spec"]
        if self.kind == "Job":
            made["apiVersion"] = "batch/v1"
            del spec["selector"]
            spec["parallelism"] = spec["completions"] = self.replicas
            pod_spec["restartPolicy"] = "Never"
        else:
            spec["replicas"] = self.replicas
        if self.kind == "StatefulSet":
            spec["podManagementPolicy"] = "OrderedReady" if self.starts_in_order else "Parallel"
            spec["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": CLAIM}] if self.volume_place else []
        elif self.volume_place:
            pod_spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": self.claim_names[0]}}]
        return made


CLAIM = {"accessModes": ["ReadWriteMany"], "storageClassName": "", "resources": {"requests": {"storage": "1Gi"}}}


def _workload(kind, name, spec, labels):
    made = workload(kind, pod(**spec), name)
    labels = labels | {"app": name}
    made["metadata"]["labels"] = labels
    made["spec"]["template"]["metadata"] = {"labels": labels}
    return made


# The traits. Each changes a case, and some roll the dice for the details.


def plain(case, dice):
    pass


def tolerates_everything(case, dice):
    case.spec["tolerations"] = EVERYTHING


def would_rather_be_apart(case, dice):
    case.spec["affinity"] |= rather_one_to_a_node(case.name)


def would_rather_spread(case, dice):
    _spread(case, ZONE, whenUnsatisfiable="ScheduleAnyway")


def prefers_a_zone(case, dice):
    _add_node_affinity(case, preferring(need(ZONE, "In", dice.choice(ZONES))))


def has_several_terms(case, dice):
    _add_node_affinity(case, required([need(ARCH, "In", "amd64")], [need(ARCH, "In", "arm64")]))


def takes_most_of_a_node(case, dice):
    """A CPU node holds one such pod, and then still has room for all the small ones."""
    case.requests["cpu"] = "5"


def needs_more_room_than_there_is(case, dice):
    takes_most_of_a_node(case, dice)
    case.replicas = 4


def selects_a_cpu_zone(case, dice):
    case.spec["nodeSelector"] = {ZONE: CPU_ZONE}


def has_a_volume_in_a_cpu_zone(case, dice):
    case.volume_place = need(ZONE, "In", CPU_ZONE)


def selects_the_gpu_zone(case, dice):
    case.spec["nodeSelector"] = {ZONE: GPU_ZONE}


def has_several_terms_in_the_gpu_zone(case, dice):
    terms = [[need(ZONE, "In", GPU_ZONE), need(ARCH, "In", arch)] for arch in ("amd64", "arm64")]
    _add_node_affinity(case, required(*terms))


def has_a_volume_in_the_gpu_zone(case, dice):
    case.volume_place = need(ZONE, "In", GPU_ZONE)


def has_a_volume_on_a_gpu_node(case, dice):
    case.volume_place = need(HOSTNAME, "In", GPU_NODE)


def follows_a_gpu_pod_by_zone(case, dice):
    _follow_a_gpu_pod(case, ZONE)


def follows_a_gpu_pod_by_host(case, dice):
    _follow_a_gpu_pod(case, HOSTNAME)


def follows_its_own_label_by_host(case, dice):
    case.labels |= _follow_a_gpu_pod(case, HOSTNAME)


def spreads_over_zones(case, dice):
    _spread(case, ZONE)


def spreads_over_hosts(case, dice):
    _spread(case, HOSTNAME)


def spreads_with_min_domains(case, dice):
    _spread(case, ZONE, minDomains=3)


def spreads_ignoring_node_affinity(case, dice):
    _spread(case, ZONE, nodeAffinityPolicy="Ignore")


def is_one_to_a_node(case, dice):
    case.spec["affinity"] |= one_to_a_node(case.name)
    case.replicas = 4


def is_one_to_a_zone(case, dice):
    case.spec["affinity"]["podAntiAffinity"] = {REQUIRED: [_term(ZONE, {"app": case.name})]}
    case.replicas = 3


def has_a_host_port(case, dice):
    case.spec["containers"][0]["ports"] = _ports(case)
    case.replicas = 4


def has_the_port_of_a_daemonset(case, dice):
    case.spec["containers"][0]["ports"] = _ports(case)
    spec = {
        "containers": [container(ports=_ports(case))],
        # Without the second requirement, Karpenter would keep the port free on GPU nodes too.
        "affinity": required([ON_CPU_NODES, need(NODEPOOL_LABEL, "NotIn", GPU_NODEPOOL)]),
        "tolerations": EVERYTHING,
        "priorityClassName": "system-node-critical",  # so that it gets the port, whoever comes first
    }
    case.scenery.append(_workload("DaemonSet", f"agent-{case.name}", spec, {ROLE: SCENERY}))


def needs_much_memory(case, dice):
    case.requests["memory"] = dice.choice(["24Gi", "60Gi", "60Gi", "500Gi"])
    case.replicas = 1


def needs_a_large_disk(case, dice):
    case.requests["ephemeral-storage"] = "900Gi"
    case.replicas = 1


def tolerates_the_gpu_taint(case, dice):
    case.spec["tolerations"] = [GPU_TOLERATION]


def _add_node_affinity(case, affinity):
    case.spec["affinity"].setdefault("nodeAffinity", {}).update(affinity["nodeAffinity"])


def _term(topology_key, labels):
    return {"topologyKey": topology_key, "labelSelector": {"matchLabels": labels}}


def _ports(case):
    return [{"containerPort": 80, "hostPort": case.port}]


def _spread(case, topology_key, **more):
    constraint = _term(topology_key, {"app": case.name}) | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"} | more
    # The API server allows one constraint of a sort for each key.
    others = [old for old in case.spec.get("topologySpreadConstraints", []) if old["topologyKey"] != topology_key]
    case.spec["topologySpreadConstraints"] = [*others, constraint]
    case.replicas = max(case.replicas, 3)


def _follow_a_gpu_pod(case, topology_key):
    """Returns the labels by which the case finds that pod."""
    labels = {"team": case.name}
    case.spec["affinity"]["podAffinity"] = {REQUIRED: [_term(topology_key, labels)]}
    if not any(thing["kind"] == "Deployment" for thing in case.scenery):
        spec = {"containers": [container({GPU: 1})], "nodeSelector": {ZONE: GPU_ZONE}}
        case.scenery.append(_workload("Deployment", f"trainer-{case.name}", spec, labels | {ROLE: SCENERY}))
    return labels


# These leave no doubt that CPU nodes will do, so a pod with only such traits must get the firm fence.
USUAL = [
    plain,
    tolerates_everything,
    would_rather_be_apart,
    would_rather_spread,
    prefers_a_zone,
    has_several_terms,
    takes_most_of_a_node,
    needs_more_room_than_there_is,
]
IN_A_CPU_ZONE = [selects_a_cpu_zone, has_a_volume_in_a_cpu_zone]  # as usual, once a CPU node has been seen there
FOLLOWING = [follows_a_gpu_pod_by_zone, follows_a_gpu_pod_by_host, follows_its_own_label_by_host]
DEMANDING = [
    selects_the_gpu_zone,
    has_several_terms_in_the_gpu_zone,
    has_a_volume_in_the_gpu_zone,
    spreads_over_zones,
    spreads_over_hosts,
    spreads_with_min_domains,
    spreads_ignoring_node_affinity,
    is_one_to_a_node,
    is_one_to_a_zone,
    has_a_host_port,
    has_the_port_of_a_daemonset,
    needs_much_memory,
    needs_a_large_disk,
    tolerates_the_gpu_taint,
]


_HELD_ON_ONE_NODE = {has_a_volume_on_a_gpu_node, follows_a_gpu_pod_by_host, follows_its_own_label_by_host}
_HELD_IN_ONE_ZONE = {has_a_volume_in_a_cpu_zone, has_a_volume_in_the_gpu_zone, *FOLLOWING, *_HELD_ON_ONE_NODE}
_SELECTING_ONE_ZONE = {selects_a_cpu_zone, selects_the_gpu_zone, has_several_terms_in_the_gpu_zone}

# A workload with a trait from each side runs only by luck, with or without a fence, and so is not generated.
_NEED_LUCK = [
    # It can't spread, so it runs only until a node comes up elsewhere, for whatever pod.
    ({spreads_over_zones}, _HELD_IN_ONE_ZONE),
    ({spreads_ignoring_node_affinity}, _HELD_IN_ONE_ZONE | _SELECTING_ONE_ZONE),
    ({spreads_over_hosts}, _HELD_ON_ONE_NODE),
    # It runs only if the GPU pod's node happens to be large, and no other case fills it first.
    (
        {takes_most_of_a_node, needs_more_room_than_there_is, needs_much_memory},
        {follows_a_gpu_pod_by_host, follows_its_own_label_by_host},
    ),
]


def _need_luck(pair):
    return any(pair & one_side and pair & other_side for one_side, other_side in _NEED_LUCK)


def generate(dice, prefix, traits, gpu_nodes_are_tainted):
    """One case for each trait. About half of them get a second trait."""
    cases = []
    for number, trait in enumerate(traits):
        kind = dice.choice(["Deployment", "StatefulSet", "Job"])
        case = Case(f"{prefix}-{number:02}", f"case-{number:02}", kind, dice.randint(1, 3), 20000 + number)
        case.starts_in_order = kind == "StatefulSet" and dice.random() < 0.3
        case.traits = [trait]
        if trait is not plain and dice.random() < 0.5:
            others = [other for other in traits if other not in (trait, plain) and not _need_luck({trait, other})]
            case.traits.append(dice.choice(others))
        if gpu_nodes_are_tainted:  # otherwise it couldn't reach them, and no fence would be needed
            tolerates_everything(case, dice)
        for change in case.traits:
            change(case, dice)
        cases.append(case)
    return cases
