"""Says how much work a pod is to read, so that no single pod can hold up admission.

These functions only count, so they stay quick for a pod of megabytes. The limits are in `webhook.limits`.
"""

from webhook import limits
from webhook.kube import dig
from webhook.kube.pods import GROUPS
from webhook.kube.selectors import HOSTNAME, REQUIRED
from webhook.kube.wire import NodeSelectorTerm, PodSpec

_A_REQUIREMENT = 10  # as much work as this many values, and so is each host that a pod names
_STEPS_AN_ITEM = 10


def is_too_long(node_selector: dict[str, str], terms: list[NodeSelectorTerm] | None) -> bool:
    """Return whether a pod's own choice of nodes is more than admission works through."""
    length = _A_REQUIREMENT * (len(node_selector) + len(terms or ()))
    for term in terms or ():
        if length > limits.SELECTION_VALUES:
            break
        length += _A_REQUIREMENT * len(term.get("matchFields") or ())
        for expression in term.get("matchExpressions") or ():
            per_value = _A_REQUIREMENT if expression.get("key") == HOSTNAME else 1
            length += _A_REQUIREMENT + per_value * len(expression.get("values") or ())
    return length > limits.SELECTION_VALUES


def steps_to_read(spec: PodSpec) -> int:
    """Return what it takes of a review's budget to work out the pod's needs, before any place is looked at."""
    items = len(spec.get("volumes") or ()) + len(spec.get("tolerations") or ())
    if "topologySpreadConstraints" in spec:
        items += len(dig(spec, "topologySpreadConstraints") or ())
    if "affinity" in spec:
        items += len(dig(spec, "affinity", "podAntiAffinity", REQUIRED) or ())
    for group in GROUPS:
        for container in spec.get(group) or ():
            resources = container.get("resources") or {}
            items += 1 + len(resources.get("limits") or ()) + len(resources.get("requests") or ())
    return _STEPS_AN_ITEM * items
