"""Prints what `check` found: as verdicts, as the patched manifests, or as a diff of them."""

import difflib
from collections import Counter
from itertools import zip_longest

from webhook.check.manifests import CheckedFiles
from webhook.check.report import Result, changes_in_words
from webhook.check.write_back import write_back
from webhook.cli.printing import complain, say
from webhook.decision.result import Verdict
from webhook.documents.writer import as_yaml
from webhook.text import counted

_VERDICT_STYLES = {
    Verdict.ACCELERATED: "green",
    Verdict.REJECTED: "bold red",
    Verdict.REDIRECTED: "yellow",
    Verdict.FENCED: "yellow",
    Verdict.UNKNOWN: "magenta",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_VERDICT_WIDTH = 13
_INDENT = " " * _VERDICT_WIDTH
_USUAL_TEMPLATE_PATHS = ("", "spec", "spec.template", "spec.jobTemplate.spec.template")


def print_verdicts(checked: CheckedFiles) -> None:
    for result in checked.results:
        print_result(result, f"{result.object.source}:{result.object.line}")
    if checked.objects:
        found = f"{counted(len(checked.results), 'pod')} in {counted(len(checked.objects), 'object')}"
        print_tally(found, checked.results)


def print_result(result: Result, location: str) -> None:
    """Print one pod's verdict, with its reasons and what would be changed."""
    verdict = result.verdict.ljust(_VERDICT_WIDTH)
    style = _VERDICT_STYLES.get(result.verdict, "dim")
    say((verdict, style), f"{title(result)} in {result.namespace}", (f"  {location}", "dim"))
    for reason, following in zip_longest(result.reasons, result.reasons[1:]):
        if reason.fix or result.verdict is not Verdict.ACCELERATED:
            say(_INDENT, f"{reason.field}: " if reason.field else "", reason.cause)
        # Reasons in a row that share a fix get it once, after the last of them.
        is_fix_repeated = following is not None and following.fix == reason.fix
        if reason.fix and not is_fix_repeated:
            say(_INDENT, (reason.fix, "cyan"))
    for change in changes_in_words(result):
        say(_INDENT, change)


def title(result: Result) -> str:
    """Return the object's kind and name, and the path of the pod's template if that is not the usual one."""
    name = f"{result.object.kind}/{result.object.name}"
    if result.template.path in _USUAL_TEMPLATE_PATHS:
        return name
    return f"{name} {result.template.path}"


def print_tally(found: str, results: list[Result]) -> None:
    """Print what was found, and how many results have each verdict."""
    counts = Counter(result.verdict for result in results)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    say((f"{found}: {tally}" if tally else found, "bold"))


def print_yaml(checked: CheckedFiles) -> None:
    _patch_objects(checked.results)
    print("---\n".join(as_yaml(obj.raw) for obj in checked.objects), end="")


def print_diff(checked: CheckedFiles) -> None:
    originals = [as_yaml(obj.raw) for obj in checked.objects]
    _patch_objects(checked.results)
    for obj, original in zip(checked.objects, originals, strict=True):
        name = f"{obj.source} {obj.kind}/{obj.name}"
        patched = as_yaml(obj.raw)
        for line in difflib.unified_diff(original.splitlines(), patched.splitlines(), name, name, lineterm=""):
            say((line, _DIFF_STYLES.get(line[0], "")))


def _patch_objects(results: list[Result]) -> None:
    """Write each patch into its object. Denials and warnings, which an object can't show, go to standard error."""
    for result in results:
        write_back(result)
        for reason in result.reasons:
            if reason.fix or result.verdict is Verdict.UNKNOWN:
                complain(f"{result.object.source}: {title(result)}: {reason.field}: {reason.message}", result.verdict)
