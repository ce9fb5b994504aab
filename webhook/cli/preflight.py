"""accelgate check --live"""

from dataclasses import replace
from itertools import groupby

from webhook.check.live import Preflight, Readiness, is_softly_fenced, preflight, preflight_json
from webhook.check.live_reader import Reader
from webhook.check.report import live_report_json
from webhook.cli.check_text import print_result, tally, title
from webhook.cli.common import BAD_INPUT, FINDING, complain, print_json, say
from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.result import ENFORCE, MODE_LABEL, REDIRECT, Verdict
from webhook.errors import InputError
from webhook.installation.verify import registrations
from webhook.kube import dig
from webhook.policy.load import load_policy, parse_policy
from webhook.policy.model import Policy
from webhook.registration.objects import installed_policy
from webhook.text import counted, listed

_LISTED = (Verdict.REJECTED, Verdict.REDIRECTED, Verdict.FENCED, Verdict.UNKNOWN)


def check_live(
    cluster: Cluster, namespace: str | None, policy_file: str | None, toleration_plugin: bool, mode: str, as_json: bool
) -> int:
    """Returns the exit status."""
    reader = Reader(cluster, namespace)
    policy, source = _policy(cluster, policy_file)
    report = preflight(reader, policy, toleration_plugin, mode)
    if as_json:
        print_json(live_report_json(report.results, report.errors) | {"policy": source} | preflight_json(report))
    else:
        say((f"Judging {cluster.host} with {source}", "dim"))
        _print_results(report)
        _print_namespaces(report, reader, mode)
    for error in report.errors:
        complain(error)
    if any(result.fails for result in report.results):
        return FINDING
    return BAD_INPUT if report.forbidden or report.errors else 0


def _policy(cluster: Cluster, path: str | None) -> tuple[Policy, str]:
    """And where it is from."""
    unreadable = InputError("can't read the installed policy; ask for the right to, or give it with --policy")
    try:
        webhooks = [each.webhook for found in registrations(cluster).values() for each in found]
    except ClusterError as error:
        if error.status != 403:
            raise
        if path is None:
            raise unreadable from None
        webhooks = []
    if path is not None:
        homes = (dig(each, "clientConfig", "service", "namespace") for each in webhooks)
        return replace(load_policy(path), own_namespace=next(filter(None, homes), "")), path
    if not webhooks:
        return Policy(), "the default policy, as accelgate has no registration here"
    if not (installed := installed_policy(cluster, webhooks)):
        raise unreadable
    return replace(parse_policy(installed.text, installed.source), own_namespace=installed.namespace), installed.source


def _print_results(report: Preflight) -> None:
    shown = (each for each in report.results if each.verdict in _LISTED or each.fails or each.has_warnings)
    for namespace, results in groupby(shown, lambda each: each.namespace):
        say("")
        say((f"Namespace {namespace}" if namespace else "In each namespace that runs it", "bold"))
        for result in results:
            print_result(result, "" if result.object.source == title(result) else f"seen in {result.object.source}")
    say("")
    say((tally(counted(len(report.results), "workload"), report.results), "bold"))
    soft = [f"{result.namespace}/{title(result)}" for result in report.results if is_softly_fenced(result)]
    if soft:
        say(("With a soft fence, and so free to stay on accelerator nodes: ", "yellow"), listed(soft, 10))


def _print_namespaces(report: Preflight, reader: Reader, mode: str) -> None:
    places: dict[str, list[str]] = {}
    for resource, namespace in report.forbidden:
        places.setdefault(resource, []).append(namespace)
    for resource, names in places.items():
        say(("Forbidden to list ", "magenta"), resource, f" in {listed(names, 10)}" if all(names) else "")

    def having(readiness: Readiness) -> list[str]:
        return [name for name, each in report.namespaces.items() if each is readiness]

    labels = {name: dig(raw, "metadata", "labels", MODE_LABEL) for name, raw in reader.namespaces.items()}
    already = [name for name in having(Readiness.SAFE) if labels[name] == mode]
    other = REDIRECT if mode == ENFORCE else ENFORCE
    for heading, colour, names in (
        ("Excluded, whatever their label", "dim", having(Readiness.EXCLUDED)),
        ("Enforced already" if mode == ENFORCE else "Redirecting already", "dim", already),
        ("Pods would be denied in", "bold red", having(Readiness.DENIALS)),
        ("Can't tell for", "magenta", having(Readiness.UNSURE)),
        (f"The mode {other} would do for", "green", [name for name, best in report.modes.items() if best == other]),
    ):
        if names:
            say((f"{heading}: ", colour), ", ".join(names))
    safe = [name for name in having(Readiness.SAFE) if name not in already]
    say((f"Safe to switch to {mode}: ", "bold green"), ", ".join(safe) or "none")
