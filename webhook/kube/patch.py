"""Targeted JSON Patch operations against a raw object, which is never changed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from webhook.kube import Json

Path = tuple[str | int, ...]

_MOST_APPENDS = 8  # beyond that, one operation with the whole list is smaller


@lru_cache(maxsize=256)  # nearly every pod is patched at the same few paths
def pointer(path: Path) -> str:
    return "".join([f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in path])


class Patch:
    __slots__ = ("_created", "_root", "operations")

    def __init__(self, root: Json) -> None:
        self._root = root
        self._created: dict[Path, Json] = {}
        self.operations: list[Json] = []

    def set(self, path: Path, value: object) -> None:
        """Set a key. Parents that are absent or null are created, once."""
        parent: Any = self._root
        exists = True
        for depth, step in enumerate(path[:-1], 1):
            if not exists:
                parent = parent.setdefault(step, {})
            elif (child := parent[step] if isinstance(step, int) else parent.get(step)) or child == {}:
                parent = child
            else:
                parent, exists = self._create(path[:depth]), False
        if exists:
            self.operations.append({"op": "add", "path": pointer(path), "value": value})
        else:
            parent[path[-1]] = value

    def extend(self, path: Path, current: Sequence[object] | None, items: Sequence[object]) -> None:
        if current and len(items) <= _MOST_APPENDS:
            end = pointer(path) + "/-"
            self.operations += [{"op": "add", "path": end, "value": item} for item in items]
        else:
            self.set(path, [*(current or ()), *items])

    def remove(self, path: Path) -> None:
        self.operations.append({"op": "remove", "path": pointer(path)})

    def set_or_remove(self, path: Path, value: object) -> None:
        """An empty value removes the key, which must exist."""
        if value:
            self.set(path, value)
        else:
            self.remove(path)

    def _create(self, path: Path) -> Json:
        if (created := self._created.get(path)) is None:
            created = self._created[path] = {}
            self.operations.append({"op": "add", "path": pointer(path), "value": created})
        return created
