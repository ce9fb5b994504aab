"""Which node Karpenter would launch for a waiting pod."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from webhook.capacity.fit import Answer, fit
from webhook.capacity.instances import InstanceType, Types, instance_table
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.kube import dig
from webhook.kube.selectors import PREFERRED, requirements_of
from webhook.kube.wire import PodSpec


def karpenters_attempts(needs: Needs, spec: PodSpec) -> Iterator[Needs]:
    """Yield the pod's needs in each form that Karpenter tries, until one gets a node.

    It takes the heaviest node preference for a requirement. It gives up the required terms one by one, all but the
    last, and only then the preferences.
    """
    terms = needs.selection.terms
    preferred = dig(spec, "affinity", "nodeAffinity", PREFERRED) or []
    if not terms or (len(terms) == 1 and not preferred):
        yield needs
        return
    by_weight = sorted(preferred, key=lambda term: -(term.get("weight") or 0))
    preferences = [requirements_of(term["preference"]) for term in by_weight if term.get("preference")]
    heaviest, *lighter = [*preferences, ()]
    attempts = [[*term, *heaviest] for term in terms] + [[*terms[-1], *preference] for preference in lighter]
    for attempt in attempts:
        yield needs._replace(selection=needs.selection._replace(terms=[attempt]))


class NewNode(NamedTuple):
    instance: InstanceType
    pool: NodeTemplate  # its NodePool, narrowed to this type

    def holds(self, pods: Sequence[Needs]) -> bool:
        return _holds_together(self.pool, pods, used={})


def cheapest_node(pool: NodeTemplate, pods: Sequence[Needs], used: Mapping[str, float]) -> NewNode | None:
    """Return the NodePool's cheapest node that surely holds all these pods. Types with no list price are left out."""
    if not (pool.karpenter and _holds_together(pool, pods, used)):
        return None
    # minValues is about the NodePool's whole choice of types, which has just been checked.
    nodepool = pool.karpenter._replace(min_values={})
    for bit, instance in _by_list_price(pool.types):
        narrowed = replace(pool, types=bit, karpenter=nodepool)
        if _holds_together(narrowed, pods, used):
            return NewNode(instance, narrowed)
    return None


def _holds_together(pool: NodeTemplate, pods: Sequence[Needs], used: Mapping[str, float]) -> bool:
    together = sum((Counter(needs.requests) for needs in pods), Counter[str]())
    return all(fit(needs._replace(requests=together), pool, used).answer is Answer.YES for needs in pods)


@lru_cache(maxsize=256)
def _by_list_price(types: Types) -> list[tuple[Types, InstanceType]]:
    rows = [(1 << position, row) for position, row in enumerate(instance_table().values()) if types >> position & 1]
    priced = [(bit, row) for bit, row in rows if row.usd_per_hour]
    return sorted(priced, key=lambda pair: pair[1].usd_per_hour or 0)
