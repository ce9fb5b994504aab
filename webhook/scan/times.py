"""Times as Kubernetes writes them, and as seconds since 1970."""

from datetime import UTC, datetime


def timestamp(value: object) -> float | None:
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        return None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds if moment.year < 9999 and seconds > 0 else None  # Go writes the year 1 for no time


def written(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
