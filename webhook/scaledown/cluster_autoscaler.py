"""What stops cluster-autoscaler from removing a node, with its default flags."""

from collections.abc import Iterator

from webhook.capacity.autoscaler_status import NodeGroup
from webhook.capacity.pools import GROUP_LABELS
from webhook.fixes import advice, annotate, loosen, move_off, unannotate_node
from webhook.kube import dig
from webhook.kube.pods import owned_by_daemonset
from webhook.kube.snapshot import Node
from webhook.scaledown.status import Blocker, Outlook
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import listed

NAME = "cluster-autoscaler"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"

_SAFE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
_DAEMONSET_POD = "cluster-autoscaler.kubernetes.io/daemonset-pod"
_GPU_LABELS = ("k8s.amazonaws.com/accelerator", "cloud.google.com/gke-accelerator", "accelerator")
_GPU_RESOURCES = {
    "nvidia.com/gpu": 0,
    "amd.com/gpu": 34,
    "habana.ai/gaudi": 34,
}  # with the version that began to count it
_REPLICATED_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet", "Job")
_SYSTEM_POD_SECONDS = 3600  # --blocking-system-pod-distruption-timeout, as it is spelled
_EXPENDABLE_BELOW = -10  # --expendable-pods-priority-cutoff
_UTILIZATION = 0.5  # --scale-down-utilization-threshold


def outlook(each: AcceleratorNode, state: ClusterState) -> Outlook:
    found = Outlook()
    if each.node.annotations.get(_SCALE_DOWN_DISABLED) == "true":
        fix = unannotate_node(each.name, _SCALE_DOWN_DISABLED)
        found.blockers.append(Blocker(None, f"the node is annotated {_SCALE_DOWN_DISABLED}", fix))
    counted = [pod for pod in each.pods if pod.priority >= _EXPENDABLE_BELOW]
    found.to_move = [pod for pod in counted if not _comes_with_the_node(pod)]
    for pod in found.to_move:
        found.blockers += _undrainable(pod, each.node, state)
    if not _is_a_gpu_node(each.node):
        found.blockers += _too_full(each, counted, found.to_move, state)
    return found


def _comes_with_the_node(pod: Pod) -> bool:
    return owned_by_daemonset(pod.metadata) or pod.is_mirror or pod.annotations.get(_DAEMONSET_POD) == "true"


def _is_before(minor_version: int, node: Node) -> bool:
    """cluster-autoscaler's version follows that of Kubernetes. Where that is not known, the newest rules count."""
    return node.minor_version is not None and node.minor_version < minor_version


def _undrainable(pod: Pod, node: Node, state: ClusterState) -> Iterator[Blocker]:
    """In the order of its rules, the first two of which skip the rest."""
    if pod.annotations.get(SAFE_TO_EVICT) == "true":
        yield from spent_budgets(pod, state)  # it tries, and the API server refuses the eviction
        return
    if pod.annotations.get(SAFE_TO_EVICT) == "on-completion" and not _is_before(36, node):
        rule = f"the pod is annotated {SAFE_TO_EVICT}: on-completion, and has not ended"
        yield Blocker(pod, rule, annotate(pod, "If it may be evicted, say so", f"{SAFE_TO_EVICT}=true"))
        return
    budgets, created, owner = state.budgets_of(pod), pod.created_at, pod.owner
    rules = []
    if not owner:
        rules.append("the pod has no controller")
    elif owner.get("kind") not in _REPLICATED_KINDS:
        rules.append(f"the pod's controller is a {owner.get('kind')}, a kind that it doesn't know")
    if pod.namespace == "kube-system" and not budgets and not state.is_forbidden("PodDisruptionBudget"):
        if _is_before(33, node):
            rules.append("the pod is in kube-system and has no PodDisruptionBudget")
        elif created is None or state.now - created < _SYSTEM_POD_SECONDS:
            rules.append("the pod is in kube-system, is under an hour old and has no PodDisruptionBudget")
        elif not rules:
            return
    if pod.annotations.get(SAFE_TO_EVICT) == "false":
        rules.append(f'the pod is annotated {SAFE_TO_EVICT}: "false"')
    for rule in rules:
        yield Blocker(pod, rule, annotate(pod, "If it may be evicted, say so", f"{SAFE_TO_EVICT}=true"))
    if local := unsafe_local_volumes(pod):
        change = f"{_SAFE_VOLUMES}={','.join(_safe_volumes(pod) + local)}"
        fix = annotate(pod, "If that data may be lost, say so", change)
        yield Blocker(pod, f"the pod has local storage ({listed(local)})", fix)
    yield from spent_budgets(pod, state)


def spent_budgets(pod: Pod, state: ClusterState) -> Iterator[Blocker]:
    for budget in state.budgets_of(pod):
        if budget.allowed < 1:
            rule = f"the PodDisruptionBudget {budget.name} allows no disruption"
            yield Blocker(pod, rule, loosen(budget, pod.namespace))


def _safe_volumes(pod: Pod) -> list[str]:
    return [name for name in (pod.annotations.get(_SAFE_VOLUMES) or "").split(",") if name]


def unsafe_local_volumes(pod: Pod) -> list[str]:
    safe = _safe_volumes(pod)
    return [
        str(volume.get("name"))
        for volume in pod.volumes
        if "hostPath" in volume or ("emptyDir" in volume and dig(volume, "emptyDir", "medium") != "Memory")
        if volume.get("name") not in safe
    ]


def _is_a_gpu_node(node: Node) -> bool:
    """It judges such a node by its GPUs alone, and any other, a Neuron node too, by CPU and memory."""
    counted = [name for name, since in _GPU_RESOURCES.items() if not _is_before(since, node)]
    return any(map(node.devices.get, counted)) or any(key in node.labels for key in _GPU_LABELS)


def _too_full(each: AcceleratorNode, pods: list[Pod], movable: list[Pod], state: ClusterState) -> Iterator[Blocker]:
    for resource in ("cpu", "memory"):
        if not (offered := each.node.allocatable.get(resource)):
            continue
        shares = {pod: pod.requests.get(resource, 0) / offered for pod in pods}
        rule = f"pods request half or more of its {resource}, which is its threshold for a node without GPUs"
        if sum(shares.values()) < _UTILIZATION:
            continue
        if sum(shares.values()) - sum(shares[pod] for pod in movable) >= _UTILIZATION:
            yield Blocker(None, rule, advice("Run cluster-autoscaler with --ignore-daemonsets-utilization."))
        else:
            yield from (Blocker(pod, rule, move_off(pod, state)[1]) for pod in movable if shares[pod])


def groups_of(node: Node, state: ClusterState) -> list[NodeGroup]:
    """A Node doesn't name its group, but the providers' naming does."""
    labelled = {node.labels.get(key) for key in GROUP_LABELS} - {None}

    def has_the_node(group: NodeGroup) -> bool:
        prefix = group.name.rpartition("/")[2]
        by_prefix = prefix.endswith(("-grp", "-vmss")) and node.name.startswith(prefix.removesuffix("grp"))  # GKE, AKS
        return by_prefix or not labelled.isdisjoint(group.label_values)

    return list(filter(has_the_node, state.node_groups))


def at_minimum(group: NodeGroup) -> Blocker:
    rule = f"its group {group.name} has a minimum size of {group.minimum}"
    return Blocker(None, rule, advice("Lower the group's minimum size, to 0 if it may have no node."))
