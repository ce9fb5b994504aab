"""Packing: accelerated pods prefer each other's nodes, so that the other nodes can empty. See docs/packing.md."""

from webhook.capacity.accelerators import is_on
from webhook.decision.demand import Demand
from webhook.decision.plan import Packing, Plan
from webhook.decision.record import ACCELERATOR_LABEL, without_packing_term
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
    pod: PodView, demand: Demand, plan: Plan, policy: Policy, snapshot: Snapshot
) -> tuple[Packing, Reason | None]:
    """`plan` is all else that the pod gets. The reason says why it gets less than the policy asks for."""
    if not (policy.settings.packing and pod.takes_affinity):
        return _UNPACKED, None
    # The scheduler also draws a pod to those whose affinity selects it, so such a pod must not get the label either.
    if reason := _keeps_its_placement(pod):
        return _UNPACKED, reason
    accelerator = min(each.name for each in demand.accelerators)  # of several, the same one on a second call
    if len(plan.terms_for(pod) or ()) > 1:
        # To launch a node Karpenter must drop our preference, and first it would drop all terms but the last.
        cause = "gets only the label for packing, because beside a preference Karpenter would use just its last term"
        return Packing(accelerator), Reason(Code.PACKING_LIMITED, TERMS_FIELD, cause)
    term = _term(accelerator)
    if policy.settings.packing == PER_NAMESPACE:
        return Packing(accelerator, term), None
    if snapshot.may_limit_cross_namespace_affinity(pod.namespace):
        cause = "packs only within its namespace, where a quota may limit affinity to other namespaces"
        return Packing(accelerator, term), Reason(Code.PACKING_LIMITED, "metadata.namespace", cause)
    term["podAffinityTerm"]["namespaceSelector"] = {}  # selects every namespace
    return Packing(accelerator, term), None


def _term(accelerator: str) -> Json:
    selector = {"matchLabels": {ACCELERATOR_LABEL: accelerator}}
    return {"weight": 100, "podAffinityTerm": {"labelSelector": selector, "topologyKey": HOSTNAME}}


def _keeps_its_placement(pod: PodView) -> Reason | None:
    says = (pod.annotations.get(PACK_ANNOTATION) or "true").strip().lower()
    if says == "off" or not is_on(says):
        return Reason(Code.PACKING_LIMITED, annotation_field(PACK_ANNOTATION), "is not packed, as its author asks")
    together, apart = dig(pod.spec, "affinity", "podAffinity"), dig(pod.spec, "affinity", "podAntiAffinity")
    wishes = {
        "spec.affinity.podAffinity": dig(together, REQUIRED) or without_packing_term(pod.spec, pod.record),
        "spec.affinity.podAntiAffinity": dig(apart, REQUIRED) or dig(apart, PREFERRED),
        "spec.topologySpreadConstraints": dig(pod.spec, "topologySpreadConstraints"),
    }
    field = next((field for field, wish in wishes.items() if wish), None)
    return Reason(Code.PACKING_LIMITED, field, "is not packed, as it chooses its own neighbours") if field else None
