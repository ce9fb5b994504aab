"""Required node affinity that we add to a pod."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from webhook import limits
from webhook.decision.record import MOST_SIGNED, signature_of
from webhook.kube.selectors import Term, is_empty
from webhook.kube.wire import NodeSelectorTerm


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
