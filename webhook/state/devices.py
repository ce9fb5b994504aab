"""How much of a node's devices its pods request."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from webhook.capacity.accelerators import MIG_PREFIX
from webhook.capacity.instances import NEURON_CORE, find_instance
from webhook.decision.demand import COUNT
from webhook.kube.pods import claims_of, effective_amounts
from webhook.kube.snapshot import Snapshot
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod

_MIG_PROFILE = re.compile(rf"{re.escape(MIG_PREFIX)}([1-7])g\.")
_SLICES_OF_A_GPU = 7
_FRACTIONS_ANNOTATION = "gpu-fraction-num-devices"  # KAI's


class Usage(NamedTuple):
    resource: str
    used: float
    offered: float


def requested_devices(pod: Pod, each: AcceleratorNode) -> dict[str, float]:
    """Empty for a DRA claim, or a fraction that an annotation asks for."""
    amounts = effective_amounts(pod.demand.asks)
    return {name: amount for name, amount in amounts.items() if each.accelerator.is_resource(name)}


def usage(each: AcceleratorNode) -> Usage:
    """In the one resource that says most about the node."""
    accelerator, offered = each.accelerator, each.node.devices
    used: dict[str, float] = defaultdict(float)
    for pod in each.users:
        for resource, amount in requested_devices(pod, each).items():
            used[resource] += amount
    names = sorted(
        name for name in {*offered, *used} if accelerator.is_resource(name) and (offered.get(name) or used[name])
    )
    slices = [name for name in names if name.startswith(MIG_PREFIX)]
    if len(slices) > 1:
        slices += [accelerator.resource]
        return Usage(f"{MIG_PREFIX}*", sum(used[name] for name in slices), sum(offered.get(name, 0) for name in slices))
    if used[accelerator.resource] and used[NEURON_CORE] and offered.get(NEURON_CORE):  # two views of the same devices
        used[accelerator.resource] += math.ceil(
            used[NEURON_CORE] * offered.get(accelerator.resource, 0) / offered[NEURON_CORE]
        )
    resource = max(
        names, key=lambda name: (bool(used[name]), name == accelerator.resource), default=accelerator.resource
    )
    return Usage(resource, used[resource], offered.get(resource, 0))


def device_share(pod: Pod, each: AcceleratorNode) -> float | None:
    """From 0 to 1. None if its request doesn't show how much it takes."""
    offered = {name: it for name, it in each.node.devices.items() if it > 0 and each.accelerator.is_resource(name)}
    asked = {name: amount for name, amount in requested_devices(pod, each).items() if name in offered}
    if not asked:
        return None
    if any(name.startswith(MIG_PREFIX) for name in offered):
        return min(1.0, _slices(asked) / _slices(offered))
    # Several resources are views of the same devices, such as Neuron's devices and cores.
    return min(1.0, max(amount / offered[name] for name, amount in asked.items()))


def largest_share(pod: Pod, each: AcceleratorNode, snapshot: Snapshot) -> float:
    """For a pod with no `device_share`. A claimed device or a fraction is one whole device at most."""
    counts = [snapshot.claimed_count(kind, pod.namespace, name) for kind, name in claims_of(pod.spec)]
    if not pod.annotations.keys().isdisjoint(each.accelerator.annotations):
        fractions = pod.annotations.get(_FRACTIONS_ANNOTATION) or "1"
        counts.append(int(fractions) if COUNT.fullmatch(fractions) else math.inf)
    fitted = _fitted(each)
    return min(1.0, sum(counts) / fitted) if fitted and sum(counts) else 1.0


def is_time_shared(each: AcceleratorNode) -> bool:
    """By time-slicing or MPS, as far as its labels say."""
    labels = each.node.labels
    has_replicas = labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")
    return has_replicas or labels.get("nvidia.com/gpu.sharing-strategy", "none") != "none"


def overcount(each: AcceleratorNode) -> float:
    """How many devices it advertises for each that it has. Time slices and MIG instances can pass for whole GPUs."""
    offered = each.node.devices.get(each.accelerator.resource, 0)
    return max(1, offered / (_fitted(each) or math.inf))


def gives_as_much(target: AcceleratorNode, source: AcceleratorNode) -> bool:
    """Whether one device of the target is no smaller a part of a real one."""
    return is_time_shared(target) <= is_time_shared(source) and overcount(target) <= overcount(source)


def _fitted(each: AcceleratorNode) -> float:
    """0 where it isn't known."""
    row = find_instance(each.node.instance_type)
    return (row and row.devices) or 0


def device_cost(pod: Pod, each: AcceleratorNode) -> float | None:
    share = device_share(pod, each)
    return None if share is None or each.hourly_cost is None else share * each.hourly_cost


def _slices(amounts: dict[str, float]) -> float:
    """The profile 3g.20gb has three of a GPU's seven."""
    return sum(
        amount * (int(profile[1]) if (profile := _MIG_PROFILE.match(name)) else _SLICES_OF_A_GPU)
        for name, amount in amounts.items()
    )


_UNREADY_SECONDS = 3600


def is_stuck(pod: Pod, state: ClusterState) -> bool:
    """For a pod that holds a device."""
    status = pod.status
    if not (status.crash_loops or state.now - (status.stalled_since or state.now) > _UNREADY_SECONDS):
        return False
    return bool(pod.demand.accelerators) or not pod.from_daemonset
