"""The scan's report, for a terminal."""

from collections.abc import Iterable

from webhook.capacity.prices import dollars, rate
from webhook.cli.common import say
from webhook.cost.bill import CostCause, by_cause, by_owner
from webhook.cost.saving import Saving
from webhook.fixes import Finding, Fix
from webhook.kube.times import written
from webhook.scaledown.status import NodeState
from webhook.scan.pods import Exemption
from webhook.scan.report import Report, Row
from webhook.state.workload import Workload
from webhook.text import counted, listed

_COLOURS = {NodeState.BUSY: "green", NodeState.FREE: "cyan", NodeState.HELD: "bold red", NodeState.UNKNOWN: "magenta"}
_MEANINGS = {
    CostCause.REQUESTED: "a pod has the devices, and works or is not measured",
    CostCause.UNUSED: "a pod has the devices, and they show no activity",
    CostCause.STUCK: "a pod has the devices, and doesn't run",
    CostCause.UNALLOCATED: "no pod requests the devices, on a node where others are in use",
    CostCause.HELD: "the node is idle, and its autoscaler won't remove it",
    CostCause.WAITING: "the node is idle, and goes after its autoscaler's delay",
    CostCause.UNKNOWN: "the node is idle, and what becomes of it can't be seen",
}
_MOST_FIXES, _MOST_SAVINGS, _MOST_OWNERS, _MOST_STEPS = 3, 5, 10, 20


def print_report(report: Report) -> None:
    if report.rows:
        _print_bill(report)
        _print_savings(report.savings)
        _print_owners(report)
        _print_headline(report)
        _print_nodes(report.rows)
        _print_namespaces(report.held_cost_by_namespace)
        _print_exemptions(report.exemptions)
    elif not any(gap.kind == "Node" for gap in report.unchecked):
        say("No accelerator node is up.")
    _print_findings(report.findings)
    say("")
    say((counted(len(report.findings), "finding"), "bold"), f" in {report.cluster}. Policy: {report.policy}.")
    if report.rows:
        say(f"Prices: {report.prices}.")
    for gap in report.unchecked:
        say(("Note: ", "magenta"), gap.message)


def _print_table(table: list[list[str]]) -> None:
    header, *lines = aligned(table)
    say((header, "bold"))
    for line in lines:
        say(line)


def _print_bill(report: Report) -> None:
    if not (priced := sum(row.hourly_cost is not None for row in report.rows)):
        return
    unpriced = len(report.rows) - priced
    left_out = f", without {counted(unpriced, 'node')} with no known price" if unpriced else ""
    say((f"The bill for {counted(priced, 'accelerator node')}: {rate(report.cost)}{left_out}.", "bold"))
    say("")
    table = [
        [cause, dollars(cost), f"{cost / report.cost:.0%}", _MEANINGS[cause]]
        for cause, cost in by_cause(report.charges).items()
    ]
    _print_table([["CAUSE", "AN HOUR", "SHARE", "MEANING"], *table])
    say("")


def _print_savings(savings: list[Saving]) -> None:
    for saving in savings[:_MOST_SAVINGS]:
        amount = f"Save {rate(saving.hourly_saving)}" if saving.hourly_saving else "No sure saving"
        say((amount, "bold"), " (", (saving.code, "yellow"), f"): {saving.message}.")
        if len(saving.fix) <= _MOST_STEPS:
            _print_fix(saving.fix)
        else:  # half of a plan would leave nodes cordoned
            say(f"    Fix: it has {len(saving.fix)} steps, which -o json lists.")
        say("")
    if rest := savings[_MOST_SAVINGS:]:
        say(f"And {len(rest)} more, for {rate(sum(it.hourly_saving for it in rest))}, which -o json lists.")
        say("")


def _print_owners(report: Report) -> None:
    if not (owners := by_owner(report.charges)):
        return
    causes = list(by_cause(report.charges))
    table = [
        [owner or "(nobody)", *(dollars(it) if it else "-" for it in (sum(costs.values()), *map(costs.get, causes)))]
        for owner, costs in owners.items()
    ]
    _print_table([["OWNER", "AN HOUR", *map(str.upper, causes)], *table[:_MOST_OWNERS]])
    if len(table) > _MOST_OWNERS:
        say(f"and {len(table) - _MOST_OWNERS} more, which -o json lists")
    say("")


