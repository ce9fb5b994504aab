"""Values that a template leaves to be filled in: `${TYPE}`, `$TYPE`, `{{ .Values.type }}`, `<your-type>`."""

import re
from typing import Any

_PLACEHOLDER = re.compile(r"\$[{(A-Za-z_]|\{\{|%\{|<[A-Za-z_%]")


def is_placeholder(value: object) -> bool:
    """Ask only of fields whose real values can't have these signs: a command line can."""
    return isinstance(value, str) and _PLACEHOLDER.search(value) is not None


def without_placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_placeholders(item) for key, item in value.items() if not is_placeholder(item)}
    if isinstance(value, list):
        return [without_placeholders(item) for item in value if not is_placeholder(item)]
    return value
