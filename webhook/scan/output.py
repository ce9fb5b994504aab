"""The report as JSON."""

from webhook.kube import Json
from webhook.scan.findings import Finding, Fix
from webhook.scan.report import Report, Row
from webhook.scan.times import written


def report_json(report: Report) -> Json:
    return {
        "cluster": report.cluster,
        "policy": report.policy,
        "prices": report.prices,
        "totals": {
            "heldHourlyCost": _rounded(report.held_cost),
            "heldHourlyCostByNamespace": {name: _rounded(it) for name, it in report.held_cost_by_namespace.items()},
            "unpricedNodes": sum(row.hourly_cost is None for row in report.rows),
        },
        "nodes": list(map(_row_json, report.rows)),
        "unchecked": [gap._asdict() for gap in report.unchecked],
        "findings": list(map(finding_json, report.findings)),
    }


def _rounded(amount: float | None) -> float | None:
    return None if amount is None else round(amount, 9)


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
        "idleSince": written(row.idle_since) if row.idle_since else None,
    }


def finding_json(finding: Finding) -> Json:
    return {
        "code": finding.code,
        "node": finding.node,
        "pod": finding.pod,
        "workload": str(finding.workload or "Nodes"),
        "message": finding.message,
        "fix": fix_text(finding.fix),
        "commands": [step.command for step in finding.fix if step.words],
        "hourlyCost": _rounded(finding.hourly_cost),
    }


def fix_text(fix: Fix) -> str:
    """A command has its line to itself."""
    return "\n".join(line for step in fix for line in (step.text, step.command) if line)
