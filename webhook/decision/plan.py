"""A plan of what to add to a pod, and the JSON Patch that adds it. A patch shares nothing with the policy."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.decision.record import (
    ACCELERATOR_LABEL,
    PACKED,
    RECORD,
    SEEN,
    TAKEN_OUT,
    Affinity,
    TakenOut,
    format_record,
    has_room,
    without_packing_term,
)
from webhook.decision.result import Reason, Verdict
from webhook.decision.view import PodView
from webhook.kube import Json, dig
from webhook.kube.patch import Patch
from webhook.kube.pods import Container, Side
from webhook.kube.selectors import PREFERRED, REQUIRED, Requirement, required_terms
from webhook.kube.taints import Taint, tolerations_of
from webhook.kube.wire import NodeSelectorTerm
from webhook.text import listed

_MOST_RECORDED = 6
_RECORD_PATH = ("metadata", "annotations", RECORD)
_TAKEN_OUT_PATH = ("metadata", "annotations", TAKEN_OUT)
NODE_SELECTOR = ("spec", "nodeSelector")
NODE_AFFINITY = ("spec", "affinity", "nodeAffinity")
PREFERRED_PODS = ("spec", "affinity", "podAffinity", PREFERRED)
PACKING_LABEL = ("metadata", "labels", ACCELERATOR_LABEL)


class Amount(NamedTuple):
    container: Container
    side: Side
    resource: str
    quantity: object


class Packing(NamedTuple):
    label: str = ""  # the accelerator's name
    term: Json | None = None  # of preferred pod affinity


class Plan(NamedTuple):
    amounts: Sequence[Amount] = ()
    taints: Sequence[Taint] = ()  # to tolerate, unless the pod does already
    required: Sequence[Affinity] = ()
    preferred: Requirement | None = None
    record: Sequence[tuple[str, str]] = ()  # what the record should say of the affinity
    taken_out: TakenOut | None = None
    packing: Packing | None = None  # None leaves what the pod has from us, and an empty one takes that away
    soft_fence: Sequence[Json] = ()  # node preferences, to go ahead of the pod's own

    def selector_for(self, pod: PodView) -> dict[str, str]:
        gone = self.taken_out.labels if self.taken_out else {}
        return {key: value for key, value in pod.node_selector.items() if key not in gone}

    def terms_for(self, pod: PodView) -> list[NodeSelectorTerm] | None:
        terms = pod.terms
        for affinity in self.required:
            terms = affinity.added_to(terms)
        return self.taken_out.removed_from(terms) if self.taken_out and terms else terms


class Judgement(NamedTuple):
    verdict: Verdict
    reasons: list[Reason]
    plan: Plan | None = None  # None leaves the pod exactly as it is, with whatever we added to it before


def patch_for(raw: Json, pod: PodView, plan: Plan) -> list[Json]:
    patch, record = Patch(raw), {**pod.record}
    record.update(plan.record)
    for container, side, resource, quantity in plan.amounts:
        patch.set(("spec", container.group, container.position, "resources", side, resource), quantity)
    if plan.preferred:
        record["prefers"] = plan.preferred.key
    if plan.soft_fence or plan.preferred or "affinity" in pod.spec:
        _set_preferences(patch, pod, plan)
    if plan.taints and (lacking := pod.tolerations.lacking(plan.taints)):
        patch.extend(("spec", "tolerations"), pod.spec.get("tolerations"), tolerations_of(lacking))
        record["tolerations"] = _keys(lacking, record.get("tolerations", ""))
    if plan.amounts:
        record["limits"] = listed(amount.resource for amount in plan.amounts)

    if plan.taken_out or TAKEN_OUT in pod.annotations:
        _take_out_or_put_back(patch, pod, plan)
    if (terms := plan.terms_for(pod)) != required_terms(pod.spec):
        if terms is None:
            patch.remove((*NODE_AFFINITY, REQUIRED))
        else:
            patch.set((*NODE_AFFINITY, REQUIRED, "nodeSelectorTerms"), terms)

    if plan.packing and (plan.packing.label or PACKED in record):
        _pack_or_unpack(patch, raw, plan.packing, record)

    if patch.operations:
        record.pop(SEEN, None)  # any record shows that we have seen the pod
        text = format_record(record) or "lifted=affinity"
        if has_room(pod.annotations, len(text.encode())):
            patch.set(_RECORD_PATH, text)
    return patch.operations


def _set_preferences(patch: Patch, pod: PodView, plan: Plan) -> None:
    path = (*NODE_AFFINITY, PREFERRED)
    stored = dig(pod.spec, *path[1:]) or []
    first = [*plan.soft_fence, *pod.preferences]
    last = [{"weight": 1, "preference": {"matchExpressions": [plan.preferred.expression()]}}] if plan.preferred else []
    if first != stored:
        patch.set_or_remove(path, first + last)
    elif last:
        patch.extend(path, stored, last)


def _take_out_or_put_back(patch: Patch, pod: PodView, plan: Plan) -> None:
    selector, stored = plan.selector_for(pod), pod.spec.get("nodeSelector") or {}
    if selector.keys() != stored.keys():
        patch.set_or_remove(NODE_SELECTOR, selector)
    text = plan.taken_out.text() if plan.taken_out else ""
    if text != (pod.annotations.get(TAKEN_OUT) or ""):
        patch.set_or_remove(_TAKEN_OUT_PATH, text)


def _pack_or_unpack(patch: Patch, raw: Json, packing: Packing, record: dict[str, str]) -> None:
    terms = without_packing_term(raw["spec"], record) + ([packing.term] if packing.term else [])
    for path, wanted in ((PREFERRED_PODS, terms), (PACKING_LABEL, packing.label)):
        if (wanted or None) != (dig(raw, *path) or None):
            patch.set_or_remove(path, wanted)
    if packing.label:
        record[PACKED] = packing.label
    else:
        del record[PACKED]


def mark_as_seen(raw: Json) -> list[Json]:
    """The backstop runs before the validating call, and stands aside for a pod with a record."""
    patch = Patch(raw)
    annotations, mark = dig(raw, "metadata", "annotations") or {}, f"{SEEN}=true"
    if RECORD not in annotations and has_room(annotations, len(mark)):
        patch.set(_RECORD_PATH, mark)
    return patch.operations


def _keys(taints: list[Taint], recorded: str) -> str:
    """Return the record's entry for these taints, and for those that were tolerated earlier."""
    if recorded.endswith(" more"):  # which stands for every toleration that the pod has
        return recorded
    keys = [*filter(None, recorded.split(", ")), *(taint.key for taint in taints)]
    more = f" and {len(keys) - _MOST_RECORDED} more" if len(keys) > _MOST_RECORDED else ""
    return ", ".join(keys[:_MOST_RECORDED]) + more
