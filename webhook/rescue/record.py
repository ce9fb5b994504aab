"""The record of rescues: which controllers' next pods get the soft fence, and when their pods were deleted.

It is the data of a ConfigMap, with one key for each controller's UID. docs/rescue.md describes its format.
It is stored data: later releases must read it, so its fields may only be added to.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import orjson
import pydantic
from pydantic.alias_generators import to_camel

from webhook.kube import Json, dig

HOUR = 3600
MOST_DELETIONS_AN_HOUR = 5  # for one controller
MOST_ENTRIES = 1000  # an entry has under 700 bytes, and a ConfigMap holds 1 MiB

_VERSION = 1


class Controller(pydantic.BaseModel):
    kind: str
    namespace: str
    name: str


class Entry(pydantic.BaseModel, alias_generator=to_camel, populate_by_name=True):
    """Times are in seconds since 1970, by the API server's clock."""

    version: Literal[1] = 1
    controller: Controller
    is_soft: bool  # false once the service is up; the entry stays for the rest of the hour, to count the deletions
    pod: str  # the UID of the last pod that was chosen for deletion
    deletions: list[int] = pydantic.Field(min_length=1)  # when each was chosen

    @property
    def last_deletion(self) -> int:
        return self.deletions[-1]

    def has_expired(self, now: float) -> bool:
        return now - self.last_deletion >= HOUR

    def softens(self, now: float) -> bool:
        return self.is_soft and not self.has_expired(now)

    def recent_deletions(self, now: float) -> list[int]:
        return [moment for moment in self.deletions if now - moment < HOUR]

    def ended(self) -> "Entry":
        return self.model_copy(update={"is_soft": False})

    def text(self) -> str:
        return self.model_dump_json(by_alias=True)


class Record(NamedTuple):
    resource_version: str
    entries: dict[str, Entry]
    damaged: list[str]  # the keys that can't be read; one in a later release's format is no damage
    size: int  # how many keys it has in all

    def softened(self, now: float) -> frozenset[str]:
        return frozenset(uid for uid, entry in self.entries.items() if entry.softens(now))

    def removable(self, now: float) -> list[str]:
        return [*self.damaged, *(uid for uid, entry in self.entries.items() if entry.has_expired(now))]


def record_name(registration: str) -> str:
    return f"{registration}-rescue"


def read_record(config_map: Json) -> Record:
    data: Mapping[str, str] = config_map.get("data") or {}
    record = Record(dig(config_map, "metadata", "resourceVersion") or "", {}, [], len(data))
    for uid, text in data.items():
        try:
            written = orjson.loads(text)
            if written["version"] <= _VERSION:
                record.entries[uid] = Entry.model_validate(written)
        except (ValueError, KeyError, TypeError):
            record.damaged.append(uid)
    return record
