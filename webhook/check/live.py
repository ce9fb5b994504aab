"""`check --live`: what `enforce` would do to a cluster's workloads, and which namespaces can be switched."""

import time
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import quote

from webhook.check.objects import Inputs, Object
from webhook.check.report import Assumptions, Result, judge_all
from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.result import Code, Verdict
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

# An owner with several kinds of pod gets the first of these that any has.
_WORST_FIRST = (
    Verdict.REJECTED,
    Verdict.UNKNOWN,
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
        self.cluster, self._only = cluster, only
        self.forbidden: list[Forbidden] = []
        self.namespaces = {it["metadata"]["name"]: it for it in self._read_namespaces()}

    def items(self, base: str, plural: str, *, namespaced: bool = True) -> Iterator[Json]:
        """From the whole cluster at once, or failing that from each namespace that allows it."""
        if not (namespaced and self._only):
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
            if base := self.cluster.base_of(kind.group):
                snapshot.served.add(kind.name)
                try:
                    for raw in self.items(base, kind.plural, namespaced=kind.namespaced):
                        snapshot.put(kind.name, raw)
                except ClusterError as error:
                    if error.status != 404:  # its group is there for other kinds
                        raise
        return snapshot

    def _read_namespaces(self) -> list[Json]:
        try:
            if not self._only:
                return list(self.cluster.items("/api/v1/namespaces"))
            found = self.cluster.get(f"/api/v1/namespaces/{quote(self._only, safe='')}")
        except ClusterError as error:
            _raise_unless_forbidden(error)
            if not self._only:
                raise InputError("you may not list namespaces; name yours with -n") from None
            return [{"metadata": {"name": self._only}}]
        if not found:
            raise InputError(f"there is no namespace {self._only}; kubectl get namespaces lists them")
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
                self._list(top["apiVersion"], top["kind"], metadata["namespace"])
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
    """Built-in workloads, and the pods that none of them stands for."""
    workloads = [raw for kind, version in _WORKLOADS.items() for raw in _objects(reader, kind, version, owners)]
    uids = {raw["metadata"]["uid"] for raw in workloads}
    pods = [raw for raw in _objects(reader, "Pod", "v1", owners) if dig(owner_of(raw), "uid") not in uids]
    history = _history(workloads, uids)
    return [raw for raw in (*workloads, *pods) if not (_is_over(raw) or raw["metadata"]["uid"] in history)]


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
    conditions = (dig(raw, "status", "conditions") or ()) if raw["kind"] == "Job" else ()
    return bool(
        raw["metadata"].get("deletionTimestamp")
        or dig(raw, "status", "phase") in ("Succeeded", "Failed")
        or any(it["type"] in ("Complete", "Failed") and it["status"] == "True" for it in conditions)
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
    remembered = installed_record(reader.cluster).current(time.time())
    assume = Assumptions(with_discovery(policy, snapshot, remembered), snapshot, toleration_plugin=toleration_plugin)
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
