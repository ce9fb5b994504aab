"""Kubernetes' own semantics. Objects stay plain dicts, so that fields we don't know survive."""

from typing import Any

Json = dict[str, Any]


def dig(value: Any, *path: str) -> Any:
    """The value at a path of keys, or None where the path ends early."""
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value
