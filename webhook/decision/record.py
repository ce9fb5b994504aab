"""What we add to a pod's choice of nodes or take out of it, and the annotations by which we can undo that."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import orjson

from webhook import limits
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.schema import EXPRESSIONS, STRINGS, conform
from webhook.kube.selectors import PREFERRED, Requirement, Term, is_empty
from webhook.kube.wire import Expression, NodeSelectorTerm, PodSpec

RECORD = "accelgate.io/applied"
TAKEN_OUT = "accelgate.io/taken-out"
FENCE, POOLS, AFFINITY = "fence", "pools", "affinity"
SOFT_FENCE = "soft-fence"  # the signature of the preference that stands in for a fence
RESCUED = "rescued"  # its fence is soft because its service was down
KEPT = "kept"  # the required affinity that a redirected pod gets besides its fence
OPENED = "opened"  # the tolerations that we added although a reserved pool has their taint
MODEL, MODEL_AFFINITY = "model", "types"
PACKED = "packed"  # the pod has this label from us, and mostly a preference for other pods that have it
ACCELERATOR_LABEL = "accelgate.io/accelerator"
SEEN = "seen"  # on a pod that we left as it is, and that the backstop would otherwise deny
MOST_SIGNED = 8  # alternatives
OUR_AFFINITY = (FENCE, KEPT, AFFINITY, MODEL_AFFINITY)  # the entries that hold the signature of a required affinity

_ANNOTATION_BYTES = 256 * 1024  # what the API server allows a pod in all
_TAKEN_OUT_SCHEMA = {
    "nodeSelector": STRINGS,
    "affinity": [{"term": int, "position": int, "expression": EXPRESSIONS[0]}],
}


def parse_record(text: str) -> dict[str, str]:
    return {name: detail for name, _, detail in (part.partition("=") for part in text.split("; ", 12)) if detail}


def format_record(entries: dict[str, str]) -> str:
    return "; ".join([f"{name}={detail}" for name, detail in entries.items()])


def has_room(annotations: Mapping[str, str], size: int) -> bool:
    if not annotations:
        return size <= _ANNOTATION_BYTES
    others = "".join([key + (value or "") for key, value in annotations.items() if key not in (RECORD, TAKEN_OUT)])
    return len(others.encode()) + len(RECORD) + size <= _ANNOTATION_BYTES


def signature_of(expressions: Sequence[Expression]) -> str:
    """The keys, for people, and a checksum that tells our expressions from an author's own on the same keys."""
    text = ";".join([f"{it.get('key')} {it.get('operator')} {','.join(it.get('values') or ())}" for it in expressions])
    return f"{','.join([str(it.get('key')) for it in expressions])}@{zlib.crc32(text.encode()):08x}"


def without_ours(terms: list[NodeSelectorTerm], signatures: str) -> list[NodeSelectorTerm] | None:
    """The terms as they were before we added these expressions. With alternatives, each term was copied for each."""
    alternatives = [(each, each.rpartition("@")[0].split(",", 256)) for each in signatures.split("|", MOST_SIGNED)]
    if len(terms) > limits.AFFINITY_TERMS or any(len(set(keys)) < len(keys) for _, keys in alternatives):
        return terms  # not ours, and slow to search
    kept = []
    for term in terms:
        expressions = term.get("matchExpressions") or []
        # Ours come after the author's own, which may look the same.
        end, number = max((_end_of(expressions, *each), number) for number, each in enumerate(alternatives))
        if not end:
            kept.append(term)
        elif number == 0:
            rest = expressions[: end - len(alternatives[0][1])] + expressions[end:]
            lifted: NodeSelectorTerm = {**term, "matchExpressions": rest}
            if not rest:
                del lifted["matchExpressions"]
            kept += [] if is_empty(lifted) else [lifted]  # a term with nothing else in it is one that we created
    return kept if kept or not terms else None


def _end_of(expressions: list[Expression], signature: str, keys: list[str]) -> int:
    """Where the last run of expressions with this signature ends, or 0."""
    for end in range(len(expressions), len(keys) - 1, -1):
        start = end - len(keys)
        same_keys = all(expressions[start + offset].get("key") == key for offset, key in enumerate(keys))
        if same_keys and signature_of(expressions[start:end]) == signature:
            return end
    return 0


