"""Helpers for messages that repeat what a user wrote."""

import difflib
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escape control characters, so that text can't forge a log line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def brief(value: object, width: int = 80) -> str:
    text = str(value)
    return printable(text if len(text) <= width else text[: width - 3] + "...")


def quoted(value: object) -> str:
    return f'"{brief(value)}"'


def listed(names: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(names))
    shown = ", ".join(map(brief, unique[:most]))
    return shown if len(unique) <= most else f"{shown} and {len(unique) - most} more"


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
