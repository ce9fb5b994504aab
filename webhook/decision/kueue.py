"""What a pod shows of Kueue: whether it waits in a queue, what the queue was charged, and who chose its node.

Kueue holds a workload back until its queue has quota. It then picks a flavor, and gives the pods that flavor's selector
and tolerations. A Job is held before its pods exist, and a plain pod behind a scheduling gate.
"""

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
    """Return whether Kueue has yet to choose a flavor for the pod. It will add that flavor's selector in an update."""
    return _has_gate(pod, ADMISSION_GATE)


def has_a_topology(pod: PodView) -> bool:
    """Return whether Kueue picks the pod's very nodes, and counts their room as taken."""
    asks_for_topology = any(key in pod.annotations for key in _TOPOLOGY_ANNOTATIONS)
    if waits_in_a_queue(pod):  # each such pod has the topology gate, whether it will need it or not
        return asks_for_topology
    return is_admitted(pod) and (asks_for_topology or _has_gate(pod, _TOPOLOGY_GATE))


def misses_added_devices(pod: PodView) -> bool:
    """Return whether the pod's queue would not be charged for a device that we add.

    Kueue reads a pod after us only if that pod is queued on its own.
    """
    if is_admitted(pod):
        return True
    keys = {*(pod.metadata.get("labels") or ()), *pod.annotations}
    if not keys.isdisjoint(_CHARGED_ELSEWHERE):
        return True
    # A Deployment's pods are queued one by one.
    return pod.annotations.get(PARENT_ANNOTATION) not in (None, "deployment")
