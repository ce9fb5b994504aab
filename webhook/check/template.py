"""A pod as a workload spells it, with the values that a template leaves to be filled in."""

import re
from dataclasses import dataclass, field
from typing import Any

from webhook.kube import Json

SCHEDULING_FIELDS = ("nodeSelector", "tolerations", "affinity")

_PLACEHOLDER = re.compile(r"\$[{(A-Za-z_]|\{\{|%\{|<[A-Za-z_%]")


@dataclass
class Template:
    path: str  # where it is in its object
    metadata: Any = None
    spec: Any = None
    unknown: str = ""  # why its pod can't be worked out
    doubt: str = ""  # why a rejection might be wrong
    gets_devices: str = ""  # why it has devices although it may show none
    # Where changes are written back. The containers in `spec` are the object's own dicts.
    spec_home: Json = field(default_factory=dict)
    metadata_home: Json = field(default_factory=dict)
    annotations_inline: bool = False  # `annotations` is a key of the home, not of its `metadata`
    container_homes: dict[str, Json] = field(default_factory=dict)  # by name, for those that are not


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def pick(source: Json, *keys: str) -> Json:
    return {key: source[key] for key in keys if source.get(key)}


def merged_metadata(*sources: Any) -> Json:
    """The labels and annotations of each source, a later one winning."""
    return {
        kind: {key: value for source in sources for key, value in mapping(mapping(source).get(kind)).items()}
        for kind in ("labels", "annotations")
    }


def is_placeholder(value: object) -> bool:
    """Ask only of fields whose real values can't have these signs: a command line can."""
    return isinstance(value, str) and _PLACEHOLDER.search(value) is not None


def without_placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_placeholders(item) for key, item in value.items() if not is_placeholder(item)}
    if isinstance(value, list):
        return [without_placeholders(item) for item in value if not is_placeholder(item)]
    return value
