"""`accelgate check`: judges the pods of manifests, or with `--live` those of a cluster, and prints the verdicts."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from webhook.cli.exit_status import BAD_INPUT, FINDING, FINE
from webhook.cli.options import Context, Exclude, Kubeconfig, PolicyFile, read_policy
from webhook.cli.printing import complain, print_json
from webhook.errors import InputError

if TYPE_CHECKING:
    from webhook.check.live import Preflight
    from webhook.check.manifests import CheckedFiles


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
        if files or nodes or exclude or output in (Output.YAML, Output.DIFF):
            raise InputError("--live reads the cluster, so it takes no files, --nodes, --exclude, -o yaml or -o diff")
        from webhook.check.live import preflight
        from webhook.cluster.client import Cluster

        only_namespace = namespace if _was_given(invocation, "namespace") else None
        report = preflight(Cluster(kubeconfig, context), only_namespace, policy, toleration_plugin, mode.value)
        _print_preflight(report, output)
        raise typer.Exit(_status_of_preflight(report))

    if kubeconfig or context:
        raise InputError("--kubeconfig and --context choose the cluster for --live; add that, or leave them out")
    if not files:
        raise InputError("nothing to check; give files, folders, - for standard input, or --live for a cluster")
    from webhook.check.manifests import check_files
    from webhook.check.report import Assumptions
    from webhook.kube.snapshot import Snapshot

    assume = Assumptions(read_policy(policy), Snapshot(), namespace, toleration_plugin, mode.value)
    checked = check_files(files, exclude or (), nodes, assume)
    _print_files(checked, output)
    raise typer.Exit(_status_of_files(checked))


def _was_given(invocation: typer.Context, parameter: str) -> bool:
    source = invocation.get_parameter_source(parameter)
    return source is not None and source.name != "DEFAULT"


def _print_files(checked: "CheckedFiles", output: Output) -> None:
    from webhook.check.manifests import checked_files_json
    from webhook.cli.check_text import print_diff, print_verdicts, print_yaml

    match output:
        case Output.TEXT:
            print_verdicts(checked)
        case Output.JSON:
            print_json(checked_files_json(checked))
        case Output.YAML:
            print_yaml(checked)
        case Output.DIFF:
            print_diff(checked)

    if checked.search.summary and output is not Output.JSON:
        complain(f"{checked.search.summary}; -o json lists them", "note")
    for warning in checked.search.warnings_of_used_files:
        complain(warning, "warning")
    for error in checked.errors:
        complain(error)


def _status_of_files(checked: "CheckedFiles") -> int:
    if checked.errors:
        return BAD_INPUT
    if any(result.fails for result in checked.results):
        return FINDING
    return FINE


def _print_preflight(report: "Preflight", output: Output) -> None:
    from webhook.check.live import preflight_json
    from webhook.cli.preflight_text import print_preflight

    if output is Output.JSON:
        print_json(preflight_json(report))
    else:
        print_preflight(report)
    for error in report.errors:
        complain(error)


def _status_of_preflight(report: "Preflight") -> int:
    """Return the exit status. Unlike with files, a rejection counts for more than what could not be read."""
    if any(result.fails for result in report.results):
        return FINDING
    if report.forbidden or report.errors:
        return BAD_INPUT
    return FINE
