"""The CA that the replicas share in one Secret, and its place in the registrations' caBundle.

There is no leader: every write is conditional on the version that was read, and the loser reads again.
A new CA goes into the Secret, then into caBundle beside the old one, and signs leaves only after that.
All dates go by the API server's clock, since it is the one that checks them.
"""

import base64
import time
from dataclasses import dataclass
from datetime import datetime, timedelta

from cryptography import x509

from webhook.cluster.client import Cluster, ClusterError
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.log import log
from webhook.registration.objects import CALL_SECONDS, SECRET_ANNOTATION, changes, read_registrations, write
from webhook.tls.certificates import (
    Pair,
    ServingCertificate,
    from_pem,
    is_valid,
    issued_at,
    new_authority,
    new_leaf,
    renewal_time,
    to_pem,
)

_SETTLE_SECONDS = 3  # for every API server to see a new caBundle
_OVERLAP = timedelta(hours=24)  # for a replica that is cut off from the API server
_MOST_PREVIOUS = 4


@dataclass(frozen=True)
class CaSettings:
    namespace: str
    secret: str
    service: str
    registration: str
    ca_lifetime: timedelta
    leaf_lifetime: timedelta


def secret_field(secret: Json | None, key: str) -> bytes:
    return base64.b64decode(dig(secret, "data", key) or "")


def bundle_of(webhook: Json) -> bytes:
    return base64.b64decode(dig(webhook, "clientConfig", "caBundle") or "")


def _published(registrations: list[Json]) -> list[x509.Certificate]:
    bundles = [bundle_of(webhook) for each in registrations for webhook in each.get("webhooks") or ()]
    return [found for bundle in bundles for found in from_pem(bundle)]


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _needs_replacing(certificate: x509.Certificate, lifetime: timedelta, now: datetime) -> bool:
    return not certificate.not_valid_before_utc <= now < renewal_time(certificate, lifetime)


