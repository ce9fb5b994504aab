"""Lists what the user may list, and remembers what they may not."""

from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from webhook.cluster.client import Cluster, ClusterError
from webhook.errors import InputError
from webhook.kube import Json
from webhook.kube.snapshot import Snapshot


class Forbidden(NamedTuple):
    resource: str
    namespace: str  # empty for a resource that has none


class Reader:
    def __init__(self, cluster: Cluster, only: str | None) -> None:
        self.cluster, self._only = cluster, only
        self.forbidden: list[Forbidden] = []
        self.namespaces = {it["metadata"]["name"]: it for it in self._read_namespaces()}

    def items(self, base: str, plural: str, *, namespaced: bool = True) -> Iterator[Json]:
        """From the whole cluster at once, or failing that from each namespace that allows it."""
        if not (namespaced and self._only):
            try:
                yield from self.cluster.items(f"{base}/{plural}")
                return
            except ClusterError as error:
                _raise_unless_forbidden(error)
        if not namespaced:
            self.forbidden.append(Forbidden(plural, ""))
        for name in self.namespaces if namespaced else ():
            try:
                yield from self.cluster.items(f"{base}/namespaces/{quote(name, safe='')}/{plural}")
            except ClusterError as error:
                _raise_unless_forbidden(error)
                self.forbidden.append(Forbidden(plural, name))

    def snapshot(self) -> Snapshot:
        """What the server's watches would hold."""
        snapshot = Snapshot()
        for kind in snapshot.kinds.values():
            if base := self.cluster.base_of(kind.group):
                snapshot.served.add(kind.name)
                try:
                    for raw in self.items(base, kind.plural, namespaced=kind.namespaced):
                        snapshot.put(kind.name, raw)
                except ClusterError as error:
                    if error.status != 404:  # its group is there for other kinds
                        raise
        return snapshot

    def _read_namespaces(self) -> list[Json]:
        try:
            if not self._only:
                return list(self.cluster.items("/api/v1/namespaces"))
            found = self.cluster.get(f"/api/v1/namespaces/{quote(self._only, safe='')}")
        except ClusterError as error:
            _raise_unless_forbidden(error)
            if not self._only:
                raise InputError("you may not list namespaces; name yours with -n") from None
            return [{"metadata": {"name": self._only}}]
        if not found:
            raise InputError(f"there is no namespace {self._only}; kubectl get namespaces lists them")
        return [found]


def _raise_unless_forbidden(error: ClusterError) -> None:
    if error.status != 403:
        raise error
