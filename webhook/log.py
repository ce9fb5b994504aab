"""The server's log: one JSON object a line, on standard output."""

import sys
from datetime import UTC, datetime

import orjson

_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z


def log(level: str, event: str, **fields: object) -> None:
    # The logging module would cost more than the decision that it reports.
    line = orjson.dumps({"time": datetime.now(UTC), "level": level, "event": event, **fields}, str, _OPTIONS)
    try:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
    except OSError:  # a full disk or a closed pipe must not stop admission
        pass
