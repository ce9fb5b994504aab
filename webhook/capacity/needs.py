"""What a pod needs of the place where it runs."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from webhook.capacity.budget import Budget
from webhook.kube import Json, dig
from webhook.kube.pods import host_ports, pod_requests
from webhook.kube.selectors import ARCH, HOSTNAME, REQUIRED, Requirement, Selection, Term, required_terms
from webhook.kube.taints import Tolerations
from webhook.kube.wire import PodSpec


class Unmodelled(StrEnum):
    """What else can decide where a pod runs. The values are the words that messages use."""

    VOLUME = "volume"
    POD_AFFINITY = "pod affinity"
    POD_ANTI_AFFINITY = "pod anti-affinity"
    TOPOLOGY_SPREAD = "topology spread"
    SCHEDULER = "scheduler"
    RESOURCE_CLAIM = "resource claim"
    SCHEDULING_GATE = "scheduling gate"
    HOST_PORT = "host port"


class Needs(NamedTuple):
    requests: Mapping[str, float]
    selection: Selection
    tolerations: Tolerations
    os: str = ""  # as spec.os declares it
    arch: str = ""  # a pod doesn't say what its images are built for, so only a caller can know
    priority: int = 0
    host_ports: frozenset[int] = frozenset()
    # What else decides where it can run. `fit` doesn't work these out, and answers `maybe`.
    unmodelled: Sequence[Unmodelled] = ()
    unmodelled_on_a_node: Sequence[Unmodelled] = ()  # a new node has no pods to clash with, so fewer things count there
    budget: Budget | None = None  # admission has one for all its questions about a pod

    @classmethod
    def of(cls, spec: PodSpec, repelled_by: Iterable[Json] = ()) -> Self:
        """`repelled_by` are the required anti-affinity terms of other pods that match this one.

        nodeName is left out, so for a running pod these are the needs of its replacement.
        """
        ports = host_ports(spec)
        apart = [*(dig(spec, "affinity", "podAntiAffinity", REQUIRED) or ()), *repelled_by]
        spreads = dig(spec, "topologySpreadConstraints") or ()
        spread = [term for term in spreads if term.get("whenUnsatisfiable") != "ScheduleAnyway"]
        volumes = spec.get("volumes") or ()
        anywhere = {
            Unmodelled.VOLUME: any("persistentVolumeClaim" in volume or "ephemeral" in volume for volume in volumes),
            Unmodelled.POD_AFFINITY: dig(spec, "affinity", "podAffinity", REQUIRED),
            Unmodelled.POD_ANTI_AFFINITY: any(term.get("topologyKey") != HOSTNAME for term in apart),
            Unmodelled.TOPOLOGY_SPREAD: any(term.get("topologyKey") != HOSTNAME for term in spread),
            Unmodelled.SCHEDULER: dig(spec, "schedulerName") not in (None, "", "default-scheduler"),
            Unmodelled.RESOURCE_CLAIM: spec.get("resourceClaims"),
            Unmodelled.SCHEDULING_GATE: spec.get("schedulingGates"),
        }
        on_a_node = anywhere | {
            Unmodelled.POD_ANTI_AFFINITY: apart,
            Unmodelled.TOPOLOGY_SPREAD: spread,
            Unmodelled.HOST_PORT: ports,
        }
        return cls(
            pod_requests(spec),
            Selection.of(spec, required_terms(spec)),
            Tolerations(spec.get("tolerations") or ()),
            dig(spec, "os", "name") or "",
            priority=dig(spec, "priority") or 0,
            host_ports=ports,
            unmodelled=[name for name, present in anywhere.items() if present],
            unmodelled_on_a_node=[name for name, present in on_a_node.items() if present],
        )

    @property
    def terms(self) -> list[Term]:
        """A node must meet all of any one of these."""
        arch = [Requirement(ARCH, "In", (self.arch,))] if self.arch else []
        return [[*self.selection.selector, *term, *arch] for term in self.selection.terms]

    @property
    def steps(self) -> int:
        """Roughly how many microseconds it takes to hold these needs against one place."""
        return self.selection.steps + 6 * len(self.requests)
