"""The annotation in which a patched pod records what was done, which lets us find our own affinity again."""

import zlib
from collections.abc import Mapping, Sequence

from webhook import limits
from webhook.kube.selectors import is_empty
from webhook.kube.wire import Expression, NodeSelectorTerm

RECORD = "accelgate.io/applied"
FENCE, POOLS, AFFINITY = "fence", "pools", "affinity"
OPENED = "opened"  # the tolerations that we added although a reserved pool has their taint
OUR_AFFINITY = (FENCE, AFFINITY)  # the entries that hold a signature

_ANNOTATION_BYTES = 256 * 1024  # what the API server allows a pod in all


def parse_record(text: str) -> dict[str, str]:
    return {name: detail for name, _, detail in (part.partition("=") for part in text.split("; ", 8)) if detail}


def format_record(entries: dict[str, str]) -> str:
    return "; ".join([f"{name}={detail}" for name, detail in entries.items()])


def has_room(annotations: Mapping[str, str], size: int) -> bool:
    if not annotations:
        return True
    others = "".join([key + (value or "") for key, value in annotations.items() if key != RECORD])
    return len(others.encode()) + len(RECORD) + size <= _ANNOTATION_BYTES


def signature_of(expressions: Sequence[Expression]) -> str:
    """The keys, for people, and a checksum that tells our expressions from an author's own on the same keys."""
    text = ";".join([f"{it.get('key')} {it.get('operator')} {','.join(it.get('values') or ())}" for it in expressions])
    return f"{','.join([str(it.get('key')) for it in expressions])}@{zlib.crc32(text.encode()):08x}"


def without_ours(terms: list[NodeSelectorTerm], signature: str) -> list[NodeSelectorTerm] | None:
    """The terms as they were before we added these expressions."""
    keys = signature.rpartition("@")[0].split(",", 256)
    if len(set(keys)) < len(keys) or len(terms) > limits.AFFINITY_TERMS:  # not ours, and slow to search
        return terms
    lifted = [(term, _lift(term, keys, signature)) for term in terms]
    # A term with nothing else in it is one that we created.
    kept = [after for before, after in lifted if after is before or not is_empty(after)]
    return kept if kept or not terms else None


def _lift(term: NodeSelectorTerm, keys: list[str], signature: str) -> NodeSelectorTerm:
    expressions = term.get("matchExpressions") or []
    for start in reversed(range(len(expressions) - len(keys) + 1)):
        if all(expressions[start + offset].get("key") == key for offset, key in enumerate(keys)):
            end = start + len(keys)
            if signature_of(expressions[start:end]) == signature:
                lifted: NodeSelectorTerm = {**term, "matchExpressions": expressions[:start] + expressions[end:]}
                if not lifted["matchExpressions"]:
                    del lifted["matchExpressions"]
                return lifted
    return term
