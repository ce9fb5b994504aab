"""Prints what `explain` found as text: the pod's state, the cause and its fix, what was added, and where it fits."""

from webhook.cli.printing import aligned, say
from webhook.pending.explain import Explanation
from webhook.state.pod import Pod

_ANSWER_STYLES = {"yes": "green", "maybe": "yellow", "no": "red"}
_MOST_PLACES = 12
_INDENT = " " * len("Cause: ")


def print_explanation(explanation: Explanation, source: str, policy_source: str) -> None:
    say((f"Pod {explanation.pod.id} {_state_in_words(explanation.pod)}.", "bold"))
    if explanation.is_waiting:
        _print_cause(explanation)
    _print_fix(explanation)
    _print_additions(explanation)
    if explanation.places:
        _print_places(explanation)
    say("")
    say(f"Read from {source}. Policy: {policy_source}.")
    for note in explanation.unread:
        say(("Note: ", "magenta"), note)


def _state_in_words(pod: Pod) -> str:
    if not pod.is_active:
        return "has ended" if pod.status.has_ended else "is being deleted"
    if not pod.node_name:
        return "has no node"
    if pod.status.unready_since:
        return f"has the node {pod.node_name}, and is not Ready"
    return f"has the node {pod.node_name}"


def _print_cause(explanation: Explanation) -> None:
    """Print the cause, and those messages of the scheduler and the autoscaler that it doesn't quote."""
    cause = explanation.cause or ""
    say("")
    say(("Cause: ", "bold"), f"{cause.rstrip('.')}." if cause else "not known.")
    for message in explanation.said:
        if message not in cause:
            say(_INDENT, message)


def _print_fix(explanation: Explanation) -> None:
    label = "Fix:   " if explanation.cause else "Next:  "
    for position, step in enumerate(explanation.fix):
        say((label if position == 0 else _INDENT, "bold"), step.text)
        if step.words:
            say(f"{_INDENT}  ", (step.command, "cyan"))


def _print_additions(explanation: Explanation) -> None:
    say("")
    if not explanation.added:
        mode = f" Its namespace is in mode {explanation.mode}." if explanation.mode else ""
        say(("accelgate added nothing to it.", "bold"), mode)
        return
    say(("What accelgate added:", "bold"))
    for sentence in explanation.added:
        say("  ", sentence)


def _print_places(explanation: Explanation) -> None:
    shown = explanation.places[:_MOST_PLACES]
    header, *names = aligned([["PLACE"], *([str(place)] for place in shown)])
    say("")
    say((f"{header}FITS   WHY", "bold"))
    for name, place in zip(names, shown, strict=True):
        answer = place.fit.answer
        say(name, (f"{answer:<7}", _ANSWER_STYLES[answer]), place.fit.message)
    if len(explanation.places) > len(shown):
        say(f"and {len(explanation.places) - len(shown)} more, which -o json lists")
