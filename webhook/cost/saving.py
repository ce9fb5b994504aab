"""A change that would lower the bill."""

from typing import NamedTuple

from webhook.fixes import Fix
from webhook.state.workload import Workload


class Saving(NamedTuple):
    code: str
    nodes: list[str]  # that would go or shrink
    workloads: list[Workload]
    hourly_saving: float
    message: str
    fix: Fix
