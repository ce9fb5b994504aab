"""What requests read, and background threads replace."""

from collections.abc import Callable
from dataclasses import dataclass, field

from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.server.metrics import Metrics


@dataclass
class State:
    policy: Policy = field(default_factory=Policy)
    snapshot: Snapshot = field(default_factory=Snapshot)
    metrics: Metrics = field(default_factory=Metrics)
    has_backstop: bool = False
    readiness: dict[str, Callable[[], bool]] = field(default_factory=dict)  # by what is being waited for
    problems: dict[str, str] = field(default_factory=dict)  # by their subject; `accelgate verify` shows them