def without_soft_fence(preferences: list[Json], signature: str) -> list[Json]:
    """Return a pod's node preferences without those that end in our soft fence."""
    length = signature.count(",") + 1

    def is_ours(term: Json) -> bool:
        expressions = dig(term, "preference", "matchExpressions") or []
        return signature_of(expressions[-length:]) == signature

    return [term for term in preferences if not is_ours(term)]


def without_packing_term(spec: PodSpec, record: Mapping[str, str]) -> list[Json]:
    """The pod's preferred pod affinity as it was before we added to it."""
    terms: list[Json] = dig(spec, "affinity", "podAffinity", PREFERRED) or []
    if PACKED not in record:
        return terms
    ours = {"matchLabels": {ACCELERATOR_LABEL: record[PACKED]}}
    return [term for term in terms if dig(term, "podAffinityTerm", "labelSelector") != ours]


class TakenOut(NamedTuple):
    """What `redirect` takes out of a pod. A later webhook may add a device, and then it is put back."""

    labels: Mapping[str, str] = {}  # of the nodeSelector
    expressions: Sequence[tuple[int, int, Expression]] = ()  # with the number of the term, and the position in it

    @classmethod
    def parse(cls, text: str) -> Self:
        """Anyone can write the annotation. Text that we can't have written says that nothing was taken out."""
        try:
            record = conform(orjson.loads(text), _TAKEN_OUT_SCHEMA) or {}
            found = [(it["term"], it["position"], it["expression"]) for it in record.get("affinity") or ()]
        except (orjson.JSONDecodeError, InputError, KeyError):
            return cls()
        return cls(record.get("nodeSelector") or {}, [each for each in found if None not in each])

    def text(self) -> str:
        entries = [{"term": term, "position": position, "expression": it} for term, position, it in self.expressions]
        record = {key: value for key, value in (("nodeSelector", self.labels), ("affinity", entries)) if value}
        return orjson.dumps(record, option=orjson.OPT_SORT_KEYS).decode() if record else ""

    def removed_from(self, terms: list[NodeSelectorTerm]) -> list[NodeSelectorTerm]:
        gone = {(number, position) for number, position, _ in self.expressions}
        return [
            {**term, "matchExpressions": [it for position, it in enumerate(own) if (number, position) not in gone]}
            if (own := term.get("matchExpressions"))
            else term
            for number, term in enumerate(terms)
        ]

    def put_back_into(self, terms: list[NodeSelectorTerm]) -> list[NodeSelectorTerm]:
        restored = {number: list(term.get("matchExpressions") or ()) for number, term in enumerate(terms)}
        for number, position, expression in self.expressions:
            if restored.get(number):  # it has our fence at least, unless somebody has rewritten the affinity
                restored[number].insert(min(max(position, 0), len(restored[number])), expression)
        return [
            {**term, "matchExpressions": own} if own else term
            for term, own in zip(terms, restored.values(), strict=True)
        ]


class Affinity(NamedTuple):
    """A node must meet one of the alternatives."""

    alternatives: tuple[Term, ...]
    signature: str  # by which it can be lifted again; empty with too many alternatives

    @classmethod
    def of(cls, *alternatives: Term) -> Self:
        signed = [signature_of([need.expression() for need in each]) for each in alternatives if each]
        return cls(tuple(map(tuple, alternatives)), "|".join(signed) if len(signed) <= MOST_SIGNED else "")

    def __hash__(self) -> int:
        return hash(self.signature)  # a fence has a hundred values, and is looked up for each pod

    def fits(self, terms: Sequence[NodeSelectorTerm] | None) -> bool:
        return len(terms or [None]) * len(self.alternatives) <= limits.AFFINITY_TERMS

    def added_to(self, terms: Sequence[NodeSelectorTerm] | None) -> list[NodeSelectorTerm]:
        """ANDed into each of the author's terms, keeping their order."""
        if terms is None:
            return [{"matchExpressions": list(map(Requirement.expression, each))} for each in self.alternatives]
        return [
            {
                **term,
                "matchExpressions": [*(term.get("matchExpressions") or ()), *[need.expression() for need in added]],
            }
            if added
            else term
            for term in terms
            for added in ([()] if is_empty(term) else self.alternatives)
        ]
