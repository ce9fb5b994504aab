"""What `fit` can say: yes, maybe or no, and why.

A `Fit` is a reason with its data. The reasons are ordered from the best news to the worst, so that the results of
several checks combine by keeping the worst. Every reason is worded here; code decides by the reason, never by its
words.
"""

from enum import StrEnum
from typing import NamedTuple

from webhook.kube.selectors import Requirement
from webhook.text import brief


class Answer(StrEnum):
    YES = "yes"
    MAYBE = "maybe"
    NO = "no"


class Why(StrEnum):
    """The reasons, in order from the best news to the worst. The properties of `Fit` rely on that order."""

    FITS = "fits"
    # Maybe, and most likely.
    NODE_GROUP = "node-group"
    UNMODELLED = "unmodelled"
    UNKNOWN_LABEL = "unknown-label"
    UNKNOWN_TYPE = "unknown-type"
    # Maybe, with a doubt that the pod's author should hear of.
    REMEMBERED = "remembered"
    TOO_LONG = "too-long"
    PREEMPTION = "preemption"
    MIN_VALUES = "min-values"
    DISK = "disk"
    TIGHT = "tight"
    NO_KNOWN_TYPE = "no-known-type"
    # No, for now.
    FULL = "full"
    NOT_READY = "not-ready"
    AT_LIMIT = "at-limit"
    # Maybe, but nothing to count on.
    UNCOUNTED = "uncounted"
    RESERVATION = "reservation"
    OPERATING_SYSTEM = "operating-system"
    # No, by the nature of the node or template.
    OVER_LIMIT = "over-limit"
    SWITCHED_OFF = "switched-off"
    STATIC = "static"
    TAINT = "taint"
    TOO_LARGE = "too-large"
    NO_TYPE = "no-type"
    SELECTOR = "selector"


_MESSAGES = {
    Why.FITS: "the pod fits",
    Why.NODE_GROUP: "the pod fits its nodes, if one has room or the group can grow",
    Why.UNMODELLED: "the pod fits as far as accelgate can tell, but that leaves out the {}",
    Why.UNKNOWN_LABEL: "whether it can launch a node with {} is not known",
    Why.UNKNOWN_TYPE: "accelgate doesn't know the size of its instance types",
    Why.REMEMBERED: "it has no node now, and may not scale up again",
    Why.TOO_LONG: "the pod's selector and affinity are too long to work through",
    Why.PREEMPTION: "it has no room for {}, unless the pod preempts another",
    Why.MIN_VALUES: "the types that take the pod may be too few for its minValues of {}",
    Why.DISK: "its nodes' disks may be too small for {}",
    Why.TIGHT: "it is too close to tell whether a new node has room for {}",
    Why.NO_KNOWN_TYPE: "no instance type that accelgate knows {}, though a newer one may",
    Why.FULL: "it has no room for {} now",
    Why.NOT_READY: "it takes no pods now: {}",
    Why.AT_LIMIT: "it is at its limit of {}",
    Why.UNCOUNTED: "Karpenter may launch no node for {}, which it can't count on these types",
    Why.RESERVATION: "what it can launch is set outside the cluster, by a capacity reservation or HyperPod",
    Why.OPERATING_SYSTEM: "its nodes may not run the pod's operating system",
    Why.OVER_LIMIT: "a node that holds the pod would pass its limit of {}",
    Why.SWITCHED_OFF: "it launches no nodes: {}",
    Why.STATIC: "it has a fixed number of replicas, and launches no node for a pod",
    Why.TAINT: "the pod doesn't tolerate {}",
    Why.TOO_LARGE: "it can't hold {}",
    Why.NO_TYPE: "no instance type meets {}",
    Why.SELECTOR: "it doesn't meet the pod's choice of {}",
}
_RANK = {why: rank for rank, why in enumerate(Why)}


class Fit(NamedTuple):
    """How one pod fits one node or node template."""

    code: Why
    detail: str = ""  # the taint, requirement or amount that the message quotes
    about: str = ""  # the label's key or the resource's name, where one is to blame
    wanted_values: tuple[str, ...] = ()  # those that the pod names for that label, with the operator In

    @property
    def answer(self) -> Answer:
        if self.code is Why.FITS:
            return Answer.YES
        if self.for_now or self.rank >= _RANK[Why.OVER_LIMIT]:
            return Answer.NO
        return Answer.MAYBE

    @property
    def message(self) -> str:
        """Return the reason as a clause in which "it" is the node or the pool."""
        return _MESSAGES[self.code].format(self.detail)

    @property
    def rank(self) -> int:
        """Return a number to sort by: the lower, the better the news."""
        return _RANK[self.code]

    @property
    def is_likely(self) -> bool:
        """Return whether it is a `yes`, or a `maybe` whose doubt is too slight to mention."""
        return _RANK[self.code] < _RANK[Why.REMEMBERED]

    @property
    def is_sure_but_for_room(self) -> bool:
        """Return whether the pod is taken as soon as the node has room, or the pool has grown."""
        return self.code in (Why.FITS, Why.NODE_GROUP, Why.REMEMBERED) or self.for_now

    @property
    def for_now(self) -> bool:
        """Return whether it is a `no` that ends by itself."""
        return self.code in (Why.FULL, Why.NOT_READY, Why.AT_LIMIT)

    @property
    def is_worth_waiting_for(self) -> bool:
        """Return whether the pod may get a node there with no change to the pod or the pool."""
        return _RANK[self.code] <= _RANK[Why.AT_LIMIT]


FITS = Fit(Why.FITS)


def worst(one: Fit, other: Fit) -> Fit:
    """Return the worse of the two, or the first if they have the same reason."""
    return other if _RANK[other.code] > _RANK[one.code] else one


def for_requirement(code: Why, requirement: Requirement, key: str) -> Fit:
    """Return a fit that blames one of the pod's requirements, on the label with this key."""
    wanted_values = tuple(requirement.values) if requirement.operator == "In" else ()
    return Fit(code, detail=str(requirement), about=key, wanted_values=wanted_values)


def for_amount(code: Why, resource: str, amount: float) -> Fit:
    """Return a fit that blames an amount of one resource."""
    return Fit(code, detail=amount_in_words(resource, amount), about=resource)


def amount_in_words(resource: str, amount: float) -> str:
    """Return words such as "4 CPUs", "1.5 GiB of memory" or "2 nvidia.com/gpu"."""
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        return f"{amount / 2**30:.4g} GiB of {brief(resource)}"
    unit = "CPUs" if resource == "cpu" else brief(resource)
    return f"{amount:g} {unit}"
