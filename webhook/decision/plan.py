"""A judgement: the verdict, its reasons, and what should be added to the pod. `edit` turns that into a patch."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.decision.affinity import Affinity
from webhook.decision.result import Reason, Verdict
from webhook.kube.pods import Container, Side
from webhook.kube.selectors import Requirement
from webhook.kube.taints import Taint


class Amount(NamedTuple):
    container: Container
    side: Side
    resource: str
    quantity: object


class Plan(NamedTuple):
    amounts: Sequence[Amount] = ()
    taints: Sequence[Taint] = ()  # to tolerate, unless the pod does already
    required: Sequence[Affinity] = ()
    preferred: Requirement | None = None
    record: Sequence[tuple[str, str]] = ()  # what the record should say of the affinity


class Judgement(NamedTuple):
    verdict: Verdict
    reasons: list[Reason]
    plan: Plan | None = None  # None leaves the pod exactly as it is, with whatever we added to it before
