"""`check --live`: what a mode would do to a cluster's workloads, and which mode each namespace can be given."""

import time
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import quote

from webhook.check import argo
from webhook.check.find import OPERATOR_KINDS, is_built_in
from webhook.check.objects import Inputs, Object
from webhook.check.report import Assumptions, Library, Result, judge_all
from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.result import ENFORCE, FENCING_MODES, REDIRECT, WARN, Code, Verdict
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, metadata_of
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy, with_discovery
from webhook.registration.groups import installed_record

_WORKLOADS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "DaemonSet": "apps/v1",
    "CronJob": "batch/v1",
    "ReplicaSet": "apps/v1",
    "ReplicationController": "v1",
    "Job": "batch/v1",
}

# How the kinds that we read say that they have ended, in a phase or in a condition.
_ENDED = ("succeeded", "complete", "completed", "failed", "error")
_PHASES = (("phase",), ("applicationState", "state"), ("jobDeploymentStatus",), ("state", "phase"))
_RUN_ONCE = ("Pod", "Workflow", "SparkApplication", "JobSet")  # besides each kind of job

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


class Forbidden(NamedTuple):
    resource: str
    namespace: str  # empty for a resource that has none


class Reader:
    def __init__(self, cluster: Cluster, only: str | None) -> None:
        self.cluster, self.only = cluster, only
        self.forbidden: list[Forbidden] = []
        self.errors: list[str] = []
        self.namespaces = {it["metadata"]["name"]: it for it in self._read_namespaces()}

    def items(self, base: str, plural: str, *, namespaced: bool = True) -> Iterator[Json]:
        """From the whole cluster at once, or failing that from each namespace that allows it."""
        if not (namespaced and self.only):
            try:
                yield from self.cluster.items(f"{base}/{plural}")
                return
            except ClusterError as error:
                _raise_unless_forbidden(error)
        if not namespaced:
            self.forbidden.append(Forbidden(plural, ""))
        for name in self.namespaces if namespaced else ():
            try:
                yield from self.cluster.items(f"{base}/namespaces/{quote(name, safe='')}/{plural}")
            except ClusterError as error:
                _raise_unless_forbidden(error)
                self.forbidden.append(Forbidden(plural, name))

    def snapshot(self) -> Snapshot:
        """What the server's watches would hold."""
        snapshot = Snapshot()
        for kind in snapshot.kinds.values():
            if not kind.on_demand and (base := self.cluster.base_of(kind)):
                snapshot.served.add(kind.name)
                try:
                    for raw in self.items(base, kind.plural, namespaced=kind.namespaced):
                        snapshot.put(kind.name, raw)
                except ClusterError as error:
                    if error.status != 404:  # its group is there for other kinds
                        raise
        return snapshot

    def operators_objects(self) -> Iterator[Json]:
        for version, resource in self._operators_resources():
            try:
                for raw in self.items(f"/apis/{version}", resource["name"], namespaced=resource["namespaced"]):
                    raw["metadata"].pop("managedFields", None)
                    yield raw | {"apiVersion": version, "kind": resource["kind"]}
            except ClusterError as error:
                if not error.status:
                    raise
                self.errors.append(f"can't list {resource['name']}: {error}")  # its conversion webhook may be down

    def _operators_resources(self) -> Iterator[tuple[str, Json]]:
        """Each installed kind that is known to make pods, in the first of its group's versions that has it."""
        for group in dig(self.cluster.get("/apis"), "groups") or ():
            wanted = set(OPERATOR_KINDS.get(group["name"], ()))
            for version in (each["groupVersion"] for each in group["versions"] if wanted):
                for resource in dig(self.cluster.get(f"/apis/{version}"), "resources") or ():
                    if resource["kind"] in wanted and "/" not in resource["name"]:
                        wanted.remove(resource["kind"])
                        yield version, resource

    def _read_namespaces(self) -> list[Json]:
        try:
            if not self.only:
                return list(self.cluster.items("/api/v1/namespaces"))
            found = self.cluster.get(f"/api/v1/namespaces/{quote(self.only, safe='')}")
        except ClusterError as error:
            _raise_unless_forbidden(error)
            if not self.only:
                raise InputError("you may not list namespaces; name yours with -n") from None
            return [{"metadata": {"name": self.only}}]
        if not found:
            raise InputError(f"there is no namespace {self.only}; kubectl get namespaces lists them")
        return [found]


def _raise_unless_forbidden(error: ClusterError) -> None:
    if error.status != 403:
        raise error


def owner_of(raw: Json) -> Json | None:
    owner = controller_of(metadata_of(raw))
    return dict(owner) if owner else None


