"""A read-only view of a pod as its author wrote it."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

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
    TakenOut,
    parse_record,
    without_ours,
    without_soft_fence,
)
from webhook.decision.result import ENFORCE, REDIRECT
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

    def likeness(self, *context: Hashable) -> int:
        """The same for pods that have the same `needs`."""
        spec, selection = self.spec, "" if self.selection is ANYWHERE else repr(self.selection)
        sizes = [[(it.get("resources"), it.get("restartPolicy")) for it in spec.get(group) or ()] for group in GROUPS]
        return hash((repr([sizes, *map(spec.get, ("resources", "overhead", "os", "tolerations"))]), selection, context))

    def needs(self, added: Iterable[tuple[str, float]] = (), tolerations: Tolerations | None = None) -> Needs:
        """With the requests that we add. Its volumes and its neighbours are left out."""
        requests = pod_requests(self.spec) | dict(added)
        return Needs(requests, self.selection, tolerations or self.tolerations, dig(self.spec, "os", "name") or "")


def view_of(raw: Json, namespace: str, requester: str | None, mode: str = ENFORCE, now: float = 0) -> PodView:
    spec: PodSpec = raw["spec"]
    metadata: Metadata = raw.get("metadata") or {}
    annotations = metadata.get("annotations") or {}
    written, terms, record = spec, required_terms(spec), {}
    preferences = dig(spec, "affinity", "nodeAffinity", PREFERRED) or []
    if annotations.get(TAKEN_OUT):
        taken_out = TakenOut.parse(annotations[TAKEN_OUT])
        written = {"nodeSelector": {**taken_out.labels, **(spec.get("nodeSelector") or {})}}
        terms = terms and taken_out.put_back_into(terms)
    if annotations.get(RECORD):
        record = parse_record(annotations[RECORD])
        for entry in OUR_AFFINITY:
            if (signature := record.pop(entry, None)) and terms:
                terms = without_ours(terms, signature)
                record.pop(MODEL if entry == MODEL_AFFINITY else POOLS, None)
        if signature := record.pop(SOFT_FENCE, None):
            preferences = without_soft_fence(preferences, signature)
            record.pop(RESCUED, None)
    return PodView(
        namespace,
        requester,
        metadata,
        spec,
        annotations,
        requester in DAEMONSET_REQUESTERS and owned_by_daemonset(metadata),  # anyone can write an ownerReference
        Tolerations(spec.get("tolerations") or ()),
        terms,
        Selection.of(written, terms),
        preferences,
        record,
        mode == REDIRECT,
        now,
    )
