"""`check` on files: reads the manifests, finds the pools in `--nodes`, and judges each pod that they would make.

A bad file or object adds an error to the result, and the rest is still judged.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from webhook.check.report import Assumptions, Result, judge_all, report_json
from webhook.check.snapshot import add_to_snapshot
from webhook.check.unrendered import pass_over_unrendered
from webhook.documents.files import Search
from webhook.documents.objects import Object, read_objects
from webhook.kube import Json
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import with_discovery


class CheckedFiles(NamedTuple):
    objects: list[Object]
    results: list[Result]
    errors: list[str]
    search: Search  # with what was passed over, and the files' warnings


def check_files(files: list[str], exclude: Sequence[str], nodes_file: str | None, assume: Assumptions) -> CheckedFiles:
    search = Search(exclude)
    inputs = read_objects(files, search=search)
    pass_over_unrendered(inputs, search)
    if not inputs.objects and not inputs.errors:  # it is what a failed export or render leaves
        inputs.errors.append(f"{', '.join(files)}: no Kubernetes object found")

    if nodes_file:
        nodes_search = Search()  # --exclude doesn't apply to it
        inputs.errors.extend(_add_nodes(assume.snapshot, nodes_file, nodes_search))
        search.warnings |= nodes_search.warnings
        assume = replace(assume, policy=with_discovery(assume.policy, assume.snapshot))

    results = list(judge_all(inputs, assume))
    return CheckedFiles(objects=inputs.objects, results=results, errors=inputs.errors, search=search)


def _add_nodes(snapshot: Snapshot, nodes_file: str, search: Search) -> list[str]:
    """Add the file's Nodes and NodePools to the snapshot, and return its errors."""
    inputs = read_objects([nodes_file], search=search)
    kinds = add_to_snapshot(snapshot, inputs)
    if not inputs.errors and kinds.isdisjoint({"Node", "NodePool"}):
        return [f"{nodes_file}: no Node or NodePool found; make it with: kubectl get nodes -o yaml"]
    return inputs.errors


def checked_files_json(checked: CheckedFiles) -> Json:
    passed_over = sorted(checked.search.passed_over.items())
    return report_json(checked.results, checked.errors) | {
        "warnings": checked.search.warnings_of_used_files,
        "passedOver": [{"source": path, "reason": reason.value} for path, reason in passed_over],
    }
