"""A NodePool of Karpenter or EKS Auto Mode."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from webhook.errors import InputError
from webhook.kube import Json, condition, dig
from webhook.kube.quantity import parse_amounts
from webhook.kube.schema import AMOUNTS, CONDITIONS, EXPRESSIONS, METADATA, TAINTS, conform
from webhook.kube.selectors import Requirement
from webhook.kube.taints import Taint
from webhook.kube.times import timestamp
from webhook.text import brief, quoted

NODEPOOL_LABEL = "karpenter.sh/nodepool"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
TOLERATE_ANNOTATION = "accelgate.io/tolerate"
KARPENTER_AWS, AUTO_MODE = "karpenter.k8s.aws", "eks.amazonaws.com"  # the providers' API groups and label domains

_REQUIREMENTS = [EXPRESSIONS[0] | {"minValues": int}]
_SCHEMA = {
    "metadata": METADATA,
    "spec": {
        "template": {
            "metadata": METADATA,
            "spec": {"requirements": _REQUIREMENTS, "taints": TAINTS, "nodeClassRef": {"group": str, "name": str}},
        },
        "limits": AMOUNTS,
        "replicas": int,
        "weight": int,
    },
    "status": CONDITIONS | {"resources": AMOUNTS},
}
_ANY_NODE = ("cpu", "memory", "nodes")  # every node counts against these limits
_WITH_EC2_TYPES = ("", KARPENTER_AWS, AUTO_MODE, "karpenter.kwok.sh")  # kwok imitates a cloud
_HYPERPOD = "karpenter.sagemaker.amazonaws.com"
_INCLUSIVE = {"Gte": ("Gt", -1), "Lte": ("Lt", 1)}  # Karpenter's own operators


class NodePool(NamedTuple):
    name: str
    labels: dict[str, str]
    requirements: tuple[Requirement, ...] = ()
    taints: tuple[Taint, ...] = ()  # without its startupTaints, which pods need not tolerate
    tolerate: frozenset[str] = frozenset()  # the keys of the taints that are no reservation
    provider: str = ""  # the API group of its node class
    node_class: str = ""
    limits: Mapping[str, float] = {}
    used: Mapping[str, float] = {}  # of its limits
    weight: int = 0
    replicas: int | None = None  # a static NodePool keeps this many nodes
    disruption: Mapping[str, Any] = {}
    min_values: Mapping[str, int] = {}  # by label, how many values Karpenter must be able to choose from
    switched_off: str = ""  # why it launches nothing at all
    on_ec2: bool = True
    hides_its_types: bool = False  # a reservation or HyperPod decides what it launches, and that is mostly GPUs
    launch_failure: str = ""  # why its last nodes never joined
    failing_since: float | None = None  # when Karpenter first said so
    problem: str = ""  # why it can't be understood


def read_nodepool(raw: Json) -> NodePool:
    name = str(dig(raw, "metadata", "name") or "")
    try:
        conform(raw, _SCHEMA, unquoted=lambda _field: None)
        template = dig(raw, "spec", "template")
        if template is None:
            raise InputError("spec.template is missing")
        written = dig(template, "spec", "requirements") or ()
        requirements = tuple(_requirement(Requirement.of(each), position) for position, each in enumerate(written))
    except InputError as error:
        return NodePool(name, {}, disruption=dig(raw, "spec", "disruption") or {}, problem=str(error))
    spec, provider = raw["spec"], dig(template, "spec", "nodeClassRef", "group") or ""
    labels = {key: value or "" for key, value in (dig(template, "metadata", "labels") or {}).items()}
    keys = (dig(raw, "metadata", "annotations", TOLERATE_ANNOTATION) or "").split(",")
    limits = parse_amounts(spec.get("limits"))
    health = condition(raw, "NodeRegistrationHealthy")
    launch_failure = _launch_failure(health)
    return NodePool(
        name,
        labels | {NODEPOOL_LABEL: name},
        requirements,
        tuple(map(Taint.of, dig(template, "spec", "taints") or ())),
        frozenset(filter(None, map(str.strip, keys))),
        provider,
        dig(template, "spec", "nodeClassRef", "name") or "",
        limits,
        parse_amounts(dig(raw, "status", "resources")),
        spec.get("weight") or 0,
        spec.get("replicas"),
        spec.get("disruption") or {},
        {raw.get("key") or "": raw["minValues"] for raw in written if raw.get("minValues")},
        _why_switched_off(raw, limits),
        provider in _WITH_EC2_TYPES and not any("karpenter.azure.com/" in need.key for need in requirements),
        provider == _HYPERPOD or any(map(_requires_a_reservation, requirements)),
        launch_failure,
        timestamp(health.get("lastTransitionTime")) if launch_failure else None,
    )


def _launch_failure(health: Json) -> str:
    return f"{health.get('reason')}: {health.get('message')}" if health.get("status") == "False" else ""


def _why_switched_off(raw: Json, limits: Mapping[str, float]) -> str:
    if (ready := condition(raw, "Ready")).get("status") == "False":
        return "it is not Ready" + (f" ({brief(ready['message'], 200)})" if ready.get("message") else "")
    if raw["spec"].get("replicas") == 0:
        return "it has replicas: 0"
    return next((f"its limit of {name} is 0" for name in _ANY_NODE if limits.get(name) == 0), "")


def _requires_a_reservation(need: Requirement) -> bool:
    if need.key == CAPACITY_TYPE:
        return not (need.accepts("on-demand") or need.accepts("spot"))
    return "/capacity-reservation-" in need.key and not need.accepts(None)


def _requirement(need: Requirement, position: int) -> Requirement:
    field = f"spec.template.spec.requirements[{position}]"
    if need.operator in ("In", "NotIn", "Exists", "DoesNotExist"):
        return need._replace(values=tuple(need.values))
    if need.operator not in ("Gt", "Lt", *_INCLUSIVE):
        raise InputError(f"{field}.operator: {quoted(need.operator)} is not known; correct it, or upgrade accelgate")
    if len(need.values) != 1 or not (
        need.values[0].isascii() and need.values[0].isdigit() and len(need.values[0]) < 19
    ):
        raise InputError(f"{field}.values: {need.operator} takes one whole number")
    operator, step = _INCLUSIVE.get(need.operator, (need.operator, 0))
    return Requirement(need.key, operator, (str(int(need.values[0]) + step),))
