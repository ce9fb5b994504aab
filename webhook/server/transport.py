"""Reading bodies and sending answers within the limits, directly on ASGI."""

import traceback
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import orjson

from webhook import limits
from webhook.errors import InputError, LimitError, ReportedBug
from webhook.log import log
from webhook.server.metrics import Metrics
from webhook.text import printable

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

SMALL_BODY = 256 * 1024  # always accepted, so that large uploads can't crowd out ordinary pods


class BusyError(LimitError):
    pass


class Uploads:
    def __init__(self) -> None:
        self._buffered = 0

    async def read(self, scope: Message, receive: Receive) -> bytes:
        for name, value in scope["headers"]:
            if name == b"content-length":
                _check_size(int(value))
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
                _check_size(len(body))
                if len(body) > SMALL_BODY and self._buffered > limits.BUFFERED_BYTES:
                    raise BusyError("too many large uploads at once; try again")
                if not message.get("more_body"):
                    return bytes(body)
                message = await receive()
        finally:
            self._buffered -= len(body)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise LimitError(f"the body is larger than {limits.BODY_BYTES // limits.MIB} MiB; send less at a time")


def refusal(error: Exception, metrics: Metrics) -> tuple[int, bytes]:
    """Our own bug is a 500, which leaves the pod to failurePolicy. It is never a denial."""
    if isinstance(error, InputError):
        status = 429 if isinstance(error, BusyError) else 413 if isinstance(error, LimitError) else 400
        metrics.errors.labels("bad-request" if status == 400 else "over-limit").inc()
        return status, orjson.dumps({"detail": printable(str(error))})
    log_bug(error, metrics)
    return 500, orjson.dumps({"detail": "internal error; accelgate's log has the trace"})


def log_bug(error: Exception, metrics: Metrics) -> None:
    metrics.errors.labels("internal").inc()
    # Without the exception's text, which could quote the pod.
    own = type(error).__name__, traceback.format_tb(error.__traceback__)
    name, trace = error.args if isinstance(error, ReportedBug) else own
    log("error", "internal-error", type=name, trace=trace)


async def send_json(send: Send, status: int, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
