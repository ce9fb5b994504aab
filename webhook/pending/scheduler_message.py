"""Parses the scheduler's message on a pod's PodScheduled condition. No other module reads its wording.

The usual message counts the nodes that failed each filter, and then says why preemption won't help:

    0/3 nodes are available: 1 Insufficient cpu, 2 node(s) had untolerated taint(s). preemption: ...
"""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class SchedulingConstraint(StrEnum):
    """What can rule out a node besides its labels, taints and room. The values are the words that messages use."""

    VOLUME_ZONE = "the zone of its volume"
    NO_VOLUME = "the lack of a volume for its claim"
    VOLUME_COUNT = "their number of volumes"
    READ_WRITE_ONCE_POD = "a ReadWriteOncePod volume that another pod has"
    DISK_IN_USE = "a disk that another pod has"
    STORAGE_CAPACITY = "a lack of storage for its volume"
    POD_ANTI_AFFINITY = "pod anti-affinity"
    POD_AFFINITY = "its pod affinity"
    TOPOLOGY_SPREAD = "its topology spread"
    HOST_PORT = "its host port"
    NO_FREE_DEVICE = "the lack of a free device for its claim"


_CONSTRAINT_BY_PHRASE = {
    "volume node affinity conflict": SchedulingConstraint.VOLUME_ZONE,
    "PersistentVolume's node affinity": SchedulingConstraint.VOLUME_ZONE,
    "no available volume zone": SchedulingConstraint.VOLUME_ZONE,
    "available persistent volumes": SchedulingConstraint.NO_VOLUME,
    "exceed max volume count": SchedulingConstraint.VOLUME_COUNT,
    "ReadWriteOncePod": SchedulingConstraint.READ_WRITE_ONCE_POD,
    "no available disk": SchedulingConstraint.DISK_IN_USE,
    "enough free storage": SchedulingConstraint.STORAGE_CAPACITY,
    "anti-affinity rules": SchedulingConstraint.POD_ANTI_AFFINITY,
    "pod affinity rules": SchedulingConstraint.POD_AFFINITY,
    "topology spread constraints": SchedulingConstraint.TOPOLOGY_SPREAD,
    "free ports": SchedulingConstraint.HOST_PORT,
    "cannot allocate all claims": SchedulingConstraint.NO_FREE_DEVICE,
}
# The scheduler says these before it looks at any node.
_MISSING_OBJECT = re.compile(
    r'(?i)(persistentvolumeclaim|resourceclaim\S*) "[^"]*" (not found|is being deleted|bound to non-existent)'
    r"|pod has unbound immediate PersistentVolumeClaims|ResourceClaim not created yet|could not find ResourceClaim \S+"
    r"|device class \S+ does not exist"
)
_FILTER_FAILURE = re.compile(r"[:,.] [0-9]+ ([^,]*)")
_INSUFFICIENT_RESOURCE = re.compile(r"Insufficient ([\w./-]*\w)")
# The scheduler tries these filters first, so a node that fails on anything else has room.
_UP_TO_ROOM = re.compile(r"Insufficient|Too many pods|taint|affinity/selector|unschedulable|node name|NodeAffinity")


class SchedulerMessage(NamedTuple):
    is_silent: bool  # the scheduler has not reported on the pod
    missing_object: str | None  # its words for a claim or device class that isn't there
    failed_to_bind_volumes: bool
    found_no_node: bool
    # The rest is about the nodes that it ruled out.
    insufficient_resources: frozenset[str]
    too_many_pods: bool
    some_node_has_room: bool
    constraints: list[SchedulingConstraint]

    def found_no_room_for(self, resources: Iterable[str]) -> bool:
        """Return whether every node that suits the pod was too full for one of these resources, or for any pod."""
        if self.some_node_has_room or self.constraints:
            return False
        return self.too_many_pods or not self.insufficient_resources.isdisjoint(resources)

    def constraints_in_words(self) -> list[str]:
        words = [constraint.value for constraint in self.constraints]
        # Ports are checked before room, so the node with the port in use may be one that wouldn't suit the pod anyway.
        if SchedulingConstraint.HOST_PORT in self.constraints and self.insufficient_resources:
            words.append("or a lack of room")
        return words


def parse_scheduler_message(text: str) -> SchedulerMessage:
    about_filters, _, _ = text.partition("preemption:")
    missing_object = _MISSING_OBJECT.search(text)
    failures = _FILTER_FAILURE.findall(about_filters)
    return SchedulerMessage(
        is_silent=not text,
        missing_object=missing_object[0] if missing_object else None,
        failed_to_bind_volumes="binding volumes" in text,
        found_no_node="nodes are available" in text,
        insufficient_resources=frozenset(_INSUFFICIENT_RESOURCE.findall(about_filters)),
        too_many_pods="Too many pods" in about_filters,
        some_node_has_room=any(not _UP_TO_ROOM.search(failure) for failure in failures),
        constraints=_constraints_in(about_filters),
    )


def _constraints_in(text: str) -> list[SchedulingConstraint]:
    constraints = []
    for phrase, constraint in _CONSTRAINT_BY_PHRASE.items():
        if phrase in text and constraint not in constraints:
            constraints.append(constraint)
    return constraints
