"""Answers an ordinary review from uvicorn's HTTP parser, without an ASGI task, which costs as much as the decision.

Anything unusual takes the normal way to the same `App.answer`: a large or chunked body, a connection that is closing,
or a client that doesn't read its answers.
"""

from time import monotonic

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from webhook.server.app import ADMISSION_PATHS
from webhook.server.transport import SMALL_BODY

_ROUTES = {path.encode(): route for path, route in ADMISSION_PATHS.items()}
_HEAD = b"%scontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"


class DirectProtocol(HttpToolsProtocol):
    review_route: tuple[str, str] | None = None  # set while such a review's body arrives
    _closing = False

    def on_headers_complete(self) -> None:
        route = _ROUTES.get(self.url.partition(b"?")[0])  # the API server adds ?timeout=3s
        if route and self._is_ordinary():
            self.review_route, self._chunks = route, list[bytes]()
        else:
            super().on_headers_complete()

    def _is_ordinary(self) -> bool:
        length = dict(self.headers).get(b"content-length")
        return (
            length is not None
            and int(length) <= SMALL_BODY
            and self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
            and self.parser.should_keep_alive()
            and not (self.expect_100_continue or self.parser.should_upgrade() or self.flow.write_paused)
            and (self.cycle is None or self.cycle.response_complete)
            and monotonic() < self.deadline
        )

    def on_body(self, body: bytes) -> None:
        if self.review_route:
            self._chunks.append(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.review_route:
            super().on_message_complete()
            return
        route, chunks, self.review_route, self._chunks = self.review_route, self._chunks, None, []
        status, body = self.config.app.answer(route, b"".join(chunks))  # type: ignore[union-attr]
        if not self.transport.is_closing():
            self.transport.write(_HEAD % (STATUS_LINE[status], len(body), body))
        if self._closing:
            self.transport.close()
        self.on_response_complete()

    def shutdown(self) -> None:
        self._closing = True
        if not self.review_route:
            super().shutdown()
