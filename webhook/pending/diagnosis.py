"""Why a pod has no node. `explain`, the `pending-pod` finding and the monitor's Event all take the cause from here."""

import re
from collections.abc import Iterator

from webhook.capacity.fit import Answer, Why, fit
from webhook.capacity.instances import find_instance
from webhook.capacity.needs import Needs
from webhook.decision.record import FENCE, MODEL, RECORD, SOFT_FENCE
from webhook.decision.result import Code
from webhook.fixes import Finding, Fix, advice, opt_in
from webhook.kube import dig
from webhook.pending import launches
from webhook.pending.cause import Cause
from webhook.pending.fence_cause import is_held_by_its_fence, naming_the_fence
from webhook.pending.obstacles import fix_for, in_words, obstacles
from webhook.pending.places import Place, places_for, ties_of
from webhook.state.autoscaler_records import NO_SCALE_UP
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import brief, listed

# The scheduler says these before it looks at any node.
_LACKS_AN_OBJECT = re.compile(
    r'(?i)(persistentvolumeclaim|resourceclaim\S*) "[^"]*" (not found|is being deleted|bound to non-existent)'
    r"|pod has unbound immediate PersistentVolumeClaims|ResourceClaim not created yet|could not find ResourceClaim \S+"
    r"|device class \S+ does not exist"
)
# Once the autoscaler has had its time, these are the cause.
_DOUBTS_OF_THE_AUTOSCALER = (Why.UNCOUNTED, Why.NO_KNOWN_TYPE, Why.MIN_VALUES)


def pending(state: ClusterState) -> Iterator[Finding]:
    """About accelerator pods, and pods that accelgate fenced."""
    causes: dict[object, Cause | None] = {}  # the pods of one workload are alike, and may be thousands
    for pod in state.pending:
        if not (pod.uses_device or FENCE in pod.record or SOFT_FENCE in pod.record):
            continue
        is_late = state.is_past_startup(pod.created_at)
        said = launches.last_word(pod, state)
        key = (
            pod.workload,
            pod.spec_key,
            pod.status.scheduler_message,
            said and said.message,
            is_late,
        )
        if key not in causes:
            causes[key] = cause_of(pod, state)
        if (cause := causes[key]) and (is_late or cause.is_lasting):
            yield Finding.on_pod("pending-pod", pod, cause.message, cause.fix_for(pod))
        elif is_late:
            yield Finding.on_pod("pending-pod", pod, unknown_cause(pod, state), next_step(pod))


def unknown_cause(pod: Pod, state: ClusterState) -> str:
    fenced = ", and accelgate fenced it off accelerator nodes" if FENCE in pod.record else ""
    return f"the cause of its wait is not known{fenced}. {' '.join(testimony(pod, state))}"


def testimony(pod: Pod, state: ClusterState) -> list[str]:
    """What the scheduler and the autoscaler last said of the pod."""
    scheduler, autoscaler = pod.status.scheduler_message, launches.last_word(pod, state)
    return [
        f"The scheduler says: {brief(scheduler, 400)}" if scheduler else "The scheduler has said nothing.",
        *([launches.in_its_words(autoscaler)] if autoscaler else []),
    ]


def next_step(pod: Pod) -> Fix:
    text = "Check that its autoscaler runs, and read its log and the pod's Events:"
    return advice(text, "kubectl", "describe", "-n", pod.namespace, f"pod/{pod.name}")


