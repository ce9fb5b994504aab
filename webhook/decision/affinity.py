"""Required node affinity that we add to a pod."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from webhook import limits
from webhook.decision.record import signature_of
from webhook.kube.selectors import Term, is_empty
from webhook.kube.wire import NodeSelectorTerm


class Affinity(NamedTuple):
    """A node must meet one of the alternatives."""

    alternatives: tuple[Term, ...]
    signature: str  # empty with several alternatives, whose product can't be taken apart again

    @classmethod
    def of(cls, *alternatives: Term) -> Self:
        only = [need.expression() for need in alternatives[0]] if len(alternatives) == 1 else None
        return cls(tuple(map(tuple, alternatives)), signature_of(only) if only else "")

    def __hash__(self) -> int:
        return hash(self.signature)  # a fence has a hundred values, and is looked up for each pod

    def fits(self, terms: Sequence[NodeSelectorTerm] | None) -> bool:
        return len(terms or [None]) * len(self.alternatives) <= limits.AFFINITY_TERMS

    def added_to(self, terms: Sequence[NodeSelectorTerm] | None) -> list[NodeSelectorTerm]:
        """ANDed into each of the author's terms, keeping their order."""
        if terms is None:
            return [{"matchExpressions": [need.expression() for need in each]} for each in self.alternatives]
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
