"""Since when each node has surely used no device."""

from collections import deque
from typing import Any

from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.pod_summary import PodSummary

_MOST_CHANGES = 50_000  # between two turns


class IdleClock:
    def __init__(self) -> None:
        self._since: dict[str, float | None] = {}  # None while it is busy
        self._changed: deque[PodSummary] = deque(maxlen=_MOST_CHANGES)

    def note(self, kind: str, old: Any, _new: Any) -> None:
        """Listens to the store, since a short job can come and go between two turns."""
        if kind == "Pod" and old and old.node_name in self._since and not old.status.has_ended:
            self._changed.append(old)

    def forget(self) -> None:
        """For a time in which the cluster couldn't be seen."""
        self._since = {}

    def observe(self, state: ClusterState) -> None:
        overflowed = len(self._changed) == _MOST_CHANGES
        changed = [self._changed.popleft() for _ in range(len(self._changed))]
        used = {pod.node_name for pod in changed if state.uses_device(pod)}
        self._since = {
            name: self._next(each, overflowed or name in used, state.now)
            for name, each in state.accelerator_nodes.items()
        }

    def _next(self, each: AcceleratorNode, was_used: bool, now: float) -> float | None:
        if each.busy or any(pod.uses_device and not pod.status.has_ended for pod in each.past_pods):
            return None
        if each.name not in self._since:
            # A finished pod proves nothing, as a later one may have been deleted. Karpenter notes those too.
            return min(now, max(each.last_pod_event, each.last_device_use or 0)) if each.last_pod_event else now
        return now if was_used else self._since[each.name] or now

    def since(self, node: str) -> float | None:
        return self._since.get(node)
