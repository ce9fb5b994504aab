"""Finds strays: pods that request no accelerator but are aimed at accelerator nodes, or could drift there."""

from collections.abc import Callable
from typing import NamedTuple

from webhook.capacity.accelerators import Accelerator, is_on
from webhook.capacity.index import Shapes
from webhook.capacity.instances import HARDWARE_KEYS
from webhook.capacity.pools import Source
from webhook.decision.demand import Demand
from webhook.decision.exemptions import ask_to_be_allowed
from webhook.decision.plan import Plan
from webhook.decision.result import Code, Reason
from webhook.decision.view import PodView
from webhook.kube import dig
from webhook.kube.selectors import ANYWHERE, HOSTNAME, NODE_NAME, TERMS_FIELD, Requirement, Selection, Term
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.taints import Tolerations, tolerations_of
from webhook.kube.wire import Toleration
from webhook.policy.model import Policy
from webhook.text import brief, listed

TRY_REDIRECT = "The mode redirect would send it to CPU nodes."

_FARGATE_SCHEDULER = "fargate-scheduler"  # it gives each pod a node of its own

IsAim = Callable[[Requirement, Policy, Snapshot], bool]


class Stray(NamedTuple):
    reasons: list[Reason]
    aimed: bool
    reachable: Shapes  # none where a fence can't work: it would leave the pod nowhere to go

    def must_reject(self, policy: Policy) -> bool:
        guard = policy.settings.guard
        if self.aimed:
            return guard.aimed == "reject" or not self.reachable
        # Otherwise one new untainted NodePool would have every plain pod in the cluster denied.
        return guard.drifting == "reject" and bool(self.reachable & ~policy.index.discovered)

    def denials(self, pod: PodView, policy: Policy) -> list[Reason]:
        first = "select other nodes" if self.reasons[0].code is Code.UNTAINTED_POOL else "remove this field"
        fix = f"The pod requests no accelerator: {first}, request a device, or {ask_to_be_allowed(policy)}."
        if self.reasons[0].code is not Code.UNTAINTED_POOL:
            fix += _where_to_look(pod, self.reasons)
        if self.aimed and self.reasons[0].code is not Code.AIMED_NODE:
            fix += f" {TRY_REDIRECT}"
        return [reason._replace(fix=fix) for reason in self.reasons]


def _where_to_look(pod: PodView, reasons: list[Reason]) -> str:
    written = " ".join(map(brief, pod.workload)) if pod.workload else ""
    if not any(reason.field.startswith(("spec.nodeSelector", "spec.tolerations[")) for reason in reasons):
        return f" Look for it in {written}." if written else ""
    # The API server merges these into a pod before any webhook sees it.
    runtime = f"RuntimeClass {brief(name)} or " if (name := pod.spec.get("runtimeClassName")) else ""
    opening = f"Look for it in {written}; if it isn't there" if written else "If you didn't write it"
    return f" {opening}, see {runtime}the namespace's annotations."


def find_stray(pod: PodView, demand: Demand, plan: Plan, policy: Policy, snapshot: Snapshot) -> Stray | None:
    reach = reach_of(pod, policy, snapshot)
    chooses_nodes = pod.selection is not ANYWHERE or pod.spec.get("nodeName")
    by_selection = aimed_selection(pod, policy, snapshot) if chooses_nodes else []
    by_toleration = aimed_tolerations(pod, demand, reach.at_most, policy)
    if pod.is_too_long and not by_selection:  # what wasn't read may rule accelerator nodes out, or aim at them
        unread = Reason(Code.TOO_MANY_TERMS, "spec", "its selector and affinity were too long to read")
        return Stray([unread], aimed=False, reachable=reach.possibly)
    if by_selection:
        return Stray(by_selection + by_toleration, aimed=True, reachable=0)
    reachable = reach.possibly & policy.index.tolerated(_tolerations_after(plan, pod))
    if by_toleration:
        # A toleration that opens no pool leaves nothing to fence, and is harmless unless the policy rejects it.
        harmless = policy.settings.guard.aimed == "fence" and not reachable
        return None if harmless else Stray(by_toleration, True, reachable)
    if not reachable or dig(pod.spec, "schedulerName") == _FARGATE_SCHEDULER:
        return None
    return Stray([_why_it_drifts(pod, demand, reachable, policy)], False, reachable)


