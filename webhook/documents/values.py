"""Reads values from users' documents, where a field may have the wrong type or be a template's placeholder."""

import re
from typing import Any

from webhook.kube import Json

_PLACEHOLDER = re.compile(r"\$[{(A-Za-z_]|\{\{|%\{|<[A-Za-z_%]")


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def is_placeholder(value: object) -> bool:
    """Ask only of fields whose real values can't have these signs: a command line can."""
    return isinstance(value, str) and _PLACEHOLDER.search(value) is not None


def without_placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_placeholders(item) for key, item in value.items() if not is_placeholder(item)}
    if isinstance(value, list):
        return [without_placeholders(item) for item in value if not is_placeholder(item)]
    return value
