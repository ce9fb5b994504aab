"""Kubernetes objects from files, folders and Lists."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from webhook.documents.reader import Document, read_bytes, read_documents
from webhook.documents.scalars import as_kubectl_reads
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.nodepools import read_nodepool
from webhook.kube.pods import display_name, metadata_of
from webhook.kube.schema import METADATA, SNAPSHOT_KINDS, conform
from webhook.kube.snapshot import Snapshot
from webhook.text import brief

_SUFFIXES = (".yaml", ".yml", ".json")


class Object(NamedTuple):
    source: str
    line: int
    raw: Json

    @property
    def kind(self) -> str:
        return str(self.raw["kind"])

    @property
    def group(self) -> str:
        return str(self.raw.get("apiVersion") or "").rpartition("/")[0]

    @property
    def name(self) -> str:
        return display_name(metadata_of(self.raw))

    def error(self, cause: object) -> InputError:
        return InputError(f"{self.source}:{self.line}: {brief(self.kind)} {brief(self.name)}: {cause}")

    def conform(self, schema: Json) -> None:
        """For objects that are only read, where an unquoted `true` can only mean the text."""
        try:
            conform(self.raw, schema, unquoted=lambda _field: None)
        except InputError as error:
            raise self.error(error) from None


class Inputs(NamedTuple):
    objects: list[Object]
    errors: list[str]


def objects_in(documents: Iterable[Document], *, strict: bool = True) -> Inputs:
    """Unless `strict`, documents that are no Kubernetes objects are passed over."""
    found = Inputs([], [])
    for document in documents:
        for raw in _flatten(document.value, ""):
            if isinstance(raw, dict) and isinstance(raw.get("kind"), str):
                found.objects.append(Object(document.source, document.line, raw))
            elif strict or (isinstance(raw, dict) and "apiVersion" in raw and "spec" in raw):
                found.errors.append(f"{document.place}: not a Kubernetes object; it needs apiVersion and kind")
    return found


def _flatten(value: Any, implied_kind: str) -> Iterator[Any]:
    kind = dig(value, "kind")
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item, implied_kind)
    elif isinstance(kind, str) and kind.endswith("List") and "items" in value:
        yield from _flatten(value["items"] or [], kind.removesuffix("List"))  # a PodList's items have no kind
    elif isinstance(value, dict) and implied_kind and not kind:
        yield {"kind": implied_kind, **value}
    else:
        yield value


def read_objects(names: Iterable[str], resolve: Callable[[str], Any] = as_kubectl_reads) -> Inputs:
    """A bad file costs only its own objects."""
    found = Inputs([], [])
    for name in names:
        folder = name != "-" and os.path.isdir(name)  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        paths = _manifests_under(Path(name)) if folder else [name]
        if not paths:
            found.errors.append(f"{name}: the folder has no .yaml, .yml or .json file")
        for path in paths:
            try:
                documents = read_documents(
                    read_bytes(path), "<stdin>" if path == "-" else path, resolve, errors=found.errors
                )
            except InputError as error:
                found.errors.append(str(error))
                continue
            objects, errors = objects_in(documents, strict=not folder)  # a folder has values files and the like
            found.objects.extend(objects)
            found.errors.extend(errors)
    return found


def read_some_objects(names: list[str], resolve: Callable[[str], Any] = as_kubectl_reads) -> Inputs:
    """Finding nothing at all is an error: it is what a failed export or render leaves."""
    found = read_objects(names, resolve)
    if not found.objects and not found.errors:
        found.errors.append(f"{', '.join(names)}: no Kubernetes object found")
    return found


def _manifests_under(folder: Path) -> list[str]:
    return sorted(
        str(path)
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def add_to_snapshot(snapshot: Snapshot, inputs: Inputs, namespace: str = "default") -> set[str]:
    """Returns the kinds that it found."""
    known = [
        each
        for each in inputs.objects
        if each.kind in snapshot.kinds and each.group in ("", snapshot.kinds[each.kind].group)
    ]
    for each in known:
        try:
            each.conform(SNAPSHOT_KINDS.get(each.kind, {"metadata": METADATA}))
        except InputError as error:
            inputs.errors.append(str(error))
            continue
        if each.kind == "NodePool" and (problem := read_nodepool(each.raw).problem):
            inputs.errors.append(str(each.error(problem)))
        metadata = each.raw.get("metadata") or {}
        snapshot.put(
            each.kind, each.raw | {"metadata": metadata | {"namespace": metadata.get("namespace") or namespace}}
        )
    return {each.kind for each in known}
