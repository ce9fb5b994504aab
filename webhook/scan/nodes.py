"""Findings about an accelerator node's own set-up."""

from collections.abc import Iterator

from webhook.kube.taints import Taint
from webhook.policy.pools import Source
from webhook.scan.facts import AcceleratorNode, Facts
from webhook.scan.findings import Finding
from webhook.scan.plugins import tolerations_for
from webhook.text import listed


def untainted(each: AcceleratorNode, facts: Facts) -> Iterator[Finding]:
    if any(taint.blocks for taint in each.node.lasting_taints):
        return
    taint = Taint(next(iter(each.accelerator.taint_keys), each.accelerator.name), "true")
    fix = f"Add the taint {taint} to its node group."
    if each.pool and each.pool.nodepool in [pool.name for pool in facts.policy.inventory.cpu_pools if pool.is_nodepool]:
        fix = f"Its NodePool has CPU types too. Give the others a NodePool of their own, with the taint {taint}."
    if shut_out := sorted(
        it.id for it in facts.daemonsets if it.constraints.stopped_by([taint]) and it.constraints.selects(each.node)
    ):
        fix += (
            f" That shuts out the DaemonSets {listed(shut_out, 30)}, so first add to their "
            f"tolerations: {tolerations_for([taint], facts)}"
        )
    yield Finding.on_node(
        "untainted", each.name, "has no taint, so any pod that accelgate doesn't fence can land on it", fix
    )


def undeclared(each: AcceleratorNode, facts: Facts) -> Iterator[Finding]:
    if facts.policy.steering != "declared":
        return
    if each.pool is None or each.pool.source is not Source.POLICY:
        fix = "Set steering: open, or declare its group; this prints it: kubectl get nodes -o yaml | accelgate pools -"
        yield Finding.on_node(
            "undeclared-pool", each.name, "is in no declared pool, so accelerated pods may be steered away from it", fix
        )
        return
    # Any value is tolerated under an accelerator's own key.
    declared = {it._replace(value=None) if it.key in each.accelerator.taint_keys else it for it in each.pool.all_taints}
    if lacking := [str(it) for it in each.node.lasting_taints if declared.isdisjoint({it, it._replace(value=None)})]:
        message = f"has the taint {listed(lacking)}, which pool {each.pool.name} lacks"
        yield Finding.on_node(
            "undeclared-pool", each.name, message, f"Add {listed(lacking)} to the taints of pool {each.pool.name}."
        )
