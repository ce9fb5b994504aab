"""How many GPUs a pod has under HAMi or the KAI scheduler, where that can be a part of one.

`kube/sharing.py` describes the two schemes. A result of None means that the pod's part isn't known.
"""

from webhook.kube import sharing
from webhook.kube.pods import Container, effective_amounts
from webhook.kube.sharing import positive_number
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.pod import Pod

# HAMi


def is_under_hami(pod: Pod, node: AcceleratorNode) -> bool:
    """Return whether the pod asks for a part of a GPU as HAMi's pods do, or for GPUs on one of HAMi's nodes."""
    if any(resource in pod.requests for resource in sharing.HAMI_PARTS):
        return True
    return bool(node.node.hami_gpus) and sharing.HAMI_GPUS in pod.requests


def gpus_under_hami(pod: Pod, node: AcceleratorNode) -> float | None:
    amounts_by_container: dict[Container, dict[str, float]] = {}
    for container, resource, amount in pod.demand.asks:
        if amount > 0 and resource in (sharing.HAMI_GPUS, *sharing.HAMI_PARTS):
            amounts_by_container.setdefault(container, {})[resource] = amount

    gpus = []
    for container, amounts in amounts_by_container.items():
        part = _part_of_each_gpu(amounts, node)
        if part is None:
            return None
        gpus.append((container, sharing.HAMI_GPUS, part * amounts.get(sharing.HAMI_GPUS, 1)))
    return effective_amounts(gpus).get(sharing.HAMI_GPUS)


def _part_of_each_gpu(amounts: dict[str, float], node: AcceleratorNode) -> float | None:
    """Return a container's part of the memory or of the cores, whichever is larger."""
    if sharing.HAMI_MEMORY in amounts:
        gpu_memory = min(node.node.hami_gpus, default=0)
        if not gpu_memory:
            return None
        memory = amounts[sharing.HAMI_MEMORY] / gpu_memory
    else:  # by HAMi's default, a container that names no memory gets all of it
        memory = amounts.get(sharing.HAMI_MEMORY_PERCENT, 100) / 100
    cores = amounts.get(sharing.HAMI_CORES_PERCENT, 0) / 100
    return min(1.0, max(memory, cores))


# KAI


def is_kai_tenant(pod: Pod) -> bool:
    annotations = pod.annotations
    return not pod.demand.asks and (sharing.KAI_FRACTION in annotations or sharing.KAI_MEMORY in annotations)


def is_kai_reservation(pod: Pod) -> bool:
    """Return whether the pod only holds a GPU for tenants. They have the same label, but request no GPU."""
    return sharing.KAI_GROUP_LABEL in pod.labels and bool(pod.demand.asks)


def gpus_of_tenant(pod: Pod, node: AcceleratorNode) -> float | None:
    part = _tenants_part(pod, node)
    count = _tenants_gpu_count(pod)
    return part * count if part and count else None


def most_gpus_of_tenant(pod: Pod, node: AcceleratorNode) -> float | None:
    """Return a bound for a tenant whose part isn't known. Such tenants split what the others leave of their GPU."""
    group = pod.labels.get(sharing.KAI_GROUP_LABEL)
    if not group:
        return _tenants_gpu_count(pod)
    tenants = [user for user in node.users if is_kai_tenant(user) and user.labels.get(sharing.KAI_GROUP_LABEL) == group]
    parts = [_tenants_part(tenant, node) for tenant in tenants]
    left = 1 - sum(filter(None, parts))
    return max(0, left) / max(1, parts.count(None))


def _tenants_part(pod: Pod, node: AcceleratorNode) -> float | None:
    if fraction := positive_number(pod.annotations.get(sharing.KAI_FRACTION)):
        return min(1.0, fraction)
    memory = positive_number(pod.annotations.get(sharing.KAI_MEMORY))
    gpu_memory = positive_number(node.node.labels.get(sharing.GPU_MEMORY_LABEL))
    return min(1.0, memory / gpu_memory) if memory and gpu_memory else None


def _tenants_gpu_count(pod: Pod) -> float | None:
    return positive_number(pod.annotations.get(sharing.KAI_GPUS) or "1")