def _tolerations_after(plan: Plan, pod: PodView) -> Tolerations:
    if not plan.taints:
        return pod.tolerations
    return Tolerations([*(pod.spec.get("tolerations") or ()), *tolerations_of(plan.taints)])


def unjudged_pin(pod: PodView, snapshot: Snapshot) -> list[Reason]:
    if not (name := pod.spec.get("nodeName")) or snapshot.node(name):
        return []
    return [Reason(Code.UNKNOWN_NODE, "spec.nodeName", f"node {brief(name)} is not known, so the pin was not judged")]


def _why_it_drifts(pod: PodView, demand: Demand, reachable: Shapes, policy: Policy) -> Reason:
    for position, toleration in enumerate(pod.spec.get("tolerations") or ()):
        key = toleration.get("key")
        if not key and toleration.get("effect") in (None, "", "NoSchedule"):
            return Reason(Code.TOLERATES_EVERYTHING, f"spec.tolerations[{position}]", "tolerates every taint")
        if key in policy.accelerators.by_taint_key:
            field = f"spec.tolerations[{position}]"
            if added_for_zero(toleration, demand):
                # Nothing shows whether its author wrote the toleration or the API server added it.
                cause = f"tolerates the accelerator taint {key}, as a pod that names {key}: 0 does on EKS anyway"
                return Reason(Code.ZERO_REQUEST, field, cause)
            return Reason(Code.TOLERATES_ACCELERATOR, field, f"tolerates the accelerator taint {key}")
    return policy.derived(_no_taint_stops_it, reachable)


def _no_taint_stops_it(policy: Policy, shapes: Shapes) -> Reason:
    names = listed((pool.name for pool in policy.index.pools_in(shapes)), 2)
    return Reason(Code.UNTAINTED_POOL, "spec.tolerations", f"no taint keeps the pod off pool {names}")


def only_accelerator_nodes_meet(need: Requirement, policy: Policy, snapshot: Snapshot) -> bool:
    if need.operator == "In" and need.values:
        if (nodes := pinned_nodes(need, snapshot)) is not None:
            return all(node and policy.accelerator_of(node) for node in nodes)
        return all(_marks_accelerator(need.key, value, policy) for value in set(need.values))
    if need.operator == "Exists" and need.key.endswith(".present") and need.key in policy.pool_labels:
        return True
    if need.operator in ("Exists", "Gt", "Lt"):
        return policy.accelerators.of_label(need.key) is not None and not (need.operator == "Lt" and need.accepts("0"))
    return False


def _marks_accelerator(key: str, value: str, policy: Policy) -> bool:
    if value in policy.pool_labels.get(key, ()):
        return True
    if key in HARDWARE_KEYS:
        return policy.accelerators.of_hardware(key, value) is not None or value in policy.pool_types
    return policy.accelerators.of_label(key) is not None and is_on(value)


def aimed_selection(
    pod: PodView, policy: Policy, snapshot: Snapshot, is_aim: IsAim = only_accelerator_nodes_meet
) -> list[Reason]:
    def first_aimed(term: Term) -> Requirement | None:
        return next((need for need in term if is_aim(need, policy, snapshot)), None)

    if (name := pod.spec.get("nodeName")) and (node := snapshot.node(name)):
        aimed = Reason(Code.AIMED_NODE, "spec.nodeName", f"{brief(name)} is an accelerator node")
        return [aimed] if policy.accelerator_of(node) else []
    reasons = []
    if pod.selection.selector and (need := first_aimed(pod.selection.selector)):
        reasons.append(_aimed_by("spec.nodeSelector", need))
    if pod.terms and (needs := list(map(first_aimed, pod.selection.terms))) and all(needs) and needs[0]:
        reasons.append(_aimed_by(TERMS_FIELD, needs[0]))
    return reasons


def _aimed_by(field: str, need: Requirement) -> Reason:
    return Reason(Code.AIMED_SELECTOR, field, f"only accelerator nodes have {need}")


