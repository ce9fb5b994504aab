"""Causes in which a device is hidden: a node's from the scheduler, or the pod's need of one from Karpenter.

HAMi and DRA drivers hand out what no node advertises. There, the cause is usually that other pods have it.
"""

from webhook.capacity.accelerators import Accelerator
from webhook.capacity.fit import fit
from webhook.capacity.instances import find_instance
from webhook.capacity.needs import Needs
from webhook.decision.result import Code
from webhook.fixes import advice
from webhook.kube.sharing import HAMI_MEMORY, hami_shortages
from webhook.kube.snapshot import Node
from webhook.pending.candidates import CandidateKind
from webhook.pending.cause import Cause
from webhook.pending.pending_pod import PendingPod
from webhook.pending.scheduler_message import SchedulingConstraint
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.devices import serves_requests_by_dra, with_unadvertised_devices
from webhook.text import listed

MEND_THE_PLUGIN = "Get the device plugin running on that node; accelgate scan says what keeps it off."
REPLACE_THE_NODE = "EKS Auto Mode has its own device plugin, so install none. Have the node replaced."


def devices_not_advertised(pending: PendingPod) -> Cause | None:
    """A node is up that would take the pod, if its device plugin had told the scheduler of all its devices."""
    state = pending.state
    requests = pending.needs.requests
    for accelerator in pending.pod.demand.accelerators:
        device_requests = {name: amount for name, amount in requests.items() if accelerator.is_resource(name)}
        if not device_requests:
            continue
        other_requests = {name: amount for name, amount in requests.items() if name not in device_requests}
        other_needs = pending.needs._replace(requests=other_requests)
        for gpu_node in pending.lookups.accelerator_samples(other_needs.selection.requirements):
            if gpu_node.accelerator is not accelerator or not state.is_past_startup(gpu_node.node.started_at):
                continue
            node = with_unadvertised_devices(gpu_node, state.snapshot)
            if cause := _missing_devices(node, accelerator, device_requests, other_needs):
                return cause
    return None


def _missing_devices(
    node: Node, accelerator: Accelerator, device_requests: dict[str, float], other_needs: Needs
) -> Cause | None:
    """Return a cause if the node has the devices, advertises too few of them, and meets the pod's other needs."""
    instance_type = find_instance(node.instance_type)
    physical = (instance_type.devices or 0) if instance_type else 0
    advertised = node.devices.get(accelerator.resource, 0)
    requested = device_requests.get(accelerator.resource, 0)

    if 0 < advertised < requested <= physical and fit(other_needs, node).is_likely:
        message = f"the node {node.name} would take it, but advertises only {advertised:g} of its {physical} devices"
        read_the_log = "Read the device plugin's log on that node: a device may be unhealthy."
        return Cause(message, advice(REPLACE_THE_NODE if node.is_auto_mode else read_the_log))

    advertises_any = any(amount and accelerator.is_resource(name) for name, amount in node.devices.items())
    if advertises_any:
        return None
    # A type whose devices aren't counted has at least one.
    may_have_enough = instance_type is None or requested <= (physical or 1)
    if may_have_enough and fit(other_needs, node).is_likely:
        message = f"the node {node.name} is up and would take it, but advertises no {listed(device_requests)}"
        return Cause(message, advice(REPLACE_THE_NODE if node.is_auto_mode else MEND_THE_PLUGIN))
    return None


def hami_has_no_room(pending: PendingPod) -> Cause | None:
    """HAMi's scheduler has found no GPU with enough left for the pod."""
    shortages = hami_shortages(pending.pod.status.scheduler_message)
    if not shortages or pending.nodepools_below_limit:  # in the second case, a new node is the way out
        return None

    nodes = [node for node in pending.state.accelerator_nodes.values() if node.node.hami_gpus]
    largest = max((max(node.node.hami_gpus) for node in nodes), default=0)
    wanted = max((ask.amount for ask in pending.pod.demand.asks if ask.resource == HAMI_MEMORY), default=0)
    if 0 < largest < wanted:
        message = f"it requests {wanted:.0f} MiB of one GPU, and the largest that HAMi shares out has {largest} MiB"
        return Cause(message, advice(f"Lower its {HAMI_MEMORY}, or add a node with larger GPUs."))

    message = f"HAMi finds no GPU with room for it, as other pods have taken the {listed(shortages)}"
    fix = "Wait for another pod to end, request less of a GPU, or add a node."
    return Cause(_with_refusal(message, pending), advice(fix))


