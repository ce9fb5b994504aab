"""Judges a cluster's workloads, once for each top-level owner, and says which namespaces can be switched."""

from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from webhook.decision.codes import Code
from webhook.decision.result import Verdict
from webhook.discovery.inventory import with_discovery
from webhook.kube import Json, dig
from webhook.manifests.objects import Inputs, Object
from webhook.manifests.report import Assumptions, Result, judge_all
from webhook.policy.model import Policy
from webhook.preflight.owners import Owners
from webhook.preflight.reader import Forbidden, Reader
from webhook.preflight.workloads import pod_sources

# An owner with several kinds of pod gets the first of these that any has.
_WORST_FIRST = (
    Verdict.REJECTED,
    Verdict.UNKNOWN,
    Verdict.FENCED,
    Verdict.ACCELERATED,
    Verdict.UNTOUCHED,
    Verdict.EXEMPT,
)


class Readiness(StrEnum):
    DENIALS = "denials"
    UNSURE = "unsure"
    SAFE = "safe"
    EXCLUDED = "excluded"


class Preflight(NamedTuple):
    results: list[Result]
    namespaces: dict[str, Readiness]
    forbidden: list[Forbidden]
    errors: list[str]


def preflight(reader: Reader, policy: Policy, toleration_plugin: bool) -> Preflight:
    snapshot, owners = reader.snapshot(), Owners(reader.cluster)
    assume = Assumptions(with_discovery(policy, snapshot), snapshot, toleration_plugin=toleration_plugin)
    worst: dict[tuple[str, str], Result] = {}
    errors, unread = list[str](), set[str]()
    for raw in pod_sources(reader, owners):
        namespace, top = raw["metadata"]["namespace"], owners.top(raw)
        source = f"{raw['kind']}/{raw['metadata']['name']}"
        inputs = Inputs([Object(source, 0, raw)], [])
        named = Object(source, 0, {"kind": top["kind"], "metadata": {"name": top["name"]}})
        for result in judge_all(inputs, assume):
            result = replace(result, object=named)
            worst[namespace, top["uid"]] = min(worst.get((namespace, top["uid"]), result), result, key=_rank)
        errors += inputs.errors
        unread |= {namespace} if inputs.errors else set()

    results = sorted(worst.values(), key=lambda it: (it.namespace, _rank(it), it.object.kind, it.object.name))
    forbidden = [each for each in reader.forbidden if each.namespace not in policy.excluded_namespaces]
    denied = {each.namespace for each in results if each.fails}
    unsure = unread | {each.namespace for each in forbidden} | {it.namespace for it in results if _is_in_doubt(it)}

    def readiness(name: str) -> Readiness:
        if name in policy.excluded_namespaces:
            return Readiness.EXCLUDED
        if name in denied:
            return Readiness.DENIALS
        # Without the nodes or NodePools, any verdict could be wrong.
        return Readiness.UNSURE if unsure & {name, ""} else Readiness.SAFE

    present = sorted(name for name, raw in reader.namespaces.items() if not dig(raw, "metadata", "deletionTimestamp"))
    return Preflight(results, {name: readiness(name) for name in present}, forbidden, errors)


def preflight_json(report: Preflight) -> Json:
    return {
        "namespaces": {name: readiness.value for name, readiness in report.namespaces.items()},
        "forbidden": [each._asdict() for each in report.forbidden],
    }


def _rank(result: Result) -> tuple[int, bool]:
    return _WORST_FIRST.index(result.verdict), not _is_in_doubt(result)


def _is_in_doubt(result: Result) -> bool:
    may_stay_pending = result.verdict is Verdict.FENCED and any(it.code is Code.NO_CPU_NODES for it in result.reasons)
    return result.verdict is Verdict.UNKNOWN or may_stay_pending
