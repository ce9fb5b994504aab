"""Background work: files that are read again when they change, and the thread that repeats a task."""

import threading
from collections.abc import Callable

from webhook.documents.reader import read_bytes
from webhook.errors import InputError

INTERVAL_SECONDS = 1.0


class WatchedFiles:
    """Compares contents, because Kubernetes updates a mounted file by swapping a link above it."""

    def __init__(self, *paths: str) -> None:
        self._paths = paths
        self.contents = self._last_seen = self._read()
        self._handled: object = self.contents

    def _read(self) -> list[bytes]:
        return [read_bytes(path) for path in self._paths]

    def changed(self) -> bool:
        """True once for each change. A file that can't be read raises, also once."""
        try:
            seen = self._read()
        except InputError as error:
            if self._handled == str(error):
                return False
            self._handled = str(error)
            raise
        # An editor truncates a file before it writes, and half a policy may be valid: wait until two reads agree.
        steady, self._last_seen = seen == self._last_seen, seen
        if not steady or seen == self._handled:
            return False
        self._handled = self.contents = seen
        return True


def repeat(task: Callable[[], None], on_error: Callable[[Exception], None], stop: threading.Event) -> None:
    def loop() -> None:
        while not stop.is_set():
            try:
                task()
            except Exception as error:  # the last good state stays in use
                on_error(error)
            stop.wait(INTERVAL_SECONDS)

    threading.Thread(target=loop, name=task.__name__, daemon=True).start()