def dra_devices_are_taken(pending: PendingPod) -> Cause | None:
    """The pod requests a resource that DRA serves, and the scheduler found no free device on a node that has enough."""
    if pending.scheduler.constraints != [SchedulingConstraint.NO_FREE_DEVICE] or pending.pod.spec.get("resourceClaims"):
        return None
    if pending.nodepools:  # the cause is whatever keeps them from launching a node
        return None
    full = [node.name for node in pending.state.accelerator_nodes.values() if _is_full_under_dra(node, pending)]
    if not full:
        return None
    message = f"other pods have taken the devices of {listed(full, 3)}, which a DRA driver hands out"
    return Cause(_with_refusal(message, pending), advice("Wait for another pod to end, or add a node."))


def _is_full_under_dra(node: AcceleratorNode, pending: PendingPod) -> bool:
    snapshot = pending.state.snapshot
    if not (node.busy and serves_requests_by_dra(node, snapshot)):
        return False
    return fit(pending.needs, with_unadvertised_devices(node, snapshot)).is_likely


def _with_refusal(message: str, pending: PendingPod) -> str:
    """Add why the autoscaler adds no node, if it has said so."""
    if pending.autoscaler and pending.was_refused:
        return f"{message}. {pending.autoscaler.in_words()}"
    return message


def claim_launches_no_node(pending: PendingPod) -> Cause | None:
    """The pod asks for its device only by a DRA claim."""
    has_a_claim = any(reason.code is Code.CLAIM for reason in pending.pod.demand.reasons)
    if not (has_a_claim and _is_hidden_from_karpenter(pending)):
        return None

    message = "it asks for its device by a DRA claim, for which Karpenter launches no node by default"
    possible = [candidate for candidate in pending.candidates if candidate.is_possible]
    if any(candidate.kind is CandidateKind.NODE for candidate in possible):
        constraints = listed(pending.scheduler.constraints_in_words() or ["a lack of room"])
        message = f"the nodes that suit it are ruled out by {constraints}, and {message}"
        return Cause(message, advice("Wait for another pod to end, or add a node."))
    fix = "Request the device as a resource, or keep more such nodes up in a static NodePool or a node group."
    return Cause(message, advice(fix))


def gpu_share_launches_no_node(pending: PendingPod) -> Cause | None:
    """The pod asks for a share of a GPU only in an annotation, and a CPU node would hold the rest of it."""
    if not _is_hidden_from_karpenter(pending):
        return None
    cpu_templates = [template for template in pending.state.policy.inventory.templates if not template.accelerator]
    if not any(fit(pending.needs, template).is_likely for template in cpu_templates):
        return None

    annotations = [reason.field for reason in pending.pod.demand.reasons if reason.code is Code.ANNOTATION]
    where = annotations[0] if annotations else "an annotation"
    message = f"it asks for a share of a GPU only in {where}, so Karpenter sees no GPU request and launches no GPU node"
    fix = "Have its scheduler ask for nodes, as KAI's node-scale-adjuster does, or request a whole device."
    return Cause(message, advice(fix))


def _is_hidden_from_karpenter(pending: PendingPod) -> bool:
    """Return whether a NodePool has the pod's device, and the pod's resources don't ask for it.

    Karpenter sizes a node by a pod's resources alone, so it takes such a pod for a CPU pod.
    """
    demand = pending.pod.demand
    if not demand.accelerators or demand.counts:
        return False
    accelerators = pending.state.policy.accelerators
    if any(accelerators.of_resource(resource) for resource in pending.needs.requests):
        return False
    return any(candidate.kind is CandidateKind.NODEPOOL and candidate.is_possible for candidate in pending.candidates)
