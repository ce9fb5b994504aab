"""What a pod asks for: through resources, annotations or DRA claims."""

import re
from dataclasses import dataclass, field

from webhook.decision.draft import Draft
from webhook.decision.result import Reason, UnmetRequest, annotation_field
from webhook.kube import Json
from webhook.kube.pods import Ask, extended_asks
from webhook.kube.snapshot import Snapshot
from webhook.policy.accelerators import EFA, Accelerator, is_on
from webhook.policy.model import Policy
from webhook.text import brief, listed, nearest, quoted

EFA_ANNOTATION = "accelgate.io/efa"
MODEL_ANNOTATION = "accelgate.io/model"
MALFORMED = "malformed-annotation"

_COUNT = re.compile(r"[0-9]{1,6}")
_ZERO = re.compile(r"[0.]*")


@dataclass(slots=True)
class Demand:
    asks: list[Ask] = field(default_factory=list)  # for accelerators and EFA, zero amounts included
    named: set[str] = field(default_factory=set)  # every extended resource, whatever its amount
    accelerators: list[Accelerator] = field(default_factory=list)
    counts: dict[str, tuple[str, int]] = field(default_factory=dict)  # resource: the annotation, and its number
    efa_auto: bool = False
    models: list[str] = field(default_factory=list)
    claims: set[tuple[str, str]] = field(default_factory=set)
    unresolved_claims: list[Reason] = field(default_factory=list)
    holds_shared_claim: bool = False  # which may be allocated on some node already

    def add(self, pod: Draft, accelerator: Accelerator, code: str, where: str, cause: str) -> None:
        if accelerator not in self.accelerators:
            self.accelerators.append(accelerator)
            pod.note(code, where, cause)


def read_demand(pod: Draft, policy: Policy, snapshot: Snapshot) -> Demand:
    demand = Demand()
    for ask in extended_asks(pod.spec):
        demand.named.add(ask.resource)
        accelerator = policy.accelerators.of_resource(ask.resource)
        if accelerator or ask.resource == EFA:
            demand.asks.append(ask)
        if accelerator and ask.amount > 0:
            demand.add(
                pod, accelerator, "resource", f"{ask.container.field}.resources", f"requests {brief(ask.resource)}"
            )
    if pod.annotations:
        _read_annotations(pod, demand, policy)
    for position, entry in enumerate(pod.spec.get("resourceClaims") or ()):
        _read_claim(pod, demand, f"spec.resourceClaims[{position}]", entry, policy, snapshot)
    if demand.models and not demand.accelerators:
        where = annotation_field(MODEL_ANNOTATION)
        pod.note("model-ignored", where, "the pod requests no accelerator", "Request one, or remove the annotation.")
    return demand


def _read_annotations(pod: Draft, demand: Demand, policy: Policy) -> None:
    annotations = pod.annotations
    shared_through: dict[str, str] = {}
    for key, accelerator in policy.accelerators.by_annotation.items():
        if (value := annotations.get(key)) and is_on(value) and not _ZERO.fullmatch(value):
            demand.add(
                pod, accelerator, "annotation", annotation_field(key), f"requests {accelerator.name} by annotation"
            )
            shared_through[accelerator.name] = key
    for key, accelerator in policy.accelerators.by_count_annotation.items():
        if key in annotations and (count := _count(key, annotations[key], "")):
            if other := shared_through.get(accelerator.name):  # KAI refuses a pod that asks both ways
                pod.note(
                    "count-ignored", annotation_field(key), f"the pod also asks through {other}", "Remove one of them."
                )
                continue
            demand.counts[accelerator.resource] = (key, count)
            demand.add(
                pod, accelerator, "annotation", annotation_field(key), f"requests {count} {accelerator.resource}"
            )
    if EFA_ANNOTATION in annotations:
        demand.efa_auto = (annotations[EFA_ANNOTATION] or "").strip() == "auto"
        if not demand.efa_auto and (count := _count(EFA_ANNOTATION, annotations[EFA_ANNOTATION], ', or "auto"')):
            demand.counts[EFA] = (EFA_ANNOTATION, count)
    if MODEL_ANNOTATION in annotations:
        demand.models = _models(annotations[MODEL_ANNOTATION] or "", policy)


def _count(key: str, value: str | None, alternative: str) -> int:
    if not _COUNT.fullmatch(text := (value or "").strip()):
        fix = f'Write a whole number such as "1"{alternative}.'
        raise UnmetRequest(MALFORMED, key, f"{quoted(text)} is not a number of devices", fix)
    return int(text)


def _models(value: str, policy: Policy) -> list[str]:
    models = list(dict.fromkeys(filter(None, map(str.strip, value.lower().split(","))))) or [""]
    for model in models:
        if model not in policy.index.of_model:
            fix = f"The nearest known one is {nearest(model, policy.index.of_model)}; separate several with commas."
            raise UnmetRequest(MALFORMED, MODEL_ANNOTATION, f"{quoted(model)} is not a known model", fix)
    return models


def _read_claim(pod: Draft, demand: Demand, where: str, entry: Json, policy: Policy, snapshot: Snapshot) -> None:
    source = entry.get("source") or entry  # `source` is how Kubernetes spelled it up to 1.30
    shared = source.get("resourceClaimName")
    kind = "ResourceClaim" if shared else "ResourceClaimTemplate"
    name = shared or source.get("resourceClaimTemplateName") or ""
    demand.holds_shared_claim |= bool(shared)
    if (kind, name) in demand.claims:
        return
    demand.claims.add((kind, name))
    requests = snapshot.claim(kind, pod.namespace, name)
    resolved = False
    for classes in requests or ():
        # A request that something else can also satisfy doesn't prove a need for an accelerator.
        accelerators = [found for each in classes if (found := _accelerator_of_class(each, policy, snapshot))]
        if len(accelerators) == len(classes):
            for accelerator in accelerators:
                demand.add(pod, accelerator, "claim", where, f"claims a device of class {listed(classes)}")
                resolved = True
    if not resolved:
        why = "was not found" if requests is None else "asks for no known accelerator's device class"
        demand.unresolved_claims.append(Reason("unresolved-claim", where, f"{kind} {quoted(name)} {why}"))


def _accelerator_of_class(name: str, policy: Policy, snapshot: Snapshot) -> Accelerator | None:
    for hint in (name, *snapshot.class_hints(name)):
        if accelerator := policy.accelerators.of_device_class(hint) or policy.accelerators.of_resource(hint):
            return accelerator
    return None
