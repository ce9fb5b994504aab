"""`accelgate serve`: checks its options, and runs the webhook until it is told to stop.

Each option can also be given as an environment variable, such as ACCELGATE_PORT.
"""

from datetime import timedelta
from typing import Annotated, Any

import typer

from webhook.cli.options import PolicyFile, read_duration
from webhook.errors import InputError

_CENTURY_SECONDS = 100 * 365 * 24 * 3600


def _option(variable: str, help_text: str, **more: Any) -> Any:
    return typer.Option(help=help_text, envvar=f"ACCELGATE_{variable}", **more)


def _lifetime(flag: str, text: str) -> timedelta:
    seconds = read_duration(flag, text, "24h, from 6s up to 100 years", least=6, most=_CENTURY_SECONDS)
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
    has_cluster = bool(kubeconfig) or in_cluster
    if bool(tls_cert) != bool(tls_key):
        raise InputError("--tls-cert and --tls-key go together; give both")
    for flag, value in (("--ca-secret", ca_secret), ("--board", board)):
        if value and not (namespace and has_cluster):
            raise InputError(f"{flag} needs --namespace, and --kubeconfig or --in-cluster")
    rescue_seconds = None
    if rescue_after:
        rescue_seconds = read_duration("--rescue-after", rescue_after, "3m, of at least 1s", least=1)
        if not board:
            raise InputError("--rescue-after needs --board, as the chart sets it")
    ca_lives = _lifetime("--ca-lifetime", ca_lifetime)
    leaf_lives = _lifetime("--leaf-lifetime", leaf_lifetime)

    from webhook.cluster.client import Cluster
    from webhook.registration.keeper import KeeperSettings
    from webhook.server import run
    from webhook.tls.shared_ca import CaSettings

    shared_ca, keeper = None, None
    if namespace and ca_secret:
        shared_ca = CaSettings(namespace, ca_secret, service, registration, ca_lives, leaf_lives)
    if namespace and board:
        keeper = KeeperSettings(namespace, board, registration, match_conditions, backstop)
    options = run.Options(
        host=host,
        port=port,
        policy=policy,
        fallback_policy=fallback_policy,
        namespace=namespace,
        tls_files=(tls_cert, tls_key) if tls_cert and tls_key else None,
        shared_ca=shared_ca,
        keeper=keeper,
        events=events,
        rescue_after=rescue_seconds,
        dry_run_route=dry_run_route,
        trust_loopback=trust_loopback,
        drain_seconds=drain_seconds,
    )
    cluster = Cluster(kubeconfig, in_cluster=in_cluster) if has_cluster else None
    run.serve(options, cluster)
