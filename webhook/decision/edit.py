"""From a plan to a JSON Patch. Nothing in the patch is shared with the policy."""

from webhook.decision.plan import Plan
from webhook.decision.record import RECORD, SEEN, format_record, has_room
from webhook.decision.view import PodView
from webhook.kube import Json, dig
from webhook.kube.patch import Patch
from webhook.kube.selectors import PREFERRED, REQUIRED, required_terms
from webhook.kube.taints import Taint, tolerations_of
from webhook.text import listed

_MOST_RECORDED = 6
_RECORD_PATH = ("metadata", "annotations", RECORD)
NODE_AFFINITY = ("spec", "affinity", "nodeAffinity")


def patch_for(raw: Json, pod: PodView, plan: Plan) -> list[Json]:
    patch, record = Patch(raw), {**pod.record}
    record.update(plan.record)
    for container, side, resource, quantity in plan.amounts:
        patch.set(("spec", container.group, container.position, "resources", side, resource), quantity)
    if plan.preferred:
        term = {"weight": 1, "preference": {"matchExpressions": [plan.preferred.expression()]}}
        patch.extend((*NODE_AFFINITY, PREFERRED), dig(raw, *NODE_AFFINITY, PREFERRED), [term])
        record["prefers"] = plan.preferred.key
    if plan.taints and (lacking := pod.tolerations.lacking(plan.taints)):
        patch.extend(("spec", "tolerations"), pod.spec.get("tolerations"), tolerations_of(lacking))
        record["tolerations"] = _keys(lacking)
    if plan.amounts:
        record["limits"] = listed(amount.resource for amount in plan.amounts)

    terms = pod.terms
    for affinity in plan.required:
        terms = affinity.added_to(terms)
    if terms != required_terms(pod.spec):
        if terms is None:
            patch.remove((*NODE_AFFINITY, REQUIRED))
        else:
            patch.set((*NODE_AFFINITY, REQUIRED, "nodeSelectorTerms"), terms)

    was_marked = record.pop(SEEN, None)
    if was_marked and not (record or patch.operations):
        patch.remove(_RECORD_PATH)
    elif was_marked or patch.operations:
        text = format_record(record) or "lifted=affinity"
        if has_room(pod.annotations, len(text.encode())):
            patch.set(_RECORD_PATH, text)
    return patch.operations


def mark_as_seen(raw: Json) -> list[Json]:
    """The backstop runs before the validating call, and stands aside for a pod with a record."""
    patch = Patch(raw)
    if dig(raw, *_RECORD_PATH) is None:
        patch.set(_RECORD_PATH, f"{SEEN}=true")
    return patch.operations


def _keys(taints: list[Taint]) -> str:
    more = f" and {len(taints) - _MOST_RECORDED} more" if len(taints) > _MOST_RECORDED else ""
    return ", ".join([taint.key for taint in taints[:_MOST_RECORDED]]) + more
