"""Fills a store with a cluster's objects, from a dump or from the API server.

Objects are read one at a time, and the store keeps only a summary of each, so a large cluster never has to fit into
memory whole. A dump is a user's file, so its objects are checked. Those from the API server are well formed.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from webhook.capacity.remembered import Record, is_the_record, read_record
from webhook.cluster.client import Cluster, ClusterError
from webhook.documents.kinds import misspelt_kind
from webhook.documents.objects import Inputs, Object, objects_in, read_objects
from webhook.documents.reader import opened, stream_documents
from webhook.errors import InputError
from webhook.installation.record import installed_record
from webhook.kube.nodepools import AUTO_MODE
from webhook.kube.schema import METADATA
from webhook.kube.store import Kind, Store
from webhook.state.dump_time import DumpClock
from webhook.state.kinds import KINDS, SCHEMAS

# Is told now and then which kind is being read, and how many objects have been.
Progress = Callable[[str, int], None]

_DUMPED_WITH_THE_PODS = ("Pod", "DaemonSet", "PodDisruptionBudget", "Event", "PersistentVolumeClaim")
_BUILT_IN_NAMESPACES = {"default", "kube-system", "kube-public", "kube-node-lease"}
_REPORT_EVERY = 500


@dataclass
class Collected:
    source: str  # the name of the dump or of the cluster
    store: Store = field(default_factory=lambda: Store(KINDS))
    live: bool = False
    known: set[str] = field(default_factory=set)  # the kinds that were listed, or of which a dump has some
    forbidden: set[str] = field(default_factory=set)  # the kinds that we may not list
    remembered: Record = field(default_factory=lambda: read_record({}))
    # Only a dump has these.
    taken_at: float | None = None  # the newest time in it
    only_namespace: str | None = None  # if it seems to have been made without -A


def read_dump(name: str) -> Iterator[Object]:
    """Yield the objects of a file, a folder, or standard input for "-". The first fault ends it with an InputError."""
    if os.path.isdir(name):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        yield from _all_or_error(read_objects([name]))
        return
    source = "<stdin>" if name == "-" else name
    with opened(name) as file:
        for document in stream_documents(file, source):
            yield from _all_or_error(objects_in([document]))


def _all_or_error(inputs: Inputs) -> list[Object]:
    if inputs.errors:
        raise InputError(inputs.errors[0])
    return inputs.objects


def collect_dump(source: str, objects: Iterable[Object], progress: Progress) -> Collected:
    """Collect the objects of a dump, and pass over the kinds that no rule reads."""
    collected = Collected(source)
    clock = DumpClock(time.time())
    namespaces = set()
    for count, obj in enumerate(objects):
        if count % _REPORT_EVERY == 0:
            progress(obj.kind, count)
        clock.note(obj.raw)
        if is_the_record(obj.raw):
            collected.remembered = read_record(obj.raw.get("data") or {})
            continue
        kind = collected.store.kinds.get(obj.kind)
        if kind and _is_wanted(obj, kind):
            _check_and_put(collected.store, obj)
            collected.known.add(kind.name)
            if kind.name in _DUMPED_WITH_THE_PODS:
                namespaces.add(obj.namespace or "default")
        elif error := misspelt_kind(obj, among=collected.store.kinds):
            raise error

    collected.taken_at = clock.newest
    collected.only_namespace = _only_namespace(namespaces, collected.store)
    if _may_have_no_node(collected.store):
        collected.known.add("Node")
    return collected


def _only_namespace(namespaces: set[str], store: Store) -> str | None:
    """Return the one namespace that the dump has pods from, if its cluster seems to have pods in others too.

    `namespaces` are those of all the objects that are dumped together with the pods.
    """
    with_pods = {pod.namespace for pod in store.all("Pod").values()}
    if len(with_pods) != 1:
        return None
    [namespace] = with_pods
    listed = set(store.all("Namespace"))
    shows_no_other = namespaces == with_pods
    if namespace == "kube-system":
        return namespace if shows_no_other and listed - _BUILT_IN_NAMESPACES else None
    if _has_auto_mode(store):
        return None

    # In a real cluster, every node runs pods from kube-system. A file that someone wrote has none of these signs.
    has_real_nodes = any(node.instance_id and node.minor_version for node in store.all("Node").values())
    is_of_a_real_cluster = has_real_nodes or "kube-system" in listed
    has_system_daemonsets = any(key.startswith("kube-system/") for key in store.all("DaemonSet"))
    return namespace if is_of_a_real_cluster and (shows_no_other or has_system_daemonsets) else None


def _has_auto_mode(store: Store) -> bool:
    """EKS Auto Mode runs its agents outside the cluster, so it needs no system pod, and no node."""
    return any(nodepool.provider == AUTO_MODE for nodepool in store.all("NodePool").values())


def _may_have_no_node(store: Store) -> bool:
    """Return whether a dump without nodes is of a cluster that has none, rather than one that left them out."""
    if not _has_auto_mode(store):
        return False
    return not (
        any(any(nodepool.used.values()) for nodepool in store.all("NodePool").values())
        or any(claim.node for claim in store.all("NodeClaim").values())
        or any(pod.node_name and not pod.status.has_ended for pod in store.all("Pod").values())
    )


def _is_wanted(obj: Object, kind: Kind) -> bool:
    """Return whether a list of this kind would have the object. Another API group may use the same kind's name."""
    if kind.only_named:
        return obj.name == kind.only_named
    return obj.group in ("", kind.group)


def _check_and_put(store: Store, obj: Object) -> None:
    schema = SCHEMAS.get(obj.kind, {"metadata": METADATA})
    if obj.kind != "Pod":  # a pod's summary checks only what it keeps, once for all replicas
        obj.conform(schema)
    try:
        store.put(obj.kind, obj.raw)
    except (AttributeError, TypeError, InputError) as error:
        obj.conform(schema)  # its error names the field, if a wrong type is the cause
        raise obj.error(f"can't be read: {error}") from None


def collect_live(cluster: Cluster, progress: Progress, kinds: Iterable[Kind] = KINDS) -> Collected:
    """List these kinds in a live cluster. A kind that we may not list is noted, and left out."""
    collected = Collected(cluster.name, live=True, remembered=installed_record(cluster))
    for kind in kinds:
        try:
            _list_into(collected.store, cluster, kind, progress)
        except ClusterError as error:
            if error.status == 401:
                message = f"{cluster.name}: no node could be read; check who you are signed in as: {error}"
                raise InputError(message) from None
            if error.status != 403:
                raise
            collected.forbidden.add(kind.name)
        else:
            collected.known.add(kind.name)
    return collected


def _list_into(store: Store, cluster: Cluster, kind: Kind, progress: Progress) -> None:
    path = cluster.path_of(kind)
    if not path:  # the cluster doesn't have the kind
        return
    for count, raw in enumerate(cluster.items(path, **kind.selectors)):
        if count % _REPORT_EVERY == 0:
            progress(kind.name, count)
        store.put(kind.name, raw)
