"""Reads which devices a pod requests.

A pod can ask in three ways: with an extended resource in a container, with an annotation, or with a DRA claim.
A request that may or may not be for an accelerator is *unresolved*, and such a pod is neither fenced nor denied.
`amounts.py` says what must be added to the containers for these requests.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Self

from webhook import limits
from webhook.capacity.accelerators import DEVICE_CLASS_RESOURCE, Accelerator, is_on, matcher
from webhook.capacity.instances import EFA
from webhook.decision.result import Code, Reason, UnmetRequest, annotation_field
from webhook.decision.view import PodView
from webhook.kube.pods import Ask, claims_of, extended_asks, names_extended_resource
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.text import brief, listed, nearest, quoted

EFA_ANNOTATION = "accelgate.io/efa"
MODEL_ANNOTATION = "accelgate.io/model"
COUNT = re.compile(r"[0-9]{1,6}")

_ZERO = re.compile(r"[0.]*")


class Count(NamedTuple):
    """A number of devices that an annotation asks us to add."""

    annotation: str
    resource: str
    number: int


class Demand(NamedTuple):
    accelerators: Sequence[Accelerator] = ()
    reasons: Sequence[Reason] = ()  # how it asks for each, and what it asks in vain
    asks: Sequence[Ask] = ()  # for accelerators and EFA, zero amounts included
    named: frozenset[str] = frozenset()  # every resource that may be a device, whatever its amount
    counts: Sequence[Count] = ()
    efa_auto: bool = False
    models: Sequence[str] = ()
    unresolved: Sequence[Reason] = ()  # requests that may or may not be for an accelerator
    awaits_claim: bool = False  # whether one of those is a claim that was not found
    granted: Sequence[Ask] = ()  # those of the asks that we add

    def asks_for(self, resource: str) -> bool:
        return any(ask.resource == resource and ask.amount > 0 for ask in self.asks)

    @property
    def wants_efa(self) -> bool:
        return self.efa_auto or (EFA in self.named and self.asks_for(EFA))

    def granting(self, ask: Ask) -> Self:
        """Return the demand with one more ask, which we add to the pod."""
        # Effective amounts depend on the order in which containers start.
        asks = sorted([*self.asks, ask], key=_start_order)
        return self._replace(asks=asks, granted=[*self.granted, ask])


def _start_order(ask: Ask) -> tuple[bool, int]:
    return ask.container.group == "containers", ask.container.position


_NO_DEMAND = Demand()


class _Findings:
    """What has been read of a pod's requests so far."""

    __slots__ = ("accelerators", "reasons", "unresolved")

    def __init__(self) -> None:
        self.accelerators: list[Accelerator] = []
        self.reasons: list[Reason] = []
        self.unresolved: list[Reason] = []

    def add_request(self, accelerator: Accelerator, reason: Reason) -> None:
        """Note a request for an accelerator. Only the first for each is named as a reason."""
        if accelerator not in self.accelerators:
            self.accelerators.append(accelerator)
            self.reasons.append(reason)


def read_demand(pod: PodView, policy: Policy, snapshot: Snapshot) -> Demand:
    """Return what the pod requests. Raise UnmetRequest if one of our annotations is malformed."""
    annotations = pod.annotations
    has_claims = bool(pod.spec.get("resourceClaims"))
    has_extended_resources = names_extended_resource(pod.spec)
    if not (has_extended_resources or annotations or has_claims):
        return _NO_DEMAND

    findings = _Findings()
    possible_devices = _possible_devices(pod, policy, snapshot) if has_extended_resources else []
    asks = _read_resources(possible_devices, findings, policy, snapshot)

    counts: list[Count] = []
    models: list[str] = []
    efa_auto = False
    if annotations:
        counts = _read_annotations(annotations, findings, policy)
        efa_auto = (annotations.get(EFA_ANNOTATION) or "").strip() == "auto"
        efa_count = 0 if efa_auto else _count(annotations, EFA_ANNOTATION, alternative=', or "auto"')
        if efa_count:
            counts.append(Count(EFA_ANNOTATION, EFA, efa_count))
        models = _models(annotations, policy)

    awaits_claim = False
    if has_claims:
        _read_claims(pod, findings, policy, snapshot)
        awaits_claim = any(snapshot.claim(kind, pod.namespace, name) is None for kind, name in claims_of(pod.spec))

    if models and not findings.accelerators:
        cause = "the pod requests no accelerator"
        fix = "Request one, or remove the annotation."
        findings.reasons.append(Reason(Code.MODEL_IGNORED, annotation_field(MODEL_ANNOTATION), cause, fix))

    return Demand(
        accelerators=findings.accelerators,
        reasons=findings.reasons,
        asks=asks,
        named=frozenset([ask.resource for ask in possible_devices]),
        counts=counts,
        efa_auto=efa_auto,
        models=models,
        unresolved=findings.unresolved,
        awaits_claim=awaits_claim,
    )


