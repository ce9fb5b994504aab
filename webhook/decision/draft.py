"""A pod under decision: what its author wrote, and the changes made to it so far."""

from collections.abc import Iterable, Sequence

from webhook import limits
from webhook.decision.record import AFFINITY, FENCE, POOLS, RECORD, format_record, has_room, parse_record, without_ours
from webhook.decision.result import Decision, Reason, Verdict
from webhook.kube import Json, dig
from webhook.kube.patch import Patch
from webhook.kube.pods import DAEMONSET_CONTROLLER, Container, owned_by_daemonset
from webhook.kube.selectors import PREFERRED, REQUIRED, Selection, is_empty, required_terms
from webhook.kube.taints import Taint, Tolerations
from webhook.text import listed

_MOST_RECORDED = 6
_NODE_AFFINITY = ("spec", "affinity", "nodeAffinity")
# The second name is the one that a controller manager without per-controller credentials has.
_DAEMONSET_REQUESTERS = (DAEMONSET_CONTROLLER, "system:kube-controller-manager")


class Draft:
    def __init__(self, pod: Json, namespace: str, requester: str) -> None:
        self.namespace = namespace
        self.requester = requester
        self.spec: Json = pod["spec"]
        self.metadata: Json = pod.get("metadata") or {}
        self.annotations: Json = self.metadata.get("annotations") or {}
        # Anyone can write an ownerReference.
        self.from_daemonset = requester in _DAEMONSET_REQUESTERS and owned_by_daemonset(self.metadata)
        self.tolerations = Tolerations(self.spec.get("tolerations") or ())
        self.reasons: list[Reason] = []

        self._patch = Patch(pod)
        self._added_tolerations: list[Json] = []
        self._limited: list[str] = []
        self._record = parse_record(self.annotations[RECORD]) if self.annotations.get(RECORD) else {}
        self._submitted_terms = self.terms = required_terms(self.spec)
        # A pod is judged without our own affinity, which is put back only if it still fits the pod.
        for entry in (FENCE, AFFINITY) if self._record else ():
            if (signature := self._record.pop(entry, None)) and self.terms:
                self.terms = without_ours(self.terms, signature)
                self._record.pop(POOLS, None)
        self.selection = Selection.of(self.spec, self.terms)

    @property
    def service_account(self) -> str:
        return self.spec.get("serviceAccountName") or self.spec.get("serviceAccount") or "default"

    def note(self, code: str, field: str, cause: str, fix: str = "") -> None:
        self.reasons.append(Reason(code, field, cause, fix))

    def record(self, name: str, detail: str) -> None:
        self._record[name] = detail

    def tolerate(self, taints: Iterable[Taint]) -> None:
        for taint in taints:
            if not self.tolerations.tolerate(taint):
                self._added_tolerations.append(taint.toleration())
                self.tolerations.extend(self._added_tolerations[-1:])

    def append_tolerations(self, tolerations: list[Json]) -> None:
        """For ones that the pod is known to lack, and that nothing will look up."""
        self._added_tolerations += tolerations

    def set_amount(self, container: Container, side: str, resource: str, amount: object) -> None:
        self._patch.set(("spec", container.group, container.position, "resources", side, resource), amount)
        self._limited.append(resource)

    def can_require(self, alternatives: int = 1) -> bool:
        return len(self.terms or [None]) * alternatives <= limits.AFFINITY_TERMS

    def require(self, alternatives: Sequence[list[Json]]) -> None:
        """AND "one of these lists of expressions" into each of the author's terms, keeping their order."""
        if self.terms is None:
            self.terms = [{"matchExpressions": expressions} for expressions in alternatives]
            return
        self.terms = [
            {**term, "matchExpressions": [*(term.get("matchExpressions") or ()), *added]} if added else term
            for term in self.terms
            for added in ([[]] if is_empty(term) else alternatives)
        ]

    def prefer(self, expression: Json) -> None:
        current = dig(self.spec, "affinity", "nodeAffinity", PREFERRED)
        for term in current or ():
            if any(own.get("key") == expression["key"] for own in dig(term, "preference", "matchExpressions") or ()):
                return
        term = {"weight": 1, "preference": {"matchExpressions": [expression]}}
        self._patch.extend((*_NODE_AFFINITY, PREFERRED), current, [term])
        self.record("prefers", expression["key"])

    def finish(self, verdict: Verdict) -> Decision:
        patch = self._patch
        if added := self._added_tolerations:
            patch.extend(("spec", "tolerations"), self.spec.get("tolerations"), added)
            more = f" and {len(added) - _MOST_RECORDED} more" if len(added) > _MOST_RECORDED else ""
            self.record("tolerations", ", ".join([each["key"] for each in added[:_MOST_RECORDED]]) + more)
        if self._limited:
            self.record("limits", listed(self._limited))
        if self.terms != self._submitted_terms:
            if self.terms is None:
                patch.remove((*_NODE_AFFINITY, REQUIRED))
            else:
                patch.set((*_NODE_AFFINITY, REQUIRED, "nodeSelectorTerms"), self.terms)
        if patch.operations:
            record = format_record(self._record) or "lifted=affinity"
            if has_room(self.annotations, len(record.encode())):
                patch.set(("metadata", "annotations", RECORD), record)
        return Decision(verdict, self.reasons, patch.operations)
