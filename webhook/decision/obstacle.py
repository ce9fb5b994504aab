"""Why an accelerated pod, as it is stored, can't be placed."""

from typing import NamedTuple

from webhook.decision.running import Running
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.pods import containers, effective_amounts
from webhook.kube.selectors import NODE_NAME, Selection, required_terms
from webhook.kube.snapshot import Node, Snapshot
from webhook.policy.accelerators import EFA, NEURON_CORE
from webhook.policy.instances import find_instance
from webhook.policy.model import Policy
from webhook.policy.pools import is_restricted
from webhook.text import brief, listed

_KARPENTER_COUNTS = ("nvidia.com/gpu", "amd.com/gpu", "habana.ai/gaudi", "aws.amazon.com/neuron", NEURON_CORE, EFA)
_TELL_THE_AUTOSCALER = (
    "Ask for what the instance type is known to have, or declare the resource to the autoscaler: "
    "in a NodeOverlay for Karpenter, or a node-template tag for cluster-autoscaler."
)


def obstacle(pod: Running, nodes: list[Node], policy: Policy) -> str:
    """Empty if a pool or one of its accelerator's nodes will do, even one that is full or at zero nodes."""
    index, accelerator, tolerations = policy.index, pod.demand.accelerators[0], pod.view.tolerations
    amounts = effective_amounts(pod.demand.asks)
    selection = Selection.of(pod.view.spec, required_terms(pod.view.spec))  # with our own affinity

    shapes = policy.expected_shapes(accelerator) & index.selected(selection).possibly
    nodes = [node for node in nodes if selection.admits(node.name, node.labels)]
    if not shapes and not nodes:
        return f"its node selection rules out every {accelerator.name} pool"
    shapes &= index.holding(amounts)
    nodes = [it for it in nodes if all((it.devices.get(name) or amount) >= amount for name, amount in amounts.items())]
    if not shapes and not nodes:
        return "none has as many devices as it asks for"

    # The nodes that exist say more about the taints than the convention does.
    taint_sets = [*(node.lasting_taints for node in nodes), *(pool.all_taints for pool in index.pools_in(shapes))]
    if taint_sets:
        stopping = min(map(tolerations.stopped_by, taint_sets), key=lambda taints: (len(taints), str(taints)))
    else:
        stopping = [usual for usual in accelerator.taints[:1] if not tolerations.tolerate_some_value(usual.key)]
    return f"it doesn't tolerate {', '.join(map(str, stopping))}" if stopping else ""


class Obstacle(NamedTuple):
    cause: str
    fix: str


def likely_obstacle(pod: Running, nodes: list[Node], policy: Policy, snapshot: Snapshot) -> Obstacle | None:
    """For a pod that has waited long. A group at zero nodes could disprove these, but would have grown by now."""
    return _unknown_label(pod, nodes, policy, snapshot) or _uncounted_at_zero(pod, policy)


def _unknown_label(pod: Running, nodes: list[Node], policy: Policy, snapshot: Snapshot) -> Obstacle | None:
    nodepools, (selector, terms) = snapshot.all("NodePool").values(), pod.view.selection
    known = {key for node in nodes for key in node.labels}
    known.update(key for pool in policy.pools for key in (*pool.labels, *pool.shared_labels))
    known.update(key for each in nodepools for key in (*each.labels, *(need.key for need in each.requirements)))
    for need in (*selector, *(terms[0] if len(terms) == 1 else ())):
        if need.accepts(None) or need.key == NODE_NAME or is_restricted(need.key):
            continue
        if need.key == NODEPOOL_LABEL and nodepools and not any(need.accepts(each.name) for each in nodepools):
            return Obstacle(f"it selects the NodePool {listed(need.values)}, which does not exist", "Correct the name.")
        if need.key not in known:
            cause = f"it selects the label {brief(need.key)}, which no known pool or node with its accelerator has"
            return Obstacle(cause, "Correct the selector, or put the label on the NodePool or node group.")
    return None


def _uncounted_at_zero(pod: Running, policy: Policy) -> Obstacle | None:
    """Requests that a running node meets, but that the autoscaler doesn't know an instance type to meet."""
    selection, index = Selection.of(pod.view.spec, required_terms(pod.view.spec)), policy.index
    shapes = index.members(index.of(pod.demand.accelerators) & index.in_pools & index.selected(selection).possibly)
    rows = [find_instance(shape.instance_type) for shape in shapes]
    if rows and all(row and row.devices == 0 for row in rows):
        cause = "its pools have only fractional GPUs, such as g6f, which the autoscaler counts as none"
        return Obstacle(cause, _TELL_THE_AUTOSCALER)
    if not policy.inventory.karpenter:
        return None
    amounts = effective_amounts(pod.demand.asks)
    names = [*amounts, *(name for each in containers(pod.view.spec) for name in each.amounts("limits"))]
    if unknown := [
        name for name in names if name.startswith("hugepages-") or (name in amounts and name not in _KARPENTER_COUNTS)
    ]:
        return Obstacle(f"Karpenter launches no node for {listed(unknown)}, which it can't count", _TELL_THE_AUTOSCALER)
    asked = amounts.get(pod.demand.accelerators[0].resource, 0)
    if rows and all(row and row.devices and row.devices < asked for row in rows):
        cause = "it asks for more devices than its pools' types have, and Karpenter doesn't count time slices"
        return Obstacle(cause, _TELL_THE_AUTOSCALER)
    return None
