"""Says in words what admission changed in a pod, from the record that it left there."""

from collections.abc import Iterator

from webhook.decision.plan import PREFERRED_PODS
from webhook.decision.record import (
    ACCELERATOR_LABEL,
    PACKED,
    RECORD,
    TAKEN_OUT,
    TakenOut,
    parse_record,
)
from webhook.kube import Json, dig
from webhook.kube.wire import Expression
from webhook.text import brief, listed

_PHRASES = {
    "In": "whose {} is {}",
    "NotIn": "whose {} is not {}",
    "Exists": "with {}",
    "DoesNotExist": "without {}",
    "Gt": "whose {} is above {}",
    "Lt": "whose {} is below {}",
}
_MOST_VALUES = 3


def packing_in_words(pod: Json) -> list[str]:
    accelerator = parse_record(dig(pod, "metadata", "annotations", RECORD) or "").get(PACKED)
    if not accelerator:
        return []
    label = f"gets the label {ACCELERATOR_LABEL}={brief(accelerator)}"
    if not (terms := dig(pod, *PREFERRED_PODS)):
        return [label]
    where = "any" if dig(terms[-1], "podAffinityTerm", "namespaceSelector") is not None else "its own"
    return [f"{label}, and prefers a node that has such pods from {where} namespace"]


def taken_out_in_words(pod: Json) -> Iterator[str]:
    labels, expressions = TakenOut.parse(dig(pod, "metadata", "annotations", TAKEN_OUT) or "")
    if labels:
        yield f"loses {listed(f'{key}={value}' for key, value in labels.items())} from its nodeSelector"
    for phrase in dict.fromkeys(phrase(expression) for _, _, expression in expressions):
        yield f"no longer needs a node {phrase}"


def phrase(expression: Expression) -> str:
    values = expression.get("values") or []
    shown = " or ".join(values) if len(values) <= _MOST_VALUES else f"one of {listed(values, _MOST_VALUES)}"
    return _PHRASES.get(expression.get("operator") or "", "with {} {}").format(expression.get("key"), shown)
