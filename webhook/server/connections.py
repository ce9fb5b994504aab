"""Accepts connections, and keeps their number within a limit by closing old ones.

Refusing new connections at the limit would turn the API server away. So the oldest connection makes room instead.
Connections that have never sent a request go first, which covers those that stop in the middle of the TLS handshake.
"""

import asyncio
import contextlib
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable

from webhook import limits

_PAUSE_SECONDS = 0.1  # after a failed accept, as when the process is out of file descriptors


class Connections:
    """The open sockets, each kind with the oldest first."""

    def __init__(self, most: int = limits.CONNECTIONS) -> None:
        self._most = most
        self._unused: OrderedDict[socket.socket, None] = OrderedDict()
        self._used: OrderedDict[socket.socket, None] = OrderedDict()  # by their last request

    def add(self, client: socket.socket) -> None:
        if len(self._unused) + len(self._used) >= self._most:
            self._close_oldest()
        self._unused[client] = None

    def note_request(self, client: socket.socket) -> None:
        if client in self._used:
            self._used.move_to_end(client)
        elif client in self._unused:
            del self._unused[client]
            self._used[client] = None

    def forget(self, client: socket.socket) -> None:
        self._unused.pop(client, None)
        self._used.pop(client, None)

    def _close_oldest(self) -> None:
        # Half of the room stays for new connections, so that each has time to finish its handshake.
        crowded = self._unused if len(self._unused) > self._most // 2 else self._used
        client, _ = crowded.popitem(last=False)
        # The event loop then sees the end of the stream, and frees the connection at whatever stage it is.
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


class Acceptor:
    """Stands in for asyncio's server, which shows a connection only after its handshake."""

    def __init__(
        self,
        listener: socket.socket,
        protocol_for: Callable[[socket.socket], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        connections: Connections,
    ) -> None:
        self._listener, self._protocol_for, self._tls, self._connections = listener, protocol_for, tls, connections
        self._opening: set[asyncio.Task[None]] = set()  # the loop itself holds only weak references to tasks
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)  # before its owner closes the socket
        for task in (self._accepting, *self._opening):
            task.cancel()

    async def wait_closed(self) -> None:
        await asyncio.gather(self._accepting, *self._opening, return_exceptions=True)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            self._connections.add(client)
            task = asyncio.create_task(self._open(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        timeout = limits.HANDSHAKE_SECONDS if self._tls else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self._protocol_for(client), client, ssl=self._tls, ssl_handshake_timeout=timeout
            )
        except OSError:  # the client has gone, stalled, or speaks no TLS
            self._connections.forget(client)
            client.close()
