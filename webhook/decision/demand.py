"""What a pod requests through resources, annotations or DRA claims, and the limits that it lacks."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Self

from webhook import limits
from webhook.capacity.accelerators import DEVICE_CLASS_RESOURCE, Accelerator, is_on, matcher
from webhook.capacity.instances import EFA
from webhook.decision import kueue
from webhook.decision.plan import Amount
from webhook.decision.result import Code, Reason, UnmetRequest, annotation_field
from webhook.decision.view import PodView
from webhook.kube.pods import SIDES, Ask, Container, claims_of, containers, extended_asks, names_extended_resource
from webhook.kube.quantity import differ
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.text import brief, listed, nearest, quoted

EFA_ANNOTATION = "accelgate.io/efa"
MODEL_ANNOTATION = "accelgate.io/model"
COUNT = re.compile(r"[0-9]{1,6}")

_ZERO = re.compile(r"[0.]*")

CONTAINER_ANNOTATION = "accelgate.io/container"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


class Count(NamedTuple):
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
        # Effective amounts depend on the order in which containers start.
        asks = sorted([*self.asks, ask], key=lambda it: (it.container.group == "containers", it.container.position))
        return self._replace(asks=asks, granted=[*self.granted, ask])


# A reason, and the accelerator that it shows a need for, if any.
_Found = tuple[Reason, Accelerator | None]
_NO_DEMAND = Demand()
_NOT_FOUND = "was not found, so the pod tolerates every accelerator's taint", "Create it first to avoid that."


def read_demand(pod: PodView, policy: Policy, snapshot: Snapshot) -> Demand:
    extended, annotations = _possible_devices(pod, policy, snapshot), pod.annotations
    if not (extended or annotations or pod.spec.get("resourceClaims")):
        return _NO_DEMAND
    asks, found, unresolved = [], list[_Found](), list[Reason]()
    for ask in extended:
        accelerator = policy.accelerators.of_resource(ask.resource)
        if not accelerator and ask.resource != EFA and ask.amount > 0:
            accelerator, doubt = _read_other_resource(ask, policy, snapshot)
            unresolved += [doubt] if doubt else []
        if accelerator or ask.resource == EFA:
            asks.append(ask)
        if accelerator and ask.amount > 0:
            reason = Reason(Code.RESOURCE, f"{ask.container.field}.resources", f"requests {brief(ask.resource)}")
            found.append((reason, accelerator))
    counts, efa_auto, models = list[Count](), False, list[str]()
    if annotations:
        counts, by_annotation = _read_annotations(annotations, policy)
        found += by_annotation
        efa_auto = (annotations.get(EFA_ANNOTATION) or "").strip() == "auto"
        if not efa_auto and (number := _count(annotations, EFA_ANNOTATION, ', or "auto"')):
            counts.append(Count(EFA_ANNOTATION, EFA, number))
        models = _models(annotations, policy)
    claimed = list(_read_claims(pod, policy, snapshot)) if pod.spec.get("resourceClaims") else []

    accelerators, reasons = _first_for_each(found + [each for each in claimed if each[1]])
    if models and not accelerators:
        cause, fix = "the pod requests no accelerator", "Request one, or remove the annotation."
        reasons.append(Reason(Code.MODEL_IGNORED, annotation_field(MODEL_ANNOTATION), cause, fix))
    named = frozenset([ask.resource for ask in extended])
    unresolved += [reason for reason, accelerator in claimed if not accelerator]
    awaits_claim = bool(claimed) and any(
        snapshot.claim(kind, pod.namespace, name) is None for kind, name in claims_of(pod.spec)
    )
    return Demand(accelerators, reasons, asks, named, counts, efa_auto, models, unresolved, awaits_claim)


def _possible_devices(pod: PodView, policy: Policy, snapshot: Snapshot) -> list[Ask]:
    """Return the pod's requests for what is or may be a device. Only an absurd pod has more than are read."""
    if not names_extended_resource(pod.spec):
        return []
    is_wanted = policy.derived(_device_matcher, snapshot.class_resources())
    return list(islice(extended_asks(pod.spec, is_wanted), limits.DEVICE_REQUESTS))


def _device_matcher(policy: Policy, class_resources: tuple[str, ...]) -> Callable[[str], object]:
    # EKS gives a pod the toleration for a taint that is named as one of its resources.
    accelerators, advertised = policy.accelerators, policy.inventory.device_resources
    return matcher([EFA, *accelerators.resource_patterns, *accelerators.by_taint_key, *class_resources, *advertised])


