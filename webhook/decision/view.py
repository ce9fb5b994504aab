"""A read-only view of a pod as its author wrote it."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import orjson

from webhook.capacity.budget import Budget
from webhook.capacity.needs import Needs
from webhook.decision.record import (
    MODEL,
    MODEL_AFFINITY,
    OPENED,
    OUR_AFFINITY,
    POOLS,
    RECORD,
    RESCUED,
    SOFT_FENCE,
    TAKEN_OUT,
    Affinity,
    TakenOut,
    parse_record,
    without_ours,
    without_soft_fence,
)
from webhook.decision.result import ENFORCE, REDIRECT
from webhook.decision.size import is_too_long, steps_to_read
from webhook.kube import Json, dig
from webhook.kube.pods import DAEMONSET_CONTROLLER, GROUPS, owned_by_daemonset, pod_requests, workload_of
from webhook.kube.selectors import ANYWHERE, PREFERRED, Selection, required_terms
from webhook.kube.taints import Taint, Tolerations
from webhook.kube.wire import Metadata, NodeSelectorTerm, PodSpec

# The second name is the one that a controller manager without per-controller credentials has.
DAEMONSET_REQUESTERS = (DAEMONSET_CONTROLLER, "system:kube-controller-manager")


class PodView(NamedTuple):
    namespace: str
    requester: str | None  # None where it can't be known: a running pod doesn't say who created it
    metadata: Metadata
    spec: PodSpec
    annotations: Mapping[str, str]
    from_daemonset: bool
    tolerations: Tolerations
    # These undo what we added or took out before, which is done again only if it still fits the pod.
    terms: list[NodeSelectorTerm] | None
    selection: Selection
    preferences: list[Json]  # of its node affinity
    record: Mapping[str, str]
    redirects: bool  # whether its namespace is in the mode `redirect`
    now: float
    is_too_long: bool  # its choice of nodes was not read, so `selection` allows any node
    budget: Budget  # of the whole review

    @property
    def node_selector(self) -> dict[str, str]:
        return {need.key: need.values[0] for need in self.selection.selector}

    @property
    def workload(self) -> tuple[str, str] | None:
        return workload_of(self.metadata)

    @property
    def service_account(self) -> str:
        return self.spec.get("serviceAccountName") or self.spec.get("serviceAccount") or "default"

    @property
    def authors_tolerations(self) -> Tolerations:
        if OPENED not in self.record:
            return self.tolerations
        taints = map(Taint.parse, self.record[OPENED].split(",", 64))
        ours = [
            taint._replace(value=value).toleration() for taint in taints for value in (taint.value, taint.value or None)
        ]
        return Tolerations(each for each in self.spec.get("tolerations") or () if each not in ours)

    @property
    def takes_affinity(self) -> bool:
        """Affinity on a pod whose node is settled can only make it fail there."""
        return not self.from_daemonset and not self.spec.get("nodeName")

    def has_room_for(self, affinity: Affinity) -> bool:
        """Whether this required affinity can be added to the pod's own."""
        return not self.is_too_long and affinity.fits(self.terms)

    def is_worth_fitting(self) -> bool:
        """Whether the review's budget allows asking where the pod fits. Asking this spends some of it."""
        return not self.is_too_long and self.budget.spend(steps_to_read(self.spec))

    def likeness(self, *context: Hashable) -> int:
        """The same for pods that have the same `needs`."""
        spec = self.spec
        read = [spec.get("resources"), spec.get("overhead"), spec.get("os"), spec.get("tolerations")]
        for group in GROUPS:
            for container in spec.get(group) or ():
                read.append((group, container.get("resources"), container.get("restartPolicy")))
        selection = "" if self.selection is ANYWHERE else repr(self.selection)
        return hash((orjson.dumps(read), selection, context))

    def needs(self, added: Iterable[tuple[str, float]] = (), tolerations: Tolerations | None = None) -> Needs:
        """With the requests that we add. Its volumes and its neighbours are left out."""
        requests = pod_requests(self.spec) | dict(added)
        os = dig(self.spec, "os", "name") or ""
        return Needs(requests, self.selection, tolerations or self.tolerations, os, budget=self.budget)


def view_of(raw: Json, namespace: str, requester: str | None, mode: str = ENFORCE, now: float = 0) -> PodView:
    spec: PodSpec = raw["spec"]
    metadata: Metadata = raw.get("metadata") or {}
    annotations = metadata.get("annotations") or {}
    selector = spec.get("nodeSelector") or {}
    terms = required_terms(spec)
    preferences = (dig(spec, "affinity", "nodeAffinity", PREFERRED) or []) if "affinity" in spec else []
    record: dict[str, str] = {}
    rest_of_record = record

    if RECORD in annotations or TAKEN_OUT in annotations:
        record = parse_record(annotations.get(RECORD) or "")
        if signature := record.pop(SOFT_FENCE, None):
            preferences = without_soft_fence(preferences, signature)
            record.pop(RESCUED, None)
        selector, terms, rest_of_record = _as_written(spec, annotations, record)

    selection, too_long = ANYWHERE, False
    if selector or terms is not None:
        too_long = is_too_long(selector, terms)
        if too_long:  # then it is left exactly as it is stored
            terms, rest_of_record = required_terms(spec), record
            annotations = {key: value for key, value in annotations.items() if key != TAKEN_OUT}
        else:
            selection = Selection.of({"nodeSelector": selector}, terms)

    # Anyone can write an ownerReference.
    from_daemonset = requester in DAEMONSET_REQUESTERS and owned_by_daemonset(metadata)
    tolerations = Tolerations(spec.get("tolerations") or ())
    redirects = mode == REDIRECT
    return PodView(
        namespace,
        requester,
        metadata,
        spec,
        annotations,
        from_daemonset,
        tolerations,
        terms,
        selection,
        preferences,
        rest_of_record,
        redirects,
        now,
        too_long,
        Budget(),
    )


def _as_written(
    spec: PodSpec, annotations: Mapping[str, str], record: dict[str, str]
) -> tuple[dict[str, str], list[NodeSelectorTerm] | None, dict[str, str]]:
    """Return the pod's selector and required terms without our changes, and the record without those changes."""
    selector, terms = spec.get("nodeSelector") or {}, required_terms(spec)
    if annotations.get(TAKEN_OUT):
        taken_out = TakenOut.parse(annotations[TAKEN_OUT])
        selector = {**taken_out.labels, **selector}
        terms = terms and taken_out.put_back_into(terms)
    rest = dict(record)
    for entry in OUR_AFFINITY if record else ():
        if (signature := rest.pop(entry, None)) and terms:
            terms = without_ours(terms, signature)
            rest.pop(MODEL if entry == MODEL_AFFINITY else POOLS, None)
    return selector, terms, rest
