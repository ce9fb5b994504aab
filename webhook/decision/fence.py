"""A fence: required node affinity that keeps a pod off accelerator nodes, and off no CPU node."""

from collections.abc import Iterator

from webhook.decision.affinity import Affinity
from webhook.kube.selectors import Requirement, Term
from webhook.policy.index import Shapes
from webhook.policy.model import Policy


def fence_around(policy: Policy, shapes: Shapes) -> Affinity:
    values: dict[tuple[str, str], set[str]] = {}
    for shape in policy.index.members(shapes):
        for need in shape.fence(policy.accelerators):
            values.setdefault((need.operator, need.key), set()).update(need.values)
    return Affinity.of(
        [Requirement(key, operator, tuple(sorted(values[operator, key]))) for operator, key in sorted(values)]
    )


def allowing(labels: set[str], fence: Term, policy: Policy) -> Iterator[Requirement]:
    """CPU nodes have these labels too (gpu.present=false), so only their accelerator values are fenced."""
    for need in fence:
        if need.operator == "NotIn" or need.key not in labels:
            yield need
        elif values := policy.index.values_of(need.key):
            yield Requirement(need.key, "NotIn", tuple(values))
