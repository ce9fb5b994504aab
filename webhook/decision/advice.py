"""Warnings that change no verdict. `check` and `scan` give them; admission never sees most of these pods."""

import re
from collections.abc import Iterator

from webhook.capacity.instances import EFA
from webhook.decision.demand import CONTAINER_ANNOTATION, EFA_ANNOTATION, MODEL_ANNOTATION
from webhook.decision.exemptions import ALLOW, ALLOW_UNTIL
from webhook.decision.packing import PACK_ANNOTATION
from webhook.decision.record import RECORD, TAKEN_OUT
from webhook.decision.result import Code, Reason, annotation_field
from webhook.kube import Json, dig
from webhook.kube.pods import containers
from webhook.kube.selectors import TERMS_FIELD, Selection, required_terms
from webhook.kube.wire import PodSpec
from webhook.policy.model import Policy
from webhook.text import brief, nearest

_ELASTIC_INFERENCE = re.compile(r"elastic-?inference|(?:inference|tensorflow|mxnet|pytorch)-eia(?![a-z])")
_ANNOTATIONS = (
    ALLOW,
    ALLOW_UNTIL,
    CONTAINER_ANNOTATION,
    EFA_ANNOTATION,
    MODEL_ANNOTATION,
    PACK_ANNOTATION,
    RECORD,
    TAKEN_OUT,
)
_OF_THE_CHARTS_PODS = [f"accelgate.io/{name}" for name in ("policy", "policy-checksum", "prices-checksum", "input")]
_MOST_NEAR_MISSES = 5


def elastic_inference(pod: Json) -> Reason | None:
    """The device had no extended resource, so only an image or a node label gives it away."""
    spec: PodSpec = pod.get("spec") or {}
    places: list[tuple[str, object]] = [(f"{each.field}.image", each.raw.get("image")) for each in containers(spec)]
    selection = Selection.of(spec, required_terms(spec))
    for field, terms in (("spec.nodeSelector", [selection.selector]), (TERMS_FIELD, selection.terms)):
        places += [(field, need) for term in terms for need in term if not need.accepts(None)]  # not a fence
    for field, value in places:
        if value and _ELASTIC_INFERENCE.search(str(value)):
            fix = "Move it to Neuron (aws.amazon.com/neuron on inf2) or to a GPU (nvidia.com/gpu)."
            return Reason(Code.RETIRED_ACCELERATOR, field, "uses Amazon Elastic Inference, which AWS has retired", fix)
    return None


def near_misses(pod: Json, policy: Policy) -> Iterator[Reason]:
    accelerators = policy.accelerators
    resources = [EFA, *(name for each in accelerators.all for name in each.resources if "*" not in name)]
    by_last_part = {name.rpartition("/")[2]: name for name in reversed(resources)}
    strange = {
        name: container.field
        for container in containers(pod["spec"])
        for name in container.amounts("requests") | container.amounts("limits")
        if name not in ("cpu", "memory", EFA) and not accelerators.of_resource(name)
    }
    for name, field in list(strange.items())[:_MOST_NEAR_MISSES]:
        if meant := by_last_part.get(name.lower().removesuffix("s")) or nearest(name, resources, 0.85):
            yield Reason(
                Code.NEAR_MISS, f"{field}.resources", f"{brief(name)} is no known accelerator", f"Did you mean {meant}?"
            )

    for container in containers(pod["spec"]):
        if misplaced := next(filter(accelerators.of_resource, container.raw.get("resources") or ()), None):
            yield Reason(
                Code.NEAR_MISS,
                f"{container.field}.resources",
                f"{brief(misplaced)} is ignored here",
                "Put it under limits.",
            )

    annotations = dig(pod, "metadata", "annotations") or {}
    if ALLOW_UNTIL in annotations and ALLOW not in annotations:
        fix = f"Add {ALLOW} with a reason."
        yield Reason(Code.NEAR_MISS, annotation_field(ALLOW_UNTIL), "allows nothing by itself", fix)

    ours = [*_ANNOTATIONS, *accelerators.by_count_annotation]
    unknown = [key for key in annotations if key.startswith("accelgate") and key not in (*ours, *_OF_THE_CHARTS_PODS)]
    for key in unknown[:_MOST_NEAR_MISSES]:
        yield Reason(
            Code.NEAR_MISS,
            annotation_field(brief(key)),
            "is no accelgate annotation",
            f"Did you mean {nearest(key, ours)}?",
        )
