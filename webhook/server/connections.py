"""Accepts connections, and keeps their number and their TLS handshakes from crowding out the API server.

Refusing new connections at the limit would turn the API server away. So an old one makes room instead, and it is
taken from the address that holds the most. A handshake costs far more than accepting does, so connections are
accepted at once and then wait for theirs, and the addresses take turns. A flood from one pod thus delays only itself.
"""

import asyncio
import contextlib
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from webhook import limits

_ACCEPTS_AT_A_TIME = 128  # between two looks at the reviews that wait
_PAUSE_SECONDS = 0.1  # after a failed accept, as when the process is out of file descriptors


@dataclass
class _Peer:
    """The connections from one address, each kind with the oldest first."""

    address: str
    unused: OrderedDict[socket.socket, None] = field(default_factory=OrderedDict)  # that never sent a request
    used: OrderedDict[socket.socket, None] = field(default_factory=OrderedDict)  # by their last request

    @property
    def size(self) -> int:
        return len(self.unused) + len(self.used)


class Connections:
    """The open sockets."""

    def __init__(self, most: int = limits.CONNECTIONS) -> None:
        self._most = most
        self._peers: dict[str, _Peer] = {}  # by address
        self._peer_of: dict[socket.socket, _Peer] = {}
        # The sockets that wait for their handshake, by address. The address whose turn is next comes first.
        self._waiting: dict[str, dict[socket.socket, None]] = {}

    def add(self, client: socket.socket, address: str) -> None:
        if len(self._peer_of) >= self._most:
            self._make_room()
        peer = self._peers.setdefault(address, _Peer(address))
        peer.unused[client] = None
        self._peer_of[client] = peer
        self._waiting.setdefault(address, {})[client] = None

    def next_to_open(self) -> socket.socket | None:
        """Return the newest waiting socket of the next address. In a flood, its older ones are about to be closed."""
        if not self._waiting:
            return None
        address = next(iter(self._waiting))
        clients = self._waiting.pop(address)
        client, _ = clients.popitem()
        if clients:
            self._waiting[address] = clients
        return client

    def note_request(self, client: socket.socket) -> None:
        if peer := self._peer_of.get(client):
            peer.unused.pop(client, None)
            peer.used[client] = None
            peer.used.move_to_end(client)

    def forget(self, client: socket.socket) -> None:
        if peer := self._peer_of.pop(client, None):
            peer.unused.pop(client, None)
            peer.used.pop(client, None)
            if not peer.size:
                del self._peers[peer.address]

    def _make_room(self) -> None:
        peer = max(self._peers.values(), key=lambda peer: peer.size)
        # Half of its room stays for new connections, so that each has time to finish its handshake.
        crowded = peer.unused if len(peer.unused) > len(peer.used) else peer.used
        client = next(iter(crowded))
        self.forget(client)

        waiting = self._waiting.get(peer.address, {})
        if client in waiting:
            del waiting[client]
            if not waiting:
                del self._waiting[peer.address]
            client.close()
        else:
            # The event loop has this socket. It sees the end of the stream, and frees it at whatever stage it is.
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


class Acceptor:
    """Stands in for asyncio's server, which starts every handshake at once and shows a connection only after it."""

    def __init__(
        self,
        listener: socket.socket,
        protocol_for: Callable[[socket.socket], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        connections: Connections,
    ) -> None:
        self._listener = listener
        self._protocol_for = protocol_for
        self._tls = tls
        self._connections = connections
        self._has_waiting = asyncio.Event()
        listener.setblocking(False)
        # The loop itself holds only weak references to tasks.
        self._tasks = {asyncio.create_task(self._accept()), asyncio.create_task(self._start_handshakes())}

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)  # before its owner closes the socket
        for task in self._tasks:
            task.cancel()
        while client := self._connections.next_to_open():
            client.close()

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(self) -> None:
        """Keep the kernel's queue short, since that one is first come, first served."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                self._add(*await loop.sock_accept(self._listener))
                for _ in range(_ACCEPTS_AT_A_TIME):
                    self._add(*self._listener.accept())
            except BlockingIOError:  # the queue is empty
                continue
            except OSError:
                await asyncio.sleep(_PAUSE_SECONDS)

    def _add(self, client: socket.socket, address: tuple[str, ...]) -> None:
        client.setblocking(False)
        self._connections.add(client, address[0])
        self._has_waiting.set()

    async def _start_handshakes(self) -> None:
        """Start one in each pass of the event loop, so that reviews are answered in between."""
        while True:
            await self._has_waiting.wait()
            self._has_waiting.clear()
            while client := self._connections.next_to_open():
                task = asyncio.create_task(self._open(client))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
                await asyncio.sleep(0)

    async def _open(self, client: socket.socket) -> None:
        timeout = limits.HANDSHAKE_SECONDS if self._tls else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self._protocol_for(client), client, ssl=self._tls, ssl_handshake_timeout=timeout
            )
        except OSError:  # the client has gone, stalled, or speaks no TLS
            self._connections.forget(client)
            client.close()
