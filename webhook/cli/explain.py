"""accelgate explain"""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from webhook.cli.common import FINDING, Context, Kubeconfig, PolicyFile, print_json, say
from webhook.cli.memory import without_cycle_collection
from webhook.cli.scan import Dump, Output, StartupTime, dump_name, kubectl_flags, startup_seconds

if TYPE_CHECKING:
    from webhook.pending.explain import Explanation

_COLOURS = {"yes": "green", "maybe": "yellow", "no": "red"}
_MOST_PLACES = 12


@without_cycle_collection()
def explain(
    pod: Annotated[str, typer.Argument(metavar="POD", help="The pod's name.")],
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="As in kubectl.")] = None,
    dump: Dump = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    policy: PolicyFile = None,
    startup_time: StartupTime = "10m",
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TEXT,
) -> None:
    """Say what accelgate added to a pod, where it fits, and why it has no node. It only reads."""
    from webhook.capacity.prices import load_prices
    from webhook.cluster.client import Cluster
    from webhook.fixes import with_flags
    from webhook.installation.policy import choose_policy
    from webhook.pending import explain as explaining
    from webhook.state.cluster_state import ClusterState
    from webhook.state.collect import collect_dump, read_dump

    startup = startup_seconds(startup_time)
    namespace, name = explaining.split_name(pod, namespace)
    if dump is None:
        cluster = Cluster(kubeconfig, context)
        namespace = namespace or cluster.namespace
        found = explaining.collect_around(cluster, namespace, name)
        rules, policy_source = choose_policy(policy, cluster)
    else:
        rules, policy_source = choose_policy(policy, None)
        found = collect_dump(dump_name(dump), read_dump(dump), lambda _kind, _count: None)
    state = ClusterState(found, rules, load_prices(), time.time(), startup)
    explanation = explaining.explain(explaining.find_pod(state, namespace, name), state)
    explanation = explanation._replace(fix=with_flags(explanation.fix, kubectl_flags(kubeconfig, context)))
    if output is Output.JSON:
        print_json(explaining.explanation_json(explanation) | {"policy": policy_source})
    else:
        _print(explanation)
        say("")
        say(f"Read from {found.source}. Policy: {policy_source}.")
        for note in explanation.unread:
            say(("Note: ", "magenta"), note)
    raise typer.Exit(FINDING if explanation.is_waiting else 0)


def _print(explanation: "Explanation") -> None:
    from webhook.cli.scan_text import aligned

    pod = explanation.pod
    say((f"Pod {pod.id} {_state(explanation)}.", "bold"))
    if explanation.is_waiting:
        say("")
        say(("Cause: ", "bold"), f"{(explanation.cause or 'not known').rstrip('.')}.")
        for sentence in explanation.said:
            if sentence not in (explanation.cause or ""):
                say("       ", sentence)
    for position, step in enumerate(explanation.fix):
        say(("       " if position else "Fix:   " if explanation.cause else "Next:  ", "bold"), step.text)
        if step.words:
            say("         ", (step.command, "cyan"))

    say("")
    if explanation.added:
        say(("What accelgate added:", "bold"))
    else:
        mode = f" Its namespace is in mode {explanation.mode}." if explanation.mode else ""
        say(("accelgate added nothing to it.", "bold"), mode)
    for sentence in explanation.added:
        say("  ", sentence)

    if places := explanation.places[:_MOST_PLACES]:
        header, *names = aligned([["PLACE"], *([str(place)] for place in places)])
        say("")
        say((f"{header}FITS   WHY", "bold"))
        for name, place in zip(names, places, strict=True):
            say(name, (f"{place.fit.answer:<7}", _COLOURS[place.fit.answer]), place.fit.message)
        if len(explanation.places) > len(places):
            say(f"and {len(explanation.places) - len(places)} more, which -o json lists")


def _state(explanation: "Explanation") -> str:
    pod = explanation.pod
    if not pod.is_active:
        return "has ended" if pod.status.has_ended else "is being deleted"
    if not pod.node_name:
        return "has no node"
    return f"has the node {pod.node_name}" + (", and is not Ready" if pod.status.unready_since else "")
