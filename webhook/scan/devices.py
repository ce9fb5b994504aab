"""How many of a node's devices some pods use."""

import math
from collections import defaultdict
from typing import NamedTuple

from webhook.kube.pods import effective_amounts
from webhook.policy.accelerators import MIG_PREFIX, NEURON_CORE
from webhook.scan.facts import AcceleratorNode
from webhook.scan.workloads import ScannedPod


class Usage(NamedTuple):
    resource: str
    used: float
    offered: float


def usage(each: AcceleratorNode, pods: list[ScannedPod]) -> Usage:
    accelerator, offered = each.accelerator, each.node.devices
    used: dict[str, float] = defaultdict(float)
    for pod in pods:
        for resource, amount in effective_amounts(pod.running.demand.asks).items():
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
