"""A ConfigMap in which each replica posts what its policy needs, so that all of them work out the same registration.

Replicas with the same policy share an entry, and while there is one entry nobody writes. While there are several, each
is renewed by the replicas that hold it, and one that nobody renews is removed. No clocks are compared.
"""

import hashlib
import secrets
import time

import orjson

from webhook.cluster.client import Cluster
from webhook.kube import Json
from webhook.registration.objects import CALL_SECONDS, MANAGER

_ABANDONED_SECONDS = 10


class Board:
    def __init__(self, cluster: Cluster, namespace: str, name: str) -> None:
        self._cluster, self.path = cluster, f"/api/v1/namespaces/{namespace}/configmaps/{name}"
        self._first_seen: dict[str, float] = {}  # by the text of another replica's entry

    def post(self, needs: Json) -> list[Json]:
        """Returns what every live replica needs, in an order that is the same for all."""
        board = self._cluster.call("GET", self.path, None, CALL_SECONDS)
        posted: dict[str, str] = board.get("data") or {}
        key = hashlib.sha256(orjson.dumps(needs)).hexdigest()[:16]
        entries = self._still_held({name: text for name, text in posted.items() if name != key})
        if entries or not _needs_in(posted.get(key, "")):
            entries[key] = orjson.dumps({"needs": needs, "renewal": secrets.token_hex(4)}).decode()
        else:
            entries[key] = posted[key]
        if entries != posted:
            self._cluster.call("PUT", self.path, board | {"data": entries}, CALL_SECONDS, fieldManager=MANAGER)
        return [_needs_in(entries[name]) for name in sorted(entries)]

    def _still_held(self, others: dict[str, str]) -> dict[str, str]:
        now = time.monotonic()
        self._first_seen = {text: self._first_seen.get(text, now) for text in others.values()}
        return {
            name: text
            for name, text in others.items()
            if now - self._first_seen[text] < _ABANDONED_SECONDS and _needs_in(text)
        }


def _needs_in(text: str) -> Json:
    """Empty for a damaged entry."""
    try:
        return dict(orjson.loads(text)["needs"])
    except (ValueError, TypeError, KeyError):
        return {}
