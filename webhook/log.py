"""The server's log: one JSON object a line, on standard output."""

import atexit
import logging
import sys
from collections.abc import Callable
from datetime import UTC, datetime

import orjson

from webhook.log_queue import LineQueue

_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z


def _write_now(line: bytes) -> None:
    try:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
    except OSError:  # a full disk or a closed pipe is no reason to stop
        pass


_write: Callable[[bytes], None] = _write_now


def log(level: str, event: str, **fields: object) -> None:
    # The logging module would cost more than the decision that it reports.
    _write(orjson.dumps({"time": datetime.now(UTC), "level": level, "event": event, **fields}, str, _OPTIONS))


def log_in_background(count_dropped: Callable[[int], None]) -> LineQueue:
    """From now on `log` never waits for its reader. For servers: a command's lines stay in order with its output."""
    global _write
    queue = LineQueue(sys.stdout.fileno(), count_dropped)
    atexit.register(queue.flush)
    _write = queue.put
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLog()])
    return queue


class _LibraryLog(logging.Handler):
    """Keeps uvicorn's and asyncio's messages in the same format as ours."""

    def emit(self, record: logging.LogRecord) -> None:
        log(record.levelname.lower(), "library", logger=record.name, message=self.format(record))
