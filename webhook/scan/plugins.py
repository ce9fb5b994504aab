"""Findings about device plugins, and about nodes that advertise no devices.

A device plugin is a DaemonSet, which is recognised by its name or its images. It should run on every node that has its
device, and on no other. Where it doesn't run, the node advertises no devices, and costs money while no pod can use it.
"""

import re
from collections.abc import Callable, Iterator

import orjson

from webhook.capacity.instances import EFA, find_instance
from webhook.fixes import Finding, advice
from webhook.kube.pods import containers
from webhook.kube.snapshot import Node
from webhook.pending.rules.devices import REPLACE_THE_NODE
from webhook.scan.nodes import tolerations_for
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.daemonset import DaemonSet
from webhook.state.devices import runs_dra_driver
from webhook.text import listed

_EFA_DEVICE = "EFA"  # a network adapter and no accelerator, but it has a device plugin too
_EFA_LABEL = "vpc.amazonaws.com/efa.present"
_EFA_PLUGIN = re.compile(r"(^|[-/])efa-.*device-plugin")
_COMPANION = re.compile(r"feature-discovery|mps-control|validator")  # no plugins, but from a plugin's chart and image

# The plugins of each device. A device is named by its accelerator's name, or by `_EFA_DEVICE`.
Plugins = dict[str, list[DaemonSet]]


def find_plugins(state: ClusterState) -> Plugins:
    """Return the DaemonSets that are device plugins."""
    plugins = {}
    for accelerator in state.policy.accelerators.all:
        plugins[accelerator.name] = _plugins_matching(accelerator.is_plugin, state)
    plugins[_EFA_DEVICE] = _plugins_matching(_EFA_PLUGIN.search, state)
    return plugins


def _plugins_matching(matches: Callable[[str], object], state: ClusterState) -> list[DaemonSet]:
    """Return the DaemonSets whose name or one of whose images matches, except for a plugin's companions."""
    found = []
    for daemonset in state.daemonsets:
        if _COMPANION.search(daemonset.name):
            continue
        if any(matches(name) for name in _name_and_images(daemonset)):
            found.append(daemonset)
    return sorted(found, key=lambda daemonset: daemonset.id)


def _name_and_images(daemonset: DaemonSet) -> list[str]:
    images = [container.raw.get("image") or "" for container in containers(daemonset.spec)]
    return [daemonset.name, *images]


# Nodes that advertise no devices


def devices_missing(node: AcceleratorNode, plugins: Plugins, state: ClusterState) -> Iterator[Finding]:
    """Yield a finding if the node has had time to start, and still advertises none of its devices."""
    accelerator = node.accelerator
    if not accelerator.resource or not state.is_past_startup(node.node.started_at):
        return
    if _advertises_devices(node) or _uses_dra(node):
        return

    if unknown := _unknown_resources_in_use(node, state):
        message = f"advertises no {accelerator.resource}, but its pods request {listed(unknown)}, which is not known"
        fix = (
            f"If that stands for its devices, list it in the policy under accelerators.{accelerator.name}.resources, "
            "after the built-in ones."
        )
    else:
        message = f"advertises no {accelerator.resource}, so no pod can use it and the autoscaler may call it unready"
        fix = _missing_devices_fix(node, plugins[accelerator.name])
    yield Finding.on_node("devices-missing", node.name, message, fix)


def _advertised_resources(node: AcceleratorNode) -> set[str]:
    return {name for name, amount in node.node.devices.items() if amount > 0}


def _advertises_devices(node: AcceleratorNode) -> bool:
    """Return whether the node advertises one of its accelerator's resources, or another in the same domain.

    A plugin for passthrough names the resource after the card, in the vendor's domain.
    """
    accelerator = node.accelerator
    domain, _, _ = accelerator.resource.partition("/")
    return any(accelerator.is_resource(name) or name.startswith(f"{domain}/") for name in _advertised_resources(node))


def _uses_dra(node: AcceleratorNode) -> bool:
    """Return whether the node runs a DRA driver, or a pod with a claim. Its devices are then published elsewhere."""
    if any(pod.spec.get("resourceClaims") or pod.status.has_devices_by_dra for pod in node.pods):
        return True
    return runs_dra_driver(node)


def _unknown_resources_in_use(node: AcceleratorNode, state: ClusterState) -> list[str]:
    """Return the device resources that the node's pods get from it, though its accelerator has none of them."""
    requested: set[str] = set()
    for pod in node.users:
        requested.update(pod.requests)
    return sorted(requested & state.policy.inventory.device_resources & _advertised_resources(node))


