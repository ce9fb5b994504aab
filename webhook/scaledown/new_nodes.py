"""Which node Karpenter would launch for waiting pods: what it asks for, the cheapest type, and that type's size."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from webhook.capacity.fit import Answer, Why, fit
from webhook.capacity.instances import InstanceType, Types, find_instance, instance_table, names_of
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
    heaviest, *lighter = [*preferences, ()]  # the last attempt has no preference
    attempts = [[*term, *heaviest] for term in terms]
    attempts += [[*terms[-1], *preference] for preference in lighter]
    for attempt in attempts:
        yield needs._replace(selection=needs.selection._replace(terms=[attempt]))


class NewNode(NamedTuple):
    instance: InstanceType
    template: NodeTemplate  # that of its NodePool, narrowed to this type

    def holds(self, pods: Sequence[Needs]) -> bool:
        return _holds_together(self.template, pods, used={})


def cheapest_node(template: NodeTemplate, pods: Sequence[Needs], used: Mapping[str, float]) -> NewNode | None:
    """Return the NodePool's cheapest node that surely holds all these pods. Types with no list price are left out."""
    if template.karpenter is None or not _holds_together(template, pods, used):
        return None
    # minValues is about the NodePool's whole choice of types, which has just been checked.
    nodepool = template.karpenter._replace(min_values={})
    for only_this_type, instance in _by_list_price(template.types):
        narrowed = replace(template, types=only_this_type, karpenter=nodepool)
        if _holds_together(narrowed, pods, used):
            return NewNode(instance, narrowed)
    return None


def may_launch(needs: Needs, template: NodeTemplate, is_wanted: Callable[[InstanceType], bool]) -> bool:
    """Return whether the pod could get a wanted type. EC2 gives a dearer type whenever it lacks the cheapest."""
    types = 0
    for position, instance in enumerate(instance_table().values()):
        bit = 1 << position
        if template.types & bit and is_wanted(instance):
            types |= bit
    if not types or template.karpenter is None:
        return False
    found = fit(needs, replace(template, types=types, karpenter=template.karpenter._replace(min_values={})))
    return found.is_worth_waiting_for and found.code is not Why.NO_KNOWN_TYPE


def smallest_node(needs: Needs, template: NodeTemplate) -> dict[str, float]:
    """Return what a launch takes of a NodePool's limits. That is a whole node, however little the pod requests."""
    requested = _Size(needs.requests.get("cpu", 0), needs.requests.get("memory", 0))
    large_enough = [
        size for size in _sizes(template.types) if size.cpu > requested.cpu and size.memory > requested.memory
    ]
    smallest = min(large_enough, default=requested)
    return {"nodes": 1, "cpu": smallest.cpu, "memory": smallest.memory}


def _holds_together(template: NodeTemplate, pods: Sequence[Needs], used: Mapping[str, float]) -> bool:
    together = sum((Counter(needs.requests) for needs in pods), Counter[str]())
    return all(fit(needs._replace(requests=together), template, used).answer is Answer.YES for needs in pods)


class _Size(NamedTuple):
    cpu: float
    memory: float  # bytes


@lru_cache(maxsize=256)
def _sizes(types: Types) -> set[_Size]:
    instances = filter(None, map(find_instance, names_of(types)))
    return {_Size(instance.cpus, (instance.memory_mib or 0) * 2**20) for instance in instances}


@lru_cache(maxsize=256)
def _by_list_price(types: Types) -> list[tuple[Types, InstanceType]]:
    """Return those of the types that have a price, the cheapest first. Each comes with its own bit of `Types`."""
    priced = []
    for position, instance in enumerate(instance_table().values()):
        bit = 1 << position
        if types & bit and instance.usd_per_hour:
            priced.append((bit, instance))
    return sorted(priced, key=lambda pair: pair[1].usd_per_hour or 0)
