"""accelgate scan"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Annotated

import typer

from webhook.cli.billing import CaFile, GroupBy, PrometheusUrl, TokenFile, UnusedAfter, read_billing
from webhook.cli.common import FINDING, Context, Kubeconfig, PolicyFile, PricesFile, print_json
from webhook.cli.memory import without_cycle_collection
from webhook.errors import InputError
from webhook.kube.times import parse_duration


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


Dump = Annotated[
    str | None,
    typer.Option("--from", metavar="DUMP", help="The output of kubectl get -o json; docs/scan.md names the kinds."),
]
StartupTime = Annotated[
    str,
    typer.Option(
        metavar="DURATION", help="How long a node may take to advertise its devices, and a pod to get a node."
    ),
]


def startup_seconds(text: str) -> float:
    if (seconds := parse_duration(text)) is None:
        raise InputError(f"--startup-time {text}: write a duration such as 10m or 0s")
    return seconds


def dump_name(dump: str) -> str:
    return "<stdin>" if dump == "-" else os.fsencode(dump).decode(errors="replace")


def kubectl_flags(kubeconfig: str | None, context: str | None) -> tuple[str, ...]:
    given = {"--kubeconfig": kubeconfig, "--context": context}
    return tuple(f"{flag}={os.fsencode(value).decode(errors='replace')}" for flag, value in given.items() if value)


@without_cycle_collection()
def scan(
    dump: Dump = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    policy: PolicyFile = None,
    prices: PricesFile = None,
    startup_time: StartupTime = "10m",
    prometheus: PrometheusUrl = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    unused_after: UnusedAfter = "2h",
    group_by: GroupBy = None,
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TEXT,
) -> None:
    """Say what the accelerator nodes cost, why each is up, and what could be saved. It only reads."""
    from webhook.capacity.prices import load_prices
    from webhook.cli.scan_text import print_report
    from webhook.cluster.client import Cluster
    from webhook.fixes import with_flags
    from webhook.installation.policy import choose_policy
    from webhook.scan.report import build_report
    from webhook.scan.report_json import report_json
    from webhook.state.cluster_state import ClusterState
    from webhook.state.collect import DUMP_COMMAND, collect_dump, collect_live, read_dump

    startup = startup_seconds(startup_time)
    billing = read_billing(prometheus, token_file, ca_file, unused_after, group_by)
    price_list = load_prices(prices)
    with _progress() as show:
        if dump is None:
            cluster = Cluster(kubeconfig, context)
            rules, policy_source = choose_policy(policy, cluster)
            found = collect_live(cluster, lambda kind, count: show(f"Listing {kind}s: {count:,}"))
            if "Node" in found.forbidden:
                raise InputError(f"{cluster.name}: no node could be read; check who you are signed in as: forbidden")
        else:
            rules, policy_source = choose_policy(policy, None)
            found = collect_dump(
                dump_name(dump), read_dump(dump), lambda _kind, count: show(f"Reading objects: {count:,}")
            )
        show("Applying the rules")
        report = build_report(ClusterState(found, rules, price_list, time.time(), startup), policy_source, billing)
    if flags := kubectl_flags(kubeconfig, context):
        report = report._replace(
            findings=[it._replace(fix=with_flags(it.fix, flags)) for it in report.findings],
            savings=[it._replace(fix=with_flags(it.fix, flags)) for it in report.savings],
        )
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
