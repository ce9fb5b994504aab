"""The HTTP server of the webhook and of the monitor: uvicorn, with limits on connections and requests."""

import asyncio
import socket
from collections.abc import Mapping
from time import monotonic
from typing import Any, cast

import orjson
import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope

from webhook import limits
from webhook.errors import BusyError, InputError, LimitError
from webhook.server.connections import Acceptor, Connections
from webhook.server.shortcuts import Shortcut, ShortcutProtocol, json_response

_CHECK_SECONDS = 0.25


def listen(host: str, port: int) -> socket.socket:
    """Open the server's socket. The host "::" means every address, also on a machine that has only IPv4."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except OSError as error:
        raise InputError(f"can't listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None


def url_of(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def http_server(app: FastAPI, shortcuts: Mapping[str, Shortcut] | None = None, **settings: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=BoundedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
        **settings,
    )
    return BoundedServer(config, shortcuts or {})


class BoundedServer(uvicorn.Server):
    """Accepts its connections itself, to keep their number within the limit."""

    def __init__(self, config: uvicorn.Config, shortcuts: Mapping[str, Shortcut]) -> None:
        super().__init__(config)
        self._shortcuts = shortcuts

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        connections = Connections()

        def protocol_for(client: socket.socket) -> BoundedProtocol:
            protocol = BoundedProtocol(self.config, self.server_state, self.lifespan.state)
            protocol.socket = client
            protocol.all_connections = connections
            protocol.shortcuts = self._shortcuts
            return protocol

        acceptors = [Acceptor(listener, protocol_for, self.config.ssl, connections) for listener in sockets or ()]
        self.servers = cast(list[asyncio.Server], acceptors)  # uvicorn only closes them


class BoundedProtocol(ShortcutProtocol):
    """One timer a connection, and only while a request is incomplete: most arrive whole in one read."""

    socket: socket.socket
    all_connections: Connections

    _arriving = False
    _in_headers = True
    _bytes_outside_body = 0  # of the headers, or of the trailers that follow a chunked body
    _started_at = _heard_at = 0.0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn starts the idle timer only after a first answer.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.all_connections.forget(self.socket)
        # After a reset uvicorn leaves its timer running, and with it the connection's TLS buffers for two minutes.
        for timer in (self.timeout_keep_alive_task, self._timer):
            if timer:
                timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._heard_at = monotonic()
        if not self._arriving:
            self._arriving, self._started_at = True, self._heard_at
        self._bytes_outside_body += len(data)  # until the parser finds a part of a body in it
        super().data_received(data)
        if self._bytes_outside_body > limits.HEADER_BYTES:
            part = "headers" if self._in_headers else "trailers"
            self._refuse(431, f"the {part} are larger than {limits.HEADER_BYTES // 1024} KiB")
        elif self._arriving and self._timer is None:
            self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)

    def on_message_begin(self) -> None:
        if not self._arriving:  # it follows another request in the same read
            self._arriving, self._started_at = True, self._heard_at
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_headers, self._bytes_outside_body = False, 0
        self.all_connections.note_request(self.socket)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._arriving, self._in_headers, self._bytes_outside_body = False, True, 0
        super().on_message_complete()

    def _owes_an_earlier_answer(self) -> bool:
        return bool(self.pipeline) or (self._in_headers and self.cycle is not None and not self.cycle.response_complete)

    def _check(self, overdue: bool = False) -> None:
        self._timer = None
        if not self._arriving or self.transport.is_closing():
            return
        if self._owes_an_earlier_answer():  # the client may be waiting for that one
            self._started_at = self._heard_at = monotonic()
        stalled = monotonic() - self._heard_at > limits.STALL_SECONDS and not self.flow.read_paused
        if monotonic() - self._started_at > limits.UPLOAD_SECONDS:
            self._refuse(408, f"the request took more than {limits.UPLOAD_SECONDS} s to arrive")
        elif stalled and overdue:
            self._refuse(408, f"the request stalled for more than {limits.STALL_SECONDS} s")
        else:
            # A stall is confirmed after one more poll: it may be this process that was kept waiting.
            self._timer = self.loop.call_later(0.05 if stalled else _CHECK_SECONDS, self._check, stalled)

    def _refuse(self, status: int, detail: str) -> None:
        if not self._owes_an_earlier_answer() and (self._in_headers or not self.cycle.response_started):
            self.transport.write(json_response(status, orjson.dumps({"detail": detail}), keep_alive=False))
        self.transport.close()


class Uploads:
    """Reads bodies within the limits, directly on ASGI."""

    def __init__(self) -> None:
        self._buffered = 0

    async def read(self, scope: Scope, receive: Receive) -> bytes:
        for name, value in scope["headers"]:
            if name == b"content-length":
                check_size(int(value))
                break
        message = await receive()
        if not message.get("more_body"):
            return bytes(message.get("body", b""))
        body = bytearray()
        try:
            while True:
                chunk = message.get("body", b"")
                body += chunk
                self._buffered += len(chunk)
                check_size(len(body))
                if len(body) > limits.SMALL_BODY_BYTES and self._buffered > limits.BUFFERED_BYTES:
                    raise BusyError("too many large uploads at once; try again")
                if not message.get("more_body"):
                    return bytes(body)
                message = await receive()
        finally:
            self._buffered -= len(body)


def check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise LimitError(f"the body is larger than {limits.BODY_BYTES // limits.MIB} MiB; send less at a time")
