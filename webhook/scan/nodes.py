"""Findings about an accelerator node's own set-up: its taints, its pool and its device plugin."""

import re
from collections.abc import Iterator

import orjson

from webhook.capacity.accelerators import Accelerator
from webhook.capacity.instances import EFA, find_instance
from webhook.capacity.pools import Source
from webhook.fixes import Finding, advice
from webhook.kube.pods import containers
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.daemonset import DaemonSet
from webhook.state.pod import Pod
from webhook.text import listed

_EFA = "EFA"
_EFA_LABEL = "vpc.amazonaws.com/efa.present"
_EFA_PLUGIN = re.compile(r"(^|[-/])efa-.*device-plugin")
_COMPANION = re.compile(r"feature-discovery|mps-control|validator")  # from the plugin's own chart and image
_DRA_DRIVER = re.compile(r"(nvidia|neuron|amd).*dra-driver|dra-driver.*(gpu|neuron)")

Plugins = dict[str, list[DaemonSet]]


def untainted(each: AcceleratorNode, state: ClusterState) -> Iterator[Finding]:
    if any(taint.blocks for taint in each.node.lasting_taints):
        return
    taint = Taint(next(iter(each.accelerator.taint_keys), each.accelerator.name), "true")
    fix = f"Add the taint {taint} to its node group."
    if each.pool and each.pool.nodepool in [place.name for place in state.policy.cpu_places if place.karpenter]:
        fix = f"Its NodePool has CPU types too. Give the others a NodePool of their own, with the taint {taint}."
    if shut_out := sorted(
        it.id for it in state.daemonsets if it.constraints.stopped_by([taint]) and it.constraints.selects(each.node)
    ):
        fix += (
            f" That shuts out the DaemonSets {listed(shut_out, 30)}, so first add to their "
            f"tolerations: {tolerations_for([taint], each.accelerator)}"
        )
    yield Finding.on_node(
        "untainted", each.name, "has no taint, so any pod that accelgate doesn't fence can land on it", fix
    )


def undeclared(each: AcceleratorNode, state: ClusterState) -> Iterator[Finding]:
    if state.policy.steering != "declared":
        return
    if each.pool is None or each.pool.source is not Source.POLICY:
        fix = "Set steering: open, or declare its group; this prints it: kubectl get nodes -o yaml | accelgate pools -"
        yield Finding.on_node(
            "undeclared-pool", each.name, "is in no declared pool, so accelerated pods may be steered away from it", fix
        )
        return
    declared = set(map(each.accelerator.as_tolerated, each.pool.all_taints))
    if lacking := [str(it) for it in each.node.lasting_taints if declared.isdisjoint({it, it._replace(value=None)})]:
        message = f"has the taint {listed(lacking)}, which pool {each.pool.name} lacks"
        yield Finding.on_node(
            "undeclared-pool", each.name, message, f"Add {listed(lacking)} to the taints of pool {each.pool.name}."
        )


def _names(each: DaemonSet | Pod) -> list[str]:
    return [each.name, *(container.raw.get("image") or "" for container in containers(each.spec))]


def find_plugins(state: ClusterState) -> Plugins:
    """The DaemonSets that are device plugins, by the name of their accelerator."""
    tests = {accelerator.name: accelerator.is_plugin for accelerator in state.policy.accelerators.all} | {
        _EFA: _EFA_PLUGIN.search
    }
    daemonsets = sorted((it for it in state.daemonsets if not _COMPANION.search(it.name)), key=lambda it: it.id)
    return {device: [it for it in daemonsets if any(map(test, _names(it)))] for device, test in tests.items()}


