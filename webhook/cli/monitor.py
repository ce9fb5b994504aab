"""`accelgate monitor`: checks its options, and runs the monitor until it is told to stop."""

import re
from typing import Annotated

import typer

from webhook.cli.billing import CaFile, GroupBy, PrometheusUrl, TokenFile, UnusedAfter, read_billing
from webhook.cli.options import Kubeconfig, PolicyFile, PricesFile, read_duration, read_policy
from webhook.errors import InputError
from webhook.text import brief

_YEAR_SECONDS = 365 * 24 * 3600
_DNS_LABEL = "[a-z0-9][a-z0-9-]{0,62}"


def _seconds(flag: str, text: str, least: float = 0) -> float:
    return read_duration(flag, text, f"90s or 2h, from {least:g}s up to a year", least=least, most=_YEAR_SECONDS)


def _namespace_and_name(text: str) -> tuple[str, str]:
    if not re.fullmatch(f"{_DNS_LABEL}/[a-z0-9][a-z0-9.-]*", text):
        raise InputError(f"--tls-secret {brief(text)}: write NAMESPACE/NAME, such as accelgate/accelgate-monitor-tls")
    namespace, _, name = text.partition("/")
    return namespace, name


def _service_name(text: str) -> str:
    if not re.fullmatch(_DNS_LABEL, text):
        raise InputError(f"--service {brief(text)}: write a Service's name, such as accelgate-monitor")
    return text


def monitor(
    kubeconfig: Kubeconfig = None,
    in_cluster: Annotated[bool, typer.Option("--in-cluster", help="Watch the cluster that this pod runs in.")] = False,
    policy: PolicyFile = None,
    prices: PricesFile = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port for plain HTTP.", min=0, max=65535)] = 8080,
    tls_secret: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE/NAME", help="Also serve TLS, with the pair in this Secret. An empty Secret is filled."
        ),
    ] = None,
    tls_port: Annotated[int, typer.Option(help="With --tls-secret: the port for TLS.", min=0, max=65535)] = 8443,
    service: Annotated[
        str, typer.Option(help="With --tls-secret: the Service that a new certificate names.")
    ] = "accelgate-monitor",
    trust_loopback: Annotated[
        bool, typer.Option(help="Let 127.0.0.1 and ::1 read /metrics and /report without a login.")
    ] = True,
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
    from webhook.capacity.prices import load_prices
    from webhook.cluster.client import Cluster
    from webhook.monitor.cycle import Settings
    from webhook.monitor.run import Listening, run
    from webhook.tls.stored_pair import PairSettings

    if kubeconfig and in_cluster:
        raise InputError("--kubeconfig and --in-cluster each name a cluster; give one")
    if policy == "-":
        raise InputError("--policy -: the policy is read again every turn; give a file")
    if not (trust_loopback or tls_secret):
        raise InputError("--no-trust-loopback: nobody could log in without TLS; give --tls-secret too")
    pair = None
    if tls_secret:
        secret_namespace, secret_name = _namespace_and_name(tls_secret)
        pair = PairSettings(secret_namespace, secret_name, _service_name(service))
    read_policy(policy)  # a bad file stops the start

    settings = Settings(
        policy=policy,
        evict_after=None if evict_after is None else _seconds("--evict-after", evict_after),
        startup_seconds=_seconds("--startup-time", startup_time),
        billing=read_billing(prometheus, token_file, ca_file, unused_after, group_by),
        prices=load_prices(prices),
        interval=_seconds("--interval", interval, least=0.1),
    )
    listening = Listening(host, port, pair, tls_port, trust_loopback)
    run(Cluster(kubeconfig, in_cluster=in_cluster), settings, listening)