def _read_other_resource(ask: Ask, policy: Policy, snapshot: Snapshot) -> tuple[Accelerator | None, Reason | None]:
    """A DeviceClass can serve a resource of any name, and vendors name some devices for their model."""
    implicit = ask.resource.startswith(DEVICE_CLASS_RESOURCE)
    classes = [ask.resource.removeprefix(DEVICE_CLASS_RESOURCE)] if implicit else snapshot.classes_serving(ask.resource)
    if accelerator := next(filter(None, (_accelerator_of_class(name, policy, snapshot) for name in classes)), None):
        return accelerator, None
    if classes or policy.accelerators.may_be_device(ask.resource) or ask.resource in policy.inventory.device_resources:
        cause = f"{brief(ask.resource)} may be an accelerator under another name"
        return None, Reason(Code.UNRESOLVED_RESOURCE, f"{ask.container.field}.resources", cause)
    return None, None


def _first_for_each(found: list[_Found]) -> tuple[list[Accelerator], list[Reason]]:
    accelerators, reasons = [], []
    for reason, accelerator in found:
        if accelerator not in accelerators:
            reasons.append(reason)
            accelerators += [accelerator] if accelerator else []
    return accelerators, reasons


def _read_annotations(annotations: Mapping[str, str], policy: Policy) -> tuple[list[Count], list[_Found]]:
    counts, found, shared_through = [], list[_Found](), {}
    for key, accelerator in policy.accelerators.by_annotation.items():
        if (value := annotations.get(key)) and is_on(value) and not _ZERO.fullmatch(value):
            cause = f"requests {accelerator.name} by annotation"
            found.append((Reason(Code.ANNOTATION, annotation_field(key), cause), accelerator))
            shared_through[accelerator] = key
    for key, accelerator in policy.accelerators.by_count_annotation.items():
        if not (number := _count(annotations, key)):
            continue
        if other := shared_through.get(accelerator):  # KAI refuses a pod that asks both ways
            cause = f"the pod also asks through {other}"
            found.append((Reason(Code.COUNT_IGNORED, annotation_field(key), cause, "Remove one of them."), None))
        else:
            counts.append(Count(key, accelerator.resource, number))
            cause = f"requests {number} {accelerator.resource}"
            found.append((Reason(Code.ANNOTATION, annotation_field(key), cause), accelerator))
    return counts, found


def _count(annotations: Mapping[str, str], key: str, alternative: str = "") -> int:
    if key not in annotations:
        return 0
    if not COUNT.fullmatch(text := (annotations[key] or "").strip()):
        fix = f'Write a whole number such as "1"{alternative}.'
        raise UnmetRequest(Code.MALFORMED_ANNOTATION, key, f"{quoted(text)} is not a number of devices", fix)
    return int(text)


def _models(annotations: Mapping[str, str], policy: Policy) -> list[str]:
    if MODEL_ANNOTATION not in annotations:
        return []
    written = (annotations[MODEL_ANNOTATION] or "").lower().split(",")
    models = list(dict.fromkeys(filter(None, map(str.strip, written)))) or [""]
    for model in models:
        if model not in policy.index.of_model:
            cause = f"{quoted(model)} is not a known model"
            fix = f"The nearest known one is {nearest(model, policy.index.of_model)}; separate several with commas."
            raise UnmetRequest(Code.MALFORMED_ANNOTATION, MODEL_ANNOTATION, cause, fix)
    return models


def _read_claims(pod: PodView, policy: Policy, snapshot: Snapshot) -> Iterator[_Found]:
    seen = set()
    for position, (kind, name) in enumerate(claims_of(pod.spec)[: limits.DEVICE_REQUESTS]):
        if (kind, name) in seen:
            continue
        seen.add((kind, name))
        where, requests = f"spec.resourceClaims[{position}]", snapshot.claim(kind, pod.namespace, name)
        found = list[_Found]()
        for classes in requests or ():
            # A request that something else can also satisfy doesn't prove a need for an accelerator.
            if all(accelerators := [_accelerator_of_class(each, policy, snapshot) for each in classes]):
                reason = Reason(Code.CLAIM, where, f"claims a device of class {listed(classes)}")
                found += [(reason, accelerator) for accelerator in accelerators]
        why, fix = _NOT_FOUND if requests is None else ("asks for no known accelerator's device class", "")
        yield from found or [(Reason(Code.UNRESOLVED_CLAIM, where, f"{kind} {quoted(name)} {why}", fix), None)]


