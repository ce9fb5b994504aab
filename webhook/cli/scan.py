"""accelgate scan"""

import contextlib
import gc
import sys
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import groupby
from typing import Annotated

import typer

from webhook.cli.common import FINDING, Context, Kubeconfig, PolicyFile, print_json, read_policy, say
from webhook.errors import InputError
from webhook.kube import Json
from webhook.kube.durations import parse_duration
from webhook.manifests.objects import read_objects
from webhook.text import counted, listed

_COLOURS = {"busy": "green", "free": "cyan", "held": "bold red", "unknown": "magenta"}
_MOST_FIXES = 3


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


def scan(
    dump: Annotated[
        str | None,
        typer.Option("--from", metavar="DUMP", help="The output of: kubectl get nodes,pods,daemonsets,pdb -A -o json"),
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    policy: PolicyFile = None,
    startup_time: Annotated[str, typer.Option(help="How long a new node may take to advertise its devices.")] = "10m",
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TEXT,
) -> None:
    """Say why each accelerator node is still up. It only reads."""
    from webhook.cluster.client import Cluster
    from webhook.scan.collect import collect_dump, collect_live
    from webhook.scan.facts import Facts
    from webhook.scan.report import build_report

    if (startup_seconds := parse_duration(startup_time)) is None:
        raise InputError(f"--startup-time {startup_time}: write a duration such as 10m or 0s")
    facts = Facts(read_policy(policy), time.time(), startup_seconds, complete=dump is None)
    gc.disable()  # a dump is millions of containers and no cycles, and each collection would walk them all
    with _progress() as show:
        if dump is None:
            collect_live(facts, Cluster(kubeconfig, context), lambda kind, count: show(f"Listing {kind}s: {count:,}"))
        else:
            show("Reading the dump")
            objects, errors = read_objects([dump])
            if errors:
                raise InputError(errors[0])
            collect_dump(facts, objects, lambda kind, count: show(f"Checking {kind}s: {count:,}"))
            if not facts.seen:
                raise InputError(
                    f"{dump}: no nodes or pods; make it with: kubectl get nodes,pods,daemonsets,pdb -A -o json"
                )
        show("Applying the rules")
        report = build_report(facts)
    if output is Output.JSON:
        print_json(report)
    else:
        _print_nodes(report["nodes"], nodes_known=facts.knows("Node"))
        _print_findings(report["findings"])
        for gap in report["unchecked"]:
            if gap["forbidden"] or dump is not None:  # a live cluster that lists none has none
                say(("Note: ", "magenta"), gap["message"])
    raise typer.Exit(FINDING if report["findings"] else 0)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _text: None
        return
    from rich.console import Console

    with Console(stderr=True).status("Connecting") as status:
        yield status.update


def _state(row: Json) -> str:
    if row["state"] == "held":
        return f"held by {listed(row['heldBy'], 2)}"
    if row["state"] == "free":
        return "free to go" + (f", after moving {counted(row['strayPods'], 'pod')}" if row["strayPods"] else "")
    return str(row["state"])


def _print_nodes(rows: list[Json], nodes_known: bool) -> None:
    if not rows:
        if nodes_known:
            say("No accelerator node is up.")
        return
    table = [["NODE", "POOL", "TYPE", "IN USE"]]
    table += [
        [it["name"], it["pool"] or "-", it["instanceType"] or "-", f"{it['devicesUsed']}/{it['devicesTotal']}"]
        for it in rows
    ]
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    lines = ["".join(map(str.ljust, cells, widths)) for cells in table]
    say((lines[0] + "STATE", "bold"))
    for line, row in zip(lines[1:], rows, strict=True):
        say(line, (_state(row), _COLOURS[row["state"]]))


def _print_findings(findings: list[Json]) -> None:
    for workload, own in groupby(findings, lambda it: it["workload"]):
        say("")
        say((workload, "bold"))
        alike: dict[tuple[str, str], list[Json]] = {}
        for finding in own:
            alike.setdefault((finding["code"], finding["message"]), []).append(finding)
        for (code, message), same in alike.items():
            pods, nodes = {it["pod"] for it in same} - {None}, listed((it["node"] for it in same if it["node"]), 3)
            where = " on ".join(filter(None, [counted(len(pods), "pod") if pods else "", nodes]))
            say("  ", (code, "yellow"), f" ({where}): " if where else ": ", message)
            fixes = list(dict.fromkeys(it["fix"] for it in same if it["fix"]))
            for fix in fixes[:_MOST_FIXES]:
                say("    ", (f"Fix: {fix}", "cyan"))
            if len(fixes) > _MOST_FIXES:
                say(f"    and {len(fixes) - _MOST_FIXES} more, which -o json lists")
    say("")
    say((counted(len(findings), "finding"), "bold"))
