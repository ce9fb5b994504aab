"""Prints the scan's report as text.

Money comes first: the bill, the savings and the owners. Then come the nodes, what holds them, and the findings by
workload. Long lists are cut short, and `-o json` has the rest.
"""

from collections import defaultdict
from collections.abc import Iterable

from webhook.capacity.prices import dollars, rate
from webhook.cli.printing import aligned, print_table, say
from webhook.cost.bill import CostCause, by_cause, by_owner
from webhook.cost.saving import Saving
from webhook.fixes import Finding, Fix
from webhook.kube.times import written
from webhook.scaledown.status import NodeState
from webhook.scan.pods import Exemption
from webhook.scan.report import Report, Row, estimated_cost
from webhook.state.workload import Workload
from webhook.text import counted, listed

_STATE_STYLES = {
    NodeState.BUSY: "green",
    NodeState.FREE: "cyan",
    NodeState.HELD: "bold red",
    NodeState.UNKNOWN: "magenta",
}
_MEANINGS = {
    CostCause.REQUESTED: "a pod has the devices, and works or is not measured",
    CostCause.UNUSED: "a pod has the devices, and they show no activity",
    CostCause.STUCK: "a pod has the devices, and doesn't run",
    CostCause.UNALLOCATED: "no pod requests the devices, on a node where others are in use",
    CostCause.HELD: "the node is idle, and its autoscaler won't remove it",
    CostCause.WAITING: "the node is idle, and goes after its autoscaler's delay",
    CostCause.UNKNOWN: "it can't be seen whether the devices are in use, or whether the node will go",
    CostCause.PREPAID: "the node is idle, and is reserved capacity that is paid for either way",
}
_ESTIMATE_MARK = "~"
_ABOUT_ESTIMATES = (
    f"A price with {_ESTIMATE_MARK} is an estimate, as it may be for another capacity type or region. Spot often costs "
    "far less. Give --prices with the columns capacity_type and region, or a --prometheus that scrapes Karpenter."
)
_MOST_FIXES = 3
_MOST_SAVINGS = 5
_MOST_OWNERS = 10
_MOST_STEPS = 20


def print_report(report: Report) -> None:
    were_nodes_read = not any(gap.kind == "Node" for gap in report.unchecked)
    if report.rows:
        _print_bill(report)
        _print_savings(report.savings)
        _print_owners(report)
        _print_headline(report)
        _print_nodes(report.rows)
        _print_namespaces(report.held_cost_by_namespace)
        _print_exemptions(report.exemptions)
    elif were_nodes_read:
        say("No accelerator node is up.")
    _print_findings(report.findings)

    say("")
    as_of = f", as of {written(report.taken_at)}" if report.taken_at else ""
    say((counted(len(report.findings), "finding"), "bold"), f" in {report.cluster}{as_of}. Policy: {report.policy}.")
    if report.rows:
        say(f"Prices: {report.prices}.")
    if any(row.is_estimate for row in report.rows):
        say(_ABOUT_ESTIMATES)
    for gap in report.unchecked:
        say(("Note: ", "magenta"), gap.message)


def _print_bill(report: Report) -> None:
    unpriced = sum(row.hourly_cost is None for row in report.rows)
    priced = len(report.rows) - unpriced
    if not priced:
        return
    left_out = f", without {counted(unpriced, 'node')} with no known price" if unpriced else ""
    total = f"The bill for {counted(priced, 'accelerator node')}: {rate(report.cost)}{left_out}."
    say((total, "bold"), _estimate_in_words(report.rows))
    say("")
    rows = []
    for cause, cost in by_cause(report.charges).items():
        rows.append([cause, dollars(cost), f"{cost / report.cost:.0%}", _MEANINGS[cause]])
    print_table(["CAUSE", "AN HOUR", "SHARE", "MEANING"], rows)
    say("")


def _estimate_in_words(rows: list[Row]) -> str:
    """Return a sentence to follow these nodes' total, if any of it is an estimate."""
    estimated = estimated_cost(rows)
    if not estimated:
        return ""
    if all(row.is_estimate for row in rows if row.price):
        return " The cost is an estimate."
    return f" Of the cost, {dollars(estimated)} an hour is an estimate."


def _print_savings(savings: list[Saving]) -> None:
    for saving in savings[:_MOST_SAVINGS]:
        say((_amount_in_words(saving), "bold"), " (", (saving.code, "yellow"), f"): {saving.message}.")
        if len(saving.fix) <= _MOST_STEPS:
            _print_fix(saving.fix)
        else:  # half of a plan would leave nodes cordoned
            say(f"    Fix: it has {len(saving.fix)} steps, which -o json lists.")
        say("")
    if rest := savings[_MOST_SAVINGS:]:
        total = sum(saving.hourly_saving for saving in rest)
        say(f"And {len(rest)} more, for {rate(total)}, which -o json lists.")
        say("")


def _amount_in_words(saving: Saving) -> str:
    if saving.hourly_saving:
        return f"Save {rate(saving.hourly_saving)}"
    if saving.one_time_saving:
        return f"Save up to {dollars(saving.one_time_saving)}, once"
    return "No sure saving"


def _print_owners(report: Report) -> None:
    owners = by_owner(report.charges)
    if not owners:
        return
    causes = list(by_cause(report.charges))
    rows = []
    for owner, costs in owners.items():
        amounts = [sum(costs.values()), *(costs.get(cause) for cause in causes)]
        cells = [dollars(amount) if amount else "-" for amount in amounts]
        rows.append([owner or "(nobody)", *cells])
    print_table(["OWNER", "AN HOUR", *(cause.upper() for cause in causes)], rows[:_MOST_OWNERS])
    if len(rows) > _MOST_OWNERS:
        say(f"and {len(rows) - _MOST_OWNERS} more, which -o json lists")
    say("")


