"""Which accelerator nodes a pod's selection leaves open, pins to single nodes included."""

from typing import NamedTuple

from webhook.decision.view import PodView
from webhook.kube.selectors import ANYWHERE, HOSTNAME, NODE_NAME, Requirement, Term
from webhook.kube.snapshot import Node, Snapshot
from webhook.policy.index import Shapes
from webhook.policy.model import Policy
from webhook.policy.pools import Source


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
