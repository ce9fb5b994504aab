"""The mode `redirect`: an aimed stray is sent to the CPU nodes instead of being denied."""

import re
from collections.abc import Callable, Mapping

from webhook.capacity.pools import Source
from webhook.decision import guard, kueue
from webhook.decision.demand import Demand
from webhook.decision.exemptions import POD_AFFINITY, ask_to_be_allowed, same_node_terms
from webhook.decision.fence import cpu_places_within
from webhook.decision.plan import Judgement, Plan
from webhook.decision.record import Affinity, TakenOut, has_room
from webhook.decision.result import Code, Reason, Verdict
from webhook.decision.view import PodView
from webhook.kube.device_signs import device_sign
from webhook.kube.selectors import ANYWHERE, Requirement, Selection, Term
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.text import listed

_REST_OF_A_RECORD = 4096  # bytes
# A pod's images or its data may depend on these, whichever nodes have them.
_BINDS_ANY_POD = re.compile(r"/(arch|os|windows-build|hostname|compute-type)$|topology|zone|region")
_STAYS = "so it was not redirected"
_MAY_HOLD_A_NODE = "It may keep an accelerator node up"

_HAS_A_TOPOLOGY = Reason(
    Code.KUEUE,
    "metadata.annotations",
    f"Kueue assigns this pod its nodes by topology, {_STAYS}",
    f"{_MAY_HOLD_A_NODE}; cover cpu with a flavor that has no topology.",
)
_NO_ROOM = Reason(
    Code.ANNOTATIONS_FULL, "metadata.annotations", f"have no room for a record, {_STAYS}", "Make them smaller."
)


def aims_of(pod: PodView, stray: guard.Stray, policy: Policy, known: Snapshot) -> list[Reason]:
    """How the stray is aimed at accelerator nodes. Nothing if it only drifts."""
    if pod.selection is ANYWHERE:
        return stray.reasons if stray.aimed else []
    by_toleration = [reason for reason in stray.reasons if reason.code is Code.AIMED_TOLERATION]
    return guard.aimed_selection(pod, policy, known, _no_cpu_node_meets) + by_toleration


def _no_cpu_node_meets(need: Requirement, policy: Policy, known: Snapshot) -> bool:
    """A denial needs certainty, since there may be a CPU group that was never seen. Redirecting a pod doesn't."""
    if guard.only_accelerator_nodes_meet(need, policy, known):
        return True
    seen = policy.derived(_labels_of_discovered_pools).get(need.key)
    if not seen or need.operator not in ("In", "Exists") or not seen.issuperset(need.values):
        return False
    each_value = [need._replace(values=(value,)) for value in need.values] or [need._replace(values=())]
    return all(policy.derived(_no_cpu_place_meets, each) for each in each_value)


def _labels_of_discovered_pools(policy: Policy) -> Mapping[str, set[str]]:
    labels: dict[str, set[str]] = {}
    for pool in (it for it in policy.inventory.places if it.accelerator and it.source is not Source.POLICY):
        for key, needs in pool.requirements.items():
            if not _BINDS_ANY_POD.search(key):
                labels.setdefault(key, set()).update(*(need.values for need in needs if need.operator == "In"))
    return labels


def _no_cpu_place_meets(policy: Policy, need: Requirement) -> bool:
    return bool(policy.cpu_places) and not cpu_places_within(policy, Affinity.of([need]))