def devices_missing(each: AcceleratorNode, plugins: Plugins, state: ClusterState) -> Iterator[Finding]:
    accelerator = each.accelerator
    # A plugin for passthrough names the resource after the card, in the same domain.
    domain = accelerator.resource.partition("/")[0] + "/"
    offered = [name for name, amount in each.node.devices.items() if amount > 0]
    advertised = any(accelerator.is_resource(name) or name.startswith(domain) for name in offered)
    if advertised or not accelerator.resource or not state.is_past_startup(each.node.started_at):
        return
    # A DRA driver publishes its devices elsewhere.
    uses_dra = any(pod.spec.get("resourceClaims") or any(map(_DRA_DRIVER.search, _names(pod))) for pod in each.pods)
    if uses_dra:
        return
    requested = {resource for pod in each.users for resource in pod.requests}
    if unfamiliar := sorted(requested & state.policy.inventory.device_resources & set(offered)):
        message = f"advertises no {accelerator.resource}, but its pods request {listed(unfamiliar)}, which is not known"
        fix = f"If that stands for its devices, list it in the policy under accelerators.{accelerator.name}.resources"
        yield Finding.on_node("devices-missing", each.name, message, f"{fix}, after the built-in ones.")
        return
    own = plugins[accelerator.name]
    if running := [plugin for plugin in own if plugin.constraints.can_run_on(each.node)]:
        fix = f"Read the log of the device plugin {running[0].id} on this node, and check that the AMI has the driver."
    elif blocked := [plugin for plugin in own if plugin.constraints.selects(each.node)]:
        fix = f"Let the device plugin {blocked[0].id} tolerate the node's taints."
    elif own:
        fix = f"The device plugin {own[0].id} doesn't select this node; change its selector, or label the node group."
    else:
        taints = each.node.lasting_taints
        fix = f"No {accelerator.name} device plugin was found. Install it" + (
            f", tolerating {listed(map(str, taints))}." if taints else "."
        )
    yield Finding.on_node(
        "devices-missing",
        each.name,
        f"advertises no {accelerator.resource}, so no pod can use it and the autoscaler may call it unready",
        fix,
    )


def _has_efa(node: Node, state: ClusterState) -> bool:
    if node.devices.get(EFA) or node.labels.get(_EFA_LABEL) == "true":
        return True
    each = state.accelerator_nodes.get(node.name)
    if each and each.pool and (each.pool.efa_auto or EFA in each.pool.resources):
        return each.pool.resources.get(EFA, 1) > 0
    return bool((row := find_instance(node.instance_type)) and row.efa_interfaces)


def plugin_findings(plugins: Plugins, state: ClusterState) -> Iterator[Finding]:
    for device, daemonsets in plugins.items():
        if not daemonsets:
            continue
        selector_fix = _selector_fix(device, state)
        for node in state.snapshot.nodes():
            each = state.accelerator_nodes.get(node.name)
            has_device = (
                _has_efa(node, state) if device == _EFA else each is not None and each.accelerator.name == device
            )
            running = [plugin for plugin in daemonsets if plugin.constraints.can_run_on(node)]
            if not has_device:
                # CPU types have EFA too, and we have no list of them: trust a plugin that selects by type.
                wrong = [it for it in running if device != _EFA or "instance-type" not in str(it.spec.get("affinity"))]
                yield from (_on_wrong_node(plugin, device, node, selector_fix) for plugin in wrong)
            elif not running:
                yield from (_blocked(plugin, node, state) for plugin in daemonsets if plugin.constraints.selects(node))


def tolerations_for(taints: list[Taint], accelerator: Accelerator | None) -> str:
    taints = [accelerator.as_tolerated(taint) if accelerator else taint for taint in taints]
    return ", ".join(orjson.dumps(taint.toleration()).decode() for taint in taints)


def _blocked(plugin: DaemonSet, node: Node, state: ClusterState) -> Finding:
    taints = plugin.constraints.stopped_by(node.lasting_taints)
    message = f"the device plugin doesn't tolerate {listed(map(str, taints))}, so it can't run here"
    fix = f"Add to its tolerations: {tolerations_for(taints, state.policy.accelerator_of(node))}"
    return Finding("plugin-blocked-by-taint", node.name, None, plugin.workload, message, advice(fix))


def _on_wrong_node(plugin: DaemonSet, device: str, node: Node, fix: str) -> Finding:
    message = f"the device plugin runs on a node with no {device} device"
    return Finding("plugin-on-wrong-nodes", node.name, None, plugin.workload, message, advice(fix))


def _selector_fix(device: str, state: ClusterState) -> str:
    """Name a label that all the nodes with the device have, and no other."""
    accelerator = state.policy.accelerators.by_name.get(device)
    names = {name for name, each in state.accelerator_nodes.items() if each.accelerator is accelerator}
    right = [node for node in state.snapshot.nodes() if (node.name in names if accelerator else _has_efa(node, state))]
    keys = [*accelerator.marker_labels, *state.policy.pool_labels] if accelerator else [_EFA_LABEL]
    for key in keys:
        values = {node.labels.get(key) for node in right}
        if (
            len(values) == 1
            and (value := values.pop())
            and sum(it.labels.get(key) == value for it in state.snapshot.nodes()) == len(right)
        ):
            return f"Add to its nodeSelector: {orjson.dumps({key: value}).decode()}"
    types = listed(sorted({node.instance_type for node in right} - {""}), 20) or "the types that have the device"
    return f"Give it a required node affinity for node.kubernetes.io/instance-type in {types}."
