"""`accelgate verify`: probes the installed webhook, and prints a line for each check as soon as it is done."""

from typing import Annotated

import typer

from webhook.cli.exit_status import FINDING, FINE
from webhook.cli.options import Context, Kubeconfig
from webhook.cli.printing import say


def verify(
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="By default, each namespace that has opted in.")
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Say whether the API server really calls the installed webhook. It sends dry-run pods only."""
    from webhook.cluster.client import Cluster
    from webhook.installation.verify import Status, verify_installation

    labels = {
        Status.CALLED: ("ok", "green"),
        Status.NOT_CALLED: ("not called", "bold red"),
        Status.BACKSTOP_IN_FORCE: ("backstop", "green"),
        Status.NO_SURE_BACKSTOP: ("backstop", "yellow"),
        Status.WAITING: ("waiting", "yellow"),
        Status.PROBLEM: ("problem", "bold red"),
    }
    exit_status = FINE
    for check in verify_installation(Cluster(kubeconfig, context), namespace):
        label, style = labels[check.status]
        say((f"{label:<12}", style), check.message)
        if check.fails:
            exit_status = FINDING
    raise typer.Exit(exit_status)
