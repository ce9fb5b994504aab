"""Bounds what dry runs cost the server's own process, where their requests are routed and their reports sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from time import monotonic

from webhook import limits
from webhook.server.metrics import Metrics
from webhook.server.transport import BusyError, Message, Receive, Send, refusal, send_json

_PIECE = 256 * 1024
_REST_FOR_WORK = 4  # so that routing them takes a fifth of the event loop's time at most
_SHORTEST_REST, _LONGEST_REST = 0.001, 0.25


class DryRunGate:
    """ASGI middleware."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]], path: str, metrics: Metrics) -> None:
        self._app, self._path, self._metrics = app, path, metrics
        self._turnstile = asyncio.Lock()
        self._unsent = 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope.get("path", "").rstrip("/") != self._path:
            await self._app(scope, receive, send)
            return
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        # One at a time, or a thousand connections would put a thousand requests ahead of each review.
        await self._turnstile.acquire()
        asyncio.get_running_loop().call_soon(self._rest, monotonic())
        await self._app(scope, receive, keep)
        head, body = messages
        await self._answer(send, head, body["body"])

    def _rest(self, started: float) -> None:
        seconds = min(max(_REST_FOR_WORK * (monotonic() - started), _SHORTEST_REST), _LONGEST_REST)
        asyncio.get_running_loop().call_later(seconds, self._turnstile.release)

    async def _answer(self, send: Send, head: Message, body: bytes) -> None:
        """In pieces, since a report is encrypted as it is sent, and is held in memory until its client has read it."""
        if len(body) > _PIECE and self._unsent + len(body) > limits.BUFFERED_BYTES:
            busy = BusyError("too many large reports are being sent; try again")
            await send_json(send, *refusal(busy, self._metrics))
            return
        self._unsent += len(body)
        try:
            with contextlib.suppress(TimeoutError):  # uvicorn closes a connection whose answer is unfinished
                async with asyncio.timeout(limits.UPLOAD_SECONDS):
                    await send(head)
                    for start in range(0, max(len(body), 1), _PIECE):
                        piece, more = body[start : start + _PIECE], start + _PIECE < len(body)
                        await send({"type": "http.response.body", "body": piece, "more_body": more})
                        await asyncio.sleep(0)
        finally:
            self._unsent -= len(body)
