"""The certificate that the server presents, which can be swapped while it runs."""

import contextlib
import os
import ssl
import tempfile
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from cryptography import x509

from webhook.errors import InputError
from webhook.tls.authority import from_pem, is_valid, validity


class _Loaded(NamedTuple):
    leaf: x509.Certificate
    context: ssl.SSLContext


class ServingCertificate:
    def __init__(self, certificate_pem: bytes, key_pem: bytes, now: Callable[[], datetime]) -> None:
        """The first pair is served whatever its dates, so that probes can connect and learn that it is not ready."""
        self._now = now
        self._current = _load(certificate_pem, key_pem)
        self._offered: _Loaded | None = None
        # uvicorn keeps the context that it starts with, so each handshake is handed over to the current one.
        self.listening_context = self._current.context
        self.listening_context.sni_callback = self._hand_over

    def _hand_over(self, connection: Any, _name: str | None, _context: Any) -> None:
        connection.context = self._current.context

    @property
    def expires_at(self) -> float:
        return self._current.leaf.not_valid_after_utc.timestamp()

    def is_valid(self) -> bool:
        return is_valid(self._current.leaf, self._now())

    def use(self, certificate_pem: bytes, key_pem: bytes) -> None:
        """For a pair that was just issued."""
        self._current = _load(certificate_pem, key_pem)

    def offer(self, certificate_pem: bytes, key_pem: bytes) -> None:
        """Raises InputError if the pair is bad, or not valid now. In that last case the offer stands."""
        self._offered = None
        self._offered = _load(certificate_pem, key_pem)
        if not is_valid(self._offered.leaf, now := self._now()):
            raise InputError(f"the certificate {validity(self._offered.leaf, now)}")

    def take_offer(self) -> bool:
        """Serves the last pair offered, once it is valid. Returns whether that happened now."""
        if not (self._offered and is_valid(self._offered.leaf, self._now())):
            return False
        self._current, self._offered = self._offered, None
        return True


def _load(certificate_pem: bytes, key_pem: bytes) -> _Loaded:
    certificates = from_pem(certificate_pem)
    if not certificates:
        raise InputError("the certificate is not PEM")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # a new one: a failed load breaks a live context
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        with _as_file(certificate_pem + b"\n" + key_pem) as path:
            context.load_cert_chain(path, password="")
    except ssl.SSLError:
        raise InputError("the key is not the certificate's unencrypted PEM key") from None
    return _Loaded(certificates[0], context)


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """`ssl` loads from paths only. On Linux the key stays in memory, which also suits a read-only root."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("accelgate-tls"), "wb", buffering=0) as memory:
            memory.write(data)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(data)
            yield file.name
