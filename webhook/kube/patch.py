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
        self._created: dict[Path, Any] = {}
        self.operations: list[Json] = []

    def set(self, path: Path, value: object) -> None:
        """Set a key. Parents that are absent or null are created, once."""
        parent: Any = self._root
        for depth, step in enumerate(path[:-1], 1):
            parent = parent[step] if isinstance(step, int) else parent.get(step)
            if not parent and parent != {}:
                self._set_in_new_parent(path, depth, value)
                return
        self.operations.append({"op": "add", "path": pointer(path), "value": value})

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

    def _set_in_new_parent(self, path: Path, depth: int, value: object) -> None:
        """The first `depth` steps of the path lead to a parent that the object lacks."""
        parent_path = path[:depth]
        parent = self._created.get(parent_path)
        if parent is None:
            parent = self._created[parent_path] = {}
            self.operations.append({"op": "add", "path": pointer(parent_path), "value": parent})
        for step in path[depth:-1]:
            parent = parent.setdefault(step, {})
        parent[path[-1]] = value
