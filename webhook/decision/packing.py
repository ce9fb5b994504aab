"""Packing: accelerated pods prefer each other's nodes, so that the other nodes can empty.

A packed pod gets a label with its accelerator's name, and a preferred pod affinity for nodes that run pods with that
label. See docs/packing.md.
"""

from collections.abc import Sequence

from webhook.capacity.accelerators import is_on
from webhook.decision.demand import Demand
from webhook.decision.plan import Packing, Plan
from webhook.decision.record import ACCELERATOR_LABEL, Affinity, without_packing_term
from webhook.decision.result import Code, Reason, annotation_field
from webhook.decision.view import PodView
from webhook.kube import Json, dig
from webhook.kube.selectors import HOSTNAME, PREFERRED, REQUIRED, TERMS_FIELD
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.policy.settings import PER_NAMESPACE

PACK_ANNOTATION = "accelgate.io/pack"

_UNPACKED = Packing()


def packing_for(
    pod: PodView, demand: Demand, required: Sequence[Affinity], policy: Policy, snapshot: Snapshot
) -> tuple[Packing, Reason | None]:
    """Return the pod's packing, and the reason if that is less than the policy asks for.

    `required` is the node affinity that we add to the pod.
    """
    if not policy.settings.packing or not pod.takes_affinity:
        return _UNPACKED, None
    # The scheduler also draws a pod to those whose affinity selects it, so such a pod must not get the label either.
    if reason := _why_not_packed(pod):
        return _UNPACKED, reason

    label = min(accelerator.name for accelerator in demand.accelerators)  # of several, the same on a second call
    required_terms = Plan(required=required).terms_for(pod) or ()
    if len(required_terms) > 1:
        # To launch a node Karpenter must drop our preference, and first it would drop all terms but the last.
        cause = "gets only the label for packing, because beside a preference Karpenter would use just its last term"
        return Packing(label), Reason(Code.PACKING_LIMITED, TERMS_FIELD, cause)

    if policy.settings.packing == PER_NAMESPACE:
        return Packing(label, _term(label, across_namespaces=False)), None
    if snapshot.may_limit_cross_namespace_affinity(pod.namespace):
        cause = "packs only within its namespace, where a quota may limit affinity to other namespaces"
        limited = Reason(Code.PACKING_LIMITED, "metadata.namespace", cause)
        return Packing(label, _term(label, across_namespaces=False)), limited
    return Packing(label, _term(label, across_namespaces=True)), None


def _term(label: str, *, across_namespaces: bool) -> Json:
    term = {"labelSelector": {"matchLabels": {ACCELERATOR_LABEL: label}}, "topologyKey": HOSTNAME}
    if across_namespaces:
        term["namespaceSelector"] = {}  # selects every namespace
    return {"weight": 100, "podAffinityTerm": term}


def _why_not_packed(pod: PodView) -> Reason | None:
    """Return a reason if the pod's author opts out, or has said where it goes among other pods."""
    wish = (pod.annotations.get(PACK_ANNOTATION) or "true").strip().lower()
    if wish == "off" or not is_on(wish):
        return Reason(Code.PACKING_LIMITED, annotation_field(PACK_ANNOTATION), "is not packed, as its author asks")

    affinity = dig(pod.spec, "affinity", "podAffinity")
    anti_affinity = dig(pod.spec, "affinity", "podAntiAffinity")
    if dig(affinity, REQUIRED) or without_packing_term(pod.spec, pod.record):
        field = "spec.affinity.podAffinity"
    elif dig(anti_affinity, REQUIRED) or dig(anti_affinity, PREFERRED):
        field = "spec.affinity.podAntiAffinity"
    elif dig(pod.spec, "topologySpreadConstraints"):
        field = "spec.topologySpreadConstraints"
    else:
        return None
    return Reason(Code.PACKING_LIMITED, field, "is not packed, as it chooses its own neighbours")
