"""A NodePool of Karpenter or EKS Auto Mode."""

from typing import NamedTuple

from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.quantity import parse_quantity
from webhook.kube.schema import AMOUNTS, EXPRESSIONS, METADATA, TAINTS, conform
from webhook.kube.selectors import Requirement
from webhook.kube.taints import Taint
from webhook.text import quoted

NODEPOOL_LABEL = "karpenter.sh/nodepool"
TOLERATE_ANNOTATION = "accelgate.io/tolerate"

_SCHEMA = {
    "metadata": METADATA,
    "spec": {
        "template": {"metadata": METADATA, "spec": {"requirements": EXPRESSIONS, "taints": TAINTS}},
        "limits": AMOUNTS,
    },
    "status": {"conditions": [{"type": str, "status": str}]},
}
_ANY_NODE = ("cpu", "memory", "nodes")  # every node counts against these limits
_WITH_EC2_TYPES = (None, "karpenter.k8s.aws", "eks.amazonaws.com", "karpenter.kwok.sh")  # kwok imitates a cloud
_INCLUSIVE = {"Gte": ("Gt", -1), "Lte": ("Lt", 1)}  # Karpenter's own operators


class NodePool(NamedTuple):
    name: str
    labels: dict[str, str]
    requirements: tuple[Requirement, ...] = ()
    taints: tuple[Taint, ...] = ()  # without its startupTaints, which pods need not tolerate
    tolerate: frozenset[str] = frozenset()  # the keys of the taints that are no reservation
    switched_off: bool = False  # by a limit or a replica count of zero, or by not being Ready
    on_ec2: bool = True
    problem: str = ""  # why it can't be understood


def read_nodepool(raw: Json) -> NodePool:
    name = str(dig(raw, "metadata", "name") or "")
    try:
        conform(raw, _SCHEMA, unquoted=lambda _field: None)
        template = dig(raw, "spec", "template")
        if template is None:
            raise InputError("spec.template is missing")
        written = enumerate(dig(template, "spec", "requirements") or ())
        requirements = tuple(_requirement(Requirement.of(each), position) for position, each in written)
    except InputError as error:
        return NodePool(name, {}, problem=str(error))
    labels = {key: value or "" for key, value in (dig(template, "metadata", "labels") or {}).items()}
    keys = (dig(raw, "metadata", "annotations", TOLERATE_ANNOTATION) or "").split(",")
    limits = [parse_quantity(amount) for key, amount in (dig(raw, "spec", "limits") or {}).items() if key in _ANY_NODE]
    unready = any(
        (it.get("type"), it.get("status")) == ("Ready", "False") for it in dig(raw, "status", "conditions") or ()
    )
    provider = dig(template, "spec", "nodeClassRef", "group")
    return NodePool(
        name,
        labels | {NODEPOOL_LABEL: name},
        requirements,
        tuple(map(Taint.of, dig(template, "spec", "taints") or ())),
        frozenset(filter(None, map(str.strip, keys))),
        unready or 0 in (*limits, dig(raw, "spec", "replicas")),
        provider in _WITH_EC2_TYPES and not any("karpenter.azure.com/" in need.key for need in requirements),
    )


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
