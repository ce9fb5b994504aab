"""Why an accelerated pod, as it is stored, can't be placed."""

from webhook.decision.running import Running
from webhook.kube.pods import effective_amounts
from webhook.kube.selectors import Selection, required_terms
from webhook.kube.snapshot import Node
from webhook.policy.model import Policy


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
