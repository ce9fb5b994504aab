"""What keeps a pod from the places that come nearest, in its author's terms, and the fix."""

from webhook.capacity.answers import Why, amount_in_words
from webhook.capacity.instances import FACT_OF
from webhook.decision.record import FENCE
from webhook.fixes import Fix, advice
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.pending import launches
from webhook.pending.places import Place
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import brief, listed

_FIXES = {
    Why.SELECTOR: "Correct the pod's selector, or put the label on a NodePool or node group.",
    Why.TAINT: "If the pod belongs there, give it that toleration.",
    Why.NO_TYPE: "Loosen the pool's requirements, or the pod's choice of nodes.",
    Why.NO_KNOWN_TYPE: "Ask for less, or loosen the pool's requirements.",
    Why.TOO_LARGE: "Ask for less, or allow a larger instance type.",
    Why.TIGHT: "Ask for less, or allow a larger instance type.",
    Why.DISK: "Ask for less, or give the node class a larger volume.",
    Why.MIN_VALUES: "Lower that NodePool's minValues, or allow it more instance types that the pod can use.",
    Why.STATIC: "Raise its replicas.",
    Why.SWITCHED_OFF: "Mend that NodePool.",
    Why.OVER_LIMIT: "Raise that NodePool's limits.",
    Why.AT_LIMIT: "Raise that NodePool's limits, or wait for one of its nodes to go.",
    Why.FULL: "Wait for another pod to end, or add a node.",
    Why.NOT_READY: "Uncordon or repair that node, or add one.",
    Why.UNCOUNTED: launches.DECLARE_IT,
}
_ADVERTISE_IT = "Ask for another resource, or add a type of node that has it, with its device plugin or MIG profile."
_MOST_NAMED = 3


def fix_for(places: list[Place]) -> Fix:
    """Of the first place."""
    if places[0].volume_needs:
        return advice("Add capacity where its volume is, or give it a new volume.")
    if _is_unadvertised(places):
        return advice(_ADVERTISE_IT)
    return advice(_FIXES.get(places[0].fit.code, "Change the pod, or that pool."))


def obstacles(pod: Pod, places: list[Place], state: ClusterState) -> str:
    """Of the places that come nearest. Those that the pod doesn't select count only if there are no others."""
    cpu_places = [place for place in places if not place.is_accelerated(state)]
    if FENCE in pod.record:  # the others only repeat the fence
        places = cpu_places
    if not places:
        return "no known CPU pool or node can take it"
    against = [place for place in places if not place.fit.is_likely]
    opening = f"no known {'CPU ' if FENCE in pod.record else ''}pool or node can take it"
    if waits := [place for place in against if place.fit.for_now]:
        opening, nearest = f"{opening} now", sorted(waits, key=lambda place: bool(place.nodes))
    elif len(against) < len(places):
        return f"no node has come from {next(place for place in places if place.fit.is_likely)}"
    else:
        nearest = [place for place in against if place.fit.code is not Why.SELECTOR or place.volume_needs] or against
        if len({place.fit for place in nearest}) == 1:
            opening = _common_obstacle(pod, nearest, state) or opening
            if nearest[0].fit.code is Why.SELECTOR:  # that says it all
                return opening
    distinct = {place.fit: place for place in reversed(nearest)}  # a group and its nodes say the same
    named = [place for place in nearest if distinct[place.fit] is place]
    return f"{opening}. {'; '.join(in_words(named))}"


def _common_obstacle(pod: Pod, places: list[Place], state: ClusterState) -> str:
    """In the author's terms, where all these places fail for one label or resource."""
    code, detail, about, wanted_values = places[0].fit
    accelerator = state.policy.accelerators.of_resource(about)
    if needed := places[0].volume_needs:
        return f"its volume needs {needed}, which no known pool or node that suits the pod has"
    if code is Why.SELECTOR:
        wanted = listed(wanted_values, 2)
        if about == NODEPOOL_LABEL and wanted and wanted not in state.nodepools:
            return f"it selects the NodePool {wanted}, which does not exist"
        if FENCE in pod.record:
            return f"it selects the label {detail}, which no known CPU pool or node has"
        suited = " with its accelerator" if pod.demand.accelerators else ""
        return f"it selects the label {detail}, which no known pool or node{suited} has"
    if code is Why.NO_TYPE and (nodepool := state.nodepools.get(places[0].name)):
        hardware = (str(need) for need in nodepool.requirements if need.key in FACT_OF)
        return f"no instance type is left for it by NodePool {nodepool.name}, which requires {' and '.join(hardware)}"
    if code is Why.UNCOUNTED and accelerator and about == accelerator.resource:
        return "its pools have only fractional GPUs, such as g6f, which the autoscaler counts as none"
    if _is_unadvertised(places):
        return f"no node that it may run on advertises {brief(about)}"
    if code is Why.TOO_LARGE and accelerator:
        return "no node that it may run on has as many devices as it asks for, and autoscalers don't count time slices"
    most = max((node.allocatable.get(about, 0) for place in places for node in place.nodes), default=0)
    can_launch_others = any(place.kind == "NodePool" for place in places)
    if code is Why.TOO_LARGE and most and pod.demand.accelerators and not can_launch_others:
        return f"it asks for {detail}, and the largest node with its accelerator has {amount_in_words(about, most)}"
    return ""


def _is_unadvertised(places: list[Place]) -> bool:
    """Whether the nearest place lacks an extended resource that none of these nodes has any of."""
    code, about = places[0].fit.code, places[0].fit.about
    nodes = [node for place in places for node in place.nodes]
    return code is Why.TOO_LARGE and "/" in about and bool(nodes) and not any(it.devices.get(about) for it in nodes)


def in_words(places: list[Place]) -> list[str]:
    return [f"{place}: {place.fit.message}" for place in places[:_MOST_NAMED]]
