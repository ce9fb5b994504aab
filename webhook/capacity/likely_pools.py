"""A cache that spares `fit` the replicas of a pod that it has just seen.

Most pods are replicas of another. A pool that was likely to take one stays so until its usage changes, since all else
that `fit` reads of it is fixed for the life of a policy.
"""

from collections.abc import Mapping

from webhook.kube.snapshot import Snapshot

_MOST_KEPT = 1024


class LikelyPools:
    """By a pod's cache key: the pool that was likely to take the pod, and the pool's usage at that time."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[str, Mapping[str, float]]] = {}

    def has_one_for(self, cache_key: int, snapshot: Snapshot) -> bool:
        """Return whether a pool was found for such a pod, and has the same usage now."""
        found = self._found.get(cache_key)
        if found is None:
            return False
        pool, usage = found
        return snapshot.usage(pool) == usage

    def keep(self, cache_key: int, pool: str, snapshot: Snapshot) -> None:
        if len(self._found) >= _MOST_KEPT:
            self.clear()
        self._found[cache_key] = (pool, snapshot.usage(pool))

    def clear(self) -> None:
        self._found.clear()
