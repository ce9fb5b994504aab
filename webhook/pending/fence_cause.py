"""The firm fence's part in a pod's wait, and how to get a pod that doesn't have it."""

from webhook.capacity.fit import fit
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.capacity.volumes import with_volumes
from webhook.decision.exemptions import ALLOW
from webhook.decision.record import FENCE
from webhook.fixes import Fix, advice
from webhook.kube.snapshot import Node
from webhook.pending.cause import Cause
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod


def is_held_by_its_fence(pod: Pod, state: ClusterState) -> bool:
    """Whether an accelerator place might take the pod, but for its firm fence."""
    if FENCE not in pod.record:
        return False
    unfenced = Needs.of(pod.spec)._replace(selection=pod.authors_selection)
    return not state.sees_all_capacity or _has_an_accelerator_place(pod, unfenced, state)


def _has_an_accelerator_place(pod: Pod, needs: Needs, state: ClusterState) -> bool:
    needs = with_volumes(needs, state.volumes_of(pod)) or needs
    places: list[Node | NodeTemplate] = [pool for pool in state.policy.inventory.places if pool.accelerator]
    places += [gpu_node.node for gpu_node in state.accelerator_nodes.values()]
    return any(fit(needs, place).is_worth_waiting_for for place in places)


def naming_the_fence(cause: Cause, pod: Pod, state: ClusterState) -> Cause:
    """Return the cause of a fenced pod's wait, with the fence in front, and with the way to lift it."""
    message = f"accelgate fenced it off accelerator nodes, and {cause.message}"
    if _would_a_new_pod_be_free(pod, state):
        now = "give it only the soft fence" if pod.replacement.is_softly_fenced else "not fence it"
        return Cause(message, cause.fix + advice(f"Or get a new pod: accelgate would {now} now."), needs_a_new_pod=True)
    return Cause(message, cause.fix + _ask_for_an_exemption(pod, state))


def _would_a_new_pod_be_free(pod: Pod, state: ClusterState) -> bool:
    # An annotation that was put on the waiting pod is not in its template, and an unread volume only seems a doubt.
    if ALLOW in pod.annotations or state.unread_volume_kinds(pod) or not state.sees_all_capacity:
        return False
    return _has_an_accelerator_place(pod, Needs.of(pod.patched_replacement.spec), state)


def _ask_for_an_exemption(pod: Pod, state: ClusterState) -> Fix:
    kind = pod.workload.kind
    if not state.policy.settings.guard.self_declared_exemptions:
        how = "ask for an exemption in the policy, and then replace the pod"
    elif kind in ("Pod", "Job"):  # a Job's template can't be changed
        where = "its pod template" if kind == "Job" else "its manifest"
        how = f"put the annotation {ALLOW} in {where}, and create the {kind} again"
    elif kind == "Deployment":
        how = f"put the annotation {ALLOW} in the Deployment's pod template, which makes new pods"
    else:
        how = f"put the annotation {ALLOW} in its pod template, and then delete the pod"
    return advice(f"If it belongs on an accelerator node, {how}. A pod that exists keeps its fence.")
