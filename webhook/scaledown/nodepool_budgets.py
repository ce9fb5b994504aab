"""A NodePool's disruption budgets, as Karpenter reads them: which are in force now, and how many nodes each allows."""

import math
import re
from datetime import UTC, datetime
from enum import StrEnum

from cronsim import CronSim, CronSimError

from webhook.kube import Json
from webhook.kube.nodepools import NodePool
from webhook.kube.times import parse_duration

DEFAULT_SIZE = "10%"

_SIZE = re.compile("(?P<number>[0-9]{1,9})(?P<percent>%?)")
_NAMED_SCHEDULES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class DisruptionReason(StrEnum):
    EMPTY = "Empty"
    UNDERUTILIZED = "Underutilized"
    DRIFTED = "Drifted"


def zero_budgets(nodepool: NodePool, reason: DisruptionReason, now: float) -> list[Json]:
    """Return the budgets that allow no node at all to go for this reason now."""
    budgets = nodepool.disruption.get("budgets") or ()
    return [budget for budget in budgets if _is_zero(budget) and _applies(budget, reason, now)]


def opened_for_empty_nodes(nodepool: NodePool, zeros: list[Json]) -> list[Json]:
    """Return all the NodePool's budgets, with these ones raised for empty nodes and kept for every other reason."""
    budgets = []
    for budget in nodepool.disruption["budgets"]:
        if budget not in zeros:
            budgets.append(budget)
            continue
        reasons = budget.get("reasons") or list(DisruptionReason)
        if others := [reason for reason in reasons if reason != DisruptionReason.EMPTY]:
            budgets.append(budget | {"reasons": others})
        budgets.append(budget | {"nodes": DEFAULT_SIZE, "reasons": [DisruptionReason.EMPTY]})
    return budgets


def is_used_up(nodepool: NodePool, reason: DisruptionReason, now: float, *, ready: int, unready: int) -> bool:
    """Return whether the nodes that aren't Ready take all of a budget, since Karpenter counts them as disrupted."""
    for budget in nodepool.disruption.get("budgets") or [{"nodes": DEFAULT_SIZE}]:
        if 0 < _allowed_nodes(budget, ready + unready) <= unready and _applies(budget, reason, now):
            return True
    return False


def _is_zero(budget: Json) -> bool:
    size = budget.get("nodes")
    return bool(size and not size.strip("0%"))


def _allowed_nodes(budget: Json, total: int) -> int:
    """Return how many of a NodePool's nodes the budget lets go at once, or 0 if its size can't be read."""
    size = _SIZE.fullmatch(budget.get("nodes") or DEFAULT_SIZE)
    if size is None:
        return 0
    number = int(size["number"])
    return math.ceil(number * total / 100) if size["percent"] else number


def _applies(budget: Json, reason: DisruptionReason, now: float) -> bool:
    reasons = budget.get("reasons")
    if reasons and reason not in reasons:
        return False
    return _is_in_force(budget, now)


def _is_in_force(budget: Json, now: float) -> bool:
    """A budget with a schedule is in force for its duration after each start."""
    schedule = budget.get("schedule")
    if not schedule:
        return True
    cron = _NAMED_SCHEDULES.get(schedule, schedule.replace("?", "*"))
    try:
        duration = parse_duration(budget.get("duration") or "") or 0
        next_start = next(CronSim(cron, datetime.fromtimestamp(now - duration, UTC)))
    except (CronSimError, StopIteration, ValueError, OverflowError):
        return True  # Karpenter, too, allows nothing under a budget that it can't read
    return next_start.timestamp() <= now