def cause_of(pod: Pod, state: ClusterState) -> Cause | None:
    """None where it isn't known. The rules go from what comes first in a pod's life to what comes last."""
    if cause := _not_yet_schedulable(pod, state):
        return cause
    needs = Needs.of(pod.spec)
    places = places_for(pod, needs, state) if state.sees_all_capacity else []
    nodepools = {place.name for place in places if place.kind == "NodePool" and _is_an_option(place)}
    said = launches.last_word(pod, state)
    at_their_limit = {place.name for place in places if place.fit.code is Why.AT_LIMIT}
    cause = launches.failed_launch(pod, needs, nodepools, at_their_limit, state)
    if not cause and (on_its_way := launches.node_on_its_way(pod, state)):
        return on_its_way

    is_the_fence = is_held_by_its_fence(pod, state)
    if is_the_fence:  # the other places only repeat the fence
        places = [place for place in places if not place.is_accelerated(state)]
    cause = (
        cause
        or _devices_missing(pod, needs, state)
        or (_no_cpu_place(pod, places, state) if is_the_fence else _our_own_doing(pod, needs, places, state))
        or _unseen_by_karpenter(pod, needs, places, state)
        or _no_place_by_nature(pod, places, state)
        or _no_place_for_now(pod, places, state)
        or (launches.refusal(said, nodepools, state) if said and launches.is_refusal(said) else None)
    )
    return naming_the_fence(cause, pod, state) if cause and is_the_fence else cause


def _is_an_option(place: Place) -> bool:
    return place.fit.answer is not Answer.NO or place.fit.for_now


def _not_yet_schedulable(pod: Pod, state: ClusterState) -> Cause | None:
    if gates := [str(gate.get("name")) for gate in dig(pod.spec, "schedulingGates") or ()]:
        if any(gate.startswith("kueue.x-k8s.io/") for gate in gates):
            fix = advice(
                "See why its queue has not admitted it:", "kubectl", "describe", "-n", pod.namespace, "workloads"
            )
        else:
            fix = advice("See the queue or controller that owns the gate.")
        return Cause(f"it waits for the scheduling gate {listed(gates)}", fix)
    said = pod.status.scheduler_message
    if "binding volumes" in said:
        fix = advice("Read the Events of its volume claims:", "kubectl", "describe", "-n", pod.namespace, "pvc")
        return Cause("the scheduler chose a node, and the pod's volume could not be made or bound there", fix)
    # The scheduler also nominates a pod that it is about to bind.
    if (node := pod.status.nominated_node) and "nodes are available" in said:
        return Cause(
            f"it is nominated for the node {brief(node)}, and waits for room there",
            advice("Wait for the preempted pods to end."),
        )
    if lacking := _LACKS_AN_OBJECT.search(said):
        fix = advice("Create what is missing. A volume claim that stays unbound has the reason in its own Events.")
        return Cause(f"something that it mounts or claims isn't there: {brief(lacking[0], 300)}", fix)
    scheduler = dig(pod.spec, "schedulerName") or "default-scheduler"
    if not said and scheduler != "default-scheduler" and state.is_past_startup(pod.created_at):
        fix = advice("Check spec.schedulerName, and that this scheduler runs and has admitted the pod's group.")
        return Cause(f"it is left to the scheduler {brief(scheduler)}, which has not reported on it", fix)
    return None


def _devices_missing(pod: Pod, needs: Needs, state: ClusterState) -> Cause | None:
    """A node is up that would take the pod, if its device plugin had told the scheduler of its devices."""
    for accelerator in pod.demand.accelerators:
        asked = {name: amount for name, amount in needs.requests.items() if accelerator.is_resource(name)}
        others = needs._replace(requests={name: it for name, it in needs.requests.items() if name not in asked})
        for each in state.accelerator_nodes.values() if asked else ():
            node = each.node
            if each.accelerator is not accelerator or not state.is_past_startup(node.started_at):
                continue
            instance, offered = find_instance(node.instance_type), node.devices.get(accelerator.resource, 0)
            whole = (instance and instance.devices) or 0
            if 0 < offered < asked.get(accelerator.resource, 0) <= whole and fit(others, node).is_likely:
                message = f"the node {node.name} would take it, but advertises only {offered:g} of its {whole} devices"
                return Cause(message, advice("Read the device plugin's log on that node: a device may be unhealthy."))
            if any(amount and accelerator.is_resource(name) for name, amount in node.devices.items()):
                continue
            has_enough = not instance or asked.get(accelerator.resource, 0) <= (instance.devices or 1)
            if has_enough and fit(others, node).is_likely:
                message = f"the node {node.name} is up and would take it, but advertises no {listed(asked)}"
                return Cause(message, advice(launches.MEND_THE_PLUGIN))
    return None


