"""accelgate scan"""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Annotated

import typer

from webhook.cli.common import FINDING, Context, Kubeconfig, PolicyFile, PricesFile, print_json
from webhook.errors import InputError
from webhook.kube.times import parse_duration


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


def scan(
    dump: Annotated[
        str | None,
        typer.Option("--from", metavar="DUMP", help="The output of kubectl get -o json; docs/scan.md names the kinds."),
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    policy: PolicyFile = None,
    prices: PricesFile = None,
    startup_time: Annotated[
        str, typer.Option(help="How long a node may take to advertise its devices, and a pod to get a node.")
    ] = "10m",
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TEXT,
) -> None:
    """Say why each accelerator node is still up, and what that costs. It only reads."""
    from webhook.cli.scan_text import print_report
    from webhook.cluster.client import Cluster
    from webhook.scan.collect import DUMP_COMMAND, choose_policy, collect_dump, collect_live, read_dump
    from webhook.scan.facts import Facts
    from webhook.scan.findings import with_flags
    from webhook.scan.prices import load_prices
    from webhook.scan.report import build_report, report_json

    if (startup_seconds := parse_duration(startup_time)) is None:
        raise InputError(f"--startup-time {startup_time}: write a duration such as 10m or 0s")
    price_list = load_prices(prices)
    gc.disable()  # a dump is millions of containers and no cycles, and each collection would walk those that stay
    with _progress() as show:
        if dump is None:
            cluster = Cluster(kubeconfig, context)
            rules, policy_source = choose_policy(policy, cluster)
            found = collect_live(cluster, lambda kind, count: show(f"Listing {kind}s: {count:,}"))
        else:
            rules, policy_source = choose_policy(policy, None)
            name = "<stdin>" if dump == "-" else os.fsencode(dump).decode(errors="replace")
            found = collect_dump(name, read_dump(dump), lambda _kind, count: show(f"Reading objects: {count:,}"))
        show("Applying the rules")
        report = build_report(Facts(found, rules, price_list, time.time(), startup_seconds), policy_source)
    given = {"--kubeconfig": kubeconfig, "--context": context}
    flags = tuple(f"{flag}={os.fsencode(value).decode(errors='replace')}" for flag, value in given.items() if value)
    report = report._replace(findings=with_flags(report.findings, flags))
    has_nodes = "Node" in found.known
    if has_nodes or report.findings:  # pods that wait can be explained without any
        if output is Output.JSON:
            print_json(report_json(report))
        else:
            print_report(report)
    if not has_nodes:
        raise InputError(f"{found.source}: no nodes; make it with: {DUMP_COMMAND}")
    raise typer.Exit(FINDING if report.findings else 0)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _text: None
        return
    from rich.console import Console

    with Console(stderr=True).status("Connecting") as status:
        yield status.update
