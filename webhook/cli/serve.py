"""accelgate serve"""

from datetime import timedelta
from typing import Annotated, Any

import typer

from webhook.cli.common import PolicyFile
from webhook.errors import InputError
from webhook.kube.times import parse_duration
from webhook.text import brief

_SHORTEST_LIFETIME = 6
_LONGEST_LIFETIME = 100 * 365 * 24 * 3600


def _option(name: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, envvar=f"ACCELGATE_{name}", **more)


def _lifetime(flag: str, text: str) -> timedelta:
    seconds = parse_duration(text)
    if seconds is None or not _SHORTEST_LIFETIME <= seconds <= _LONGEST_LIFETIME:
        raise InputError(f"{flag} {text}: write a duration such as 24h, from {_SHORTEST_LIFETIME}s up to 100 years")
    return timedelta(seconds=seconds)


def serve(
    host: Annotated[str, _option("HOST", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("PORT", "The port to listen on.", min=0, max=65535)] = 8080,
    policy: PolicyFile = None,
    fallback_policy: Annotated[
        str | None, _option("FALLBACK_POLICY", "The policy to start with if --policy is bad.", metavar="FILE")
    ] = None,
    tls_cert: Annotated[
        str | None, _option("TLS_CERT", "A PEM certificate, read again when it changes.", metavar="FILE")
    ] = None,
    tls_key: Annotated[str | None, _option("TLS_KEY", "Its key.", metavar="FILE")] = None,
    kubeconfig: Annotated[str | None, _option("KUBECONFIG", "Watch this cluster.", metavar="FILE")] = None,
    in_cluster: Annotated[bool, _option("IN_CLUSTER", "Watch the cluster that this pod runs in.")] = False,
    namespace: Annotated[str | None, _option("NAMESPACE", "The webhook's own namespace, which is exempt.")] = None,
    ca_secret: Annotated[
        str | None, _option("CA_SECRET", "Issue certificates from a CA shared in this Secret.")
    ] = None,
    service: Annotated[
        str, _option("SERVICE", "With --ca-secret: the Service that the certificate names.")
    ] = "accelgate",
    registration: Annotated[
        str, _option("REGISTRATION", "The registrations to keep up: NAME and zz-NAME.", metavar="NAME")
    ] = "accelgate",
    board: Annotated[
        str | None, _option("BOARD", "Keep up matchConditions, agreeing with other replicas in this ConfigMap.")
    ] = None,
    match_conditions: Annotated[
        bool, _option("MATCH_CONDITIONS", "With --board: let the API server skip pods that the policy can't act on.")
    ] = True,
    backstop: Annotated[bool, _option("BACKSTOP", "With --board: keep up the ValidatingAdmissionPolicy NAME.")] = False,
    events: Annotated[bool, _option("EVENTS", "With a cluster: repeat warnings as Events on workloads.")] = False,
    rescue_after: Annotated[
        str | None, _option("RESCUE_AFTER", "With --board: rescue pods that are stuck this long, such as 3m.")
    ] = None,
    ca_lifetime: Annotated[str, _option("CA_LIFETIME", "With --ca-secret.")] = "8760h",
    leaf_lifetime: Annotated[str, _option("LEAF_LIFETIME", "With --ca-secret.")] = "24h",
    dry_run_route: Annotated[bool, _option("DRY_RUN_ROUTE", "Serve POST /mutate and GET /policy.")] = True,
    trust_loopback: Annotated[
        bool, _option("TRUST_LOOPBACK", "Let 127.0.0.1 and ::1 read /policy without a login.")
    ] = True,
    drain_seconds: Annotated[int, _option("DRAIN_SECONDS", "Keep serving this long after SIGTERM.", min=0)] = 0,
) -> None:
    """Run the webhook. With no options: plain HTTP on 127.0.0.1:8080, and no cluster."""
    if bool(tls_cert) != bool(tls_key):
        raise InputError("--tls-cert and --tls-key go together; give both")
    if (ca_secret or board) and not (namespace and (kubeconfig or in_cluster)):
        raise InputError(
            f"{'--ca-secret' if ca_secret else '--board'} needs --namespace, and --kubeconfig or --in-cluster"
        )
    rescue_seconds = parse_duration(rescue_after) if rescue_after else None
    if rescue_after and (rescue_seconds or 0) < 1:
        raise InputError(f"--rescue-after {brief(rescue_after)}: write a duration such as 3m, of at least 1s")
    if rescue_after and not board:
        raise InputError("--rescue-after needs --board, as the chart sets it")
    lifetimes = _lifetime("--ca-lifetime", ca_lifetime), _lifetime("--leaf-lifetime", leaf_lifetime)

    from webhook.cluster.client import Cluster
    from webhook.registration.keeper import KeeperSettings
    from webhook.server import run
    from webhook.tls.shared_ca import CaSettings

    options = run.Options(
        host=host,
        port=port,
        policy=policy,
        fallback_policy=fallback_policy,
        namespace=namespace,
        tls_files=(tls_cert, tls_key) if tls_cert and tls_key else None,
        shared_ca=CaSettings(namespace, ca_secret, service, registration, *lifetimes)
        if ca_secret and namespace
        else None,
        keeper=KeeperSettings(namespace, board, registration, match_conditions, backstop)
        if board and namespace
        else None,
        events=events,
        rescue_after=rescue_seconds,
        dry_run_route=dry_run_route,
        trust_loopback=trust_loopback,
        drain_seconds=drain_seconds,
    )
    run.serve(options, Cluster(kubeconfig, in_cluster=in_cluster) if kubeconfig or in_cluster else None)
