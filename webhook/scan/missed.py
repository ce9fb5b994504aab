"""Pods that ask for a device by annotation, and that were created without the webhook acting on it."""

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
    for pod in state.annotated:
        # The webhook leaves its record on each such pod that it sees.
        if RECORD in pod.annotations or pod.namespace in state.policy.excluded_namespaces:
            continue
        lack = _lacking_device(pod) or _other_model(pod, state)
        if not lack:
            continue
        mode = state.mode_of(pod.namespace)
        if mode in PATCHING_MODES:
            cause = "accelgate did not see it when it was created"
            check = advice("Check that the webhook is called:", "accelgate", "verify", "-n", pod.namespace)
        else:
            cause = f"accelgate did not act on it, and its namespace is in mode {mode or 'unknown'}"
            check = opt_in(pod.namespace, state, up_to="warn")
        yield Finding.on_pod("missed-admission", pod, f"{lack}, because {cause}", check + recreate(pod))


def _lacking_device(pod: Pod) -> str:
    demand, requested = pod.demand, pod.requests
    for count in demand.counts:
        if count.resource not in requested:
            return f"has none of the {count.resource} that its annotation {count.annotation} asks for"
    if demand.efa_auto and EFA not in requested:
        return f"has none of the {EFA} that its annotation {EFA_ANNOTATION} asks for"
    return ""


def _other_model(pod: Pod, state: ClusterState) -> str:
    demand, node = pod.demand, state.nodes.get(pod.node_name)
    instance_type = find_instance(node.instance_type) if node else None
    if not (demand.accelerators and demand.models and instance_type and instance_type.model):
        return ""
    if instance_type.model in demand.models:
        return ""
    return f"runs on the model {instance_type.model}, though {MODEL_ANNOTATION} asks for {listed(demand.models)}"
