"""The certificate that the server presents, which can be swapped while it runs."""

import contextlib
import os
import ssl
import tempfile
from collections.abc import Iterator
from typing import Any

from webhook.errors import InputError
from webhook.tls.authority import from_pem


class ServingCertificate:
    def __init__(self, certificate_pem: bytes, key_pem: bytes) -> None:
        self.use(certificate_pem, key_pem)
        # uvicorn keeps the context that it starts with, so each handshake is handed over to the current one.
        self.listening_context = self._current
        self.listening_context.sni_callback = self._hand_over

    def _hand_over(self, connection: Any, _name: str | None, _context: Any) -> None:
        connection.context = self._current

    def use(self, certificate_pem: bytes, key_pem: bytes) -> None:
        """Raises InputError and keeps the last good pair if this one is bad."""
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
        self._current, self.expires_at = context, certificates[0].not_valid_after_utc.timestamp()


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
