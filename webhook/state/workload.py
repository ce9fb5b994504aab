"""The name of what a user would edit or restart: a Deployment, a Job, or a pod that has no controller."""

from typing import NamedTuple


class Workload(NamedTuple):
    # The eviction Lease stores these three as a list, so their order is part of a stored format.
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"
