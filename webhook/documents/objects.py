"""Kubernetes objects from files, folders and Lists."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from webhook.documents.files import Search, Skip
from webhook.documents.reader import Document
from webhook.documents.yaml_reader import as_kubectl_reads
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.pods import display_name, metadata_of
from webhook.kube.schema import conform
from webhook.text import brief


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

    @property
    def namespace(self) -> str:
        return str(metadata_of(self.raw).get("namespace") or "")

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


def read_objects(
    names: Iterable[str], resolve: Callable[[str], Any] = as_kubectl_reads, search: Search | None = None
) -> Inputs:
    """`search` can exclude paths, and is told what was passed over."""
    found, search = Inputs([], []), search or Search()
    for file in search.read(names, resolve, found.errors):
        objects, errors = objects_in(file.documents, strict=not file.in_folder)
        if file.in_folder:  # a chart's values can have a key `kind` too
            objects = [each for each in objects if not each.raw.keys().isdisjoint(("apiVersion", "metadata", "spec"))]
            if not objects and not errors:
                search.passed_over[file.name] = Skip.NO_MANIFEST
        found.objects.extend(objects)
        found.errors.extend(errors)
    return found
