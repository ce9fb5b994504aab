"""Findings about an accelerator node's taints and its pool.

A node needs a taint to keep off the pods that accelgate doesn't see. If the policy steers only to declared pools, the
node also needs to be in one, and that pool must list the node's taints.
"""

from collections.abc import Iterator

import orjson

from webhook.capacity.accelerators import Accelerator
from webhook.capacity.pools import Pool, Source
from webhook.fixes import Finding
from webhook.kube.taints import Taint
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.text import listed


def untainted(node: AcceleratorNode, state: ClusterState) -> Iterator[Finding]:
    """Yield a finding if no taint keeps pods off the node."""
    if any(taint.blocks for taint in node.node.lasting_taints):
        return

    taint = _suggested_taint(node.accelerator)
    if _nodepool_has_cpu_types(node, state):
        fix = f"Its NodePool has CPU types too. Give the others a NodePool of their own, with the taint {taint}."
    else:
        fix = f"Add the taint {taint} to its node group."
    if shut_out := _daemonsets_shut_out(taint, node, state):
        fix += (
            f" That shuts out the DaemonSets {listed(shut_out, 30)}, so first add to their "
            f"tolerations: {tolerations_for([taint], node.accelerator)}"
        )
    message = "has no taint, so any pod that accelgate doesn't fence can land on it"
    yield Finding.on_node("untainted", node.name, message, fix)


def _suggested_taint(accelerator: Accelerator) -> Taint:
    """Return a taint with the accelerator's first taint key, or with its name if it has no key."""
    key = next(iter(accelerator.taint_keys), accelerator.name)
    return Taint(key, "true")


def _nodepool_has_cpu_types(node: AcceleratorNode, state: ClusterState) -> bool:
    """Return whether the node's NodePool also launches CPU nodes, which a taint on it would close too."""
    if node.pool is None:
        return False
    cpu_nodepools = [template.name for template in state.policy.cpu_templates if template.karpenter]
    return node.pool.nodepool in cpu_nodepools


def _daemonsets_shut_out(taint: Taint, node: AcceleratorNode, state: ClusterState) -> list[str]:
    """Return the ids of the DaemonSets that select the node and don't tolerate the taint."""
    shut_out = []
    for daemonset in state.daemonsets:
        if daemonset.constraints.stopped_by([taint]) and daemonset.constraints.selects(node.node):
            shut_out.append(daemonset.id)
    return sorted(shut_out)


def undeclared(node: AcceleratorNode, state: ClusterState) -> Iterator[Finding]:
    """Yield a finding if the policy steers only to declared pools, and none of them describes the node."""
    if state.policy.steering != "declared":
        return

    pool = node.pool
    if pool is None or pool.source is not Source.POLICY:
        message = "is in no declared pool, so accelerated pods may be steered away from it"
        fix = "Set steering: open, or declare its group; this prints it: kubectl get nodes -o yaml | accelgate pools -"
        yield Finding.on_node("undeclared-pool", node.name, message, fix)
    elif taints := _undeclared_taints(node, pool):
        names = listed(str(taint) for taint in taints)
        message = f"has the taint {names}, which pool {pool.name} lacks"
        fix = f"Add {names} to the taints of pool {pool.name}."
        yield Finding.on_node("undeclared-pool", node.name, message, fix)


def _undeclared_taints(node: AcceleratorNode, pool: Pool) -> list[Taint]:
    """Return the node's taints that a pod steered to the pool would not be made to tolerate."""
    tolerated = {node.accelerator.as_tolerated(taint) for taint in pool.all_taints}
    taints = []
    for taint in node.node.lasting_taints:
        with_any_value = taint._replace(value=None)
        if taint not in tolerated and with_any_value not in tolerated:
            taints.append(taint)
    return taints


def tolerations_for(taints: list[Taint], accelerator: Accelerator | None) -> str:
    """Return the tolerations of these taints as JSON, for the user to paste into a pod template."""
    if accelerator:
        taints = [accelerator.as_tolerated(taint) for taint in taints]
    return ", ".join(orjson.dumps(taint.toleration()).decode() for taint in taints)
