"""`check --live`: what a mode would do to a cluster's workloads, and which mode each namespace can be given."""

import time
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from webhook.capacity.autoscaler_status import names_of_groups
from webhook.check import argo
from webhook.check.find import is_built_in
from webhook.check.live_reader import Forbidden, Reader
from webhook.check.live_room import Occupancy, read_occupancy, without_room
from webhook.check.live_workloads import Owners, pod_sources, with_real_claims
from webhook.check.report import Assumptions, Library, Result, judge_all
from webhook.decision.result import ENFORCE, FENCING_MODES, REDIRECT, WARN, Code, Reason, Verdict
from webhook.documents.objects import Inputs, Object
from webhook.installation.record import installed_record
from webhook.kube import Json, dig
from webhook.policy.model import Policy, with_discovery

# An owner with several kinds of pod gets the first of these that any has.
_WORST_FIRST = (
    Verdict.REJECTED,
    Verdict.UNKNOWN,
    Verdict.REDIRECTED,
    Verdict.FENCED,
    Verdict.ACCELERATED,
    Verdict.UNTOUCHED,
    Verdict.EXEMPT,
)
_NO_ROOM = Reason(
    Code.MAY_STAY_PENDING,
    "spec",
    "it runs on an accelerator node now, and no CPU node or pool is known to have room for it",
    "Add CPU nodes, or let a pool grow, before you switch.",
)


class Readiness(StrEnum):
    DENIALS = "denials"
    UNSURE = "unsure"
    SAFE = "safe"
    EXCLUDED = "excluded"


class Preflight(NamedTuple):
    results: list[Result]  # in the mode that was asked about, as `namespaces` is
    namespaces: dict[str, Readiness]
    modes: dict[str, str]  # for each namespace that isn't excluded, the best mode that is safe
    forbidden: list[Forbidden]
    errors: list[str]


class _Judged(NamedTuple):
    results: list[Result]
    errors: list[str]
    denied: set[str]  # namespaces
    unsure: set[str]
    queued: set[str]  # those where Kueue places a pod that requests no device


def preflight(reader: Reader, policy: Policy, toleration_plugin: bool, mode: str = ENFORCE) -> Preflight:
    snapshot, owners = reader.snapshot(), Owners(reader.cluster)
    remembered = installed_record(reader.cluster).current(time.time())
    groups = [group for group in reader.autoscaled_groups() if not group.is_stale(time.time())]
    snapshot.autoscaled_groups = names_of_groups(groups)
    # Rescue is on by default, and only makes fences firmer. So this never calls more namespaces safe.
    snapshot.can_rescue = True
    assume = Assumptions(with_discovery(policy, snapshot, remembered), snapshot, "", toleration_plugin)

    found = [member for raw in pod_sources(reader, owners) for member in with_real_claims(raw, snapshot)]
    sources = [Object(f"{raw['kind']}/{raw['metadata']['name']}", 0, raw) for raw in found]
    library = Library(sources)
    # A ClusterWorkflowTemplate counts in the namespaces that refer to it. By itself it belongs to none.
    sources = [each for each in sources if each.namespace or not reader.only]
    occupancy = read_occupancy(reader, assume, groups)
    judged = {each: _judge(sources, owners, replace(assume, mode=each), library, occupancy) for each in FENCING_MODES}

    forbidden = [each for each in reader.forbidden if each.namespace not in policy.excluded_namespaces]
    unread = {each.namespace for each in forbidden}

    def readiness(name: str, mode: str) -> Readiness:
        if name in policy.excluded_namespaces:
            return Readiness.EXCLUDED
        if name in judged[mode].denied:
            return Readiness.DENIALS
        # Without the nodes or NodePools, any verdict could be wrong.
        is_unsure = reader.errors or unread & {name, ""} or name in judged[mode].unsure
        return Readiness.UNSURE if is_unsure else Readiness.SAFE

    def best_mode(name: str) -> str:
        # `enforce` denies none of Kueue's pods, but it lets them onto accelerator nodes.
        choices = (REDIRECT, ENFORCE) if name in judged[ENFORCE].queued else (ENFORCE, REDIRECT)
        return next((each for each in choices if readiness(name, each) is Readiness.SAFE), WARN)

    present = sorted(name for name, raw in reader.namespaces.items() if not dig(raw, "metadata", "deletionTimestamp"))
    modes = {name: best_mode(name) for name in present if name not in policy.excluded_namespaces}
    namespaces = {name: readiness(name, mode) for name in present}
    return Preflight(judged[mode].results, namespaces, modes, forbidden, reader.errors + judged[mode].errors)


def _judge(
    sources: list[Object], owners: Owners, assume: Assumptions, library: Library, occupancy: Occupancy
) -> _Judged:
    crowded_out = without_room(occupancy, assume)
    # Once an operator has made a built-in workload, that shows what the operator's own object may not.
    built = {owners.top(each.raw)["uid"] for each in sources if is_built_in(each) and each.kind != "Pod"}
    worst: dict[tuple[str, str], Result] = {}
    errors, denied, unsure, queued = list[str](), set[str](), set[str](), set[str]()
    for each in sources:
        top, inputs = owners.top(each.raw), Inputs([each], [])
        named = each._replace(raw={"kind": top["kind"], "metadata": {"name": top["name"]}})
        key = each.namespace, top["uid"]
        is_shown_better = top["uid"] in built and not is_built_in(each) and each.kind not in argo.KINDS
        for result in judge_all(inputs, assume, library):
            if is_shown_better and result.verdict is Verdict.UNKNOWN:
                continue
            if each.raw["metadata"]["uid"] in crowded_out and not result.fails and not is_softly_fenced(result):
                result.reasons.insert(0, _NO_ROOM)
            denied |= {each.namespace} if result.fails else set()
            unsure |= {each.namespace} if _is_in_doubt(result) else set()
            queued |= {each.namespace} if any(it.code is Code.KUEUE for it in result.reasons) else set()
            result = replace(result, object=named)
            worst[key] = min(worst.get(key, result), result, key=_rank)
        errors += inputs.errors
        unsure |= {each.namespace} if inputs.errors else set()
    results = sorted(worst.values(), key=lambda it: (it.namespace, _rank(it), it.object.kind, it.object.name))
    return _Judged(results, errors, denied, unsure, queued)


def preflight_json(report: Preflight) -> Json:
    return {
        "namespaces": {name: readiness.value for name, readiness in report.namespaces.items()},
        "modes": report.modes,
        "forbidden": [each._asdict() for each in report.forbidden],
    }


def _rank(result: Result) -> tuple[bool, int, bool, bool, bool]:
    """The worst comes first."""
    return (
        not result.fails,
        _WORST_FIRST.index(result.verdict),
        not _is_in_doubt(result),
        not is_softly_fenced(result),
        not result.has_warnings,
    )


def is_softly_fenced(result: Result) -> bool:
    return any(reason.code is Code.SOFT for reason in result.reasons)


def _is_in_doubt(result: Result) -> bool:
    """A soft fence is no doubt here: it can't keep a pod from any node."""
    return result.verdict is Verdict.UNKNOWN or any(reason.code is Code.MAY_STAY_PENDING for reason in result.reasons)
