"""What a decision says."""

from enum import StrEnum
from typing import NamedTuple

from webhook.decision.codes import Code
from webhook.kube import Json

_MOST_IN_A_DENIAL = 3


class Verdict(StrEnum):
    EXEMPT = "exempt"
    ACCELERATED = "accelerated"
    UNKNOWN = "unknown"
    REJECTED = "rejected"
    FENCED = "fenced"
    UNTOUCHED = "untouched"


class Reason(NamedTuple):
    code: Code
    field: str
    cause: str
    fix: str = ""  # a reason with a fix is shown to the pod's author

    @property
    def message(self) -> str:
        return f"{self.cause}. {self.fix}" if self.fix else self.cause


class Decision(NamedTuple):
    verdict: Verdict
    reasons: list[Reason]
    patch: list[Json]

    def denial(self) -> str:
        """Every field at fault, and each way out once."""
        shown = [reason for reason in self.reasons if reason.fix][:_MOST_IN_A_DENIAL]
        causes = "; ".join(f"{reason.field}: {reason.cause}" for reason in shown)
        return f"{causes}. {' '.join(dict.fromkeys(reason.fix for reason in shown))}"


class UnmetRequest(Exception):
    """An accelgate annotation asks for something that can't be given."""

    def __init__(self, code: Code, annotation: str, cause: str, fix: str) -> None:
        self.reason = Reason(code, annotation_field(annotation), cause, fix)


def annotation_field(key: str) -> str:
    return f"metadata.annotations[{key}]"
