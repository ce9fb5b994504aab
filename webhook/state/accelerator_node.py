"""A node that has accelerators, joined with its pool, its price and its pods."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

from webhook.capacity.accelerators import Accelerator
from webhook.capacity.offerings import CapacityType, Offering
from webhook.capacity.pools import Pool
from webhook.capacity.prices import Price
from webhook.decision.result import Code
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.snapshot import Node
from webhook.state.pod import Pod
from webhook.text import listed


@dataclass
class AcceleratorNode:
    node: Node
    accelerator: Accelerator
    pool: Pool | None
    price: Price | None
    last_pod_event: float | None  # from Karpenter's NodeClaim
    pods: list[Pod] = field(default_factory=list)
    past_pods: list[Pod] = field(default_factory=list)  # ended or terminating

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def nodepool(self) -> str | None:
        """The name of its NodePool. None if it isn't Karpenter's."""
        return self.node.labels.get(NODEPOOL_LABEL)

    @cached_property
    def offering(self) -> Offering:
        return Offering.of(self.node)

    @property
    def hourly_cost(self) -> float | None:
        return self.price.hourly if self.price else None

    @property
    def has_estimated_price(self) -> bool:
        return self.price is not None and self.price.is_estimate

    @property
    def is_prepaid(self) -> bool:
        """A capacity reservation is paid for whether or not a node runs in it."""
        return self.offering.capacity_type is CapacityType.RESERVED

    @property
    def is_spot(self) -> bool:
        return self.offering.capacity_type is CapacityType.SPOT

    @cached_property
    def users(self) -> list[Pod]:
        """The pods that use its devices."""
        return [pod for pod in self.pods if pod.uses_device]

    @cached_property
    def strays(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.is_stray]

    @property
    def busy(self) -> bool:
        return bool(self.users)

    @cached_property
    def possible_users(self) -> list[Pod]:
        """The strays that show a sign of using its devices without requesting one."""
        return [pod for pod in self.strays if pod.device_sign]

    @cached_property
    def possible_use(self) -> str | None:
        """Why its devices may be in use, though no pod is known to have one. It completes "can't see ...".

        Such a node is not idle. It is None for a node that is surely busy, and for one that is surely idle.
        """
        if not all(_has_only_unfamiliar_requests(pod) for pod in self.users):
            return None
        for pod in self.users:
            resources = [name for name in sorted(pod.demand.named) if name in pod.requests]
            return (
                f"whether {listed(resources)}, which {pod.workload} requests, is one of its devices; "
                f"if so, list it in the policy under accelerators.{self.accelerator.name}.resources"
            )
        for pod in self.strays:
            if sign := pod.device_sign:
                return (
                    f"whether {pod.workload} uses a device: it requests none, but has {sign.what}. "
                    "A move to another node could take the device away"
                )
        return None

    @property
    def last_device_use(self) -> float | None:
        """When the last of its finished pods that may have used a device ended."""
        ends = [pod.status.ended_at for pod in self.past_pods if pod.may_use_device]
        return max(filter(None, ends), default=None)

    def without(self, gone: Collection[Pod]) -> "AcceleratorNode":
        """Return the node as it would be once these pods have left."""
        return replace(self, pods=[pod for pod in self.pods if pod not in gone])


def _has_only_unfamiliar_requests(pod: Pod) -> bool:
    """Return whether all that the pod has is a resource that no accelerator is known by."""
    demand = pod.demand
    return not demand.accelerators and all(reason.code is Code.UNRESOLVED_RESOURCE for reason in demand.unresolved)


def is_initialized(node: Node) -> bool:
    """Return whether Karpenter has seen the node get Ready, with all its resources."""
    return node.labels.get("karpenter.sh/initialized") == "true"
