"""One budget for all the work that `fit` does for a pod, so that no pod can hold up a replica.

It counts steps and not seconds, so that a pod gets the same verdict on any machine and under any load.
"""

from webhook import limits


class Budget:
    """The steps that are left for one pod."""

    __slots__ = ("_left",)

    def __init__(self) -> None:
        self._left = limits.REVIEW_STEPS

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def spend(self, steps: int) -> bool:
        """Take these steps from the budget, and return whether there were enough left."""
        self._left -= steps
        return self._left >= 0
