"""Which accelerator nodes a pod's nodeName, nodeSelector and required node affinity let it reach.

The answer is a set of shapes from the policy's index, where a shape is one instance type of one pool. Taints are left
to the caller.
"""

from typing import NamedTuple

from webhook.capacity.index import Shapes
from webhook.capacity.pools import Source
from webhook.decision.view import PodView
from webhook.kube.selectors import ANYWHERE, HOSTNAME, NODE_NAME, Requirement, Term
from webhook.kube.snapshot import Node, Snapshot
from webhook.policy.model import Policy


class Reach(NamedTuple):
    possibly: Shapes
    # Also those that it reaches if a node that it is pinned to, and that we don't know, is an accelerator node.
    # Such a pin is never fenced: the pod would stay Pending with no word of why.
    at_most: Shapes


_NOWHERE = Reach(0, 0)


def reach_of(pod: PodView, policy: Policy, snapshot: Snapshot) -> Reach:
    index = policy.index
    selection = pod.selection
    if node_name := pod.spec.get("nodeName"):
        node = snapshot.node(node_name)
        if node and not policy.accelerator_of(node):
            return _NOWHERE
        return Reach(possibly=0, at_most=index.selected(selection).possibly)
    if selection is ANYWHERE:
        anywhere = index.selected(ANYWHERE).possibly
        return Reach(anywhere, anywhere)

    # A node must meet any one of the terms, and the selector too.
    possibly = at_most = 0
    for term in selection.terms:
        of_term = _reach_of_term(term, policy, snapshot)
        possibly |= of_term.possibly
        at_most |= of_term.at_most
    of_selector = _reach_of_term(selection.selector, policy, snapshot)
    counted = ~index.unnamed_hyperpod(selection)
    return Reach(possibly & of_selector.possibly & counted, at_most & of_selector.at_most & counted)


def pinned_nodes(need: Requirement, snapshot: Snapshot) -> list[Node | None] | None:
    """Return the nodes that a requirement names, with None for each unknown one. Return None if it is no pin."""
    if need.operator != "In" or need.key not in (HOSTNAME, NODE_NAME):
        return None
    look_up = snapshot.node if need.key == NODE_NAME else snapshot.node_by_hostname
    return [look_up(name) for name in dict.fromkeys(need.values)]


def _reach_of_term(term: Term, policy: Policy, snapshot: Snapshot) -> Reach:
    shapes = policy.index.meeting(term).possibly
    pins_an_unknown_node = False
    for need in term:
        nodes = pinned_nodes(need, snapshot)
        if nodes is not None and not any(node and policy.accelerator_of(node) for node in nodes):
            if all(nodes):  # each is known, and is a CPU node
                return _NOWHERE
            pins_an_unknown_node = True
        elif _selects_no_pools_value(need, policy):
            shapes &= ~policy.derived(_conventional_with_pool_label, need.key)
    return Reach(possibly=0 if pins_an_unknown_node else shapes, at_most=shapes)


def _selects_no_pools_value(need: Requirement, policy: Policy) -> bool:
    """Return whether this is like role=cpu, in a cluster whose accelerator pools have role=gpu."""
    values_of_pools = policy.pool_labels.get(need.key)
    if need.operator != "In" or not values_of_pools:
        return False
    return values_of_pools.isdisjoint(need.values)


def _conventional_with_pool_label(policy: Policy, key: str) -> Shapes:
    """Return the conventional shapes of the accelerators whose pools have this label.

    An accelerator's pools speak for its other nodes too, unless they are only the groups that have nodes now.
    """
    pools = [pool for pool in policy.pools if key in pool.labels and pool.source is not Source.NODES]
    accelerators = [policy.accelerators.by_name[pool.accelerator] for pool in pools]
    return policy.index.of(accelerators) & policy.index.conventional
