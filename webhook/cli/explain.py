"""`accelgate explain`: loads one pod and its surroundings, and prints what is known about where it can run."""

from typing import Annotated

import typer

from webhook.cli.exit_status import FINDING, FINE
from webhook.cli.memory import without_cycle_collection
from webhook.cli.options import (
    Context,
    Dump,
    Kubeconfig,
    Output,
    OutputFormat,
    PolicyFile,
    StartupTime,
    kubectl_flags,
    read_startup_time,
)
from webhook.cli.printing import print_json


@without_cycle_collection()
def explain(
    pod: Annotated[str, typer.Argument(metavar="POD", help="The pod's name.")],
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="As in kubectl.")] = None,
    dump: Dump = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    policy: PolicyFile = None,
    startup_time: StartupTime = "10m",
    output: OutputFormat = Output.TEXT,
) -> None:
    """Say what accelgate added to a pod, where it fits, and why it has no node. It only reads."""
    from webhook.capacity.prices import load_prices
    from webhook.cli.explain_text import print_explanation
    from webhook.cluster.client import Cluster
    from webhook.fixes import with_flags
    from webhook.pending import explain as explaining
    from webhook.state.load import LoadOptions, load_dump, load_part

    options = LoadOptions(policy, load_prices(), read_startup_time(startup_time))
    namespace, name = explaining.split_name(pod, namespace)

    if dump is None:
        cluster = Cluster(kubeconfig, context)
        namespace = namespace or cluster.namespace
        state, policy_source = load_part(cluster, explaining.collect_around(cluster, namespace, name), options)
    else:
        state, policy_source = load_dump(dump, options)
    explanation = explaining.explain(explaining.find_pod(state, namespace, name), state)

    explanation = explanation._replace(fix=with_flags(explanation.fix, kubectl_flags(kubeconfig, context)))
    if output is Output.JSON:
        print_json(explaining.explanation_json(explanation) | {"policy": policy_source})
    else:
        print_explanation(explanation, state.collected.source, policy_source)
    raise typer.Exit(FINDING if explanation.is_waiting else FINE)
