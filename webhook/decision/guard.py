"""Pods that request no accelerator but are aimed at accelerator nodes, or could drift there."""

from collections.abc import Iterator
from typing import NamedTuple

from webhook import limits
from webhook.decision.aim import (
    added_for_zero,
    aimed_selection,
    aimed_tolerations,
    only_accelerator_nodes_meet,
    pinned_nodes,
)
from webhook.decision.demand import Demand
from webhook.decision.draft import Draft
from webhook.decision.exemptions import ALLOW
from webhook.decision.record import FENCE, has_room, signature_of
from webhook.decision.result import Reason
from webhook.decision.steering import pools_in
from webhook.kube import Json
from webhook.kube.selectors import ANYWHERE, TERMS_FIELD, Requirement, Term
from webhook.kube.snapshot import Snapshot
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.text import brief, listed

UNTAINTED = "untainted-pool"
_REST_OF_A_RECORD = 1024  # bytes


class Stray(NamedTuple):
    reasons: list[Reason]
    aimed: bool
    reachable: Shapes  # none where a fence can't work: it would leave the pod nowhere to go
    needed_labels: frozenset[str] = frozenset()  # that its way to CPU nodes requires, so a fence must allow them

    def must_reject(self, policy: Policy) -> bool:
        return (policy.reject_aimed or not self.reachable) if self.aimed else policy.reject_drifting

    def denials(self, policy: Policy) -> list[Reason]:
        first = "select other nodes" if self.reasons[0].code == UNTAINTED else "remove this"
        fix = f"The pod requests no accelerator: {first}, request one, or {_ask_to_be_allowed(policy)}."
        return [reason._replace(fix=fix) for reason in self.reasons]


def _ask_to_be_allowed(policy: Policy) -> str:
    return (
        f'annotate it {ALLOW}: "<reason>"' if policy.self_declared_exemptions else "ask for an exemption in the policy"
    )


def find_stray(pod: Draft, demand: Demand, policy: Policy, snapshot: Snapshot) -> Stray | None:
    possible, unsure = _where_it_could_go(pod, policy, snapshot)
    by_selection = list(aimed_selection(pod, policy, snapshot))
    by_toleration = list(aimed_tolerations(pod, demand, possible | unsure, policy))
    if by_selection:
        return Stray(by_selection + by_toleration, aimed=True, reachable=0)
    reachable = possible & policy.index.tolerated(pod.tolerations)
    if by_toleration:
        # A toleration that opens no pool leaves nothing to fence, and is harmless unless the policy rejects it.
        if not policy.reject_aimed and not reachable:
            return None
        return Stray(by_toleration, True, reachable, _needed_labels(pod, policy, snapshot))
    if reachable:
        return Stray(
            [_why_it_drifts(pod, demand, reachable, policy)], False, reachable, _needed_labels(pod, policy, snapshot)
        )
    return None


def _where_it_could_go(pod: Draft, policy: Policy, snapshot: Snapshot) -> tuple[Shapes, Shapes]:
    """The shapes that its selection leaves open, and those that only a pin to an unknown node does.

    Such a pin is never fenced: if the node is a new accelerator node, the pod would stay Pending with no word of why.
    """
    index = policy.index
    if name := pod.spec.get("nodeName"):
        node = snapshot.node(name)
        if node is None:
            pod.note("unknown-node", "spec.nodeName", f"node {brief(name)} is not known, so the pin was not judged")
        return 0, 0 if node and not policy.accelerator_of(node) else index.selected(pod.selection)[1]
    if pod.selection is ANYWHERE:
        return index.selected(ANYWHERE)[1], 0

    def open_to(term: Term) -> tuple[Shapes, Shapes]:
        shapes = unless_pinned = index.meeting(term)[1]
        for need in term:
            nodes = pinned_nodes(need, snapshot)
            if nodes is not None and not any(node and policy.accelerator_of(node) for node in nodes):
                shapes, unless_pinned = 0, 0 if all(nodes) else unless_pinned
            elif need.operator == "In" and policy.pool_labels.get(need.key, set(need.values)).isdisjoint(need.values):
                # role=cpu, where an accelerator's pools have role=gpu
                left = ~policy.conventional_with_pool_label[need.key]
                shapes, unless_pinned = shapes & left, unless_pinned & left
        return shapes, unless_pinned

    possible = unsure = 0
    for shapes, unless_pinned in map(open_to, pod.selection.terms):
        possible, unsure = possible | shapes, unsure | unless_pinned
    shapes, unless_pinned = open_to(pod.selection.selector)
    named = ~index.unnamed_hyperpod(pod.selection)
    return possible & shapes & named, unsure & unless_pinned & named


