"""What a pod needs of its node: the part of a pod's spec that `fit` reads.

`fit` works out requests, node selectors, node affinity and tolerations. Of the other scheduling constraints, `Needs`
only notes that the pod has them, so that `fit` can answer `maybe` and say why.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from webhook.capacity.budget import Budget
from webhook.kube import Json, dig
from webhook.kube.pods import host_ports, pod_requests
from webhook.kube.selectors import ARCH, HOSTNAME, REQUIRED, Requirement, Selection, Term, required_terms
from webhook.kube.taints import Tolerations
from webhook.kube.wire import PodSpec

_STEPS_A_RESOURCE = 6


class Unmodelled(StrEnum):
    """A scheduling constraint that `fit` doesn't work out. The values are the words that messages use."""

    VOLUME = "volume"
    POD_AFFINITY = "pod affinity"
    POD_ANTI_AFFINITY = "pod anti-affinity"
    TOPOLOGY_SPREAD = "topology spread"
    SCHEDULER = "scheduler"
    RESOURCE_CLAIM = "resource claim"
    SCHEDULING_GATE = "scheduling gate"
    HOST_PORT = "host port"


class Needs(NamedTuple):
    """What one pod asks of a node."""

    requests: Mapping[str, float]
    selection: Selection
    tolerations: Tolerations
    os: str = ""  # as spec.os declares it
    arch: str = ""  # a pod doesn't say what its images are built for, so only a caller can know
    priority: int = 0
    host_ports: frozenset[int] = frozenset()
    unmodelled: Sequence[Unmodelled] = ()  # the constraints that matter even on a new node
    unmodelled_on_a_node: Sequence[Unmodelled] = ()  # those that matter on a node that may have other pods
    budget: Budget | None = None  # admission has one for all its questions about a pod

    @classmethod
    def of(cls, spec: PodSpec, repelled_by: Iterable[Json] = ()) -> Self:
        """Return the needs of a pod with this spec.

        `repelled_by` are the required anti-affinity terms of other pods that match this one.
        nodeName is left out, so for a running pod these are the needs of its replacement.
        """
        ports = host_ports(spec)
        own_anti_affinity = dig(spec, "affinity", "podAntiAffinity", REQUIRED) or ()
        anti_affinity = [*own_anti_affinity, *repelled_by]
        spread = _required_spread(spec)
        on_a_node = _unmodelled_on_a_node(spec, anti_affinity, spread, ports)
        return cls(
            requests=pod_requests(spec),
            selection=Selection.of(spec, required_terms(spec)),
            tolerations=Tolerations(spec.get("tolerations") or ()),
            os=dig(spec, "os", "name") or "",
            priority=dig(spec, "priority") or 0,
            host_ports=ports,
            unmodelled=_unmodelled_on_a_new_node(on_a_node, anti_affinity, spread),
            unmodelled_on_a_node=on_a_node,
        )

    @property
    def terms(self) -> list[Term]:
        """Return the terms of the node affinity, each with the node selector added. A node must meet one of them."""
        arch = [Requirement(ARCH, "In", (self.arch,))] if self.arch else []
        return [[*self.selection.selector, *term, *arch] for term in self.selection.terms]

    @property
    def steps(self) -> int:
        """Return roughly how many microseconds it takes to hold these needs against one node or node template."""
        return self.selection.steps + _STEPS_A_RESOURCE * len(self.requests)


def _required_spread(spec: PodSpec) -> list[Json]:
    """Return the topology spread constraints that can keep the pod from a node."""
    constraints = dig(spec, "topologySpreadConstraints") or ()
    return [constraint for constraint in constraints if constraint.get("whenUnsatisfiable") != "ScheduleAnyway"]


def _has_a_volume_claim(spec: PodSpec) -> bool:
    volumes = spec.get("volumes") or ()
    return any("persistentVolumeClaim" in volume or "ephemeral" in volume for volume in volumes)


def _unmodelled_on_a_node(
    spec: PodSpec, anti_affinity: list[Json], spread: list[Json], ports: frozenset[int]
) -> list[Unmodelled]:
    """Return all of the pod's constraints that `fit` doesn't work out."""
    constraints = []
    if _has_a_volume_claim(spec):
        constraints.append(Unmodelled.VOLUME)
    if dig(spec, "affinity", "podAffinity", REQUIRED):
        constraints.append(Unmodelled.POD_AFFINITY)
    if anti_affinity:
        constraints.append(Unmodelled.POD_ANTI_AFFINITY)
    if spread:
        constraints.append(Unmodelled.TOPOLOGY_SPREAD)
    if dig(spec, "schedulerName") not in (None, "", "default-scheduler"):
        constraints.append(Unmodelled.SCHEDULER)
    if spec.get("resourceClaims"):
        constraints.append(Unmodelled.RESOURCE_CLAIM)
    if spec.get("schedulingGates"):
        constraints.append(Unmodelled.SCHEDULING_GATE)
    if ports:
        constraints.append(Unmodelled.HOST_PORT)
    return constraints


def _unmodelled_on_a_new_node(
    on_a_node: list[Unmodelled], anti_affinity: list[Json], spread: list[Json]
) -> list[Unmodelled]:
    """Return the constraints that still matter on a new node, which has no pods to clash with."""
    if not on_a_node:
        return []
    met_by_an_empty_node = {Unmodelled.HOST_PORT}
    if _are_all_by_hostname(anti_affinity):
        met_by_an_empty_node.add(Unmodelled.POD_ANTI_AFFINITY)
    if _are_all_by_hostname(spread):
        met_by_an_empty_node.add(Unmodelled.TOPOLOGY_SPREAD)
    return [constraint for constraint in on_a_node if constraint not in met_by_an_empty_node]


def _are_all_by_hostname(terms: list[Json]) -> bool:
    return all(term.get("topologyKey") == HOSTNAME for term in terms)
