"""accelgate monitor"""

from typing import Annotated

import typer

from webhook.cli.billing import CaFile, GroupBy, PrometheusUrl, TokenFile, UnusedAfter, read_billing
from webhook.cli.common import Kubeconfig, PolicyFile, PricesFile, read_policy
from webhook.errors import InputError
from webhook.kube.times import parse_duration

_LONGEST = 365 * 24 * 3600


def _seconds(flag: str, text: str, least: float) -> float:
    seconds = parse_duration(text)
    if seconds is None or not least <= seconds <= _LONGEST:
        raise InputError(f"{flag} {text}: write a duration such as 90s or 2h, from {least:g}s up to a year")
    return seconds


def monitor(
    kubeconfig: Kubeconfig = None,
    in_cluster: Annotated[bool, typer.Option("--in-cluster", help="Watch the cluster that this pod runs in.")] = False,
    policy: PolicyFile = None,
    prices: PricesFile = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on.", min=0, max=65535)] = 8080,
    interval: Annotated[str, typer.Option(metavar="DURATION", help="The time from one scan to the next.")] = "60s",
    evict_after: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Evict the strays of a node that has been idle this long. By default, never."
        ),
    ] = None,
    startup_time: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a node, a pod or an evicted pod's replacement may take.")
    ] = "10m",
    prometheus: PrometheusUrl = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    unused_after: UnusedAfter = "2h",
    group_by: GroupBy = None,
) -> None:
    """Scan all the time, and serve /metrics and /report. When asked, evict strays where that is safe."""
    from webhook.cluster.client import Cluster
    from webhook.monitor.run import run
    from webhook.monitor.turn import Settings
    from webhook.scan.prices import load_prices

    if kubeconfig and in_cluster:
        raise InputError("--kubeconfig and --in-cluster each name a cluster; give one")
    if policy == "-":
        raise InputError("--policy -: the policy is read again every turn; give a file")
    read_policy(policy)  # a bad file stops the start
    after = None if evict_after is None else _seconds("--evict-after", evict_after, 0)
    startup = _seconds("--startup-time", startup_time, 0)
    billing = read_billing(prometheus, token_file, ca_file, unused_after, group_by)
    settings = Settings(policy, load_prices(prices), _seconds("--interval", interval, 0.1), after, startup, billing)
    run(Cluster(kubeconfig, in_cluster=in_cluster), settings, host, port)
