"""What an autoscaler will do with a node."""

from dataclasses import dataclass, field
from typing import NamedTuple

from webhook.fixes import Fix
from webhook.state.pod import Pod


class Blocker(NamedTuple):
    pod: Pod | None
    rule: str
    fix: Fix


@dataclass
class Outlook:
    """What an autoscaler will do with an idle node."""

    blockers: list[Blocker] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # what may hold it, and can't be seen
    to_move: list[Pod] = field(default_factory=list)  # the pods that it must find a place for
