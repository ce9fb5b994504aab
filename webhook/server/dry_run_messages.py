"""What the server and its dry-run process tell each other, besides a Policy, an Outcome and an error."""

import pickle
import struct
from typing import Any, NamedTuple

LENGTH = struct.Struct("!I")
OUT_OF_MEMORY = 3  # an exit status


class Changes(NamedTuple):
    kind: str
    summaries: dict[str, Any]  # None for an object that is gone


class Job(NamedTuple):
    body: bytes
    namespace: str
    toleration_plugin: bool


def framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data