def _has_hope(pod: Pod, places: list[Place], state: ClusterState) -> bool:
    """A node group may always grow, as far as `fit` knows. One that has had its time is not going to."""
    is_late = state.is_past_startup(pod.created_at)
    return any(place.fit.is_likely and not (is_late and place.fit.code is Why.NODE_GROUP) for place in places)


def _no_cpu_place(pod: Pod, cpu_places: list[Place], state: ClusterState) -> Cause | None:
    """For a pod whose fence leaves it only these places."""
    if not state.sees_all_capacity or _has_hope(pod, cpu_places, state):
        return None
    against = [place for place in cpu_places if not place.fit.is_likely]
    waits_for_room = not against or against[0].fit.code in (Why.FULL, Why.REMEMBERED)
    fix = advice("Add CPU capacity that fits it.") if waits_for_room else fix_for(against)
    return Cause(obstacles(pod, cpu_places, state), fix)


def _our_own_doing(pod: Pod, needs: Needs, places: list[Place], state: ClusterState) -> Cause | None:
    """The pod would have a place if accelgate had patched it, patched it anew, or not steered it."""
    if _has_hope(pod, places, state) or not places or pod.from_daemonset:
        return None
    closed = {id(member) for place in places if not _is_an_option(place) for member in place.members}

    def opened_by(other: Needs) -> Place | None:
        found = places_for(pod, other, state)
        return next((it for it in found if it.fit.is_worth_waiting_for and id(it.members[0]) in closed), None)

    is_shut_out, why_not = not any(map(_is_an_option, places)), obstacles(pod, places, state)
    opened_anew = opened_by(Needs.of(pod.patched_replacement.spec))
    opened_without = opened_by(needs._replace(selection=pod.authors_selection))
    if opened_anew:
        cause = _outdated(opened_anew) if RECORD in pod.annotations else _unpatched(pod, why_not, state)
    elif opened_without and FENCE not in pod.record:
        cause = _steered_away(pod, opened_without, why_not, state)
    else:
        return None
    return cause._replace(needs_a_new_pod=True, is_lasting=is_shut_out)


def _outdated(opened: Place) -> Cause:
    message = "what accelgate added to it is out of date, as the policy or the pools have changed since"
    return Cause(f"{message}. A new pod could run on {opened}", ())


def _unpatched(pod: Pod, why_not: str, state: ClusterState) -> Cause:
    message = f"{why_not}. It wasn't patched: the webhook was down, or its namespace has not opted in"
    verify = advice("Check that the webhook is called:", "accelgate", "verify", "-n", pod.namespace)
    return Cause(message, opt_in(pod.namespace, state, up_to="warn") + verify)  # warn patches such pods too


def _steered_away(pod: Pod, place: Place, why_not: str, state: ClusterState) -> Cause:
    if model := pod.record.get(MODEL):
        what = f"keeps it to the model {brief(model)}, as its annotation asks, and so off {place}"
        fix = "Change accelgate.io/model, or add capacity with that model."
    elif state.policy.steering == "declared":
        what, fix = f"steered it to the declared pools, and so off {place}", "Declare it, or set steering: open."
    else:
        what, fix = (
            f"keeps it off {place}, which is reserved for others",
            "Ask for a share of it, or add other capacity.",
        )
    return Cause(f"accelgate {what}; {why_not}", advice(fix))


