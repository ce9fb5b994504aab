"""Since when each accelerator node has surely used no device.

A cycle sees only the pods that are there at that moment. So the clock also listens to the store, and hears of a
short job that came and went between two cycles.
"""

from collections import deque
from typing import Any

from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod_summary import PodSummary

_MOST_CHANGES = 50_000  # between two cycles


class IdleClock:
    def __init__(self) -> None:
        self._idle_since: dict[str, float | None] = {}  # None while a device may be in use
        self._changed: deque[PodSummary] = deque(maxlen=_MOST_CHANGES)

    def note(self, kind: str, old: Any, _new: Any) -> None:
        """Keep a running pod that has just changed or gone. The watch's thread calls this."""
        if kind == "Pod" and old and old.node_name in self._idle_since and not old.status.has_ended:
            self._changed.append(old)

    def forget(self) -> None:
        """Start again, after a time in which the cluster couldn't be seen."""
        self._idle_since = {}

    def observe(self, state: ClusterState) -> None:
        may_have_missed_some = len(self._changed) == _MOST_CHANGES
        changed = [self._changed.popleft() for _ in range(len(self._changed))]
        used_meanwhile = {pod.node_name for pod in changed if state.may_use_device(pod)}

        idle_since = {}
        for name, node in state.accelerator_nodes.items():
            was_used = may_have_missed_some or name in used_meanwhile
            idle_since[name] = self._start_of_idleness(node, was_used, state.now)
        self._idle_since = idle_since

    def since(self, node_name: str) -> float | None:
        return self._idle_since.get(node_name)

    def _start_of_idleness(self, node: AcceleratorNode, was_used: bool, now: float) -> float | None:
        is_still_stopping = any(pod.may_use_device and not pod.status.has_ended for pod in node.past_pods)
        if node.busy or node.possible_use or is_still_stopping:
            return None
        if node.name not in self._idle_since:
            return _idle_since_at_first_sight(node, now)
        if was_used:
            return now
        return self._idle_since[node.name] or now


def _idle_since_at_first_sight(node: AcceleratorNode, now: float) -> float:
    """A finished pod alone proves nothing, as a later one may have been deleted. Karpenter notes those too."""
    if not node.last_pod_event:
        return now
    return min(now, max(node.last_pod_event, node.last_device_use or 0))
