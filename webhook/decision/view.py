"""A read-only view of a pod as its author wrote it.

A pod can come before accelgate more than once: the API server calls again after another webhook has changed it, and
the scan judges running pods. So the view undoes the node affinity that the pod's record says we added, and puts back
what we took out. The rules then see the same pod each time, and a change is made again only if it still applies.
"""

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

_MOST_OPENED = 64  # taints that are read from a record, which anyone can write


class PodView(NamedTuple):
    namespace: str
    requester: str | None  # None where it can't be known: a running pod doesn't say who created it
    metadata: Metadata
    spec: PodSpec  # as it is stored, with any earlier changes of ours
    annotations: Mapping[str, str]
    from_daemonset: bool
    tolerations: Tolerations
    # The next four are without our earlier changes.
    terms: list[NodeSelectorTerm] | None  # of its required node affinity
    selection: Selection  # its nodeSelector and those terms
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
        """The pod's tolerations, without those that we added for a taint that also reserves a pool."""
        if OPENED not in self.record:
            return self.tolerations
        ours = []
        for text in self.record[OPENED].split(",", _MOST_OPENED):
            taint = Taint.parse(text)
            ours.append(taint.toleration())
            if not taint.value:  # the record spells an empty value and any value alike
                ours.append(taint._replace(value=None).toleration())
        stored = self.spec.get("tolerations") or ()
        return Tolerations(toleration for toleration in stored if toleration not in ours)

    @property
    def takes_affinity(self) -> bool:
        """Whether node affinity may be added. On a pod whose node is settled, it can only make the pod fail there."""
        return not self.from_daemonset and not self.spec.get("nodeName")

    def has_room_for(self, affinity: Affinity) -> bool:
        """Return whether this required affinity can be added to the pod's own."""
        return not self.is_too_long and affinity.fits(self.terms)

    def is_worth_fitting(self) -> bool:
        """Return whether the review's budget allows asking where the pod fits. Asking this spends some of it."""
        return not self.is_too_long and self.budget.spend(steps_to_read(self.spec))

    def cache_key(self, *context: Hashable) -> int:
        """Return a number that is the same for pods with the same `needs` and the same context."""
        spec = self.spec
        fields: list[object] = [spec.get("resources"), spec.get("overhead"), spec.get("os"), spec.get("tolerations")]
        for group in GROUPS:
            for container in spec.get(group) or ():
                fields.append((group, container.get("resources"), container.get("restartPolicy")))
        selection = "" if self.selection is ANYWHERE else repr(self.selection)
        return hash((orjson.dumps(fields), selection, context))

    def needs(self, added: Iterable[tuple[str, float]] = (), tolerations: Tolerations | None = None) -> Needs:
        """Return what the pod needs of a node, with the requests that we add. Volumes and neighbours are left out."""
        return Needs(
            requests=pod_requests(self.spec) | dict(added),
            selection=self.selection,
            tolerations=tolerations or self.tolerations,
            os=dig(self.spec, "os", "name") or "",
            budget=self.budget,
        )


def view_of(raw: Json, namespace: str, requester: str | None, mode: str = ENFORCE, now: float = 0) -> PodView:
    spec: PodSpec = raw["spec"]
    metadata: Metadata = raw.get("metadata") or {}
    annotations = metadata.get("annotations") or {}
    selector = spec.get("nodeSelector") or {}
    terms = None
    preferences: list[Json] = []
    if "affinity" in spec:
        terms = required_terms(spec)
        preferences = dig(spec, "affinity", "nodeAffinity", PREFERRED) or []

    # Undo our earlier changes.
    stored_record = parse_record(annotations[RECORD]) if annotations.get(RECORD) else {}
    if SOFT_FENCE in stored_record:
        preferences = without_soft_fence(preferences, stored_record.pop(SOFT_FENCE))
        stored_record.pop(RESCUED, None)
    if annotations.get(TAKEN_OUT):
        taken_out = TakenOut.parse(annotations[TAKEN_OUT])
        selector = {**taken_out.labels, **selector}
        if terms:
            terms = taken_out.put_back_into(terms)
    record = stored_record
    if stored_record:
        terms, record = _without_our_affinity(terms, stored_record)

    selection = ANYWHERE
    too_long = False
    if selector or terms is not None:
        too_long = is_too_long(selector, terms)
        if too_long:
            # Its choice of nodes is left exactly as it is stored.
            terms = required_terms(spec)
            record = stored_record
            annotations = {key: value for key, value in annotations.items() if key != TAKEN_OUT}
        else:
            selection = Selection.of({"nodeSelector": selector}, terms)

    # Anyone can write an ownerReference, so the requester must agree with it.
    from_daemonset = requester in DAEMONSET_REQUESTERS and owned_by_daemonset(metadata)
    tolerations = Tolerations(spec.get("tolerations") or ())
    redirects = mode == REDIRECT
    # Every review comes through here, and keywords would double the cost of this call.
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
        record,
        redirects,
        now,
        too_long,
        Budget(),
    )


def _without_our_affinity(
    terms: list[NodeSelectorTerm] | None, record: dict[str, str]
) -> tuple[list[NodeSelectorTerm] | None, dict[str, str]]:
    """Return the required terms without the expressions that we added, and the record without their entries."""
    rest = dict(record)
    for entry in OUR_AFFINITY:
        signature = rest.pop(entry, None)
        if signature and terms:
            terms = without_ours(terms, signature)
            description = MODEL if entry == MODEL_AFFINITY else POOLS
            rest.pop(description, None)
    return terms, rest
