"""The server's log: one JSON object a line, on standard output."""

import atexit
import contextlib
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

import orjson

from webhook import limits

_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
_BATCH_SECONDS = 0.02  # one write for many lines costs less than one for each


def _write_now(line: bytes) -> None:
    with contextlib.suppress(OSError):  # a full disk or a closed pipe is no reason to stop
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


_write: Callable[[bytes], None] = _write_now


def log(level: str, event: str, **fields: object) -> None:
    # The logging module would cost more than the decision that it reports.
    _write(orjson.dumps({"time": datetime.now(UTC), "level": level, "event": event, **fields}, str, _OPTIONS))


class LogQueue:
    """Lines that wait for a reader that may be slow or gone. Only this thread waits with them."""

    def __init__(self, count_dropped: Callable[[int], None]) -> None:
        self._count_dropped = count_dropped
        # A queue.Queue would take a lock for each line, which costs a review more than writing the line does.
        self._waiting: deque[bytes] = deque()
        self._has_lines = threading.Event()
        self._batch: list[bytes] = []
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def put(self, line: bytes) -> None:
        if len(self._waiting) >= limits.LOG_LINES:
            self._count_dropped(1)
            return
        self._waiting.append(line)
        if not self._has_lines.is_set():
            self._has_lines.set()

    def backlog_bytes(self) -> int:
        return sum(map(len, [*self._waiting, *self._batch]))

    def flush(self) -> None:
        """Gives up after a while, since the reader may never come."""
        deadline = time.monotonic() + limits.LOG_FLUSH_SECONDS
        while self.backlog_bytes() and time.monotonic() < deadline:
            time.sleep(_BATCH_SECONDS)

    def _run(self) -> None:
        while True:
            self._has_lines.wait()
            time.sleep(_BATCH_SECONDS)
            self._has_lines.clear()
            for _ in range(len(self._waiting)):
                self._batch.append(self._waiting[0])  # before it is removed, so that the backlog never misses it
                self._waiting.popleft()
            try:
                # Python can't exit while a thread is stuck in sys.stdout, so this one opens the file for itself.
                with open(sys.stdout.fileno(), "wb", closefd=False) as output:
                    output.write(b"".join(self._batch))
            except OSError:
                self._count_dropped(len(self._batch))
            self._batch = []


def log_in_background(count_dropped: Callable[[int], None]) -> LogQueue:
    """From now on `log` never waits for its reader. For servers: a command's lines stay in order with its output."""
    global _write
    lines = LogQueue(count_dropped)
    atexit.register(lines.flush)
    _write = lines.put
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLog()])
    return lines


class _LibraryLog(logging.Handler):
    """Keeps uvicorn's and asyncio's messages in the same format as ours."""

    def emit(self, record: logging.LogRecord) -> None:
        log(record.levelname.lower(), "library", logger=record.name, message=self.format(record))
