"""How much of a node's devices its pods request.

A node can offer its devices in several ways: whole, as MIG instances, as time slices, or as Neuron cores. The functions
here turn a request of any of these into a share of the node, which the bill and the savings multiply by its price.
A DRA claim and a fractional GPU don't show their size, so for them there is only an upper bound.
"""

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
_FRACTIONS_ANNOTATION = "gpu-fraction-num-devices"  # the KAI scheduler's count of GPUs that a pod has a fraction of
_STUCK_AFTER_SECONDS = 3600


class Usage(NamedTuple):
    """How much of one resource a node's pods request, and how much the node advertises."""

    resource: str
    used: float
    offered: float


# What is requested


def requested_devices(pod: Pod, node: AcceleratorNode) -> dict[str, float]:
    """Return what the pod requests of the node's accelerator, by resource name.

    The result is empty for a DRA claim, and for a fraction that an annotation asks for.
    """
    amounts = effective_amounts(pod.demand.asks)
    return {name: amount for name, amount in amounts.items() if node.accelerator.is_resource(name)}


def usage(node: AcceleratorNode) -> Usage:
    """Return how full the node is, in the one resource that says most about it."""
    whole_device = node.accelerator.resource
    offered = node.node.devices
    used: dict[str, float] = defaultdict(float)
    for pod in node.users:
        for resource, amount in requested_devices(pod, node).items():
            used[resource] += amount

    resources = []
    for name in sorted({*offered, *used}):
        if node.accelerator.is_resource(name) and (offered.get(name) or used[name]):
            resources.append(name)

    # No one of several MIG profiles stands for the node, so they are counted together with any whole GPUs.
    mig_profiles = [name for name in resources if name.startswith(MIG_PREFIX)]
    if len(mig_profiles) > 1:
        counted = [*mig_profiles, whole_device]
        return Usage(
            resource=f"{MIG_PREFIX}*",
            used=sum(used[name] for name in counted),
            offered=sum(offered.get(name, 0) for name in counted),
        )

    # Neuron's devices and cores are the same hardware. If pods request both, count the cores as devices.
    if used[whole_device] and used[NEURON_CORE] and offered.get(NEURON_CORE):
        cores_as_devices = used[NEURON_CORE] * offered.get(whole_device, 0) / offered[NEURON_CORE]
        used[whole_device] += math.ceil(cores_as_devices)

    # Prefer a resource that is in use, and after that the one for whole devices.
    resource = max(resources, key=lambda name: (bool(used[name]), name == whole_device), default=whole_device)
    return Usage(resource=resource, used=used[resource], offered=offered.get(resource, 0))


# A pod's share of its node


def device_share(pod: Pod, node: AcceleratorNode) -> float | None:
    """Return the pod's fraction of the node's devices, from 0 to 1, or None if its request doesn't show that."""
    offered = _offered_devices(node)
    requested = {name: amount for name, amount in requested_devices(pod, node).items() if name in offered}
    if not requested:
        return None

    if any(name.startswith(MIG_PREFIX) for name in offered):
        share = _mig_slices(requested) / _mig_slices(offered)
    else:
        # Several resources can be views of the same devices, such as Neuron's devices and cores, so they don't add up.
        share = max(amount / offered[name] for name, amount in requested.items())
    return min(1.0, share)


def largest_share(pod: Pod, node: AcceleratorNode, snapshot: Snapshot) -> float:
    """Return the most of the node's devices that a pod with no `device_share` can have, from 0 to 1.

    A claimed device or a fraction is one whole device at most. If nothing limits it, the pod may have them all.
    """
    counts = [snapshot.claimed_count(kind, pod.namespace, name) for kind, name in claims_of(pod.spec)]
    asks_for_fractions = not pod.annotations.keys().isdisjoint(node.accelerator.annotations)
    if asks_for_fractions:
        counts.append(_fraction_count(pod))

    requested = sum(counts)
    physical = _physical_devices(node)
    if not requested or not physical:
        return 1.0
    return min(1.0, requested / physical)


def device_cost(pod: Pod, node: AcceleratorNode) -> float | None:
    """Return what the pod's devices cost an hour, or None if its share or the node's price isn't known."""
    share = device_share(pod, node)
    if share is None or node.hourly_cost is None:
        return None
    return share * node.hourly_cost


def _offered_devices(node: AcceleratorNode) -> dict[str, float]:
    """Return what the node advertises of its accelerator, by resource name."""
    advertised = node.node.devices
    return {name: amount for name, amount in advertised.items() if amount > 0 and node.accelerator.is_resource(name)}


def _mig_slices(amounts: dict[str, float]) -> float:
    """Return the amounts' total size in sevenths of a GPU. The profile 3g.20gb has three, and a whole GPU seven."""
    total = 0.0
    for name, amount in amounts.items():
        profile = _MIG_PROFILE.match(name)
        slices = int(profile[1]) if profile else _SLICES_OF_A_GPU
        total += amount * slices
    return total


def _fraction_count(pod: Pod) -> float:
    """Return how many GPUs the pod asks for a fraction of, or infinity if its annotation is no count."""
    count = pod.annotations.get(_FRACTIONS_ANNOTATION) or "1"
    return int(count) if COUNT.fullmatch(count) else math.inf


# Nodes that share their devices


def is_time_shared(node: AcceleratorNode) -> bool:
    """Return whether the node's labels say that it shares its GPUs by time-slicing or MPS."""
    labels = node.node.labels
    has_replicas = labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")
    has_strategy = labels.get("nvidia.com/gpu.sharing-strategy", "none") != "none"
    return has_replicas or has_strategy


def advertised_per_device(node: AcceleratorNode) -> float:
    """Return how many devices the node advertises for each one that it has, or 1 for an unknown instance type."""
    physical = _physical_devices(node)
    if not physical:
        return 1
    advertised = node.node.devices.get(node.accelerator.resource, 0)
    return max(1, advertised / physical)


def gives_as_much(target: AcceleratorNode, source: AcceleratorNode) -> bool:
    """Return whether one of the target's advertised devices is at least as much of a real one as the source's is."""
    if is_time_shared(target) and not is_time_shared(source):
        return False
    return advertised_per_device(target) <= advertised_per_device(source)


def _physical_devices(node: AcceleratorNode) -> float:
    """Return how many devices the node's instance type has, or 0 for an unknown type.

    The node may advertise more, because time slices and MIG instances can pass for whole GPUs.
    """
    instance_type = find_instance(node.node.instance_type)
    if instance_type is None:
        return 0
    return instance_type.devices or 0


# Pods that can't use what they hold


def is_stuck(pod: Pod, state: ClusterState) -> bool:
    """Return whether a pod that holds a device crash-loops, or has been stalled for over an hour.

    A DaemonSet's pod counts only if it is known to request an accelerator.
    """
    status = pod.status
    stalled_seconds = state.now - status.stalled_since if status.stalled_since else 0
    if not status.crash_loops and stalled_seconds <= _STUCK_AFTER_SECONDS:
        return False
    return bool(pod.demand.accelerators) or not pod.from_daemonset
