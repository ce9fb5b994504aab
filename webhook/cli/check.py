"""accelgate check"""

import difflib
from collections import Counter
from enum import StrEnum
from typing import Annotated

import typer

from webhook.cli.common import BAD_INPUT, FINDING, PolicyFile, complain, print_json, read_policy, say
from webhook.decision.record import RECORD
from webhook.decision.result import Verdict
from webhook.discovery.inventory import with_discovery
from webhook.documents.yaml_writer import as_yaml
from webhook.kube import dig
from webhook.kube.snapshot import Snapshot
from webhook.manifests.objects import Inputs, add_to_snapshot, read_objects, read_some_objects
from webhook.manifests.report import Assumptions, Result, judge_all, report_json
from webhook.manifests.write_back import write_back
from webhook.text import counted

_COLOURS = {
    Verdict.ACCELERATED: "green",
    Verdict.REJECTED: "bold red",
    Verdict.FENCED: "yellow",
    Verdict.UNKNOWN: "magenta",
}
_INDENT = " " * 13


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"
    DIFF = "diff"


def check(
    files: Annotated[list[str], typer.Argument(metavar="FILE|DIR|-...", help="Manifests or saved AdmissionReviews.")],
    policy: PolicyFile = None,
    nodes: Annotated[
        str | None, typer.Option(metavar="FILE", help="Nodes and NodePools, to find the pools in.")
    ] = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="For objects that name none.")] = "default",
    toleration_plugin: Annotated[
        bool, typer.Option(help="Whether ExtendedResourceToleration is on, as on EKS.")
    ] = True,
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TEXT,
) -> None:
    """Show what enforce mode would do with the pods in these files."""
    rules, snapshot = read_policy(policy), Snapshot()
    inputs = read_some_objects(files)
    if nodes:
        known = read_objects([nodes])
        if not add_to_snapshot(snapshot, known) & {"Node", "NodePool"} and not known.errors:
            known.errors.append(f"{nodes}: no Node or NodePool found; make it with: kubectl get nodes -o yaml")
        inputs.errors.extend(known.errors)
        rules = with_discovery(rules, snapshot)
    results = list(judge_all(inputs, Assumptions(rules, snapshot, namespace, toleration_plugin)))

    if output is Output.JSON:
        print_json(report_json(results, inputs.errors))
    elif output is Output.TEXT:
        _print_text(results, inputs)
    else:
        _print_objects(results, inputs, output)
    for error in inputs.errors:
        complain(error)
    raise typer.Exit(BAD_INPUT if inputs.errors else FINDING if any(result.fails for result in results) else 0)


def _title(result: Result) -> str:
    usual = result.template.path in ("", "spec", "spec.template", "spec.jobTemplate.spec.template")
    return f"{result.object.kind}/{result.object.name}" + ("" if usual else f" {result.template.path}")


def _print_text(results: list[Result], inputs: Inputs) -> None:
    for result in results:
        place = f"  {result.object.source}:{result.object.line}"
        say((f"{result.verdict:<13}", _COLOURS.get(result.verdict, "dim")), _title(result), (place, "dim"))
        for reason in result.reasons:
            if reason.fix or result.verdict is not Verdict.ACCELERATED:
                say(_INDENT, f"{reason.field}: " if reason.field else "", reason.cause)
            if reason.fix:
                say(_INDENT, (reason.fix, "cyan"))
        if result.patch and result.verdict is not Verdict.FENCED:
            say(_INDENT, f"adds {dig(result.pod, 'metadata', 'annotations', RECORD)}")
    if inputs.objects:
        tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(it.verdict for it in results).items())
        found = f"{counted(len(results), 'pod')} in {counted(len(inputs.objects), 'object')}"
        say((f"{found}: {tally}" if tally else found, "bold"))


def _print_objects(results: list[Result], inputs: Inputs, output: Output) -> None:
    before = [as_yaml(each.raw) for each in inputs.objects] if output is Output.DIFF else []
    for result in results:
        write_back(result)
        # The objects can't show these.
        for reason in result.reasons:
            if reason.fix or result.verdict is Verdict.UNKNOWN:
                complain(f"{result.object.source}: {_title(result)}: {reason.field}: {reason.message}", result.verdict)
    if output is Output.YAML:
        print("---\n".join(as_yaml(each.raw) for each in inputs.objects), end="")
        return
    for each, old in zip(inputs.objects, before, strict=True):
        name = f"{each.source} {each.kind}/{each.name}"
        for line in difflib.unified_diff(old.splitlines(), as_yaml(each.raw).splitlines(), name, name, lineterm=""):
            say((line, {"+": "green", "-": "red", "@": "cyan"}.get(line[0], "")))
