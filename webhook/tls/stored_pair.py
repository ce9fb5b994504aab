"""The monitor's certificate, which it keeps in a Secret of its own so that a restart doesn't change it.

It has nothing to do with the webhook's CA, so whoever takes over the monitor can't pose as the webhook.
"""

import base64
import math
from dataclasses import dataclass
from datetime import timedelta

from webhook.cluster.client import Cluster, ClusterError
from webhook.errors import InputError
from webhook.kube import Json
from webhook.log import log
from webhook.registration.objects import CALL_SECONDS
from webhook.tls.certificates import ServingCertificate, new_authority, new_leaf, to_pem
from webhook.tls.shared_ca import secret_field

_LIFETIME = timedelta(days=3650)  # readers copy ca.crt by hand, and nothing could tell them of a new one


@dataclass(frozen=True)
class PairSettings:
    namespace: str
    secret: str
    service: str


class StoredPair:
    """Serves what the Secret holds. It fills an empty Secret, and never overwrites one."""

    def __init__(self, cluster: Cluster, settings: PairSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self.secret_path = f"/api/v1/namespaces/{settings.namespace}/secrets/{settings.secret}"
        stand_in = self._issue()  # nobody trusts it; it lets the port open before the Secret is read
        self.serving = ServingCertificate(stand_in["tls.crt"], stand_in["tls.key"], cluster.now)

    def reconcile(self) -> float:
        """Returns the seconds until there is more to do, if the Secret doesn't change."""
        name = f"{self._settings.namespace}/{self._settings.secret}"
        secret = self._cluster.get(self.secret_path, CALL_SECONDS)
        if secret is None:
            raise InputError(f"Secret {name} is missing; create it, or upgrade the chart")
        if not secret.get("data"):
            self._fill(secret)
            return 0

        try:
            self.serving.offer(secret_field(secret, "tls.crt"), secret_field(secret, "tls.key"))
        except InputError as error:
            raise InputError(f"Secret {name}: {error}; replace tls.crt and tls.key, or empty the Secret") from None
        self.serving.take_offer()
        return math.inf

    def _issue(self) -> dict[str, bytes]:
        """The CA signs this one certificate, and its key is not kept."""
        now, host = self._cluster.now(), f"{self._settings.service}.{self._settings.namespace}.svc"
        authority = new_authority(_LIFETIME, now)
        certificate, key = new_leaf(authority, [host], _LIFETIME, now).pem()
        return {"ca.crt": to_pem(authority.certificate), "tls.crt": certificate, "tls.key": key}

    def _fill(self, secret: Json) -> None:
        data = {key: base64.b64encode(pem).decode() for key, pem in self._issue().items()}
        try:
            self._cluster.call("PUT", self.secret_path, secret | {"data": data}, CALL_SECONDS)
        except ClusterError as error:
            if error.status != 409:  # in a rollout, the other monitor may get there first
                raise
        else:
            log("info", "certificate-issued", secret=self._settings.secret)