def _unseen_by_karpenter(pod: Pod, needs: Needs, places: list[Place], state: ClusterState) -> Cause | None:
    """It sizes a node by a pod's resources alone, so it takes a pod that asks in another way for a CPU pod."""
    demand, accelerators = pod.demand, state.policy.accelerators
    if not demand.accelerators or any(map(accelerators.of_resource, needs.requests)) or demand.counts:
        return None
    if not any(place.kind == "NodePool" and _is_an_option(place) for place in places):
        return None
    if any(reason.code is Code.CLAIM for reason in demand.reasons):
        fix = "Request the device as a resource, or keep more such nodes up in a static NodePool or a node group."
        message = "it asks for its device by a DRA claim, for which Karpenter launches no node by default"
        if any(place.nodes and _is_an_option(place) for place in places):
            reasons = listed(ties_of(pod) or ["a lack of room"])
            return Cause(
                f"the nodes that suit it are ruled out by {reasons}, and {message}",
                advice("Wait for another pod to end, or add a node."),
            )
        return Cause(message, advice(fix))
    cpu_pools = [pool for pool in state.policy.inventory.places if not pool.accelerator]
    if not any(fit(needs, pool).is_likely for pool in cpu_pools):
        return None
    how = next((reason.field for reason in demand.reasons if reason.code is Code.ANNOTATION), "an annotation")
    fix = "Have its scheduler ask for nodes, as KAI's node-scale-adjuster does, or request a whole device."
    message = f"it asks for a share of a GPU only in {how}, so Karpenter sees no GPU request and launches no GPU node"
    return Cause(message, advice(fix))


def _no_place_by_nature(pod: Pod, places: list[Place], state: ClusterState) -> Cause | None:
    said = launches.last_word(pod, state)
    if not state.sees_all_capacity:
        return None
    if launches.points_to_another_group(said) or (said and said.reason == NO_SCALE_UP and not places):
        return None  # cluster-autoscaler knows of groups that have never had a node
    has_had_its_time = state.is_past_startup(pod.created_at) or launches.is_refusal(said)
    if not places:
        accelerators = listed(it.name for it in pod.demand.accelerators)
        # A dump doesn't show a node group at zero, and the scheduler may never have looked at the pod.
        would_show = state.collected.live or state.policy.inventory.karpenter
        if not (accelerators and would_show and pod.status.scheduler_message):
            return None
        message = f"no node has the accelerator {accelerators}, and no known pool launches one"
        fix = "Add a NodePool or node group that has it."
        return Cause(
            message, advice(fix if has_had_its_time else f"{fix} One that has never had a node may yet start.")
        )
    if any(_is_an_option(it) and not (has_had_its_time and it.fit.code in _DOUBTS_OF_THE_AUTOSCALER) for it in places):
        return None
    # A group that has never had a node could yet take the pod, but would have the same taint, or be declared.
    is_lasting = bool(pod.demand.accelerators) and not pod.from_daemonset
    is_lasting &= places[0].fit.code is Why.TAINT or any(place.kind == "pool" for place in places)
    message = obstacles(pod, places, state)
    if said and said.reason == NO_SCALE_UP:
        message += f". {launches.in_its_words(said)}"
    return Cause(message, fix_for(places), is_lasting=is_lasting)


def _no_place_for_now(pod: Pod, places: list[Place], state: ClusterState) -> Cause | None:
    """The nodes that suit it are full or ruled out, and no NodePool is sure to launch another."""
    said = launches.last_word(pod, state)
    if said and said.reason == NO_SCALE_UP:
        return None  # that says why the group doesn't grow
    launching = [place for place in places if place.kind == "NodePool" and place.fit.is_likely]
    waits, ties = [place for place in places if place.fit.for_now], ties_of(pod)
    if launching and (launches.is_refusal(said) or not ties or any(it.fit.answer is Answer.YES for it in launching)):
        return None
    if ties:
        message = "; ".join([f"the nodes that suit it are ruled out by {listed(ties)}", *in_words(waits)])
        return Cause(message, advice("Loosen that, or add a node that meets it."))
    if not waits or any(place.nodes and place.fit.is_likely for place in places):
        return None
    return Cause(obstacles(pod, places, state), fix_for(waits[-1:]))
