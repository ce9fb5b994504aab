"""The objects in a cluster that pods will be made from."""

from collections.abc import Iterator

from webhook.kube import Json, dig
from webhook.preflight.owners import Owners, owner_of
from webhook.preflight.reader import Reader

_WORKLOADS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "DaemonSet": "apps/v1",
    "CronJob": "batch/v1",
    "ReplicaSet": "apps/v1",
    "ReplicationController": "v1",
    "Job": "batch/v1",
}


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
