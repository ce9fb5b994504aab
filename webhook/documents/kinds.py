"""Notices a misspelt `kind`. Passing over such a Node or Pod would change other verdicts, with no sign of why."""

from collections.abc import Container
from functools import lru_cache
from unicodedata import normalize

from webhook.documents.objects import Object
from webhook.errors import InputError
from webhook.text import nearest

# No real kind of the same apiVersion is nearly one of these.
_KINDS = {
    "v1": ("Node", "Pod", "Namespace"),
    "apps/v1": ("DaemonSet",),
    "policy/v1": ("PodDisruptionBudget",),
    "karpenter.sh/v1": ("NodePool", "NodeClaim"),
}
_LEAST_LIKENESS = 0.85


def misspelt_kind(obj: Object, among: Container[str]) -> InputError | None:
    """Return an error if the object's kind is nearly one of these."""
    meant = _nearest_kind(str(obj.raw.get("apiVersion")), obj.kind)
    if meant is None or meant == obj.kind or meant not in among:
        return None
    return obj.error(f"kind: there is no such kind; did you mean {meant}?")


@lru_cache(maxsize=256)
def _nearest_kind(api_version: str, kind: str) -> str | None:
    return nearest(normalize("NFKC", kind).strip(), _KINDS.get(api_version, ()), cutoff=_LEAST_LIKENESS)
