"""Lines on their way to a reader that may be slow or gone. A thread waits for it, so that nobody else does."""

import os
import select
import stat
import sys
import threading
import time
from collections.abc import Callable

from webhook import limits

_GATHER_SECONDS = 0.02  # one write for many lines costs less than one for each
_ATOMIC_BYTES: int = getattr(select, "PIPE_BUF", 512)  # a pipe takes this much whole or not at all


class LineQueue:
    def __init__(self, descriptor: int, count_dropped: Callable[[int], None]) -> None:
        self._descriptor, self._count_dropped = descriptor, count_dropped
        self._lines = bytearray()  # each stays until it is written
        self._lock = threading.RLock()  # a finalizer may log while its thread holds it
        self._work = threading.Event()
        self._mid_line = False
        threading.Thread(target=self._run, name="log", daemon=True).start()

    @property
    def backlog(self) -> int:
        return len(self._lines)

    def put(self, line: bytes) -> None:
        with self._lock:
            before = len(self._lines)
            if before + len(line) > limits.LOG_BYTES:
                self._count_dropped(1)
                return
            self._lines += line
        if not before:
            self._work.set()

    def flush(self) -> None:
        """Gives up after a while, since the reader may never come."""
        deadline = time.monotonic() + limits.LOG_FLUSH_SECONDS
        while self.backlog and time.monotonic() < deadline:
            time.sleep(_GATHER_SECONDS)

    def _run(self) -> None:
        while self._work.wait():
            self._work.clear()
            while self.backlog:
                time.sleep(_GATHER_SECONDS)
                self._write_gathered()

    def _write_gathered(self) -> None:
        left = self.backlog
        while left and (data := self._next_piece(left)):
            left -= len(data)
            if unwritten := self._write(data):
                self._count_dropped(min(data.count(b"\n"), unwritten.count(b"\n")))
            with self._lock:
                del self._lines[: len(data)]

    def _next_piece(self, most: int) -> bytes:
        """Lines that can be written in one go, so that an exit never leaves half of one."""
        room, takes_any_line = _room(self._descriptor)
        end = self._lines.rfind(b"\n", 0, min(room, most))
        if end < 0 and takes_any_line:
            end = self._lines.find(b"\n")
        return bytes(self._lines[: end + 1])

    def _write(self, data: bytes) -> bytes:
        """Returns what could not be written."""
        if self._mid_line:  # as a disk leaves it that filled up
            data = b"\n" + data
        while data:
            try:
                written = os.write(self._descriptor, data)
            except BlockingIOError:  # whoever shares the descriptor made it non-blocking
                time.sleep(_GATHER_SECONDS)
            except OSError:
                break
            else:
                self._mid_line, data = not data.endswith(b"\n", 0, written), data[written:]
        return data


def _room(descriptor: int) -> tuple[int, bool]:
    """How much one write may hold, and whether a longer line goes now or waits for the reader to catch up."""
    try:
        mode = os.fstat(descriptor).st_mode
        if sys.platform == "linux" and stat.S_ISFIFO(mode):
            import fcntl
            import termios

            is_empty = not any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
            return fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) if is_empty else _ATOMIC_BYTES, is_empty
    except OSError:  # the write will fail too, and be counted
        return _ATOMIC_BYTES, True
    return limits.LOG_BYTES if stat.S_ISREG(mode) else _ATOMIC_BYTES, True
