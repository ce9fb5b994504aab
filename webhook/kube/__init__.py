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


def condition(raw: Json, kind: str) -> Json:
    """The object's status condition of this type, or an empty one."""
    return next((each for each in dig(raw, "status", "conditions") or () if each.get("type") == kind), {})
