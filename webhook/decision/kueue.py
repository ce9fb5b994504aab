"""What a pod shows of Kueue: whether it waits in a queue, what the queue was charged, and who chose its node."""

from webhook.decision.view import PodView

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"  # written by the author, on the workload
PODSET_LABEL = "kueue.x-k8s.io/podset"  # on a pod that Kueue has admitted
MANAGED_LABEL = "kueue.x-k8s.io/managed"  # on a pod that Kueue queues by itself, and not through its Job
ADMISSION_GATE = "kueue.x-k8s.io/admission"
PARENT_ANNOTATION = "kueue.x-k8s.io/pod-suspending-parent"

_TOPOLOGY_GATE = "kueue.x-k8s.io/topology"
_TOPOLOGY_ANNOTATIONS = tuple(
    f"kueue.x-k8s.io/podset-{kind}-topology" for kind in ("required", "preferred", "unconstrained", "slice-required")
)
# As a label or an annotation, these say that the queue is charged for a template or for another pod.
_CHARGED_ELSEWHERE = ("kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/prebuilt-workload-name")


def _has_gate(pod: PodView, name: str) -> bool:
    return any(gate.get("name") == name for gate in pod.spec.get("schedulingGates") or ())


def is_admitted(pod: PodView) -> bool:
    return PODSET_LABEL in (pod.metadata.get("labels") or ())


def waits_in_a_queue(pod: PodView) -> bool:
    """Kueue will choose a flavor for it, and add that flavor's selector in an update."""
    return _has_gate(pod, ADMISSION_GATE)


def has_a_topology(pod: PodView) -> bool:
    """Kueue then picks the very nodes, and counts their room as taken."""
    if waits_in_a_queue(pod):  # each such pod has the topology gate, whether it will need it or not
        return any(key in pod.annotations for key in _TOPOLOGY_ANNOTATIONS)
    return is_admitted(pod) and (
        _has_gate(pod, _TOPOLOGY_GATE) or any(key in pod.annotations for key in _TOPOLOGY_ANNOTATIONS)
    )


def misses_added_devices(pod: PodView) -> bool:
    """Whether its queue would not be charged for a device that we add. Only a pod that waits alone is read after us."""
    keys = {*(pod.metadata.get("labels") or ()), *pod.annotations}
    is_alone = keys.isdisjoint(_CHARGED_ELSEWHERE) and pod.annotations.get(PARENT_ANNOTATION) in (None, "deployment")
    return is_admitted(pod) or not is_alone