def _needed_labels(pod: Draft, policy: Policy, snapshot: Snapshot) -> frozenset[str]:
    return frozenset(
        need.key
        for term in (pod.selection.selector, *pod.selection.terms)
        for need in term
        if not need.accepts(None) and not only_accelerator_nodes_meet(need, policy, snapshot)
    )


def _why_it_drifts(pod: Draft, demand: Demand, reachable: Shapes, policy: Policy) -> Reason:
    for position, toleration in enumerate(pod.spec.get("tolerations") or ()):
        key, field = toleration.get("key"), f"spec.tolerations[{position}]"
        if not key and toleration.get("effect") in (None, "", "NoSchedule"):
            return Reason("tolerates-everything", field, "tolerates every taint")
        if key in policy.accelerators.by_taint_key:
            if added_for_zero(toleration, demand):
                return Reason("zero-request", field, f"was added by the API server for {key}: 0")
            return Reason("tolerates-accelerator", field, f"tolerates the accelerator taint {key}")
    return Reason(UNTAINTED, "spec.tolerations", policy.derived(_no_taint_stops_it, reachable))


def _no_taint_stops_it(policy: Policy, shapes: Shapes) -> str:
    return f"no taint keeps the pod off pool {listed((pool.name for pool in pools_in(policy, shapes)), 2)}"


def fence(pod: Draft, stray: Stray, policy: Policy) -> bool:
    """Keep the pod off the nodes that it could reach. Returns whether that could be done."""
    expressions, signature = policy.derived(_fence_around, stray.reachable)
    if stray.needed_labels:
        expressions = list(_allowing(stray.needed_labels, expressions, policy))
        signature = signature_of(expressions)
    if not expressions:
        return False
    if not pod.can_require():
        cause = f"has more than {limits.AFFINITY_TERMS} terms, so the pod was not fenced off accelerator nodes"
        pod.note("too-many-terms", TERMS_FIELD, cause, "Use fewer terms.")
        return False
    # A fence that isn't recorded could never be lifted.
    if not has_room(pod.annotations, len(signature) + _REST_OF_A_RECORD):
        cause = "have no room for a record, so the pod was not fenced off accelerator nodes"
        pod.note("annotations-full", "metadata.annotations", cause, "Make them smaller.")
        return False
    pod.require([expressions])
    pod.record(FENCE, signature)
    fix = f"Fenced off accelerator nodes; to run there, request a device or {_ask_to_be_allowed(policy)}."
    pod.reasons += [Reason(code, field, cause, fix) for code, field, cause, _ in stray.reasons]
    return True


def _allowing(labels: frozenset[str], expressions: list[Json], policy: Policy) -> Iterator[Json]:
    """The pod's CPU nodes have these labels (gpu.present=false), so only their accelerator values are fenced."""
    for expression in expressions:
        if expression["operator"] == "NotIn" or expression["key"] not in labels:
            yield expression
        elif values := policy.index.values_of(expression["key"]):
            yield Requirement(expression["key"], "NotIn", values).expression()


def _fence_around(policy: Policy, shapes: Shapes) -> tuple[list[Json], str]:
    values: dict[tuple[str, str], set[str]] = {}
    for shape in policy.index.members(shapes):
        for need in shape.fence:
            values.setdefault((need.operator, need.key), set()).update(need.values)
    expressions = [
        Requirement(key, operator, sorted(values[operator, key])).expression() for operator, key in sorted(values)
    ]
    return expressions, signature_of(expressions)
