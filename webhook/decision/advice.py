"""Warnings that change no verdict: a retired accelerator, and names that are almost right.

`check` and `scan` give them. Admission never sees most of these pods.
"""

import re
from collections.abc import Iterator

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.instances import EFA
from webhook.decision.amounts import CONTAINER_ANNOTATION
from webhook.decision.demand import EFA_ANNOTATION, MODEL_ANNOTATION
from webhook.decision.exemptions import ALLOW, ALLOW_UNTIL
from webhook.decision.packing import PACK_ANNOTATION
from webhook.decision.record import RECORD, TAKEN_OUT
from webhook.decision.result import Code, Reason, annotation_field
from webhook.kube import Json, dig
from webhook.kube.pods import containers
from webhook.kube.selectors import TERMS_FIELD, Selection, required_terms
from webhook.kube.wire import PodSpec, Strings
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
_LEAST_SIMILARITY = 0.85


def elastic_inference(pod: Json) -> Reason | None:
    """Return a warning if the pod uses Amazon Elastic Inference.

    The device had no extended resource, so only an image or a node label gives it away.
    """
    for field, text in _images_and_labels(pod.get("spec") or {}):
        if _ELASTIC_INFERENCE.search(text):
            fix = "Move it to Neuron (aws.amazon.com/neuron on inf2) or to a GPU (nvidia.com/gpu)."
            return Reason(Code.RETIRED_ACCELERATOR, field, "uses Amazon Elastic Inference, which AWS has retired", fix)
    return None


def _images_and_labels(spec: PodSpec) -> Iterator[tuple[str, str]]:
    """Yield each image, and each node label that the pod needs, after the field that it is in."""
    for container in containers(spec):
        if image := container.raw.get("image"):
            yield f"{container.field}.image", str(image)
    selection = Selection.of(spec, required_terms(spec))
    for need in selection.selector:
        yield "spec.nodeSelector", str(need)
    for term in selection.terms:
        for need in term:
            if not need.accepts(None):  # a fence names labels that the pod doesn't need
                yield TERMS_FIELD, str(need)


def near_misses(pod: Json, policy: Policy) -> Iterator[Reason]:
    """Yield a warning for each resource or annotation that was probably meant to be one that we read."""
    yield from _misspelled_resources(pod["spec"], policy.accelerators)
    yield from _misplaced_resources(pod["spec"], policy.accelerators)
    yield from _mistaken_annotations(dig(pod, "metadata", "annotations") or {}, policy.accelerators)


def _misspelled_resources(spec: PodSpec, accelerators: Accelerators) -> Iterator[Reason]:
    known = [EFA]
    for accelerator in accelerators.all:
        known += [name for name in accelerator.resources if "*" not in name]
    by_last_part = {name.rpartition("/")[2]: name for name in reversed(known)}  # of several, the first wins

    field_of_unknown = {}
    for container in containers(spec):
        for name in container.amounts("requests") | container.amounts("limits"):
            if name not in ("cpu", "memory", EFA) and not accelerators.of_resource(name):
                field_of_unknown[name] = f"{container.field}.resources"

    for name, field in list(field_of_unknown.items())[:_MOST_NEAR_MISSES]:
        singular = name.lower().removesuffix("s")
        meant = by_last_part.get(singular) or nearest(name, known, _LEAST_SIMILARITY)
        if meant:
            yield Reason(Code.NEAR_MISS, field, f"{brief(name)} is no known accelerator", f"Did you mean {meant}?")


def _misplaced_resources(spec: PodSpec, accelerators: Accelerators) -> Iterator[Reason]:
    """Yield a warning for each container that names a device directly under `resources`."""
    for container in containers(spec):
        misplaced = [key for key in container.raw.get("resources") or () if accelerators.of_resource(key)]
        if misplaced:
            cause = f"{brief(misplaced[0])} is ignored here"
            yield Reason(Code.NEAR_MISS, f"{container.field}.resources", cause, "Put it under limits.")


def _mistaken_annotations(annotations: Strings, accelerators: Accelerators) -> Iterator[Reason]:
    if ALLOW_UNTIL in annotations and ALLOW not in annotations:
        fix = f"Add {ALLOW} with a reason."
        yield Reason(Code.NEAR_MISS, annotation_field(ALLOW_UNTIL), "allows nothing by itself", fix)

    ours = [*_ANNOTATIONS, *accelerators.by_count_annotation]
    valid = {*ours, *_OF_THE_CHARTS_PODS}
    unknown = [key for key in annotations if key.startswith("accelgate") and key not in valid]
    for key in unknown[:_MOST_NEAR_MISSES]:
        fix = f"Did you mean {nearest(key, ours)}?"
        yield Reason(Code.NEAR_MISS, annotation_field(brief(key)), "is no accelgate annotation", fix)
