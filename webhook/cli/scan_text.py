"""The scan's report, for a terminal."""

from collections.abc import Iterable

from webhook.cli.common import say
from webhook.kube.times import written
from webhook.scan.findings import Finding, Fix
from webhook.scan.prices import dollars, rate
from webhook.scan.report import Report, Row
from webhook.scan.states import State
from webhook.scan.workloads import Workload
from webhook.text import counted, listed

_COLOURS = {State.BUSY: "green", State.FREE: "cyan", State.HELD: "bold red", State.UNKNOWN: "magenta"}
_MOST_FIXES = 3


def print_report(report: Report) -> None:
    if report.rows:
        _print_headline(report)
        _print_nodes(report.rows)
        _print_namespaces(report.held_cost_by_namespace)
    elif not any(gap.kind == "Node" for gap in report.unchecked):
        say("No accelerator node is up.")
    _print_findings(report.findings)
    say("")
    say((counted(len(report.findings), "finding"), "bold"), f" in {report.cluster}. Policy: {report.policy}.")
    if report.rows:
        say(f"Prices: {report.prices}.")
    for gap in report.unchecked:
        say(("Note: ", "magenta"), gap.message)


def _print_headline(report: Report) -> None:
    held = report.held
    unpriced = sum(row.hourly_cost is None for row in held)
    text = f"Idle and held: {len(held)} of {counted(len(report.rows), 'accelerator node')}"
    if len(held) > unpriced:
        text += f", at {rate(report.held_cost)}"
    if unpriced:
        text += f"; {counted(unpriced, 'node')} with no known price, which --prices can give"
    if unknown := sum(row.state is State.UNKNOWN for row in report.rows):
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
        case State.HELD:
            return f"held by {listed(row.held_by, 2)}"
        case State.BUSY:
            return f"busy with {listed(row.used_by, 2)}"
        case State.UNKNOWN:
            return f"unknown: can't see {row.unseen[0]}"
    return "free to go" + (f", after moving {counted(row.strays, 'pod')}" if row.strays else "")


def _print_namespaces(costs: dict[str, float]) -> None:
    if costs:
        table = [[name or "(the nodes' own settings)", rate(cost)] for name, cost in costs.items()]
        header, *lines = aligned([["HELD BY NAMESPACE", "COST"], *table])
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
