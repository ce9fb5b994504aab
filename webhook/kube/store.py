"""Objects of any kind, each reduced to the summary that its readers need."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from webhook.kube import Json, dig

# Gets the kind's name, the old summary and the new one. None stands for an object that is absent.
Listener = Callable[[str, Any, Any], None]


class Kind(NamedTuple):
    name: str
    group: str
    plural: str
    summarise: Callable[[Json], Any]
    namespaced: bool = False
    only_in: str = ""  # a namespace
    only_named: str = ""
    page_size: int = 50  # a node can be 20 KB, and a page is held in memory whole
    on_demand: bool = False  # whether it is read only where a setting needs it
    is_optional: bool = False  # whether its reader goes on without it, where the cluster keeps refusing to list it
    fields: str = ""  # any other field selector

    @property
    def selectors(self) -> dict[str, str]:
        fields = f"metadata.name={self.only_named}" if self.only_named else self.fields
        return {"fieldSelector": fields} if fields else {}

    @property
    def resource(self) -> str:
        """Return what is read, as kubectl would name it: nodes, or configmaps/NAME."""
        return f"{self.plural}/{self.only_named}" if self.only_named else self.plural

    def key(self, raw: Json) -> str:
        name = dig(raw, "metadata", "name") or ""
        return f"{dig(raw, 'metadata', 'namespace') or 'default'}/{name}" if self.namespaced else name


class Store:
    """One thread for each kind writes while others read: a look-up or a copy of one dict is atomic."""

    def __init__(self, kinds: Iterable[Kind]) -> None:
        self.kinds = {kind.name: kind for kind in kinds}
        self.served: set[str] = set()  # the kinds that the cluster has, even if we may not list them
        self.listeners: list[Listener] = []
        self._summaries: dict[str, dict[str, Any]] = {name: {} for name in self.kinds}

    def get(self, kind: str, key: str) -> Any:
        return self._summaries[kind].get(key)

    def all(self, kind: str) -> dict[str, Any]:
        return self._summaries[kind].copy()

    def put(self, kind: str, raw: Json) -> None:
        self._set(kind, self.kinds[kind].key(raw), self.kinds[kind].summarise(raw))

    def drop(self, kind: str, raw: Json) -> None:
        self._set(kind, self.kinds[kind].key(raw), None)

    def replace(self, kind: str, summaries: Mapping[str, Any]) -> None:
        for key, summary in summaries.items():
            self._set(kind, key, summary)
        for key in self._summaries[kind].keys() - summaries.keys():
            self._set(kind, key, None)

    def _set(self, kind: str, key: str, summary: Any) -> None:
        summaries = self._summaries[kind]
        if (old := summaries.get(key)) == summary:  # most updates, such as a node's heartbeat
            return
        _set_or_remove(summaries, key, summary)
        try:
            for listener in self.listeners:
                listener(kind, old, summary)
        except Exception:
            # Otherwise the next list would find nothing new, and the listener would never hear of the object.
            _set_or_remove(summaries, key, old)
            raise


def _set_or_remove(summaries: dict[str, Any], key: str, summary: Any) -> None:
    if summary is None:
        del summaries[key]
    else:
        summaries[key] = summary
