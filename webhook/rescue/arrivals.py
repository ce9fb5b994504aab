"""Whether a node is on its way for a waiting pod.

Only objects count. An Event proves nothing: Karpenter drops Events in a burst, and in a shortage it nominates a pod and
then deletes the NodeClaim.
"""

from collections.abc import Iterable

from webhook.capacity.autoscaler_status import NodeGroup
from webhook.capacity.fit import fit
from webhook.capacity.pools import NodeTemplate, Source
from webhook.kube import Json, condition, dig
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.store import Kind
from webhook.policy.model import Policy
from webhook.rescue.remedies import needs_as_it_is
from webhook.rescue.waiting import WaitingPod

_STARTUP_SECONDS = 600  # an older node that isn't ready has broken down
_LEAVING_TAINTS = ("karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler")


def _node_to_come(claim: Json) -> Node | None:
    """Return the node that a NodeClaim will be, if its instance has been launched and is still starting."""
    is_launched = condition(claim, "Launched").get("status") == "True"
    is_up = condition(claim, "Initialized").get("status") == "True"
    if not is_launched or is_up or dig(claim, "metadata", "deletionTimestamp"):
        return None
    return Node.of(claim)  # a NodeClaim has its labels, taints and allocatable resources where a Node has them


LAUNCHED_CLAIM = Kind("NodeClaim", "karpenter.sh", "nodeclaims", _node_to_come)


class Arrivals:
    """The nodes that are on their way at one moment."""

    def __init__(
        self, claims: Iterable[Node], groups: Iterable[NodeGroup], policy: Policy, snapshot: Snapshot, now: float
    ) -> None:
        self._snapshot = snapshot
        self._places: list[Node | NodeTemplate] = [
            *claims,
            *(node for node in snapshot.nodes() if _is_starting(node, now)),
        ]
        self._is_any_unknown = False
        self._answers: dict[object, bool] = {}
        known = [place for place in policy.inventory.templates if place.source is not Source.POLICY]
        for group in groups:
            if group.is_growing:
                its_places = [place for place in known if place.name in group.label_values]
                self._places += its_places
                self._is_any_unknown |= not its_places  # a group that has never had a node may be for any pod

    def has_one_for(self, pod: WaitingPod) -> bool:
        if pod.is_nominated or self._is_any_unknown:
            return True
        if not self._places:
            return False
        if pod.likeness not in self._answers:
            needs = needs_as_it_is(pod.raw, pod.namespace, self._snapshot)
            self._answers[pod.likeness] = any(fit(needs, place).is_worth_waiting_for for place in self._places)
        return self._answers[pod.likeness]


def _is_starting(node: Node, now: float) -> bool:
    if now - (node.started_at or 0) > _STARTUP_SECONDS or node.is_cordoned:
        return False
    if any(taint.key in _LEAVING_TAINTS for taint in node.taints):
        return False
    return not node.is_ready or any(taint.blocks and taint.is_transient for taint in node.taints)
