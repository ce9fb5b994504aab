"""The scan's report: a row for each accelerator node, the dearest held ones first, and then the findings."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from webhook.capacity.autoscaler_status import AUTOSCALER_STATUS
from webhook.cost.activity import Activity, measure
from webhook.cost.bill import Charge, CostCause, by_cause, by_owner, charges
from webhook.cost.prometheus import Prometheus
from webhook.cost.saving import Saving
from webhook.cost.savings import Unused, find_savings, unused_workloads
from webhook.fixes import Finding, Fix, Gap, fix_text
from webhook.kube import Json
from webhook.kube.times import written
from webhook.pending.diagnosis import pending
from webhook.scaledown.status import Blocker
from webhook.scaledown.verdicts import Judged, NodeState, judge_nodes
from webhook.scan import nodes, pods
from webhook.scan.missed import missed_admission
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import Usage, usage
from webhook.state.kinds import REGISTRATION, plural_of

_NEEDS = {
    "Node": "any node",
    "NodePool": "pools that have no nodes, or Karpenter's disruption settings",
    "Pod": "stray, blocking or pending pods",
    "DaemonSet": "device plugins, or what a new taint would shut out",
    "PodDisruptionBudget": "disruption budgets",
    "Namespace": "which mode each is in",
    "NodeClaim": "since when Karpenter's nodes have been idle, or why a launch fails",
    "Event": "what the autoscalers say of pending pods",
    "CapacityBuffer": "whether one keeps a node up",
    "PersistentVolumeClaim": "where pods with volumes can run",
    "PersistentVolume": "where pods with volumes can run",
    "StorageClass": "where pods with new volumes can run",
    "ResourceClaim": "which devices claims are for",
    "ResourceClaimTemplate": "which devices claims are for",
    "DeviceClass": "which devices claims are for",
    REGISTRATION: "whether accelgate is installed",
}
_IN_EVERY_CLUSTER = ("Node", "Pod", "DaemonSet", "PodDisruptionBudget")


class Billing(NamedTuple):
    prometheus: Prometheus | None = None
    unused_after: float = 7200  # seconds
    group_by: str = ""  # a label's key


_BY_NAMESPACE = Billing()


class Row(NamedTuple):
    name: str
    pool: str | None
    instance_type: str | None
    accelerator: str
    usage: Usage
    autoscaler: str
    state: NodeState
    held_by: list[str]
    namespaces: list[str]  # that hold it
    used_by: list[str]
    unseen: list[str]
    strays: int
    hourly_cost: float | None
    idle_since: float | None
    charges: list[Charge]


class Report(NamedTuple):
    cluster: str
    policy: str
    prices: str
    rows: list[Row]
    findings: list[Finding]
    unchecked: list[Gap]
    savings: list[Saving]
    unused: list[Unused]
    exemptions: list[pods.Exemption]

    @property
    def cost(self) -> float:
        return sum(row.hourly_cost or 0 for row in self.rows)

    @property
    def charges(self) -> list[Charge]:
        return [charge for row in self.rows for charge in row.charges]

    @property
    def held(self) -> list[Row]:
        return [row for row in self.rows if row.state is NodeState.HELD]

    @property
    def held_cost(self) -> float:
        return sum(row.hourly_cost or 0 for row in self.held)

    @property
    def held_cost_by_namespace(self) -> dict[str, float]:
        """The dearest first."""
        costs: dict[str, float] = defaultdict(float)
        for row in self.held:
            for namespace in row.namespaces if row.hourly_cost is not None else ():
                costs[namespace] += (row.hourly_cost or 0) / len(row.namespaces)
        return dict(sorted(costs.items(), key=lambda item: (-item[1], item[0])))


def build_report(state: ClusterState, policy_source: str, billing: Billing = _BY_NAMESPACE) -> Report:
    activity = measure(billing.prometheus, billing.unused_after, state) if billing.prometheus else Activity()
    found_plugins = nodes.find_plugins(state)
    findings = [*nodes.plugin_findings(found_plugins, state), *pending(state), *pods.retired(state)]
    findings += missed_admission(state)
    rows, shared, all_judged = [], dict[object, object](), judge_nodes(state)
    for judged in all_judged:
        each, strays = judged.each, list(pods.strays(judged, state))
        blocked = [_blocked(judged, blocker) for blocker in judged.outlook.blockers]
        findings += (_sharing(finding, shared) for finding in strays + blocked)
        findings += [
            *pods.stuck(each, state),
            *nodes.devices_missing(each, found_plugins, state),
            *nodes.untainted(each, state),
            *nodes.undeclared(each, state),
        ]
        rows.append(_row(judged, len(strays), charges(judged, state, activity.unused, billing.group_by)))
    rows.sort(key=lambda row: (list(NodeState).index(row.state), -(row.hourly_cost or 0), row.name))
    findings.sort(key=lambda it: (it.workload or ("Nodes",), it.code, it.node or "", it.pod or "", it.message))
    gaps, unused = [*_unchecked(state), *filter(None, [activity.gap])], unused_workloads(activity, state)
    savings = find_savings(all_judged, unused, state)
    sources = state.collected.source, policy_source, state.prices.source
    return Report(*sources, rows, findings, gaps, savings, unused, pods.exemptions(all_judged))


def _sharing(finding: Finding, shared: dict[Any, Any]) -> Finding:
    """Thousands of pods get the same words."""
    return finding._replace(
        message=shared.setdefault(finding.message, finding.message), fix=shared.setdefault(finding.fix, finding.fix)
    )


def _blocked(judged: Judged, blocker: Blocker) -> Finding:
    pod, message = blocker.pod, f"{judged.autoscaler} can't remove the idle node: {blocker.rule}"
    pod_id, workload = (pod.id, pod.workload) if pod else (None, None)
    return Finding(
        "scale-down-blocked", judged.each.name, pod_id, workload, message, blocker.fix, judged.each.hourly_cost
    )


def _row(judged: Judged, strays: int, its_charges: list[Charge]) -> Row:
    each, outlook = judged
    return Row(
        each.name,
        each.pool.name if each.pool else None,
        each.node.instance_type or None,
        each.accelerator.name,
        usage(each),
        judged.autoscaler,
        judged.state,
        sorted({str(it.pod.workload) if it.pod else it.rule for it in outlook.blockers}),
        judged.namespaces,
        sorted({str(pod.workload) for pod in each.users}),
        list(dict.fromkeys(outlook.doubts)),
        strays,
        each.hourly_cost,
        None if each.busy else _idle_since(each),
        its_charges,
    )


def _idle_since(each: AcceleratorNode) -> float | None:
    return max(filter(None, [each.last_pod_event, each.last_device_use]), default=None)


def _unchecked(state: ClusterState) -> Iterator[Gap]:
    found, on_nodes = state.collected, state.accelerator_nodes.values()
    expected = {*_IN_EVERY_CLUSTER, *(["NodePool"] if state.policy.inventory.karpenter else [])}
    if any(pod.demand.unresolved and pod.spec.get("resourceClaims") for it in on_nodes for pod in it.users):
        expected.add("ResourceClaim")
    for gpu_node in on_nodes:
        expected.update(kind for pod in gpu_node.strays for kind in state.unread_volume_kinds(pod))
    for kind, what in _NEEDS.items():
        objects = plural_of(kind)
        if kind in found.forbidden:
            yield Gap(kind, True, f"listing {objects} is forbidden, so the scan could not check {what}")
        elif kind in expected and not state.knows(kind):
            yield Gap(kind, False, f"found no {objects}; if the cluster has some, the scan could not check {what}")
    if not state.node_groups and any(each.nodepool is None and not each.busy for each in on_nodes):
        forbidden = "ConfigMap" in found.forbidden
        message = f"{'may not read' if forbidden else 'found no groups in'} the ConfigMap {AUTOSCALER_STATUS}"
        yield Gap(
            "ConfigMap",
            forbidden,
            f"{message}, so cluster-autoscaler is not known to remove a node; a dump needs it too",
        )


def report_json(report: Report) -> Json:
    return {
        "cluster": report.cluster,
        "policy": report.policy,
        "prices": report.prices,
        "totals": {
            "heldHourlyCost": _rounded(report.held_cost),
            "heldHourlyCostByNamespace": {name: _rounded(it) for name, it in report.held_cost_by_namespace.items()},
            "unpricedNodes": sum(row.hourly_cost is None for row in report.rows),
            "hourlyCost": _rounded(report.cost),
            "hourlyCostByCause": dict.fromkeys(map(str, CostCause), 0) | _causes_json(by_cause(report.charges)),
            "hourlyCostByOwner": {owner: _causes_json(costs) for owner, costs in by_owner(report.charges).items()},
        },
        "savings": list(map(_saving_json, report.savings)),
        "exemptions": list(map(_exemption_json, report.exemptions)),
        "nodes": list(map(_row_json, report.rows)),
        "unchecked": [gap._asdict() for gap in report.unchecked],
        "findings": list(map(finding_json, report.findings)),
    }


def _rounded(amount: float | None) -> float | None:
    return None if amount is None else round(amount, 9)


def _causes_json(costs: dict[CostCause, float]) -> Json:
    return {str(cause): _rounded(cost) for cause, cost in costs.items()}


def _saving_json(saving: Saving) -> Json:
    return {
        "code": saving.code,
        "nodes": saving.nodes,
        "workloads": list(map(str, saving.workloads)),
        "hourlySaving": _rounded(saving.hourly_saving),
        "message": saving.message,
        **_fix_json(saving.fix),
    }


def _fix_json(fix: Fix) -> Json:
    return {"fix": fix_text(fix), "commands": [step.command for step in fix if step.words]}


def _exemption_json(exemption: pods.Exemption) -> Json:
    return {
        "workload": str(exemption.workload),
        "code": exemption.code,
        "reason": exemption.reason,
        "until": exemption.until,
        "nodes": exemption.nodes,
        "hourlyCost": _rounded(exemption.hourly_cost),
    }


def _row_json(row: Row) -> Json:
    return {
        "name": row.name,
        "pool": row.pool,
        "instanceType": row.instance_type,
        "accelerator": row.accelerator,
        "resource": row.usage.resource or None,
        "devicesUsed": int(row.usage.used),
        "devicesTotal": int(row.usage.offered),
        "autoscaler": row.autoscaler,
        "state": row.state,
        "heldBy": row.held_by,
        "usedBy": row.used_by,
        "unseen": row.unseen,
        "strayPods": row.strays,
        "hourlyCost": row.hourly_cost,
        "hourlyCostByCause": _causes_json(by_cause(row.charges)),
        "idleSince": written(row.idle_since) if row.idle_since else None,
    }


def finding_json(finding: Finding) -> Json:
    return {
        "code": finding.code,
        "node": finding.node,
        "pod": finding.pod,
        "workload": str(finding.workload or "Nodes"),
        "message": finding.message,
        **_fix_json(finding.fix),
        "hourlyCost": _rounded(finding.hourly_cost),
    }
