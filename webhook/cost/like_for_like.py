"""Whether a pod that a repack moves would be as well off as it was.

A pod's spec rarely says all that it needs. So a move keeps what the pod has: the model of its device, a whole device,
the capacity type, and its distance from the other replicas. Nor may it make a node outlast the Jobs that keep it up.
"""

from collections import defaultdict
from collections.abc import Hashable

from webhook.capacity.instances import InstanceType, find_instance
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.kube.nodepools import CAPACITY_TYPE
from webhook.kube.pods import REPLACING_KINDS
from webhook.kube.selectors import ZONE
from webhook.scaledown.new_nodes import may_launch
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import gives_as_much
from webhook.state.workload import Workload


class LikeForLike:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._nodes_of: dict[Workload, dict[str, AcceleratorNode]] = defaultdict(dict)
        self._kept_up_by_a_service: set[str] = set()
        for node in state.accelerator_nodes.values():
            for pod in node.users:
                self._nodes_of[pod.workload][node.name] = node
                if pod.owner.get("kind") in REPLACING_KINDS:
                    self._kept_up_by_a_service.add(node.name)

    def is_running_node(self, target: AcceleratorNode, source: AcceleratorNode) -> bool:
        """Return whether the target may take any of the source's pods that use devices."""
        if not (target.name in self._kept_up_by_a_service or target.is_prepaid):
            return False
        if target.is_spot != source.is_spot:
            return False
        if _device_of_node(target) != _device_of_node(source) or not gives_as_much(target, source):
            return False
        if any(target.name in self._nodes_of[pod.workload] for pod in source.users):
            return False
        return _zone(target) not in self._zones_to_avoid(source)

    def is_new_node(self, template: NodeTemplate, pods: list[Needs], source: AcceleratorNode) -> bool:
        """Return whether every node that the NodePool could launch for these pods of an on-demand source would do."""
        instance = find_instance(source.node.instance_type)
        if instance is None or (template.allows_spot and _all_accept(pods, CAPACITY_TYPE, "spot")):
            return False
        if any(_all_accept(pods, ZONE, zone) for zone in self._zones_to_avoid(source)):
            return False
        # A NodePool doesn't show whether its nodes share their devices, but those that it has do.
        for node in self._state.accelerator_nodes.values():
            if node.nodepool == template.name and not gives_as_much(node, source):
                return False

        def has_another_device(other: InstanceType) -> bool:
            return bool(other.vendor) and _device(other) != _device(instance)

        return not all(may_launch(needs, template, has_another_device) for needs in pods)

    def _zones_to_avoid(self, source: AcceleratorNode) -> set[str]:
        """Return the zones in which the source's pods would leave one of their workloads with a zone less."""
        avoided: set[str] = set()
        for workload in {pod.workload for pod in source.users}:
            others = {_zone(node) for node in self._nodes_of[workload].values() if node is not source}
            if _zone(source) not in others:
                avoided |= others
        return avoided


def _device(instance: InstanceType) -> Hashable:
    """One model may come with several sizes of memory, as the A100 does."""
    return instance.model, instance.device_mib


def _device_of_node(node: AcceleratorNode) -> Hashable:
    """Return what is equal for nodes with the same device. A node that says nothing of it equals only itself."""
    instance = find_instance(node.node.instance_type)
    if instance and instance.model:
        return _device(instance)
    return node.node.labels.get("nvidia.com/gpu.product") or node.node.instance_type or node.name


def _zone(node: AcceleratorNode) -> str:
    return node.node.labels.get(ZONE, "")


def _all_accept(pods: list[Needs], key: str, value: str) -> bool:
    """Return whether each pod allows a node with this label, under at least one of its terms."""
    for needs in pods:
        if not any(all(need.accepts(value) for need in term if need.key == key) for term in needs.terms):
            return False
    return True
