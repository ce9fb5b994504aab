"""Who may read the routes that name tenants: a caller on loopback, or one whose token Kubernetes allows."""

import asyncio
import random
from functools import partial

from fastapi import HTTPException, Request

from webhook.cluster.access import Access, review_access
from webhook.cluster.client import Cluster, ClusterError
from webhook.errors import BusyError
from webhook.server.access_cache import AccessCache

# Not all of 127.0.0.0/8: Istio's sidecar passes on other pods' requests from 127.0.0.6.
# A dual-stack socket shows 127.0.0.1 in the last form.
_LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_LONGEST_TOKEN = 16 * 1024
_REFUSAL_SECONDS = 0.5  # so that a connection which tries token after token leaves the event loop to admission
_ASK_FOR_A_TOKEN = {"WWW-Authenticate": "Bearer"}


class Logins:
    def __init__(self, cluster: Cluster | None, *, trust_loopback: bool) -> None:
        self._cache = AccessCache(partial(review_access, cluster)) if cluster else None
        self._trust_loopback = trust_loopback

    async def require(self, request: Request) -> None:
        """A route's dependency. It raises the refusal unless the caller may read that route."""
        address = request.client.host if request.client else ""
        if self._trust_loopback and address in _LOOPBACK:
            return
        try:
            await self._check_token(request, address)
        except HTTPException:
            # With equal waits, a flood's connections would all come back at once, and reviews would queue behind them.
            await asyncio.sleep(random.uniform(0.5, 1.5) * _REFUSAL_SECONDS)
            raise

    async def _check_token(self, request: Request, address: str) -> None:
        # Both come from the server and its router. `request.url` is built from the caller's Host header.
        is_tls, path = request.scope["scheme"] == "https", request.scope["route"].path
        if not self._cache:
            raise HTTPException(403, "this server has no cluster to check a login with; call it from 127.0.0.1")
        if not is_tls:
            raise HTTPException(403, f"{path} needs a login, which plain HTTP can't carry; send a token over TLS")

        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not 0 < len(token) <= _LONGEST_TOKEN:
            raise HTTPException(401, f"{path} needs a login; send a Kubernetes bearer token", _ASK_FOR_A_TOKEN)

        try:
            access = await self._cache.access(token, path, address)
        except BusyError as error:
            raise HTTPException(429, str(error), {"Retry-After": "1"}) from None
        except ClusterError:
            raise HTTPException(503, "the token could not be checked; accelgate's log says why") from None
        if access is Access.UNAUTHENTICATED:
            raise HTTPException(401, "the API server doesn't accept this token", _ASK_FOR_A_TOKEN)
        if access is not Access.ALLOWED:
            raise HTTPException(403, f"this user may not get {path}; bind it to accelgate's reader ClusterRole")