def aimed_tolerations(pod: PodView, demand: Demand, reach: Shapes, policy: Policy) -> list[Reason]:
    if not pod.tolerations.name_any_of(policy.accelerators.by_taint_key):
        return []
    reach &= ~policy.index.remembered  # a remembered group may be gone, so it never causes a denial
    seen, reasons = set(), []
    for position, toleration in enumerate(pod.spec.get("tolerations") or ()):
        key = toleration.get("key", "")
        accelerator = policy.accelerators.by_taint_key.get(key)
        if accelerator and key not in seen and not added_for_zero(toleration, demand):
            seen.add(key)
            # A selection that rules out the accelerator's pools has said enough.
            if reach & (policy.expected_shapes(accelerator) or policy.index.all) and not _avoids(
                pod.selection, accelerator
            ):
                cause = f"tolerates the accelerator taint {key}"
                reasons.append(Reason(Code.AIMED_TOLERATION, f"spec.tolerations[{position}]", cause))
    return reasons


def added_for_zero(toleration: Toleration, demand: Demand) -> bool:
    """The ExtendedResourceToleration plugin adds exactly this for any amount, zero too."""
    exact = toleration.get("operator") == "Exists" and toleration.get("effect") == "NoSchedule"
    return exact and toleration.get("key") in demand.named


def _avoids(selection: Selection, accelerator: Accelerator) -> bool:
    """The author tried to stay off these nodes. That may not be enough, but then a fence is the answer."""

    def stays_off(term: Term) -> bool:
        return any(
            accelerator.is_label(need.key)
            and (need.operator == "DoesNotExist" or (need.operator in ("In", "NotIn") and not need.accepts("true")))
            for need in term
        )

    return stays_off(selection.selector) or all(map(stays_off, selection.terms))


class Reach(NamedTuple):
    possibly: Shapes
    # Also those that it reaches if a node that it is pinned to, and that we don't know, is an accelerator node.
    # Such a pin is never fenced: the pod would stay Pending with no word of why.
    at_most: Shapes


_NOWHERE = Reach(0, 0)


def pinned_nodes(need: Requirement, snapshot: Snapshot) -> list[Node | None] | None:
    """The nodes that a requirement names, with None for each that we don't know."""
    if need.operator != "In" or need.key not in (HOSTNAME, NODE_NAME):
        return None
    return list(map(snapshot.node if need.key == NODE_NAME else snapshot.node_by_hostname, dict.fromkeys(need.values)))


def reach_of(pod: PodView, policy: Policy, snapshot: Snapshot) -> Reach:
    index, selection = policy.index, pod.selection
    if name := pod.spec.get("nodeName"):
        node = snapshot.node(name)
        return _NOWHERE if node and not policy.accelerator_of(node) else Reach(0, index.selected(selection).possibly)
    if selection is ANYWHERE:
        anywhere = index.selected(ANYWHERE).possibly
        return Reach(anywhere, anywhere)

    possibly = at_most = 0
    for term in selection.terms:
        reach = _reach_of_term(term, policy, snapshot)
        possibly, at_most = possibly | reach.possibly, at_most | reach.at_most
    selector, named = _reach_of_term(selection.selector, policy, snapshot), ~index.unnamed_hyperpod(selection)
    return Reach(possibly & selector.possibly & named, at_most & selector.at_most & named)


def _reach_of_term(term: Term, policy: Policy, snapshot: Snapshot) -> Reach:
    shapes, unknown_pin = policy.index.meeting(term).possibly, False
    for need in term:
        nodes = pinned_nodes(need, snapshot)
        if nodes is not None and not any(node and policy.accelerator_of(node) for node in nodes):
            if all(nodes):
                return _NOWHERE
            unknown_pin = True
        elif need.operator == "In" and (ours := policy.pool_labels.get(need.key)) and ours.isdisjoint(need.values):
            shapes &= ~policy.derived(_conventional_with_pool_label, need.key)  # role=cpu, where pools have role=gpu
    return Reach(0 if unknown_pin else shapes, shapes)


def _conventional_with_pool_label(policy: Policy, key: str) -> Shapes:
    """An accelerator's pools speak for its other nodes too, unless they are only the groups that have nodes now."""
    pools = [pool for pool in policy.pools if key in pool.labels and pool.source is not Source.NODES]
    accelerators = [policy.accelerators.by_name[pool.accelerator] for pool in pools]
    return policy.index.of(accelerators) & policy.index.conventional
