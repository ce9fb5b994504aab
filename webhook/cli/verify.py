"""accelgate verify"""

from typing import Annotated
from urllib.parse import quote

import typer

from webhook.cli.common import FINDING, Context, Kubeconfig, say
from webhook.decision.result import MODE_LABEL
from webhook.errors import InputError


def verify(
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="By default, each namespace that has opted in.")
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Say whether the API server really calls the installed webhook. It sends dry-run pods only."""
    from webhook.cluster.client import Cluster
    from webhook.installation.verify import (
        backstop_state,
        is_switched_off,
        policy_problems,
        registrations,
        selecting,
        unknown_mode,
        verify_namespace,
    )
    from webhook.review import BAD_POLICY_FILE

    cluster = Cluster(kubeconfig, context)
    registered = registrations(cluster)
    everything = [each for webhooks in registered.values() for each in webhooks]
    if not everything:
        fix = "run helm install, or helm upgrade if it was switched off"
        say(("not called  ", "bold red"), f"accelgate has no registration in this cluster; {fix}")
        raise typer.Exit(FINDING)
    if is_switched_off(everything):
        say(("not called  ", "bold red"), "accelgate is switched off; set the chart's value enabled to true")
        raise typer.Exit(FINDING)
    if namespace is None:
        present = [it for it in cluster.items("/api/v1/namespaces") if not it["metadata"].get("deletionTimestamp")]
        namespaces = [it for it in present if selecting(everything, it)]
    elif found := cluster.get(f"/api/v1/namespaces/{quote(namespace, safe='')}"):
        present = namespaces = [found]
    else:
        raise InputError(f"there is no namespace {namespace}; kubectl get namespaces lists them")
    if not namespaces:
        say(
            ("not called  ", "bold red"),
            f"no namespace has opted in; run: kubectl label namespace NAME {MODE_LABEL}=audit",
        )
    all_called, of_the_policy = bool(namespaces), policy_problems(cluster, everything)
    problems = [*(of_the_policy or ()), *filter(None, map(unknown_mode, present))]
    for each in namespaces:
        called, message, reported = verify_namespace(cluster, each, registered)
        say(
            ("ok          ", "green") if called else ("not called  ", "bold red"),
            f"{each['metadata']['name']}: {message}",
        )
        all_called &= called
        problems += reported
    backstop = backstop_state(cluster)
    say(("backstop    ", "green" if backstop.called else "yellow"), backstop.message)
    if of_the_policy == [] and (stale := [it for it in problems if it.startswith(BAD_POLICY_FILE)]):
        note = "the installed policy is good, and reaches the replicas within about a minute. Until then"
        say(("waiting     ", "yellow"), f"{note} {stale[0]}")
        problems = [it for it in problems if it not in stale]
    for problem in dict.fromkeys(problems):
        say(("problem     ", "bold red"), problem)
    raise typer.Exit(0 if all_called and not problems else FINDING)