def redirect(
    pod: PodView, demand: Demand, aims: list[Reason], reasons: list[Reason], plan: Plan, policy: Policy, known: Snapshot
) -> Judgement:
    """Add to the reasons and the plan so far what moves the pod, or else why it stays as it is."""

    def unchanged(why: Reason, verdict: Verdict = Verdict.UNTOUCHED) -> Judgement:
        return Judgement(verdict, [*reasons, *aims, why], plan)

    if kueue.has_a_topology(pod):
        return unchanged(_HAS_A_TOPOLOGY, Verdict.EXEMPT)

    def is_aim(need: Requirement) -> bool:
        is_pin = guard.pinned_nodes(need, known) is not None
        return not is_pin and _no_cpu_node_meets(need, policy, known)

    freed, taken_out = _without(pod, is_aim)
    reach = guard.reach_of(freed, policy, known).possibly
    if why := _pin(freed, reach, policy, known) or _tie(pod) or _use_of_a_device(pod):
        return unchanged(why)
    if not has_room(pod.annotations, len(taken_out.text().encode()) + _REST_OF_A_RECORD):
        return unchanged(_NO_ROOM)

    # Where no taint lets it in, the fence is not needed. It still fills the terms that were emptied.
    reachable = reach & policy.index.tolerated(pod.tolerations) or policy.index.all
    verdict, warnings, fenced = guard.fence(freed, demand, guard.Stray([], True, reachable), [], plan, policy, known)
    if verdict is not Verdict.FENCED or not fenced or any(each.code is Code.NO_CPU_NODES for each in warnings):
        return unchanged(_no_fence(warnings))

    if kueue.waits_in_a_queue(pod):
        # A fence would rule out the queue's flavor, so it comes with the update in which Kueue admits the pod.
        # No update may take anything out of the author's selector, so that is done now.
        if taken_out.expressions:
            cause = f"Kueue has yet to choose a flavor that meets this pod's affinity, {_STAYS}"
            return unchanged(Reason(Code.KUEUE, "spec.affinity", cause, "Use a nodeSelector."), Verdict.EXEMPT)
        fenced = plan
    fix = f"Redirected to CPU nodes; to run on accelerator nodes, request a device or {ask_to_be_allowed(policy)}."
    aims = [reason._replace(fix=fix) for reason in aims]
    return Judgement(
        Verdict.REDIRECTED,
        [*reasons, *warnings, *_unchecked_labels(freed, policy), *aims],
        fenced._replace(taken_out=taken_out),
    )


def _without(pod: PodView, is_aim: Callable[[Requirement], bool]) -> tuple[PodView, TakenOut]:
    """The pod with every choice of nodes that a CPU node can meet, and the rest."""

    def rest(term: Term) -> Term:
        return [need for need in term if not is_aim(need)]

    selector, terms = pod.selection
    labels = {need.key: need.values[0] for need in selector if is_aim(need)}
    # One term that allows CPU nodes is the author's own answer, so the others must not be opened up.
    if not all(any(map(is_aim, term)) for term in terms):
        return pod._replace(selection=Selection(rest(selector), terms)), TakenOut(labels)
    expressions = [
        (number, position, expression)
        for number, term in enumerate(pod.terms or ())
        for position, expression in enumerate(term.get("matchExpressions") or ())
        if is_aim(Requirement.of(expression))
    ]
    return pod._replace(selection=Selection(rest(selector), list(map(rest, terms)))), TakenOut(labels, expressions)


def _pin(pod: PodView, reach: int, policy: Policy, known: Snapshot) -> Reason | None:
    """A pod that names its node has a reason to be there. A node that we don't know may be an accelerator node."""
    names_a_node = any(guard.pinned_nodes(need, known) is not None for need in pod.selection.requirements)
    if not (pod.spec.get("nodeName") or (names_a_node and (not reach or guard.aimed_selection(pod, policy, known)))):
        return None
    field = "spec.nodeName" if pod.spec.get("nodeName") else "spec"
    return Reason(Code.PINNED, field, f"the pod is pinned to a node, {_STAYS}", f"{_MAY_HOLD_A_NODE}; remove the pin.")


def _tie(pod: PodView) -> Reason | None:
    """Also to pods with its own labels: the steps of a workflow that share a node have the same ones."""
    if not same_node_terms(pod):
        return None
    cause = f"the pod must share a node with another, which may use a device, {_STAYS}"
    return Reason(Code.TIED_TO_A_POD, POD_AFFINITY, cause, f"{_MAY_HOLD_A_NODE}; see that it ends when that pod does.")


def _use_of_a_device(pod: PodView) -> Reason | None:
    if not (sign := device_sign(pod.spec)):
        return None
    cause = f"the pod has {sign.what} and may use a device without requesting it, {_STAYS}"
    return Reason(Code.DEVICE_SIGN, sign.field, cause, "Request the device, or remove this.")


def _unchecked_labels(pod: PodView, policy: Policy) -> list[Reason]:
    kept = [str(it) for it in pod.selection.requirements if not (it.accepts(None) or _BINDS_ANY_POD.search(it.key))]
    if policy.inventory.seen or not kept:
        return []
    cause = f"no node is known, so the pod keeps {listed(kept, 2)}"
    return [
        Reason(Code.MAY_STAY_PENDING, "spec", cause, "See that CPU nodes have that; check takes them with --nodes.")
    ]


def _no_fence(warnings: list[Reason]) -> Reason:
    why = warnings[-1] if warnings else Reason(Code.NO_CPU_NODES, "spec", "no fence would leave the pod a CPU node")
    return why._replace(fix=f"{_MAY_HOLD_A_NODE}; add CPU nodes that fit it.") if why.code is Code.NO_CPU_NODES else why
