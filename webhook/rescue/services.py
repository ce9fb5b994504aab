"""Whether the service that a controller belongs to is down."""

from enum import Enum, auto

from webhook.cluster.client import Cluster
from webhook.cluster.owners import read_controller, wanted_pods
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, metadata_of


class Health(Enum):
    UP = auto()
    DOWN = auto()
    NO_SERVICE = auto()  # it is gone, wants no pods, or belongs to an operator whose rules we don't know


def health_of(cluster: Cluster, reference: Json) -> Health:
    """`reference` names a ReplicaSet, a ReplicationController or a StatefulSet."""
    namespace = reference["namespace"]
    controller = read_controller(cluster, namespace, reference)
    if not controller or not wanted_pods(controller):
        return Health.NO_SERVICE

    if reference["kind"] == "StatefulSet":  # its members aren't interchangeable, so it needs them all
        return Health.UP if _ready_pods(controller) >= wanted_pods(controller) else Health.DOWN

    # During a rollout, a Deployment's Ready pods may be in another of its ReplicaSets.
    owner = controller_of(metadata_of(controller))
    service = read_controller(cluster, namespace, owner) if owner else controller
    if not service:
        return Health.NO_SERVICE
    return Health.UP if _ready_pods(service) else Health.DOWN


def _ready_pods(workload: Json) -> int:
    return int(dig(workload, "status", "readyReplicas") or 0)
