"""Instant queries to the user's Prometheus, or to anything with its HTTP API."""

import re
import ssl
import time
from collections.abc import Iterator
from typing import NamedTuple

import orjson
import urllib3

from webhook.documents.reader import read_text
from webhook.errors import InputError
from webhook.kube import dig
from webhook.text import brief

_CHUNK, _LARGEST_ANSWER = 2**16, 2**25  # bytes
_TOKEN = re.compile(r"[!-~]+")


class Unanswered(Exception):
    """The query got no whole answer. The message is a clause in which "it" is Prometheus."""

    def __init__(self, message: str, forbidden: bool = False) -> None:
        super().__init__(message)
        self.forbidden = forbidden


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float


class Prometheus:
    def __init__(self, url: str, token_file: str | None = None, ca_file: str | None = None) -> None:
        self.url, self._token_file = _checked_url(url), token_file
        self._headers()  # a bad file stops the start
        try:
            context = ssl.create_default_context(cafile=ca_file)
        except (OSError, ValueError) as error:
            why = "it has no certificate in PEM" if isinstance(error, ssl.SSLError) else "it can't be read"
            raise InputError(f"--prometheus-ca-file {ca_file}: {why}") from None
        # With no retries it follows no redirect either, so the token goes to this address alone.
        self._pool = urllib3.PoolManager(retries=False, ssl_context=context)

    def _headers(self) -> dict[str, str]:
        """The token is read for each query, as Kubernetes rotates the files that it mounts."""
        if self._token_file is None:
            return {}
        try:
            token = read_text(self._token_file).strip()
        except InputError as error:
            raise InputError(f"--prometheus-token-file {error}") from None
        if not _TOKEN.fullmatch(token):
            raise InputError(f"--prometheus-token-file {self._token_file}: it must hold the token alone, in ASCII")
        return {"Authorization": f"Bearer {token}"}

    def query(self, expression: str, at: float, deadline: float) -> list[Sample]:
        """`deadline` is by the monotonic clock."""
        try:
            status, body = self._get({"query": expression, "time": f"{at:.3f}"}, deadline)
        except InputError as error:
            raise Unanswered(str(error)) from None
        except urllib3.exceptions.NewConnectionError as error:
            raise Unanswered(f"it can't be reached: {brief(error.__cause__, 200)}") from None
        except (urllib3.exceptions.TimeoutError, TimeoutError):
            raise Unanswered("it took too long to answer") from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise Unanswered(f"it can't be reached: {brief(error, 200)}") from None
        return _samples(status, body)

    def _get(self, fields: dict[str, str], deadline: float) -> tuple[int, bytes]:
        seconds = _seconds_until(deadline)
        response = self._pool.request(
            "GET",
            f"{self.url}/api/v1/query",
            fields=fields | {"timeout": f"{seconds:.3f}"},
            headers=self._headers(),
            timeout=seconds,
            redirect=False,
            preload_content=False,
        )
        with response:
            return response.status, b"".join(_chunks(response, deadline))


def _checked_url(url: str) -> str:
    try:
        parts = urllib3.util.parse_url(url.strip())
    except ValueError:
        parts = urllib3.util.Url()
    if "@" in url:  # the message must not repeat a password
        raise InputError("--prometheus: the URL can't have a user or a password; give --prometheus-token-file")
    if parts.scheme not in ("http", "https") or not parts.host or parts.query or parts.fragment:
        raise InputError(f"--prometheus {brief(url)}: write a URL such as http://localhost:9090")
    return parts.url.rstrip("/").removesuffix("/api/v1/query")


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _chunks(response: urllib3.BaseHTTPResponse, deadline: float) -> Iterator[bytes]:
    """A socket's timeout doesn't end an answer that trickles in."""
    size = 0
    while _seconds_until(deadline) and (chunk := response.read1(_CHUNK)):
        if (size := size + len(chunk)) > _LARGEST_ANSWER:
            raise Unanswered("its answer is too large")
        yield chunk


def _samples(status: int, body: bytes) -> list[Sample]:
    try:
        answer = orjson.loads(body)
    except ValueError:
        answer = None
    if status != 200 or dig(answer, "status") == "error":
        said = f": {brief(error, 200)}" if (error := dig(answer, "error")) else ""
        raise Unanswered(f"it answered HTTP {status}{said}", forbidden=status in (401, 403))
    if warnings := dig(answer, "warnings"):  # as when Thanos or a remote read lacks one of its stores
        raise Unanswered(f"its answer may be partial: {brief(warnings, 200)}")
    try:
        return [
            Sample({name: str(value) for name, value in it["metric"].items()}, float(it["value"][1]))
            for it in answer["data"]["result"]
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Unanswered("its answer is not that of Prometheus' query API") from None
