"""Reads around the values that a file doesn't give, and names them."""

from enum import Enum
from typing import Any

from webhook.capacity.groups import Topic
from webhook.documents.values import is_placeholder
from webhook.kube.schema import STRINGS, conform
from webhook.text import brief


class Hidden(Enum):
    """Stands where Terraform has a value that we can't or mustn't show."""

    UNKNOWN = "is unknown until apply"
    SENSITIVE = "is marked sensitive"


def why_missing(value: object) -> str:
    """Of the value itself or of anything in it. Empty if it is all there."""
    if isinstance(value, Hidden):
        return value.value
    if isinstance(value, dict | list):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return next(filter(None, map(why_missing, parts)), "")
    return "is an unrendered placeholder" if is_placeholder(value) else ""


def typed(value: Any, schema: Any, field: str) -> Any:
    """Labels and tags are text, however they were written."""
    return conform(value, schema, field, lambda _field: None)


class Gaps:
    def __init__(self) -> None:
        self.found: dict[Topic, list[str]] = {}

    def add(self, topic: Topic, message: str) -> None:
        self.found.setdefault(topic, []).append(message)

    def lacks(self, topic: Topic, value: object, field: str) -> bool:
        if why := why_missing(value):
            self.add(topic, f"{field} {why}")
        return bool(why)

    def text(self, topic: Topic, value: object, field: str) -> str:
        return "" if self.lacks(topic, value, field) else typed(value, str, field) or ""

    def strings(self, topic: Topic, value: object, field: str, prefix: str = "") -> dict[str, str]:
        """The entries that are whole, of those whose key has this prefix."""
        if isinstance(value, dict):
            value = {
                key: item
                for key, item in value.items()
                if key.startswith(prefix) and not self.lacks(topic, [key, item], f"{field}[{brief(key, 120)}]")
            }
        elif self.lacks(topic, value, field):
            return {}
        return {key: item or "" for key, item in (typed(value, STRINGS, field) or {}).items()}

    def items(self, topic: Topic, value: object, schema: Any, field: str) -> list[Any]:
        """The items that are whole. `schema` is that of one."""
        if not isinstance(value, list):
            return [] if self.lacks(topic, value, field) else typed(value, [schema], field) or []
        return [
            typed(item, schema, f"{field}[{position}]")
            for position, item in enumerate(value)
            if item is not None and not self.lacks(topic, item, f"{field}[{position}]")
        ]