class SharedCa:
    def __init__(self, cluster: Cluster, settings: CaSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self._secrets = f"/api/v1/namespaces/{settings.namespace}/secrets"
        self.secret_path = f"{self._secrets}/{settings.secret}"
        # Nobody trusts this first CA. It lets the probes connect until the real one is read.
        self._signer = new_authority(settings.ca_lifetime, cluster.now())
        self._leaf = self._new_leaf()
        self.serving = ServingCertificate(*self._leaf.pem(), cluster.now)
        self.ready = False  # stays true once set: losing the API server must not take a replica out
        self._trusted: list[x509.Certificate] = []
        self._published_at: dict[x509.Certificate, float] = {}

    @property
    def ca_expires_at(self) -> float:
        return self._signer.certificate.not_valid_after_utc.timestamp()

    def is_valid(self) -> bool:
        return is_valid(self._signer.certificate, self._cluster.now())

    def renew_leaf(self) -> None:
        """It needs no API server."""
        if _needs_replacing(self._leaf.certificate, self._settings.leaf_lifetime, self._cluster.now()):
            self._sign_with(self._signer)

    def reconcile(self) -> float:
        """Returns the seconds until there is more to do, if no object changes."""
        try:
            # Read before the Secret, so that a bundle is never replaced by one from an older Secret.
            found = read_registrations(self._cluster, self._settings.registration)
            current = self._read_or_rotate(list(found.values()))
            # A signer that nobody trusts can only get better.
            if self._signer.certificate not in self._trusted:
                self._sign_with(current)
            changed = [self._inject(path, registration) for path, registration in found.items()]
        except ClusterError as error:
            if error.status == 409:  # another replica got there first
                return 0
            raise
        self._published_at = {current.certificate: self._published_at.get(current.certificate, time.monotonic())}
        settled = time.monotonic() - self._published_at[current.certificate] >= _SETTLE_SECONDS
        if settled and self._signer.certificate != current.certificate:
            self._sign_with(current)
        self.ready |= not any(changed)
        if any(changed) or self._signer.certificate != current.certificate:
            return 0
        now, overlap_ends = self._cluster.now(), issued_at(current.certificate) + _OVERLAP
        renewal = renewal_time(current.certificate, self._settings.ca_lifetime)
        return ((min(renewal, overlap_ends) if len(self._trusted) > 1 else renewal) - now).total_seconds()

    def _new_leaf(self) -> Pair:
        host = f"{self._settings.service}.{self._settings.namespace}.svc"
        return new_leaf(self._signer, [host], self._settings.leaf_lifetime, self._cluster.now())

    def _sign_with(self, authority: Pair) -> None:
        self._signer = authority
        self._leaf = self._new_leaf()
        self.serving.use(*self._leaf.pem())
        log("info", "certificate-issued", issuer=authority.certificate.subject.rfc4514_string())

    def _read_or_rotate(self, registrations: list[Json]) -> Pair:
        secret = self._cluster.get(self.secret_path, CALL_SECONDS)
        if secret is None or not secret.get("data"):
            # Other replicas still serve leaves of the lost CA, so whatever is trusted now stays trusted.
            return self._store(secret, self._trusted + _published(registrations))
        name = f"{self._settings.namespace}/{self._settings.secret}"
        try:
            current = Pair.load(secret_field(secret, "ca.crt"), secret_field(secret, "ca.key"))
        except (ValueError, TypeError):
            raise InputError(
                f"Secret {name}: ca.crt and ca.key are not an accelgate CA; delete it to get a new one"
            ) from None
        now = self._cluster.now()
        overlapping = now < issued_at(current.certificate) + _OVERLAP
        previous = from_pem(secret_field(secret, "previous.crt")) if overlapping else []
        if _needs_replacing(current.certificate, self._settings.ca_lifetime, now):
            # Whoever dated a CA in the future took the one in use for expired, and left it out of `previous`.
            in_use = _published(registrations) + self._trusted if now < issued_at(current.certificate) else []
            return self._store(secret, [current.certificate, *in_use, *previous])
        self._trusted = [current.certificate, *previous]
        return current

    def _store(self, secret: Json | None, previous: list[x509.Certificate]) -> Pair:
        now = self._cluster.now()
        authority = new_authority(self._settings.ca_lifetime, now)
        previous = [each for each in dict.fromkeys(previous) if is_valid(each, now)][:_MOST_PREVIOUS]
        certificate, key = authority.pem()
        data = {"ca.crt": _encoded(certificate), "ca.key": _encoded(key), "previous.crt": _encoded(to_pem(*previous))}
        if secret is None:
            metadata = {"name": self._settings.secret, "labels": {"app.kubernetes.io/managed-by": "accelgate"}}
            self._cluster.call("POST", self._secrets, {"metadata": metadata, "data": data}, CALL_SECONDS)
        else:
            updated = secret | {"data": (secret.get("data") or {}) | data}
            self._cluster.call("PUT", self.secret_path, updated, CALL_SECONDS)
        self._trusted = [authority.certificate, *previous]
        log("info", "ca-created", subject=authority.certificate.subject.rfc4514_string())
        return authority

    def _inject(self, path: str, registration: Json) -> bool:
        """Returns whether caBundle had to be written. Nothing else is touched, so Helm and Argo CD own the rest."""
        if dig(registration, "metadata", "annotations", SECRET_ANNOTATION) not in (None, self._settings.secret):
            return False  # tls.mode has changed, and this replica is about to be replaced
        wanted = {"caBundle": _encoded(to_pem(*self._trusted))}
        patch = [
            operation
            for position, webhook in enumerate(registration.get("webhooks") or ())
            for operation in changes(f"/webhooks/{position}/clientConfig", webhook["clientConfig"], wanted)
        ]
        if written := write(self._cluster, path, registration, patch):
            log("info", "ca-bundle-written", registration=registration["metadata"]["name"])
        return written
