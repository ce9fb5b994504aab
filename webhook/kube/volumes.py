"""What accelgate keeps of PersistentVolumes, their claims and StorageClasses: only what ties a pod to some nodes."""

from functools import lru_cache
from typing import NamedTuple

from webhook.kube import Json, dig
from webhook.kube.selectors import REGION, ZONE, Requirement, Term, canonical, is_empty, requirements_of
from webhook.kube.wire import PodSpec

# A node must meet any one of the terms.
Topology = tuple[Term, ...]
ANY_NODE: Topology = ((),)

_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_ZONE_SEPARATOR = "__"  # in the label of a volume that spans several zones


class VolumeClaim(NamedTuple):
    volume: str  # empty until it is bound
    storage_class: str | None  # None stands for the cluster's default
    selected_node: str  # the scheduler has chosen this node, and the volume is being made there
    is_shared: bool  # many nodes can mount it at once

    @classmethod
    def of(cls, raw: Json) -> "VolumeClaim":
        spec = raw.get("spec") or {}
        if volume := spec.get("volumeName"):
            # A cluster may have tens of thousands of bound claims, and only their volume matters.
            return cls(volume, None, "", is_shared=False)
        selected_node = dig(raw, "metadata", "annotations", _SELECTED_NODE) or ""
        is_shared = "ReadWriteMany" in (spec.get("accessModes") or ())
        return cls("", spec.get("storageClassName"), selected_node, is_shared)


class StorageClass(NamedTuple):
    follows_the_pod: bool  # it makes each volume wherever the first pod that needs it is scheduled
    topology: Topology  # where it may make one
    is_default: bool

    @classmethod
    def of(cls, raw: Json) -> "StorageClass":
        waits_for_a_pod = raw.get("volumeBindingMode") == "WaitForFirstConsumer"
        # Without a provisioner, a claim gets one of the volumes that exist, wherever those are.
        makes_volumes = raw.get("provisioner") != _NO_PROVISIONER
        topology = tuple(_allowed_nodes(term) for term in raw.get("allowedTopologies") or ())
        is_default = dig(raw, "metadata", "annotations", _DEFAULT_CLASS) == "true"
        return cls(waits_for_a_pod and makes_volumes, topology or ANY_NODE, is_default)


def _allowed_nodes(term: Json) -> Term:
    expressions = term.get("matchLabelExpressions") or ()
    return tuple(Requirement(raw.get("key") or "", "In", tuple(raw.get("values") or ())) for raw in expressions)


def volume_topology(raw: Json) -> Topology:
    """Return the nodes that can mount a PersistentVolume."""
    terms = dig(raw, "spec", "nodeAffinity", "required", "nodeSelectorTerms")
    if not terms:
        return _shared((_zone_labels(raw),))
    topology = []
    for term in terms:
        if not is_empty(term):
            topology.append(tuple(need._replace(values=tuple(need.values)) for need in requirements_of(term)))
    return _shared(tuple(topology))


def _zone_labels(raw: Json) -> Term:
    """An old volume has no node affinity, and the scheduler goes by its zone and region labels."""
    labels = dig(raw, "metadata", "labels") or {}
    return tuple(
        Requirement(canonical(key), "In", tuple((value or "").split(_ZONE_SEPARATOR)))
        for key, value in labels.items()
        if canonical(key) in (ZONE, REGION)
    )


@lru_cache(maxsize=256)
def _shared(topology: Topology) -> Topology:
    """All the volumes of a zone have the same topology, so they share one copy of it."""
    return topology


def has_persistent_volumes(spec: PodSpec) -> bool:
    return any("persistentVolumeClaim" in volume or "ephemeral" in volume for volume in spec.get("volumes") or ())
