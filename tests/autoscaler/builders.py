"""NodePools and workloads for the tests beside Karpenter."""

from devcluster.instance_types import AWS, ON_DEMAND
from devcluster.karpenter import NODE_CLASS
from tests.builders import GPU, NEURON, container, need, pod, workload
from webhook.kube import dig

FAMILY, CATEGORY, GPU_COUNT, GPU_NAME = (
    f"{AWS}/instance-{fact}" for fact in ("family", "category", "gpu-count", "gpu-name")
)
ZONE = "topology.kubernetes.io/zone"
GPU_TAINT = {"key": GPU, "effect": "NoSchedule"}
NEURON_TAINT = {"key": NEURON, "effect": "NoSchedule"}
RESEARCH = {"key": "team", "value": "research", "effect": "NoSchedule"}  # a taint, and also its toleration


def node_pool(name, *requirements, taints=(), labels=None, **spec):
    template = {
        "metadata": {"labels": labels or {}},
        "spec": {"nodeClassRef": NODE_CLASS, "requirements": [*requirements, ON_DEMAND], "taints": list(taints)},
    }
    # Under WhenEmptyOrUnderutilized, Karpenter itself moves strays to a CPU node if its first pool for them has one.
    disruption = {"consolidationPolicy": "WhenEmpty", "consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]}
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": {"template": template, "disruption": disruption, **spec},
    }


def cpu_pool(**more):
    return node_pool("cpu", need(CATEGORY, "In", "c", "m", "r"), **more)


def amd64_pool(**more):
    """No pod is moved while a NodePool could give it another architecture."""
    return node_pool("cpu", need(CATEGORY, "In", "c", "m", "r"), need("kubernetes.io/arch", "In", "amd64"), **more)


def gpu_pool(family, taints=(GPU_TAINT,), **more):
    return node_pool(family, need(FAMILY, "In", family), taints=taints, **more)


def neuron_pool(family, **more):
    return node_pool(family, need(FAMILY, "In", family), taints=[NEURON_TAINT], **more)


def deployment(name, limits=None, replicas=1, cpu="250m", **more):
    made = workload("Deployment", pod(containers=[container(limits, requests={"cpu": cpu})], **more), name)
    made["spec"]["replicas"] = replicas
    del made["spec"]["template"]["metadata"]["name"]
    return made


def _beside_its_own(name):
    return {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": name}}}


def one_to_a_node(name):
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_beside_its_own(name)]}}


def rather_one_to_a_node(name):
    term = {"weight": 100, "podAffinityTerm": _beside_its_own(name)}
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}


def preferring(*expressions):
    term = {"weight": 50, "preference": {"matchExpressions": list(expressions)}}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}


def name_of(thing):
    return thing["metadata"]["name"]


def is_accelerated(node):
    return any(dig(node, "status", "allocatable", resource) for resource in (GPU, NEURON))
