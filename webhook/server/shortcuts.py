"""Answers the usual review as soon as its last byte is parsed, without an ASGI task.

Starting a task and passing ASGI's messages costs about as much as a decision does. So a small POST to a path that has
a shortcut gets its answer from a plain function. uvicorn still parses it, and keeps the connection. Any other request,
such as a large or chunked review, goes to the app as usual, and gets the same answer there.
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
    _has_answered_in_this_read = False

    def data_received(self, data: bytes) -> None:
        self._has_answered_in_this_read = False
        super().data_received(data)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        """uvicorn calls this once a request's headers are in, and the requests before it are answered."""
        shortcut = self.shortcuts.get(cycle.scope["path"])
        if shortcut and self._can_take_a_shortcut(cycle):
            self._shortcut = shortcut
        else:
            super()._start_asgi_task(cycle, app)

    def _can_take_a_shortcut(self, cycle: RequestResponseCycle) -> bool:
        # A client that sends many requests at once, or reads no answers, must not hold up the others.
        if self._has_answered_in_this_read or self.flow.write_paused:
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
        shortcut, self._shortcut = self._shortcut, None
        if shortcut is None:
            return
        cycle = self.cycle
        status, body = shortcut(bytes(cycle.body))
        cycle.body = bytearray()  # an idle connection keeps its last cycle
        cycle.response_started = cycle.response_complete = True
        self._has_answered_in_this_read = True
        self.transport.write(json_response(status, body, keep_alive=cycle.keep_alive))
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()
