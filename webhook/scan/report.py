"""The scan's report: a row for each accelerator node, then the findings."""

import math
from collections import defaultdict

from webhook.kube import Json
from webhook.kube.pods import effective_amounts
from webhook.policy.accelerators import MIG_PREFIX, NEURON_CORE
from webhook.scan import nodes, plugins, pods
from webhook.scan.autoscalers import Blocker, autoscaler_of, blockers
from webhook.scan.facts import AcceleratorNode, Facts, Finding

_NEEDS = {
    "Node": "any node",
    "NodePool": "pools that have no nodes",
    "Pod": "stray, blocking or pending pods",
    "DaemonSet": "device plugins, or what a new taint would shut out",
    "PodDisruptionBudget": "disruption budgets",
}


def build_report(facts: Facts) -> Json:
    found_plugins = plugins.find_plugins(facts)
    findings = [*plugins.plugin_findings(found_plugins, facts), *pods.pending(facts), *pods.retired(facts)]
    rows = []
    for _, each in sorted(facts.accelerator_nodes.items()):
        held = [] if each.busy else blockers(each, facts)
        strays = list(pods.strays(each, {it.pod.id for it in held if it.pod}, facts))
        findings += strays + [_blocked(each, blocker) for blocker in held]
        findings += [
            *plugins.devices_missing(each, found_plugins, facts),
            *nodes.untainted(each, facts),
            *nodes.undeclared(each, facts),
        ]
        rows.append(_row(each, held, len(strays), facts))
    printed = [finding._asdict() | {"workload": str(finding.workload or "Nodes")} for finding in findings]
    printed.sort(key=lambda it: (it["workload"], it["code"], it["node"] or "", it["pod"] or "", it["message"]))
    return {"nodes": rows, "findings": printed, "unchecked": _unchecked(facts)}


def _blocked(each: AcceleratorNode, blocker: Blocker) -> Finding:
    message = f"{autoscaler_of(each)} can't remove the idle node: {blocker.rule}"
    finding = each.finding("scale-down-blocked", message, blocker.fix)
    return finding._replace(pod=blocker.pod.id, workload=blocker.pod.workload) if blocker.pod else finding


def _devices(each: AcceleratorNode) -> tuple[str, float, float]:
    """The resource that the pods use, and how much of it is taken and offered."""
    accelerator, offered = each.accelerator, each.node.devices
    used: dict[str, float] = defaultdict(float)
    for pod in each.pods:
        for resource, amount in effective_amounts(pod.running.demand.asks).items():
            used[resource] += amount
    names = sorted(
        name for name in {*offered, *used} if accelerator.is_resource(name) and (offered.get(name) or used[name])
    )
    slices = [name for name in names if name.startswith(MIG_PREFIX)]
    if len(slices) > 1:
        slices += [accelerator.resource]
        return f"{MIG_PREFIX}*", sum(used[name] for name in slices), sum(offered.get(name, 0) for name in slices)
    if used[accelerator.resource] and used[NEURON_CORE] and offered.get(NEURON_CORE):  # two views of the same devices
        used[accelerator.resource] += math.ceil(
            used[NEURON_CORE] * offered.get(accelerator.resource, 0) / offered[NEURON_CORE]
        )
    resource = max(
        names, key=lambda name: (bool(used[name]), name == accelerator.resource), default=accelerator.resource
    )
    return resource, used[resource], offered.get(resource, 0)


def _row(each: AcceleratorNode, held: list[Blocker], strays: int, facts: Facts) -> Json:
    resource, used, offered = _devices(each)
    return {
        "name": each.name,
        "pool": each.pool.name if each.pool else None,
        "instanceType": each.node.instance_type or None,
        "accelerator": each.accelerator.name,
        "resource": resource or None,
        "devicesUsed": int(used),
        "devicesTotal": int(offered),
        "autoscaler": autoscaler_of(each),
        "state": "busy" if each.busy else "held" if held else "free" if facts.knows("Pod") else "unknown",
        "heldBy": sorted({str(it.pod.workload) if it.pod else it.rule for it in held}),
        "strayPods": strays,
    }


def _unchecked(facts: Facts) -> list[Json]:
    return [
        {
            "kind": kind,
            "forbidden": kind in facts.forbidden,
            "message": f"listing {kind}s is forbidden, so the scan could not check {what}"
            if kind in facts.forbidden
            else f"found no {kind}s; if the cluster has some, the scan could not check {what}",
        }
        for kind, what in _NEEDS.items()
        if kind not in facts.seen
        and (kind != "NodePool" or kind in facts.forbidden or facts.policy.inventory.karpenter)
    ]
