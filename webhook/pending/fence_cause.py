"""The firm fence's part in a pod's wait, and how to get a pod that doesn't have it.

The fence is never the whole cause, since something also keeps the pod off the CPU nodes. The rules find that, and
`naming_the_fence` puts the fence in front of it.
"""

from webhook.capacity.fit import fit
from webhook.capacity.needs import Needs
from webhook.capacity.pools import NodeTemplate
from webhook.capacity.volumes import with_volumes
from webhook.decision.exemptions import ALLOW
from webhook.decision.record import FENCE
from webhook.fixes import Fix, advice
from webhook.kube.snapshot import Node
from webhook.pending.cause import Cause
from webhook.pending.lookups import Lookups
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod


def is_held_by_its_fence(pod: Pod, lookups: Lookups) -> bool:
    """Return whether an accelerator node might take the pod, but for its firm fence."""
    if FENCE not in pod.record:
        return False
    if not lookups.state.sees_all_capacity:
        return True
    unfenced = Needs.of(pod.spec)._replace(selection=pod.authors_selection)
    return _fits_an_accelerator_node(pod, unfenced, lookups)


def _fits_an_accelerator_node(pod: Pod, needs: Needs, lookups: Lookups) -> bool:
    """Return whether a running or a new accelerator node is worth waiting for, if the pod has these needs."""
    state = lookups.state
    needs = with_volumes(needs, state.volumes_of(pod)) or needs
    templates = [template for template in state.policy.inventory.templates if template.accelerator]
    sorts = lookups.node_sorts(needs.selection.requirements)
    nodes = [sort.largest for sort in sorts if sort.largest.name in state.accelerator_nodes]
    targets: list[Node | NodeTemplate] = [*templates, *nodes]
    return any(fit(needs, target).is_worth_waiting_for for target in targets)


def naming_the_fence(cause: Cause, pod: Pod, lookups: Lookups) -> Cause:
    """Return the cause of a fenced pod's wait, with the fence in front, and with the way to lift it."""
    message = f"accelgate fenced it off accelerator nodes, and {cause.message}"
    if not _would_a_new_pod_be_free(pod, lookups):
        return Cause(message, cause.fix + _ask_for_an_exemption(pod, lookups.state))
    treatment = "give it only the soft fence" if pod.replacement.is_softly_fenced else "not fence it"
    get_a_new_pod = advice(f"Or get a new pod: accelgate would {treatment} now.")
    return Cause(message, cause.fix + get_a_new_pod, needs_a_new_pod=True)


def _would_a_new_pod_be_free(pod: Pod, lookups: Lookups) -> bool:
    """Return whether the pod's replacement is known to be allowed on an accelerator node."""
    state = lookups.state
    if ALLOW in pod.annotations:  # it was put on the waiting pod, so it is not in the template
        return False
    if state.unread_volume_kinds(pod) or not state.sees_all_capacity:  # the webhook sees more, and may fence it
        return False
    return _fits_an_accelerator_node(pod, Needs.of(pod.patched_replacement.spec), lookups)


def _ask_for_an_exemption(pod: Pod, state: ClusterState) -> Fix:
    kind = pod.workload.kind
    if not state.policy.settings.guard.self_declared_exemptions:
        how = "ask for an exemption in the policy, and then replace the pod"
    elif kind == "Pod":
        how = f"put the annotation {ALLOW} in its manifest, and create the Pod again"
    elif kind == "Job":  # a Job's template can't be changed
        how = f"put the annotation {ALLOW} in its pod template, and create the Job again"
    elif kind == "Deployment":
        how = f"put the annotation {ALLOW} in the Deployment's pod template, which makes new pods"
    else:
        how = f"put the annotation {ALLOW} in its pod template, and then delete the pod"
    return advice(f"If it belongs on an accelerator node, {how}. A pod that exists keeps its fence.")
