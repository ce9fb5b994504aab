"""Fills a snapshot with the Nodes, NodePools, claims and volumes that stand among a user's manifests."""

import contextlib
import copy
from unicodedata import normalize

from webhook.capacity.karpenter import checked_nodepool
from webhook.documents.objects import Inputs, Object
from webhook.errors import InputError
from webhook.kube import dig
from webhook.kube.nodepools import read_nodepool
from webhook.kube.schema import METADATA, SNAPSHOT_KINDS, conform
from webhook.kube.snapshot import Snapshot
from webhook.text import nearest


def _misspelt_kind(each: Object) -> str | None:
    """Passing over a Node or a NodePool would change the verdicts of other objects, with no sign of why."""
    meant = {"v1": "Node", "karpenter.sh/v1": "NodePool"}.get(str(each.raw.get("apiVersion")))
    written = normalize("NFKC", each.kind)
    return nearest(written, [meant], cutoff=0.85) if meant and each.kind != meant else None


def add_to_snapshot(snapshot: Snapshot, inputs: Inputs, namespace: str = "default") -> set[str]:
    """Returns the kinds that it found."""
    known = [
        each
        for each in inputs.objects
        if each.kind in snapshot.kinds and each.group in ("", snapshot.kinds[each.kind].group)
    ]
    for each in inputs.objects:
        if meant := _misspelt_kind(each):
            inputs.errors.append(str(each.error(f"kind: there is no such kind; did you mean {meant}?")))
    for each in known:
        if each.kind == "DaemonSet":
            _add_daemonset(snapshot, each)
            continue
        try:
            each.conform(SNAPSHOT_KINDS.get(each.kind, {"metadata": METADATA}))
        except InputError as error:
            inputs.errors.append(str(error))
            continue
        if each.kind in ("Node", "NodePool") and not dig(each.raw, "metadata", "name"):
            inputs.errors.append(str(each.error("metadata.name is missing; add it")))
            continue
        if each.kind == "NodePool" and (problem := checked_nodepool(read_nodepool(each.raw)).problem):
            inputs.errors.append(str(each.error(problem)))
        metadata = each.raw.get("metadata") or {}
        snapshot.put(
            each.kind, each.raw | {"metadata": metadata | {"namespace": metadata.get("namespace") or namespace}}
        )
    return {each.kind for each in known}


def _add_daemonset(snapshot: Snapshot, daemonset: Object) -> None:
    """It is judged as a workload too, and that says what is wrong with it."""
    with contextlib.suppress(InputError):
        snapshot.put(
            "DaemonSet",
            conform(copy.deepcopy(daemonset.raw), SNAPSHOT_KINDS["DaemonSet"], unquoted=lambda _field: None),
        )
