"""Prints what `check --live` found as text: the workloads that need a look, and which namespaces can be switched."""

from collections import defaultdict
from itertools import groupby

from webhook.check.live import Preflight, Readiness
from webhook.check.live_reader import Forbidden
from webhook.check.live_verdicts import is_softly_fenced
from webhook.check.report import Result
from webhook.cli.check_text import print_result, print_tally, title
from webhook.cli.printing import say
from webhook.decision.result import ENFORCE, REDIRECT, Verdict
from webhook.text import counted, listed

_LISTED_VERDICTS = (Verdict.REJECTED, Verdict.REDIRECTED, Verdict.FENCED, Verdict.UNKNOWN)
_MOST_NAMES = 10


def print_preflight(report: Preflight) -> None:
    say((f"Judging {report.host} with {report.policy_source}", "dim"))
    _print_workloads(report.results)
    say("")
    print_tally(counted(len(report.results), "workload"), report.results)
    _print_soft_fences(report.results)
    _print_forbidden(report.forbidden)
    _print_namespaces(report)


def _print_workloads(results: list[Result]) -> None:
    shown = [result for result in results if result.verdict in _LISTED_VERDICTS or result.fails or result.has_warnings]
    for namespace, in_namespace in groupby(shown, key=lambda result: result.namespace):
        say("")
        say((f"Namespace {namespace}" if namespace else "In each namespace that runs it", "bold"))
        for result in in_namespace:
            source = result.object.source
            print_result(result, "" if source == title(result) else f"seen in {source}")


def _print_soft_fences(results: list[Result]) -> None:
    names = [f"{result.namespace}/{title(result)}" for result in results if is_softly_fenced(result)]
    if names:
        say(("With a soft fence, and so free to stay on accelerator nodes: ", "yellow"), listed(names, _MOST_NAMES))


def _print_forbidden(forbidden: list[Forbidden]) -> None:
    namespaces_by_resource = defaultdict(list)
    for resource, namespace in forbidden:
        namespaces_by_resource[resource].append(namespace)
    for resource, namespaces in namespaces_by_resource.items():
        is_cluster_wide = "" in namespaces
        where = "" if is_cluster_wide else f" in {listed(namespaces, _MOST_NAMES)}"
        say(("Forbidden to list ", "magenta"), resource, where)


def _print_namespaces(report: Preflight) -> None:
    by_readiness = defaultdict(list)
    for name, readiness in report.namespaces.items():
        by_readiness[readiness].append(name)
    switched = [name for name in by_readiness[Readiness.SAFE] if name in report.already_in_mode]
    to_switch = [name for name in by_readiness[Readiness.SAFE] if name not in report.already_in_mode]
    other_mode = REDIRECT if report.mode == ENFORCE else ENFORCE
    for_other_mode = [name for name, best in report.best_modes.items() if best == other_mode]

    _print_names("Excluded, whatever their label", "dim", by_readiness[Readiness.EXCLUDED])
    _print_names("Enforced already" if report.mode == ENFORCE else "Redirecting already", "dim", switched)
    _print_names("Pods would be denied in", "bold red", by_readiness[Readiness.DENIALS])
    _print_names("Can't tell for", "magenta", by_readiness[Readiness.UNSURE])
    _print_names(f"The mode {other_mode} would do for", "green", for_other_mode)
    _print_names(f"Safe to switch to {report.mode}", "bold green", to_switch or ["none"])


def _print_names(heading: str, style: str, names: list[str]) -> None:
    if names:
        say((f"{heading}: ", style), ", ".join(names))
