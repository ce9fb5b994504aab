"""The tolerations and node affinity that lead to a set of declared pools. They depend on the policy alone."""

from typing import NamedTuple

from webhook.decision.record import signature_of
from webhook.kube import Json
from webhook.kube.selectors import INSTANCE_TYPE, Requirement, Term
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA_TAINT_KEYS
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.policy.pools import Pool, is_restricted
from webhook.text import listed


class Route(NamedTuple):
    """A node is in one of the pools if it meets one of the alternatives."""

    alternatives: list[Term]
    expressions: list[list[Json]]
    signature: str  # empty with several alternatives, whose product can't be taken apart again

    @classmethod
    def of(cls, alternatives: list[Term]) -> "Route":
        expressions = [[need.expression() for need in term] for term in alternatives]
        return cls(alternatives, expressions, signature_of(expressions[0]) if len(expressions) == 1 else "")


class Steering(NamedTuple):
    names: str
    accelerator_taints: list[Taint]
    other_taints: list[Taint]
    # The other taints again, ready for the usual pod, which mentions none of them.
    other_keys: frozenset[str]
    other_tolerations: list[Json]
    routes: list[Route]  # best first; a later one has fewer alternatives


def pools_in(policy: Policy, shapes: Shapes) -> list[Pool]:
    return list(dict.fromkeys(shape.pool for shape in policy.index.members(shapes) if shape.pool))


def steering_to(policy: Policy, shapes: Shapes, unfit: Shapes) -> Steering:
    """`unfit` are the shapes of the same accelerator that the pod can't or mayn't use."""
    pools = pools_in(policy, shapes)
    others = [pool for pool in pools_in(policy, unfit) if pool not in pools]
    own_keys = {*EFA_TAINT_KEYS, *(key for pool in pools for key in pool.accelerator.taint_keys)}
    taints = dict.fromkeys(taint for pool in pools for taint in pool.taints)
    # Values under an accelerator's own key differ between clusters, and drift from what a policy says.
    own = list(dict.fromkeys(taint._replace(value=None) for taint in taints if taint.key in own_keys))
    other = [taint for taint in taints if taint.key not in own_keys]
    routes = [Route.of([_term(group, others) for group in _by_label_keys(pools)])]
    if len(routes[0].alternatives) > 1 and all(pool.instance_types for pool in pools):
        routes.append(Route.of([[_of_types(pools)]]))
    names, keys = listed(pool.name for pool in pools), frozenset(taint.key for taint in other)
    return Steering(names, own, other, keys, [taint.toleration() for taint in other], routes)


def _by_label_keys(pools: list[Pool]) -> list[list[Pool]]:
    """Groups that one term each can describe: their pools have a label key in common, or no labels."""
    groups: list[list[Pool]] = []
    for pool in pools:
        for group in groups:
            if _common_keys([*group, pool]) or not (pool.labels or group[0].labels):
                group.append(pool)
                break
        else:
            groups.append([pool])
    return groups


def _common_keys(pools: list[Pool]) -> list[str]:
    common = [key for key in pools[0].labels if all(key in pool.labels for pool in pools)]
    return [key for key in common if not is_restricted(key)] or common


def _of_types(pools: list[Pool]) -> Requirement:
    return Requirement(INSTANCE_TYPE, "In", sorted({name for pool in pools for name in pool.instance_types}))


def _term(pools: list[Pool], others: list[Pool]) -> Term:
    # Labels come first: a list of instance types goes stale when the group gains one.
    term = [Requirement(key, "In", sorted({pool.labels[key] for pool in pools})) for key in _common_keys(pools)]
    if not term:
        return [_of_types(pools)]
    if all(pool.instance_types for pool in pools):
        lookalikes = [other for other in others if all(need.accepts(other.labels.get(need.key)) for need in term)]
        if avoid := sorted(set(_of_types(lookalikes).values) - set(_of_types(pools).values)):
            term.append(Requirement(INSTANCE_TYPE, "NotIn", avoid))
    return term
