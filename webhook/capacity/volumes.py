"""Where a pod's persistent volumes let it run.

A bound volume's node affinity counts as the pod's own. A claim that will follow the pod asks nothing of its node.
Any other claim may end up anywhere, and is reported as unknown.
"""

from collections.abc import Iterator
from typing import NamedTuple

from webhook import limits
from webhook.capacity.needs import Needs
from webhook.kube import dig
from webhook.kube.selectors import NODE_NAME, Requirement, Selection
from webhook.kube.snapshot import STORAGE_CLASS, VOLUME, VOLUME_CLAIM, Snapshot
from webhook.kube.volumes import ANY_NODE, StorageClass, Topology, VolumeClaim
from webhook.kube.wire import PodSpec


class PodVolume(NamedTuple):
    field: str
    name: str  # of its claim, or of the volume itself if that is ephemeral
    topology: Topology | None  # None where it isn't known
    awaits_first_user: bool  # it may be made where this pod runs, and later pods must then go there too


def volumes_of(spec: PodSpec, namespace: str, snapshot: Snapshot) -> Iterator[PodVolume]:
    for position, volume in enumerate(spec.get("volumes") or ()):
        if name := dig(volume, "persistentVolumeClaim", "claimName"):
            claim: VolumeClaim | None = snapshot.get(VOLUME_CLAIM.name, f"{namespace}/{name}")
            topology = _topology_of(claim, snapshot) if claim else None
            awaits_first_user = claim is None or not (claim.volume or claim.is_shared)
            yield PodVolume(f"spec.volumes[{position}]", name, topology, awaits_first_user)
        elif template := dig(volume, "ephemeral", "volumeClaimTemplate"):
            topology = _topology_of(VolumeClaim.of(template), snapshot)
            yield PodVolume(f"spec.volumes[{position}]", str(volume.get("name")), topology, awaits_first_user=False)


def _topology_of(claim: VolumeClaim, snapshot: Snapshot) -> Topology | None:
    if claim.volume:
        bound: Topology | None = snapshot.get(VOLUME.name, claim.volume)
        return bound
    if claim.selected_node:
        return ((Requirement(NODE_NAME, "In", (claim.selected_node,)),),)
    storage_class = _class_of(claim, snapshot)
    if storage_class:
        return storage_class.topology if storage_class.follows_the_pod else None
    # Files seldom come with their cluster's classes, and those of EKS follow the pod.
    is_from_a_cluster = STORAGE_CLASS.name in snapshot.served
    return None if is_from_a_cluster or claim.storage_class == "" else ANY_NODE


def _class_of(claim: VolumeClaim, snapshot: Snapshot) -> StorageClass | None:
    classes: dict[str, StorageClass] = snapshot.all(STORAGE_CLASS.name)
    if claim.storage_class is not None:
        return classes.get(claim.storage_class)
    return next((storage_class for storage_class in classes.values() if storage_class.is_default), None)


def with_volumes(needs: Needs, volumes: list[PodVolume]) -> Needs | None:
    """Return the needs with the known volumes' node affinity, or None if that makes too many terms."""
    terms = needs.selection.terms
    for topology in dict.fromkeys(volume.topology for volume in volumes):
        if topology is None or topology == ANY_NODE:
            continue
        if len(terms) * len(topology) > limits.AFFINITY_TERMS:
            return None
        terms = [[*own, *of_the_volume] for own in terms for of_the_volume in topology]
    return needs._replace(selection=Selection(needs.selection.selector, terms))
