"""accelgate check"""

import difflib
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from webhook.check.report import Assumptions, Result, judge_all, report_json
from webhook.check.snapshot import add_to_snapshot
from webhook.check.unrendered import pass_over_unrendered
from webhook.check.write_back import write_back
from webhook.cli.check_text import print_result, tally, title
from webhook.cli.common import (
    BAD_INPUT,
    FINDING,
    Context,
    Kubeconfig,
    PolicyFile,
    complain,
    print_json,
    read_policy,
    say,
)
from webhook.decision.result import Verdict
from webhook.documents.files import Search
from webhook.documents.objects import Inputs, read_objects
from webhook.documents.writer import as_yaml
from webhook.errors import InputError
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import with_discovery
from webhook.text import counted

Exclude = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Files or folders to leave out. It can be repeated.")
]


class Mode(StrEnum):
    ENFORCE = "enforce"
    REDIRECT = "redirect"


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"
    DIFF = "diff"


def check(
    invocation: typer.Context,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE|DIR|-]...", help="Manifests or saved AdmissionReviews.")
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Check the workloads of a cluster instead of files.")] = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    policy: PolicyFile = None,
    mode: Annotated[Mode, typer.Option(help="The mode to judge with.")] = Mode.ENFORCE,
    nodes: Annotated[
        str | None, typer.Option(metavar="FILE", help="Nodes and NodePools, to find the pools in.")
    ] = None,
    namespace: Annotated[
        str,
        typer.Option(
            "--namespace",
            "-n",
            show_default=False,
            help="For objects that name none. With --live, the only one to check.",
        ),
    ] = "default",
    exclude: Exclude = None,
    toleration_plugin: Annotated[
        bool, typer.Option(help="Whether ExtendedResourceToleration is on, as on EKS.")
    ] = True,
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TEXT,
) -> None:
    """Show what accelgate would do with the pods of these files, or of a cluster. It changes nothing."""
    if live:
        from webhook.cli.preflight import check_live
        from webhook.cluster.client import Cluster

        if files or nodes or exclude or output in (Output.YAML, Output.DIFF):
            raise InputError("--live reads the cluster, so it takes no files, --nodes, --exclude, -o yaml or -o diff")
        source = invocation.get_parameter_source("namespace")
        only = namespace if source and source.name != "DEFAULT" else None
        cluster = Cluster(kubeconfig, context)
        raise typer.Exit(check_live(cluster, only, policy, toleration_plugin, mode.value, output is Output.JSON))
    if kubeconfig or context:
        raise InputError("--kubeconfig and --context choose the cluster for --live; add that, or leave them out")
    if not files:
        raise InputError("nothing to check; give files, folders, - for standard input, or --live for a cluster")
    assume = Assumptions(read_policy(policy), Snapshot(), namespace, toleration_plugin, mode.value)
    raise typer.Exit(_check_files(files, Search(exclude or ()), nodes, assume, output))


def _check_files(files: list[str], search: Search, nodes: str | None, assume: Assumptions, output: Output) -> int:
    inputs = read_objects(files, search=search)
    pass_over_unrendered(inputs, search)
    if not inputs.objects and not inputs.errors:  # it is what a failed export or render leaves
        inputs.errors.append(f"{', '.join(files)}: no Kubernetes object found")
    if nodes:
        known = read_objects([nodes], search=(of_nodes := Search()))
        if not add_to_snapshot(assume.snapshot, known) & {"Node", "NodePool"} and not known.errors:
            known.errors.append(f"{nodes}: no Node or NodePool found; make it with: kubectl get nodes -o yaml")
        inputs.errors.extend(known.errors)
        search.warnings |= of_nodes.warnings
        assume = replace(assume, policy=with_discovery(assume.policy, assume.snapshot))
    results = list(judge_all(inputs, assume))

    if output is Output.JSON:
        passed_over = [{"source": name, "reason": why.value} for name, why in sorted(search.passed_over.items())]
        print_json(
            report_json(results, inputs.errors) | {"warnings": search.warnings_of_used_files, "passedOver": passed_over}
        )
    elif output is Output.TEXT:
        _print_text(results, inputs)
    else:
        _print_objects(results, inputs, output)
    if search.summary and output is not Output.JSON:
        complain(f"{search.summary}; -o json lists them", "note")
    for warning in search.warnings_of_used_files:
        complain(warning, "warning")
    for error in inputs.errors:
        complain(error)
    return BAD_INPUT if inputs.errors else FINDING if any(result.fails for result in results) else 0


def _print_text(results: list[Result], inputs: Inputs) -> None:
    for result in results:
        print_result(result, f"{result.object.source}:{result.object.line}")
    if inputs.objects:
        say((tally(f"{counted(len(results), 'pod')} in {counted(len(inputs.objects), 'object')}", results), "bold"))


def _print_objects(results: list[Result], inputs: Inputs, output: Output) -> None:
    before = [as_yaml(each.raw) for each in inputs.objects] if output is Output.DIFF else []
    for result in results:
        write_back(result)
        # The objects can't show these.
        for reason in result.reasons:
            if reason.fix or result.verdict is Verdict.UNKNOWN:
                complain(f"{result.object.source}: {title(result)}: {reason.field}: {reason.message}", result.verdict)
    if output is Output.YAML:
        print("---\n".join(as_yaml(each.raw) for each in inputs.objects), end="")
        return
    for each, old in zip(inputs.objects, before, strict=True):
        name = f"{each.source} {each.kind}/{each.name}"
        for line in difflib.unified_diff(old.splitlines(), as_yaml(each.raw).splitlines(), name, name, lineterm=""):
            say((line, {"+": "green", "-": "red", "@": "cyan"}.get(line[0], "")))