def _missing_devices_fix(node: AcceleratorNode, plugins: list[DaemonSet]) -> str:
    """Return what to do about the plugin that comes closest to running on the node."""
    if node.node.is_auto_mode:
        return REPLACE_THE_NODE
    for plugin in plugins:
        if plugin.constraints.can_run_on(node.node):
            return f"Read the log of the device plugin {plugin.id} on this node, and check that the AMI has the driver."
    for plugin in plugins:
        if plugin.constraints.selects(node.node):
            return f"Let the device plugin {plugin.id} tolerate the node's taints."
    if plugins:
        plugin = plugins[0]
        return f"The device plugin {plugin.id} doesn't select this node; change its selector, or label the node group."

    install = f"No {node.accelerator.name} device plugin was found. Install it"
    if taints := node.node.lasting_taints:
        return f"{install}, tolerating {listed(str(taint) for taint in taints)}."
    return f"{install}."


# Plugins that run on too few nodes, or on too many


def plugin_findings(plugins: Plugins, state: ClusterState) -> Iterator[Finding]:
    """Yield a finding wherever a taint keeps a plugin from its device, or a plugin runs on a node without one."""
    for device, daemonsets in plugins.items():
        if not daemonsets:
            continue
        selector_fix = _selector_fix(device, state)
        for node in state.snapshot.nodes():
            if not _has_device(node, device, state):
                yield from _on_wrong_node(daemonsets, node, device, selector_fix)
            elif device == _EFA_DEVICE or not node.is_auto_mode:  # Auto Mode has its own plugin for accelerators
                yield from _blocked_by_taint(daemonsets, node, state)


def _has_device(node: Node, device: str, state: ClusterState) -> bool:
    if device == _EFA_DEVICE:
        return _has_efa(node, state)
    gpu_node = state.accelerator_nodes.get(node.name)
    return gpu_node is not None and gpu_node.accelerator.name == device


def _has_efa(node: Node, state: ClusterState) -> bool:
    """Return whether the node has an EFA adapter, by what it shows itself, or else its pool or its instance type."""
    if node.devices.get(EFA) or node.labels.get(_EFA_LABEL) == "true":
        return True

    gpu_node = state.accelerator_nodes.get(node.name)
    if gpu_node and gpu_node.pool:
        if EFA in gpu_node.pool.resources:
            return gpu_node.pool.resources[EFA] > 0
        if gpu_node.pool.efa_auto:
            return True

    instance_type = find_instance(node.instance_type)
    return instance_type is not None and bool(instance_type.efa_interfaces)


def _blocked_by_taint(plugins: list[DaemonSet], node: Node, state: ClusterState) -> Iterator[Finding]:
    """Yield a finding for each plugin that selects the node, if taints keep all of them off it."""
    if any(plugin.constraints.can_run_on(node) for plugin in plugins):
        return
    for plugin in plugins:
        if not plugin.constraints.selects(node):
            continue
        taints = plugin.constraints.stopped_by(node.lasting_taints)
        names = listed(str(taint) for taint in taints)
        tolerations = tolerations_for(taints, state.policy.accelerator_of(node))
        yield Finding(
            code="plugin-blocked-by-taint",
            node=node.name,
            pod=None,
            workload=plugin.workload,
            message=f"the device plugin doesn't tolerate {names}, so it can't run here",
            fix=advice(f"Add to its tolerations: {tolerations}"),
        )


def _on_wrong_node(plugins: list[DaemonSet], node: Node, device: str, fix: str) -> Iterator[Finding]:
    """Yield a finding for each plugin that runs on the node, which doesn't have the device."""
    for plugin in plugins:
        if not plugin.constraints.can_run_on(node):
            continue
        # CPU types have EFA too, and the instance table lacks them. So a plugin that selects by type is trusted.
        if device == _EFA_DEVICE and "instance-type" in str(plugin.spec.get("affinity")):
            continue
        yield Finding(
            code="plugin-on-wrong-nodes",
            node=node.name,
            pod=None,
            workload=plugin.workload,
            message=f"the device plugin runs on a node with no {device} device",
            fix=advice(fix),
        )


def _selector_fix(device: str, state: ClusterState) -> str:
    """Return how to keep a plugin on the nodes with its device: by a label if one will do, or else by instance type."""
    with_device = [node for node in state.snapshot.nodes() if _has_device(node, device, state)]
    if device == _EFA_DEVICE:
        keys = [_EFA_LABEL]
    else:
        keys = [*state.policy.accelerators.by_name[device].marker_labels, *state.policy.pool_labels]

    for key in keys:
        if value := _value_that_selects(key, with_device, state):
            return f"Add to its nodeSelector: {orjson.dumps({key: value}).decode()}"

    instance_types = sorted({node.instance_type for node in with_device if node.instance_type})
    names = listed(instance_types, 20) if instance_types else "the types that have the device"
    return f"Give it a required node affinity for node.kubernetes.io/instance-type in {names}."


def _value_that_selects(key: str, nodes: list[Node], state: ClusterState) -> str | None:
    """Return the value of the label that all these nodes have and no other node has, or None if there is none."""
    values = {node.labels.get(key) for node in nodes}
    if len(values) != 1:
        return None
    value = values.pop()
    if not value:
        return None
    selected = [node for node in state.snapshot.nodes() if node.labels.get(key) == value]
    return value if len(selected) == len(nodes) else None
