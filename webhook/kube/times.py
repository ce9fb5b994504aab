"""Times and durations as Kubernetes and Go write them, in seconds."""

import re
from datetime import UTC, datetime

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]{{0,19}})?|\.[0-9]{{1,19}})({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:0|(?:{_PART.pattern})+)")
_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_LONGEST = 2**63 / 1e9  # Go counts nanoseconds in 64 bits


def timestamp(value: object) -> float | None:
    if not isinstance(value, str):
        return None
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return None
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return seconds if moment.year < 9999 and seconds > 0 else None  # Go writes the year 1 for no time


def deadline(text: str) -> float | None:
    """When a time has passed, or a date: at the end of that day. Both are in UTC, unless the time names a zone."""
    if not _DAY.match(text) or text[10:11] not in ("", "T", " "):  # Python would take any sign there, a zone's too
        return None
    try:
        moment = datetime.fromisoformat(f"{text}T23:59:59.999" if _DAY.fullmatch(text) else text)
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def written(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_duration(text: str) -> float | None:
    """In seconds, or None if it isn't one."""
    if not _DURATION.fullmatch(text):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))
    return seconds if seconds < _LONGEST else None


def written_duration(seconds: float) -> str:
    """As in 1h30m, to the second."""
    minutes, seconds = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), seconds), "hms", strict=True)
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"
