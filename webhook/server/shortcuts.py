"""Answers the usual review from a plain function, without an ASGI task.

A small POST to a path that has a shortcut is decided in the event loop's next pass, and its answer is sent in the one
after. Under load the process thus parses many reviews, then decides them all, and then sends them all. That is about a
sixth faster than a task for each. uvicorn still parses the request, and keeps the connection. Any other request, such
as a large or chunked review, goes to the app as usual, and gets the same answer there.
"""

from collections.abc import Callable, Mapping
from typing import Any

from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

Shortcut = Callable[[bytes], tuple[int, bytes]]  # from a request's body to a status and JSON; it never raises


def json_response(status: int, body: bytes, *, keep_alive: bool) -> bytes:
    headers = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    if not keep_alive:
        headers += b"connection: close\r\n"
    return b"".join((STATUS_LINE[status], headers, b"\r\n", body))


class ShortcutProtocol(HttpToolsProtocol):
    shortcuts: Mapping[str, Shortcut]  # by path

    _shortcut: Shortcut | None = None  # for the request that is arriving

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        """uvicorn calls this once a request's headers are in, and the requests before it are answered."""
        shortcut = self.shortcuts.get(cycle.scope["path"])
        if shortcut and self._can_take_a_shortcut(cycle):
            self._shortcut = shortcut
        else:
            super()._start_asgi_task(cycle, app)

    def _can_take_a_shortcut(self, cycle: RequestResponseCycle) -> bool:
        if self.flow.write_paused:  # the client reads no answers, and a task would wait for it
            return False
        is_arriving = cycle is self.cycle and cycle.more_body
        if not is_arriving or cycle.scope["method"] != "POST" or cycle.waiting_for_100_continue:
            return False
        for name, value in cycle.scope["headers"]:
            if name == b"content-length":
                return int(value) <= HIGH_WATER_LIMIT  # past that, uvicorn waits for a task to read the body
        return False

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._shortcut:
            self.loop.call_soon(self._decide, self._shortcut, self.cycle)
            self._shortcut = None

    def _decide(self, shortcut: Shortcut, cycle: RequestResponseCycle) -> None:
        status, body = shortcut(bytes(cycle.body))
        cycle.body = bytearray()  # an idle connection keeps its last cycle
        self.loop.call_soon(self._send, cycle, status, body)

    def _send(self, cycle: RequestResponseCycle, status: int, body: bytes) -> None:
        cycle.response_started = cycle.response_complete = True
        if cycle.disconnected or self.transport.is_closing():
            return
        self.transport.write(json_response(status, body, keep_alive=cycle.keep_alive))
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()
