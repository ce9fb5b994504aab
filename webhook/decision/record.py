"""The annotation in which a patched pod records what was done, and the fence that it lets us find again."""

import zlib
from collections.abc import Sequence

from webhook.kube import Json
from webhook.kube.selectors import is_empty

RECORD = "accelgate.io/applied"
FENCE = "fence"

_ANNOTATION_BYTES = 256 * 1024  # what the API server allows a pod in all


def parse_record(text: str) -> dict[str, str]:
    return {name: detail for name, _, detail in (part.partition("=") for part in text.split("; ", 8)) if detail}


def format_record(entries: dict[str, str]) -> str:
    return "; ".join([f"{name}={detail}" for name, detail in entries.items()])


def has_room(annotations: Json, record: str) -> bool:
    others = "".join([key + (value or "") for key, value in annotations.items() if key != RECORD])
    return len(others.encode()) + len(RECORD) + len(record.encode()) <= _ANNOTATION_BYTES


def fence_signature(expressions: Sequence[Json]) -> str:
    """The keys, for people, and a checksum that tells our expressions from an author's own on the same keys."""
    text = ";".join([f"{it.get('key')} {it.get('operator')} {','.join(it.get('values') or ())}" for it in expressions])
    return f"{','.join([str(it.get('key')) for it in expressions])}@{zlib.crc32(text.encode()):08x}"


def without_fence(terms: list[Json], signature: str) -> list[Json] | None:
    """The terms as they were before we fenced the pod."""
    keys = signature.rpartition("@")[0].split(",", 256)
    lifted = [(term, _lift(term, keys, signature)) for term in terms]
    # A term with nothing else in it is one that we created.
    kept = [after for before, after in lifted if after is before or not is_empty(after)]
    return kept if kept or not terms else None


def _lift(term: Json, keys: list[str], signature: str) -> Json:
    expressions = term.get("matchExpressions") or []
    if len(set(keys)) < len(keys):  # we never write such a record, and searching for one would be quadratic
        return term
    for start in reversed(range(len(expressions) - len(keys) + 1)):
        if all(expressions[start + offset].get("key") == key for offset, key in enumerate(keys)):
            end = start + len(keys)
            if fence_signature(expressions[start:end]) == signature:
                rest = expressions[:start] + expressions[end:]
                others = {key: value for key, value in term.items() if key != "matchExpressions"}
                return {**others, "matchExpressions": rest} if rest else others
    return term
