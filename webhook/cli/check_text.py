"""Prints the verdicts of `check` and of the preflight as text."""

from collections import Counter
from itertools import zip_longest

from webhook.check.report import Result, changes_in_words
from webhook.cli.common import (
    say,
)
from webhook.decision.result import Verdict


def title(result: Result) -> str:
    usual = result.template.path in ("", "spec", "spec.template", "spec.jobTemplate.spec.template")
    return f"{result.object.kind}/{result.object.name}" + ("" if usual else f" {result.template.path}")


def print_result(result: Result, place: str) -> None:
    verdict = (f"{result.verdict:<13}", _COLOURS.get(result.verdict, "dim"))
    say(verdict, f"{title(result)} in {result.namespace}", (f"  {place}", "dim"))
    for reason, following in zip_longest(result.reasons, result.reasons[1:]):
        if reason.fix or result.verdict is not Verdict.ACCELERATED:
            say(_INDENT, f"{reason.field}: " if reason.field else "", reason.cause)
        if reason.fix and not (following and following.fix == reason.fix):
            say(_INDENT, (reason.fix, "cyan"))
    for change in changes_in_words(result):
        say(_INDENT, change)


def tally(found: str, results: list[Result]) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(it.verdict for it in results).items())
    return f"{found}: {counts}" if counts else found


_COLOURS = {
    Verdict.ACCELERATED: "green",
    Verdict.REJECTED: "bold red",
    Verdict.REDIRECTED: "yellow",
    Verdict.FENCED: "yellow",
    Verdict.UNKNOWN: "magenta",
}


_INDENT = " " * 13
