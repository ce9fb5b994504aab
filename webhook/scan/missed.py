"""Finds pods that ask for a device by annotation, and that were created without the webhook acting on it.

Only the webhook turns such an annotation into a request. If it was down, or the namespace hasn't opted in, the pod runs
without its device or on the wrong model, and nothing in Kubernetes says so.
"""

from collections.abc import Iterator

from webhook.capacity.instances import EFA, find_instance
from webhook.decision.demand import EFA_ANNOTATION, MODEL_ANNOTATION
from webhook.decision.record import RECORD
from webhook.decision.result import PATCHING_MODES
from webhook.fixes import Finding, advice, opt_in, recreate
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import listed


def missed_admission(state: ClusterState) -> Iterator[Finding]:
    """Yield a finding for each pod that missed admission, and so lacks what its annotations ask for."""
    for pod in state.annotated:
        # The webhook leaves its record on each such pod that it sees.
        if RECORD in pod.annotations or pod.namespace in state.policy.excluded_namespaces:
            continue
        if missing := _missing_resource(pod):
            resource, annotation = missing
            yield _finding(pod, f"has none of the {resource} that its annotation {annotation} asks for", state)
        elif model := _unwanted_model(pod, state):
            wanted = listed(pod.demand.models)
            yield _finding(pod, f"runs on the model {model}, though {MODEL_ANNOTATION} asks for {wanted}", state)


def _missing_resource(pod: Pod) -> tuple[str, str] | None:
    """Return the first resource that an annotation asks for and the pod doesn't request, with that annotation."""
    demand = pod.demand
    for count in demand.counts:
        if count.resource not in pod.requests:
            return count.resource, count.annotation
    if demand.efa_auto and EFA not in pod.requests:
        return EFA, EFA_ANNOTATION
    return None


def _unwanted_model(pod: Pod, state: ClusterState) -> str | None:
    """Return the accelerator model of the pod's node, if it is known and the pod asks for other models."""
    demand = pod.demand
    node = state.nodes.get(pod.node_name)
    if node is None or not demand.accelerators or not demand.models:
        return None
    instance_type = find_instance(node.instance_type)
    if instance_type is None or not instance_type.model or instance_type.model in demand.models:
        return None
    return instance_type.model


def _finding(pod: Pod, problem: str, state: ClusterState) -> Finding:
    """Return the finding for a problem, with the cause and the fix that the namespace's mode points to."""
    mode = state.mode_of(pod.namespace)
    if mode in PATCHING_MODES:
        cause = "accelgate did not see it when it was created"
        first_steps = advice("Check that the webhook is called:", "accelgate", "verify", "-n", pod.namespace)
    else:
        cause = f"accelgate did not act on it, and its namespace is in mode {mode or 'unknown'}"
        first_steps = opt_in(pod.namespace, state, up_to="warn")
    return Finding.on_pod("missed-admission", pod, f"{problem}, because {cause}", first_steps + recreate(pod))
