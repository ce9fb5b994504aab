"""Pauses Python's cycle collector while a command holds a whole cluster in memory."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Turn the cycle collector off, and put it back as it was afterwards.

    A cluster is millions of containers that stay until the command ends, and each collection would walk them all.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
