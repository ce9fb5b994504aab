"""What the monitor asks the API server just before it evicts. Each check returns its objection, or None.

The watched objects may be a moment old, and they don't show what other admission would do with a replacement.
"""

from webhook.cluster.client import Cluster
from webhook.cluster.owners import read_controller, wanted_pods
from webhook.decision.record import FENCE, SOFT_FENCE
from webhook.decision.result import FENCING_MODES
from webhook.installation.probe import probe
from webhook.kube import Json, dig
from webhook.monitor.controllers import why_not_whole, workload_reference
from webhook.scaledown.move import Move
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.kinds import POD_KIND
from webhook.state.pod import Pod
from webhook.text import brief

_WHAT_A_CONTAINER_RUNS = ("image", "command", "args", "env", "envFrom")


def replacement_fails(cluster: Cluster, pod: Pod, node: AcceleratorNode, state: ClusterState, move: Move) -> str | None:
    """Send the controller's template as a dry run, and judge the answer for each of its pods on the node.

    The pod still counts against its quota, so a dry run that passes leaves room for one replacement.
    """
    controller = read_controller(cluster, pod.namespace, pod.owner)
    workload = read_controller(cluster, pod.namespace, workload_reference(cluster, pod))
    if not (controller and workload and wanted_pods(controller)):
        return "its controller is gone, or wants no pods"
    # A StatefulSet that has an unready pod recreates no later one.
    if why := why_not_whole(workload):
        return why
    if dig(controller, "spec", "volumeClaimTemplates"):
        return "its volume may leave its replacement nowhere to run"

    answer = probe(cluster, pod.namespace, _pod_from(controller))
    if answer.refusal:
        return f"its replacement would be denied: {brief(answer.refusal, 300)}"
    if not (answer.modes.get("mutate") in FENCING_MODES and answer.modes.get("validate") in FENCING_MODES):
        return f"the webhook did not answer in a mode that fences pods in namespace {pod.namespace}"

    siblings = [stray for stray in node.strays if (stray.namespace, stray.owner) == (pod.namespace, pod.owner)]
    is_deployment = workload["kind"] == "Deployment"  # its ReplicaSet's template never changes
    if not is_deployment and any(_is_outdated(cluster, stray, controller, answer.pod) for stray in siblings):
        return "its template has changed since the pod was made, and an eviction would roll that change out"

    replacement = state.read_pod(answer.pod)
    if why := _why_not_kept_off(replacement, siblings, node):
        return why
    for stray in siblings:
        if objection := move.objection_to(stray, replacement, can_rescue=answer.can_rescue):
            return objection
    return None


def _why_not_kept_off(replacement: Pod, strays: list[Pod], node: AcceleratorNode) -> str | None:
    has_a_soft_fence = any(SOFT_FENCE in pod.record for pod in (*strays, replacement))
    if has_a_soft_fence and FENCE not in replacement.record:
        return "its replacement would not be firmly fenced"
    if replacement.node_name or replacement.uses_device or replacement.constraints.can_run_on(node.node):
        return "its replacement would not be kept off accelerator nodes"
    return None


def _pod_from(controller: Json) -> Json:
    template = controller["spec"]["template"]
    metadata = {
        "generateName": f"{controller['metadata']['name']}-",
        "labels": dig(template, "metadata", "labels") or {},
        "annotations": dig(template, "metadata", "annotations") or {},
    }
    return {"metadata": metadata, "spec": template["spec"]}


def _is_outdated(cluster: Cluster, pod: Pod, controller: Json, replacement: Json) -> bool:
    """Return whether the replacement would run something else than the pod does.

    Under `OnDelete` or a partition, and in a bare ReplicaSet, a changed template waits until a pod goes.
    """
    if controller["kind"] == "StatefulSet":
        return bool(pod.labels.get("controller-revision-hash") != dig(controller, "status", "updateRevision"))
    # The store doesn't keep what containers run.
    listed = cluster.items(f"/api/v1/namespaces/{pod.namespace}/pods", fieldSelector=f"metadata.name={pod.name}")
    return _programs(next(listed, {})) != _programs(replacement)


def _programs(pod: Json) -> list[object]:
    containers = [*(dig(pod, "spec", "initContainers") or ()), *(dig(pod, "spec", "containers") or ())]
    return [container.get(key) for container in containers for key in _WHAT_A_CONTAINER_RUNS]


def pods_now_on(cluster: Cluster, node_name: str) -> dict[str, Json]:
    """Return the node's pods by namespace/name, fresh from the API server."""
    listed = cluster.items("/api/v1/pods", fieldSelector=f"spec.nodeName={node_name}")
    return {POD_KIND.key(raw): raw for raw in listed}


def node_has_changed(node: AcceleratorNode, pods_now: dict[str, Json], state: ClusterState) -> str | None:
    pods = [state.read_pod(raw) for raw in pods_now.values()]
    if any(pod.may_use_device and not pod.status.has_ended for pod in pods):
        return "a pod that uses a device has just arrived"
    if {_identity(pod) for pod in pods if pod.is_active} != {_identity(pod) for pod in node.pods}:
        return "its pods have just changed"
    return None


def _identity(pod: Pod) -> object:
    return pod.uid, pod.metadata_key, pod.spec_key