def _possible_devices(pod: PodView, policy: Policy, snapshot: Snapshot) -> list[Ask]:
    """Return the pod's requests for what is or may be a device. Only an absurd pod has more than are read."""
    is_wanted = policy.derived(_device_matcher, snapshot.class_resources())
    return list(islice(extended_asks(pod.spec, is_wanted), limits.DEVICE_REQUESTS))


def _device_matcher(policy: Policy, class_resources: tuple[str, ...]) -> Callable[[str], object]:
    accelerators = policy.accelerators
    # Taint keys count, because EKS gives a pod the toleration for a taint that is named as one of its resources.
    patterns = [EFA, *accelerators.resource_patterns, *accelerators.by_taint_key]
    return matcher([*patterns, *class_resources, *policy.inventory.device_resources])


def _read_resources(possible_devices: list[Ask], findings: _Findings, policy: Policy, snapshot: Snapshot) -> list[Ask]:
    """Note the accelerators that containers request. Return the asks for those and for EFA."""
    asks = []
    for ask in possible_devices:
        accelerator = policy.accelerators.of_resource(ask.resource)
        if not accelerator and ask.resource != EFA and ask.amount > 0:
            accelerator = _read_unfamiliar_resource(ask, findings, policy, snapshot)
        if accelerator or ask.resource == EFA:
            asks.append(ask)
        if accelerator and ask.amount > 0:
            reason = Reason(Code.RESOURCE, f"{ask.container.field}.resources", f"requests {brief(ask.resource)}")
            findings.add_request(accelerator, reason)
    return asks


def _read_unfamiliar_resource(ask: Ask, findings: _Findings, policy: Policy, snapshot: Snapshot) -> Accelerator | None:
    """Return the accelerator behind a resource of another name, or note the resource as unresolved if it may be one.

    A DeviceClass can serve a resource of any name, and vendors name some devices for their model.
    """
    resource = ask.resource
    is_named_for_a_class = resource.startswith(DEVICE_CLASS_RESOURCE)
    own_class = resource.removeprefix(DEVICE_CLASS_RESOURCE)
    classes = [own_class] if is_named_for_a_class else snapshot.classes_serving(resource)
    for name in classes:
        if accelerator := _accelerator_of_class(name, policy, snapshot):
            return accelerator

    if classes or policy.accelerators.may_be_device(resource) or resource in policy.inventory.device_resources:
        cause = f"{brief(resource)} may be an accelerator under another name"
        findings.unresolved.append(Reason(Code.UNRESOLVED_RESOURCE, f"{ask.container.field}.resources", cause))
    return None


