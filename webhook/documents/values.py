"""Reads values from users' documents, where a field may have the wrong type or be a template's placeholder."""

import re
from typing import Any

from webhook.kube import Json

# How a placeholder starts: $NAME, ${NAME}, $(NAME), {{ name }}, %{ name }, <NAME> or <% name %>.
_PLACEHOLDER = re.compile(r"\$[{(A-Za-z_]|\{\{|%\{|<[A-Za-z_%]")


def mapping(value: Any) -> Json:
    """Return the value if it is a mapping, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[Json]:
    """Return the mappings in a list. A value that is no list has none."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def is_placeholder(value: object) -> bool:
    """Return whether the value is text that a template has yet to fill in.

    Ask only of fields whose real values can't have these signs. A command line can have them.
    """
    return isinstance(value, str) and _PLACEHOLDER.search(value) is not None


def without_placeholders(value: Any) -> Any:
    """Return a copy without the keys and list items, at any depth, whose value is a placeholder."""
    if isinstance(value, dict):
        return {key: without_placeholders(item) for key, item in value.items() if not is_placeholder(item)}
    if isinstance(value, list):
        return [without_placeholders(item) for item in value if not is_placeholder(item)]
    return value