def _print_headline(report: Report) -> None:
    held = report.held
    unpriced = sum(row.hourly_cost is None for row in held)
    text = f"Idle and held: {len(held)} of {counted(len(report.rows), 'accelerator node')}"
    if len(held) > unpriced:
        text += f", at {rate(report.held_cost)}"
    if unpriced:
        text += f"; {counted(unpriced, 'node')} with no known price, which --prices can give"
    if unknown := sum(row.state is NodeState.UNKNOWN for row in report.rows):
        text += f". {unknown} more may be"
    say((f"{text}.", "bold"))
    say("")


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    return ["".join(map(str.ljust, cells, widths)) for cells in table]


def _print_nodes(rows: list[Row]) -> None:
    table = [["NODE", "POOL", "TYPE", "IN USE", "AN HOUR"]]
    for row in rows:
        cost = "-" if row.hourly_cost is None else dollars(row.hourly_cost)
        in_use = f"{int(row.usage.used)}/{int(row.usage.offered)}"
        table.append([row.name, row.pool or "-", row.instance_type or "-", in_use, cost])
    header, *lines = aligned(table)
    say((f"{header}STATE", "bold"))
    for line, row in zip(lines, rows, strict=True):
        say(
            line,
            (_state(row), _COLOURS[row.state]),
            f"; idle since {written(row.idle_since)}" if row.idle_since else "",
        )


def _state(row: Row) -> str:
    match row.state:
        case NodeState.HELD:
            return f"held by {listed(row.held_by, 2)}"
        case NodeState.BUSY:
            return f"busy with {listed(row.used_by, 2)}"
        case NodeState.UNKNOWN:
            return f"unknown: can't see {row.unseen[0]}"
    return "free to go" + (f", after moving {counted(row.strays, 'pod')}" if row.strays else "")


def _print_namespaces(costs: dict[str, float]) -> None:
    if costs:
        table = [[name or "(the nodes' own settings)", rate(cost)] for name, cost in costs.items()]
        say("")
        _print_table([["HELD BY NAMESPACE", "COST"], *table])


def _print_exemptions(exemptions: list[Exemption]) -> None:
    table = [["EXEMPT, AND HOLDING A NODE", "NODES", "AN HOUR", "REASON"]]
    for each in exemptions:
        cost = "-" if each.hourly_cost is None else dollars(each.hourly_cost)
        table.append([str(each.workload), listed(each.nodes, 2), cost, each.reason])
    if exemptions:
        header, *lines = aligned(table)
        say("")
        say((header, "bold"))
        for line in lines:
            say(line)


def _cost(findings: Iterable[Finding]) -> float:
    """A node counts once, however many rules hold it."""
    parts = {
        (it.node, it.code == "scale-down-blocked" or it.pod): it.hourly_cost or 0 for it in findings if it.hourly_cost
    }
    return sum(parts.values())


def _print_findings(findings: list[Finding]) -> None:
    by_workload: dict[Workload | None, list[Finding]] = {}
    for finding in findings:
        by_workload.setdefault(finding.workload, []).append(finding)
    for workload, own in sorted(by_workload.items(), key=lambda item: -_cost(item[1])):
        say("")
        say((str(workload or "Nodes"), "bold"))
        alike: dict[tuple[str, str], list[Finding]] = {}
        for finding in own:
            alike.setdefault((finding.code, finding.message), []).append(finding)
        said: set[Fix] = {()}
        for (code, message), same in alike.items():
            say("  ", (code, "yellow"), _where(same), message)
            fixes = list(dict.fromkeys(it.fix for it in same if it.fix not in said))
            said.update(fixes)
            for fix in fixes[:_MOST_FIXES]:
                _print_fix(fix)
            if len(fixes) > _MOST_FIXES:
                say(f"    and {len(fixes) - _MOST_FIXES} more, which -o json lists")


def _where(same: list[Finding]) -> str:
    pods, nodes = {it.pod for it in same} - {None}, listed((it.node for it in same if it.node), 3)
    where = " on ".join(filter(None, [counted(len(pods), "pod") if pods else "", nodes]))
    if cost := _cost(same):
        where += f", {dollars(cost)} an hour"
    return f" ({where}): " if where else ": "


def _print_fix(fix: Fix) -> None:
    for position, step in enumerate(fix):
        say("         " if position else "    Fix: ", step.text)
        if step.words:
            say("           ", (step.command, "cyan"))
