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
    """One of a pod's volumes that has a claim."""

    field: str  # its path in the pod
    name: str  # of its claim, or of the volume itself if that is ephemeral
    topology: Topology | None  # the nodes that can mount it; None where that isn't known
    awaits_first_user: bool  # it may be made where this pod runs, and later pods must then go there too


def volumes_of(spec: PodSpec, namespace: str, snapshot: Snapshot) -> Iterator[PodVolume]:
    """Yield the pod's volumes that name a claim, or bring the template of one."""
    for position, volume in enumerate(spec.get("volumes") or ()):
        if claim_name := dig(volume, "persistentVolumeClaim", "claimName"):
            claim: VolumeClaim | None = snapshot.get(VOLUME_CLAIM.name, f"{namespace}/{claim_name}")
            yield PodVolume(
                field=f"spec.volumes[{position}]",
                name=claim_name,
                topology=_topology_of(claim, snapshot) if claim else None,
                awaits_first_user=claim is None or not (claim.volume or claim.is_shared),
            )
        elif template := dig(volume, "ephemeral", "volumeClaimTemplate"):
            yield PodVolume(
                field=f"spec.volumes[{position}]",
                name=str(volume.get("name")),
                topology=_topology_of(VolumeClaim.of(template), snapshot),
                awaits_first_user=False,
            )


def _topology_of(claim: VolumeClaim, snapshot: Snapshot) -> Topology | None:
    """Return which nodes can mount the claim's volume, or None if that isn't known."""
    if claim.volume:
        bound: Topology | None = snapshot.get(VOLUME.name, claim.volume)
        return bound
    if claim.selected_node:
        on_that_node = (Requirement(NODE_NAME, "In", (claim.selected_node,)),)
        return (on_that_node,)
    if storage_class := _class_of(claim, snapshot):
        return storage_class.topology if storage_class.follows_the_pod else None

    is_from_a_cluster = STORAGE_CLASS.name in snapshot.served
    if is_from_a_cluster or claim.storage_class == "":
        return None
    # Files seldom come with their cluster's classes, and those of EKS follow the pod.
    return ANY_NODE


def _class_of(claim: VolumeClaim, snapshot: Snapshot) -> StorageClass | None:
    """Return the storage class that the claim names, or the default one if it names none."""
    classes: dict[str, StorageClass] = snapshot.all(STORAGE_CLASS.name)
    if claim.storage_class is not None:
        return classes.get(claim.storage_class)
    for storage_class in classes.values():
        if storage_class.is_default:
            return storage_class
    return None


def with_volumes(needs: Needs, volumes: list[PodVolume]) -> Needs | None:
    """Return the needs with the known volumes' node affinity, or None if that makes too many terms."""
    terms = needs.selection.terms
    distinct_topologies = dict.fromkeys(volume.topology for volume in volumes)
    for topology in distinct_topologies:
        if topology is None or topology == ANY_NODE:
            continue
        if len(terms) * len(topology) > limits.AFFINITY_TERMS:
            return None
        # A node must meet a term of the pod and a term of the volume, so every pair becomes one term.
        terms = [[*pod_term, *volume_term] for pod_term in terms for volume_term in topology]
    return needs._replace(selection=Selection(needs.selection.selector, terms))
