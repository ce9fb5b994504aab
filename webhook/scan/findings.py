"""What the rules return."""

import shlex
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

from webhook.scan.workloads import ScannedPod, Workload

_quoted = lru_cache(maxsize=4096)(shlex.join)  # a workload's pods share their commands


class Step(NamedTuple):
    """Something to do. A command is kept as its words, so that it can only be printed quoted."""

    text: str
    words: tuple[str, ...] = ()

    @property
    def command(self) -> str:
        return _quoted(self.words)


Fix = tuple[Step, ...]


def advice(text: str, *command: str) -> Fix:
    return (Step(text, command),)


class Finding(NamedTuple):
    code: str
    node: str | None
    pod: str | None
    workload: Workload | None  # what the finding is grouped under; None for the nodes themselves
    message: str
    fix: Fix
    hourly_cost: float | None = None

    @classmethod
    def on_node(cls, code: str, node: str, message: str, fix: str) -> "Finding":
        return cls(code, node, None, None, message, advice(fix))

    @classmethod
    def on_pod(cls, code: str, pod: ScannedPod, message: str, fix: Fix) -> "Finding":
        return cls(code, pod.summary.node or None, pod.id, pod.workload, message, fix)


class Blocker(NamedTuple):
    pod: ScannedPod | None
    rule: str
    fix: Fix


@dataclass
class Outlook:
    """What an autoscaler will do with an idle node."""

    blockers: list[Blocker] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # what may hold it, and can't be seen
    to_move: list[ScannedPod] = field(default_factory=list)  # the pods that it must find a place for


def with_flags(findings: list[Finding], flags: tuple[str, ...]) -> list[Finding]:
    """Their commands with kubectl's flags for the cluster that was read, so that a paste doesn't hit another."""

    @cache
    def flagged(fix: Fix) -> Fix:
        return tuple(step._replace(words=(*step.words, *flags)) if step.words else step for step in fix)

    return [finding._replace(fix=flagged(finding.fix)) for finding in findings] if flags else findings
