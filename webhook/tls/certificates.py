"""Certificates: a CA, the leaves that it signs, and the one that the server presents."""

import contextlib
import ipaddress
import os
import secrets
import ssl
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from webhook.errors import InputError

_BACKDATE = timedelta(hours=1)  # for an API server whose clock is behind
_KEY_USES = (
    "digital_signature content_commitment key_encipherment data_encipherment key_agreement "
    "key_cert_sign crl_sign encipher_only decipher_only"
)


def now() -> datetime:
    return datetime.now(UTC)


def issued_at(certificate: x509.Certificate) -> datetime:
    return certificate.not_valid_before_utc + _BACKDATE


def is_valid(certificate: x509.Certificate, at: datetime) -> bool:
    return certificate.not_valid_before_utc <= at <= certificate.not_valid_after_utc


def validity(certificate: x509.Certificate, at: datetime) -> str:
    """For a message about a certificate that is not valid."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return (
        f"is not valid until {start:%Y-%m-%d %H:%M:%S} UTC" if at < start else f"ended at {end:%Y-%m-%d %H:%M:%S} UTC"
    )


def renewal_time(certificate: x509.Certificate, lifetime: timedelta) -> datetime:
    """After two thirds of its life: its own, or the one now asked for if that is shorter."""
    start = issued_at(certificate)
    return start + min(lifetime, certificate.not_valid_after_utc - start) * 2 / 3


def to_pem(*certificates: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def from_pem(data: bytes) -> list[x509.Certificate]:
    """No certificates where the data is empty or damaged."""
    try:
        return x509.load_pem_x509_certificates(data)
    except ValueError:
        return []


class Pair(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def load(cls, certificate_pem: bytes, key_pem: bytes) -> "Pair":
        certificate = x509.load_pem_x509_certificate(certificate_pem)
        key = serialization.load_pem_private_key(key_pem, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
            raise ValueError("the key is not the certificate's EC key")
        return cls(certificate, key)

    def pem(self) -> tuple[bytes, bytes]:
        form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return to_pem(self.certificate), self.key.private_bytes(*form)


def _builder(
    key: ec.EllipticCurvePrivateKey, name: x509.Name, at: datetime | None, lifetime: timedelta, use: str
) -> x509.CertificateBuilder:
    at = at or now()
    # Python 3.13 refuses a chain that lacks any of these extensions.
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(at - _BACKDATE)
        .not_valid_after(at + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.KeyUsage(**{each: each == use for each in _KEY_USES.split()}), critical=True)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def new_authority(lifetime: timedelta, at: datetime | None = None) -> Pair:
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"accelgate CA {secrets.token_hex(4)}")
    builder = _builder(key, name, at, lifetime, "key_cert_sign").issuer_name(name)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return Pair(builder.sign(key, hashes.SHA256()), key)


def new_leaf(authority: Pair, hosts: list[str], lifetime: timedelta, at: datetime | None = None) -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    builder = (
        _builder(key, _name("accelgate"), at, lifetime, "digital_signature")
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key()), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
    )
    return Pair(builder.sign(authority.key, hashes.SHA256()), key)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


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