def _print_headline(report: Report) -> None:
    held = report.held
    unpriced = sum(row.hourly_cost is None for row in held)
    unknown = sum(row.state is NodeState.UNKNOWN and not row.is_idle_and_prepaid for row in report.rows)
    text = f"Idle and held: {len(held)} of {counted(len(report.rows), 'accelerator node')}"
    if len(held) > unpriced:
        text += f", at {rate(report.held_cost)}"
    if unpriced:
        text += f"; {counted(unpriced, 'node')} with no known price, which --prices can give"
    if unknown:
        text += f". {unknown} more may be"
    say((f"{text}.", "bold"), _estimate_in_words(held))
    say("")


def _print_nodes(rows: list[Row]) -> None:
    table = [["NODE", "POOL", "TYPE", "IN USE", "AN HOUR"]]
    for row in rows:
        in_use = f"{int(row.usage.used)}/{int(row.usage.offered)}"
        mark = _ESTIMATE_MARK if row.is_estimate else ""
        table.append([row.name, row.pool or "-", row.instance_type or "-", in_use, mark + _price_cell(row.hourly_cost)])
    header, *lines = aligned(table)
    say((f"{header}STATE", "bold"))
    for line, row in zip(lines, rows, strict=True):
        idle_since = f"; idle since {written(row.idle_since)}" if row.idle_since else ""
        style = "cyan" if row.is_idle_and_prepaid else _STATE_STYLES[row.state]
        say(line, (_state_in_words(row), style), idle_since)


def _price_cell(hourly_cost: float | None) -> str:
    return "-" if hourly_cost is None else dollars(hourly_cost)


def _state_in_words(row: Row) -> str:
    if row.is_idle_and_prepaid:
        return "idle, and already paid for"
    match row.state:
        case NodeState.HELD if not any(row.namespaces):  # by its own settings, each of which is a sentence
            return f"held: {listed(row.held_by, 2)}"
        case NodeState.HELD:
            return f"held by {listed(row.held_by, 2)}"
        case NodeState.BUSY:
            return f"busy with {listed(row.used_by, 2)}"
        case NodeState.UNKNOWN:
            return f"unknown: can't see {row.unseen[0]}"
    if row.strays:
        return f"free to go, after moving {counted(row.strays, 'pod')}"
    return "free to go"


def _print_namespaces(costs: dict[str, float]) -> None:
    if not costs:
        return
    rows = [[namespace or "(the nodes' own settings)", rate(cost)] for namespace, cost in costs.items()]
    say("")
    print_table(["HELD BY NAMESPACE", "COST"], rows)


def _print_exemptions(exemptions: list[Exemption]) -> None:
    if not exemptions:
        return
    rows = []
    for exemption in exemptions:
        cost = _price_cell(exemption.hourly_cost)
        rows.append([str(exemption.workload), listed(exemption.nodes, 2), cost, exemption.reason])
    say("")
    print_table(["EXEMPT, AND HOLDING A NODE", "NODES", "AN HOUR", "REASON"], rows)


def _print_findings(findings: list[Finding]) -> None:
    """Print the findings by workload, with the costliest workload first."""
    by_workload: dict[Workload | None, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_workload[finding.workload].append(finding)
    for workload in sorted(by_workload, key=lambda workload: -_cost(by_workload[workload])):
        say("")
        say((str(workload or "Nodes"), "bold"))
        _print_findings_of_workload(by_workload[workload])


def _print_findings_of_workload(findings: list[Finding]) -> None:
    """Print one line for findings that differ only in their pod or node, and each fix once."""
    by_message: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        by_message[finding.code, finding.message].append(finding)

    seen_fixes: set[Fix] = set()
    for (code, message), alike in by_message.items():
        extent = _extent_in_words(alike)
        say("  ", (code, "yellow"), f" ({extent}): " if extent else ": ", message)
        new_fixes = []
        for finding in alike:
            if finding.fix and finding.fix not in seen_fixes:
                seen_fixes.add(finding.fix)
                new_fixes.append(finding.fix)
        for fix in new_fixes[:_MOST_FIXES]:
            _print_fix(fix)
        if len(new_fixes) > _MOST_FIXES:
            say(f"    and {len(new_fixes) - _MOST_FIXES} more, which -o json lists")


def _extent_in_words(findings: list[Finding]) -> str:
    """Return the findings' pods, nodes and cost, as in "2 pods on gpu-a, $1.01 an hour"."""
    pods = {finding.pod for finding in findings if finding.pod is not None}
    nodes = [finding.node for finding in findings if finding.node]
    parts = []
    if pods:
        parts.append(counted(len(pods), "pod"))
    if nodes:
        parts.append(listed(nodes, 3))
    extent = " on ".join(parts)
    if cost := _cost(findings):
        extent += f", {dollars(cost)} an hour"
    return extent


def _cost(findings: Iterable[Finding]) -> float:
    """Return what the findings cost an hour together.

    A held node counts once, however many rules hold it. Any other cost counts once for its pod and node.
    """
    costs = {}
    for finding in findings:
        if not finding.hourly_cost:
            continue
        holds_the_node = finding.code == "scale-down-blocked"
        pod = None if holds_the_node else finding.pod
        costs[finding.node, holds_the_node, pod] = finding.hourly_cost
    return sum(costs.values())


def _print_fix(fix: Fix) -> None:
    for position, step in enumerate(fix):
        say("    Fix: " if position == 0 else "         ", step.text)
        if step.words:
            say("           ", (step.command, "cyan"))
