"""Fills a store from a dump or a live cluster, and chooses the policy to judge it by."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from webhook.capacity.remembered import Record, is_the_record, read_record
from webhook.cluster.client import Cluster, ClusterError
from webhook.documents.objects import Inputs, Object, objects_in, read_objects
from webhook.documents.reader import opened, stream_documents
from webhook.errors import InputError
from webhook.installation.record import installed_record
from webhook.kube.schema import METADATA
from webhook.kube.store import Kind, Store
from webhook.state.kinds import KINDS, SCHEMAS

Progress = Callable[[str, int], None]

DUMP_COMMAND = "kubectl get nodes,pods,daemonsets,pdb,namespaces,events,pvc,pv,sc -A -o json"
_REPORT_EVERY = 500


@dataclass
class Collected:
    source: str
    store: Store = field(default_factory=lambda: Store(KINDS))
    live: bool = False
    known: set[str] = field(default_factory=set)  # the kinds that were listed, or of which a dump has some
    forbidden: set[str] = field(default_factory=set)
    remembered: Record = field(default_factory=lambda: read_record({}))


def read_dump(name: str) -> Iterator[Object]:
    if os.path.isdir(name):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        yield from _all_or_error(read_objects([name]))
        return
    with opened(name) as file:
        for document in stream_documents(file, "<stdin>" if name == "-" else name):
            yield from _all_or_error(objects_in([document]))


def _all_or_error(inputs: Inputs) -> list[Object]:
    if inputs.errors:
        raise InputError(inputs.errors[0])
    return inputs.objects


def collect_dump(source: str, objects: Iterable[Object], progress: Progress) -> Collected:
    found = Collected(source)
    for count, each in enumerate(objects):
        if count % _REPORT_EVERY == 0:
            progress(each.kind, count)
        if is_the_record(each.raw):
            found.remembered = read_record(each.raw.get("data") or {})
        elif (kind := found.store.kinds.get(each.kind)) and _is_wanted(each, kind):
            _put(found.store, each)
            found.known.add(kind.name)
    return found


def _is_wanted(each: Object, kind: Kind) -> bool:
    if kind.only_named:
        return each.name == kind.only_named
    return each.group in ("", kind.group)


def _put(store: Store, each: Object) -> None:
    schema = SCHEMAS.get(each.kind, {"metadata": METADATA})
    if each.kind != "Pod":  # a pod's summary checks only what it keeps, once for all replicas
        each.conform(schema)
    try:
        store.put(each.kind, each.raw)
    except (AttributeError, TypeError, InputError) as error:
        each.conform(schema)  # to name the field
        raise each.error(f"can't be read: {error}") from None


def collect_live(cluster: Cluster, progress: Progress, kinds: Iterable[Kind] = KINDS) -> Collected:
    """A kind that we may not list is noted, and left out."""
    found = Collected(cluster.name, live=True, remembered=installed_record(cluster))
    for kind in kinds:
        try:
            path = cluster.path_of(kind)
            for count, raw in enumerate(cluster.items(path, **kind.selectors) if path else ()):
                if count % _REPORT_EVERY == 0:
                    progress(kind.name, count)
                found.store.put(kind.name, raw)
        except ClusterError as error:
            if error.status == 401:
                raise InputError(
                    f"{cluster.name}: no node could be read; check who you are signed in as: {error}"
                ) from None
            if error.status != 403:
                raise
            found.forbidden.add(kind.name)
        else:
            found.known.add(kind.name)
    return found
