"""Durations as Go writes them: `90s`, `1h30m`, `.5h`, `0`. None of our uses has a meaning for a negative one."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]{{0,19}})?|\.[0-9]{{1,19}})({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:0|(?:{_PART.pattern})+)")
_LONGEST = 2**63 / 1e9  # Go counts nanoseconds in 64 bits


def parse_duration(text: str) -> float | None:
    """In seconds, or None if it isn't one."""
    if not _DURATION.fullmatch(text):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))
    return seconds if seconds < _LONGEST else None