def _read_annotations(annotations: Mapping[str, str], findings: _Findings, policy: Policy) -> list[Count]:
    """Note the accelerators that annotations request. Return the counts that we are to add to a container."""
    # With these annotations somebody else provides the device, such as a scheduler that shares GPUs.
    shared_through = {}
    for key, accelerator in policy.accelerators.by_annotation.items():
        value = annotations.get(key)
        if value and is_on(value) and not _ZERO.fullmatch(value):
            cause = f"requests {accelerator.name} by annotation"
            findings.add_request(accelerator, Reason(Code.ANNOTATION, annotation_field(key), cause))
            shared_through[accelerator] = key

    counts = []
    for key, accelerator in policy.accelerators.by_count_annotation.items():
        number = _count(annotations, key)
        if not number:
            continue
        if other_key := shared_through.get(accelerator):  # KAI refuses a pod that asks both ways
            cause = f"the pod also asks through {other_key}"
            findings.reasons.append(Reason(Code.COUNT_IGNORED, annotation_field(key), cause, "Remove one of them."))
        else:
            counts.append(Count(key, accelerator.resource, number))
            cause = f"requests {number} {accelerator.resource}"
            findings.add_request(accelerator, Reason(Code.ANNOTATION, annotation_field(key), cause))
    return counts


def _count(annotations: Mapping[str, str], key: str, alternative: str = "") -> int:
    """Return the number in an annotation, or 0 without one. `alternative` ends the advice for a malformed one."""
    if key not in annotations:
        return 0
    text = (annotations[key] or "").strip()
    if not COUNT.fullmatch(text):
        fix = f'Write a whole number such as "1"{alternative}.'
        raise UnmetRequest(Code.MALFORMED_ANNOTATION, key, f"{quoted(text)} is not a number of devices", fix)
    return int(text)


def _models(annotations: Mapping[str, str], policy: Policy) -> list[str]:
    """Return the models of device that the pod asks for, each once."""
    if MODEL_ANNOTATION not in annotations:
        return []
    written = (annotations[MODEL_ANNOTATION] or "").lower()
    names = [name.strip() for name in written.split(",")]
    models = list(dict.fromkeys(name for name in names if name))
    if not models:
        raise _unknown_model("", policy)
    for model in models:
        if model not in policy.index.of_model:
            raise _unknown_model(model, policy)
    return models


def _unknown_model(model: str, policy: Policy) -> UnmetRequest:
    cause = f"{quoted(model)} is not a known model"
    fix = f"The nearest known one is {nearest(model, policy.index.of_model)}; separate several with commas."
    return UnmetRequest(Code.MALFORMED_ANNOTATION, MODEL_ANNOTATION, cause, fix)


def _read_claims(pod: PodView, findings: _Findings, policy: Policy, snapshot: Snapshot) -> None:
    """Note the accelerators that the pod's DRA claims request. Every other claim is noted as unresolved."""
    seen = set()
    for position, (kind, name) in enumerate(claims_of(pod.spec)[: limits.DEVICE_REQUESTS]):
        if (kind, name) in seen:
            continue
        seen.add((kind, name))
        field = f"spec.resourceClaims[{position}]"

        requests = snapshot.claim(kind, pod.namespace, name)
        if requests is None:
            cause = f"{kind} {quoted(name)} was not found, so the pod tolerates every accelerator's taint"
            findings.unresolved.append(Reason(Code.UNRESOLVED_CLAIM, field, cause, "Create it first to avoid that."))
            continue

        is_resolved = False
        for classes in requests:
            for accelerator in _accelerators_of_request(classes, policy, snapshot):
                findings.add_request(
                    accelerator, Reason(Code.CLAIM, field, f"claims a device of class {listed(classes)}")
                )
                is_resolved = True
        if not is_resolved:
            cause = f"{kind} {quoted(name)} asks for no known accelerator's device class"
            findings.unresolved.append(Reason(Code.UNRESOLVED_CLAIM, field, cause))


def _accelerators_of_request(classes: Sequence[str], policy: Policy, snapshot: Snapshot) -> list[Accelerator]:
    """Return the accelerators that can satisfy one request of a claim, or none if something else can too."""
    accelerators = []
    for name in classes:
        accelerator = _accelerator_of_class(name, policy, snapshot)
        if accelerator is None:
            return []
        if accelerator not in accelerators:
            accelerators.append(accelerator)
    return accelerators


def _accelerator_of_class(name: str, policy: Policy, snapshot: Snapshot) -> Accelerator | None:
    for hint in (name, *snapshot.class_hints(name)):
        accelerator = policy.accelerators.of_device_class(hint) or policy.accelerators.of_resource(hint)
        if accelerator:
            return accelerator
    return None