def _accelerator_of_class(name: str, policy: Policy, snapshot: Snapshot) -> Accelerator | None:
    for hint in (name, *snapshot.class_hints(name)):
        if accelerator := policy.accelerators.of_device_class(hint) or policy.accelerators.of_resource(hint):
            return accelerator
    return None


def amounts_to_add(demand: Demand) -> list[Amount]:
    # The API server refuses an extended resource that has a request and no limit.
    missing_limits = [
        Amount(container, "limits", resource, container.amounts("requests")[resource])
        for container, resource, _ in demand.asks
        if resource not in container.amounts("limits") and resource in container.amounts("requests")
    ]
    return missing_limits + [
        Amount(ask.container, side, ask.resource, str(ask.amount)) for ask in demand.granted for side in SIDES
    ]


def unequal_amounts(demand: Demand) -> list[Reason]:
    reasons = []
    for container, resource, _ in demand.asks:
        requests, limits = container.amounts("requests"), container.amounts("limits")
        if resource in limits and resource in requests and differ(requests[resource], limits[resource]):
            cause = f"{brief(resource)} has request {brief(requests[resource])} and limit {brief(limits[resource])}"
            fix = "Make them equal: the API server refuses the pod otherwise."
            reasons.append(Reason(Code.UNEQUAL_AMOUNTS, f"{container.field}.resources", cause, fix))
    return reasons


def with_counts(pod: PodView, demand: Demand) -> Demand:
    """With the counts in its annotations granted to a container."""
    for annotation, resource, number in demand.counts:
        container = target_container(pod, demand, annotation)
        own = next(
            (ask for ask in demand.asks if ask.container.field == container.field and ask.resource == resource), None
        )
        if own is None:
            demand = demand.granting(Ask(container, resource, number))
        elif own.amount != number:
            cause = f"asks for {number} {resource}, but {container.field}.resources has {own.amount:g}"
            raise UnmetRequest(Code.CONFLICTING_REQUEST, annotation, cause, "Make them equal, or remove one.")
    return demand


def refuse_forbidden_counts(pod: PodView, demand: Demand, policy: Policy) -> None:
    """An annotation adds its devices after Kueue has charged its queue, and some policies allow no such annotation."""
    if not policy.settings.count_annotations:
        cause = "the policy doesn't let an annotation add devices"
    elif kueue.misses_added_devices(pod):
        cause = "Kueue doesn't see this annotation, so its queue would not be charged for the devices"
    else:
        return
    added = {ask.resource for ask in with_counts(pod, demand).granted}
    wanted = [(key, resource, str(number)) for key, resource, number in demand.counts if resource in added]
    if demand.efa_auto and demand.accelerators and all(ask.resource != EFA for ask in demand.asks):
        wanted.append((EFA_ANNOTATION, EFA, "<number>"))
    if wanted:
        limits = ", ".join(f"{resource}: {number}" for _, resource, number in wanted)
        fix = f"Write it in the container, as resources: {{limits: {{{limits}}}}}."
        raise UnmetRequest(Code.COUNT_REFUSED, wanted[0][0], cause, fix)


def target_container(pod: PodView, demand: Demand, annotation: str) -> Container:
    everyone = containers(pod.spec)
    by_name = {container.raw.get("name"): container for container in everyone}
    if (name := pod.annotations.get(CONTAINER_ANNOTATION)) is not None:
        if name not in by_name:
            fix = f"Name one of {listed(map(str, by_name))}."
            raise UnmetRequest(
                Code.UNKNOWN_CONTAINER, CONTAINER_ANNOTATION, f"no container is called {quoted(name)}", fix
            )
        return by_name[name]
    main = [container for container in everyone if container.group == "containers"]
    asking = [ask for ask in demand.asks if ask.amount > 0]
    with_accelerator = [ask.container for ask in asking if ask.resource != EFA]
    for candidates in (
        [container for container in with_accelerator if container.group == "containers"],
        with_accelerator,
        [ask.container for ask in asking],
        [container for container in main if container.raw.get("name") == pod.annotations.get(_DEFAULT_CONTAINER, "")],
        main,
    ):
        if len({container.field for container in candidates}) == 1:
            return candidates[0]
    # Not the first one: in an Argo pod that is `wait`.
    cause = f"it could be meant for any of the containers {listed(str(each.raw.get('name')) for each in main)}"
    raise UnmetRequest(
        Code.AMBIGUOUS_CONTAINER, annotation, cause, f"Name one in the annotation {CONTAINER_ANNOTATION}."
    )