class Owners:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._above: dict[str, Json | None] = {}  # by uid
        self._listed: set[tuple[str, str, str]] = set()
        self._resources: dict[str, list[Json]] = {}

    def add(self, raw: Json) -> None:
        self._above[raw["metadata"]["uid"]] = owner_of(raw)

    def top(self, raw: Json) -> Json:
        """A reference: its kind, name and uid. It is the highest that we may read."""
        metadata = raw["metadata"]
        top, seen = {"kind": raw["kind"], "name": metadata["name"], "uid": metadata["uid"]}, set()
        while top["uid"] not in seen and (above := self._above.get(top["uid"])):
            if (above["apiVersion"], above["kind"]) == ("v1", "Node"):  # of a mirror pod
                break
            seen.add(top["uid"])
            top = above
            if top["uid"] not in self._above:
                self._list(top["apiVersion"], top["kind"], metadata.get("namespace", ""))
        return top

    def _list(self, version: str, kind: str, namespace: str) -> None:
        """An operator's objects, such as the Workflows of a CronWorkflow. They only group the report."""
        if "." not in version or (version, kind, namespace) in self._listed:
            return
        self._listed.add((version, kind, namespace))
        base = f"/apis/{quote(version)}"
        try:
            if version not in self._resources:
                self._resources[version] = dig(self._cluster.get(base), "resources") or []
            for resource in self._resources[version]:
                if resource["kind"] == kind and "/" not in resource["name"]:
                    scope = f"/namespaces/{namespace}" if resource["namespaced"] else ""
                    for each in self._cluster.items(f"{base}{scope}/{resource['name']}"):
                        self.add(each)
        except ClusterError as error:
            if not error.status:
                raise


def pod_sources(reader: Reader, owners: Owners) -> list[Json]:
    """Operators' and built-in workloads, and the pods that no built-in workload stands for."""
    of_operators = []
    for raw in reader.operators_objects():
        owners.add(raw)
        if not _is_over(raw):  # a busy cluster keeps thousands of finished workflows
            of_operators.append(raw)
    workloads = [raw for kind, version in _WORKLOADS.items() for raw in _objects(reader, kind, version, owners)]
    uids = {raw["metadata"]["uid"] for raw in workloads}
    pods = [raw for raw in _objects(reader, "Pod", "v1", owners) if dig(owner_of(raw), "uid") not in uids]
    history = _history(workloads, uids)
    current = [raw for raw in (*workloads, *pods) if not (_is_over(raw) or raw["metadata"]["uid"] in history)]
    return of_operators + current


def _objects(reader: Reader, kind: str, version: str, owners: Owners) -> Iterator[Json]:
    for raw in reader.items("/api/v1" if version == "v1" else f"/apis/{version}", f"{kind.lower()}s"):
        owners.add(raw)
        if kind != "Pod":
            raw["metadata"].pop("managedFields", None)  # half of its size
        yield raw | {"apiVersion": version, "kind": kind}


def _history(workloads: list[Json], uids: set[str]) -> set[str]:
    """The empty ReplicaSets that earlier rollouts left. One that has replicas still replaces its pods."""
    by_owner: dict[str, list[Json]] = {}
    for raw in workloads:
        if raw["kind"] == "ReplicaSet" and (owner := owner_of(raw)):
            by_owner.setdefault(owner["uid"], []).append(raw)
    history = set[str]()
    for owner_uid, own in by_owner.items():
        empty = sorted((raw for raw in own if dig(raw, "spec", "replicas") == 0), key=_creation_time)
        # The newest stands for an owner at zero replicas whose template we don't read, such as a Rollout.
        kept = owner_uid not in uids and len(empty) == len(own)
        history.update(raw["metadata"]["uid"] for raw in (empty[:-1] if kept else empty))
    return history


def _creation_time(raw: Json) -> str:
    return str(raw["metadata"].get("creationTimestamp"))


def _is_over(raw: Json) -> bool:
    if raw["metadata"].get("deletionTimestamp"):
        return True
    if raw["kind"] not in _RUN_ONCE and not raw["kind"].endswith("Job"):
        return False
    conditions = [it.get("type") for it in dig(raw, "status", "conditions") or () if it.get("status") == "True"]
    return any(str(state).lower() in _ENDED for state in (*conditions, *(dig(raw, "status", *it) for it in _PHASES)))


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
    assume = Assumptions(with_discovery(policy, snapshot, remembered), snapshot, "", toleration_plugin)
    sources = [Object(f"{it['kind']}/{it['metadata']['name']}", 0, it) for it in pod_sources(reader, owners)]
    library = Library(sources)
    # A ClusterWorkflowTemplate counts in the namespaces that refer to it. By itself it belongs to none.
    sources = [each for each in sources if each.namespace or not reader.only]
    judged = {each: _judge(sources, owners, replace(assume, mode=each), library) for each in FENCING_MODES}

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


def _judge(sources: list[Object], owners: Owners, assume: Assumptions, library: Library) -> _Judged:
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


def _rank(result: Result) -> tuple[bool, int, bool, bool]:
    return not result.fails, _WORST_FIRST.index(result.verdict), not _is_in_doubt(result), not result.has_warnings


def _is_in_doubt(result: Result) -> bool:
    codes = {reason.code for reason in result.reasons}
    may_stay_pending = result.verdict.is_fenced and not codes.isdisjoint((Code.NO_CPU_NODES, Code.MAY_STAY_PENDING))
    return result.verdict is Verdict.UNKNOWN or may_stay_pending
