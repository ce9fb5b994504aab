"""tls.mode cert-manager. The webhooks fail closed, so a certificate that the API server distrusts fails a pod."""

import base64
import contextlib

import pytest

from devcluster import ROOT
from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, NAME, NAMESPACE, installed
from tests.cluster.helpers import bundles, served
from tests.gitops import AppliedRelease
from tests.node.cluster import TEAM, stream_of_pods
from webhook.registration.objects import MUTATING
from webhook.tls.certificates import from_pem
from webhook.tls.shared_ca import bundle_of, secret_field

VALUES = FAIL_CLOSED | {"tls": {"mode": "cert-manager"}}
SERVING_SECRET, ISSUER = f"{NAME}-tls", f"{NAME}-issuer"
SWITCHED_OFF = "validatingadmissionpolicybindings,mutatingwebhookconfigurations,validatingwebhookconfigurations"


def stored(plane, secret):
    raw = plane.call("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets/{secret}")
    return from_pem(secret_field(raw, "tls.crt"))[0]


def is_injected(plane, certificate):
    return all(certificate in from_pem(bundle) for bundle in bundles(plane))


def renew(plane, certificate, secret):
    """As `cmctl renew` does. cert-manager sets the same condition when a certificate is due."""
    path = f"/apis/cert-manager.io/v1/namespaces/{NAMESPACE}/certificates/{certificate}"

    def is_at_rest():
        conditions = plane.call("GET", path)["status"]["conditions"]
        return [(condition["type"], condition["status"]) for condition in conditions] == [("Ready", "True")]

    wait_for(is_at_rest, f"{certificate} to be ready")
    old = stored(plane, secret)
    issuing = {"type": "Issuing", "status": "True", "reason": "ManuallyTriggered"}
    plane.call("PATCH", f"{path}/status", [{"op": "add", "path": "/status/conditions/-", "value": issuing}])
    wait_for(lambda: stored(plane, secret) != old, f"{certificate} to be renewed", 120)


def send_pods_over_a_new_connection(release, stream):
    """The API server checks a certificate only when it connects, and keeps its connections for each caBundle.

    So for a while the pods also pass a copy of the webhook, whose caBundle has the same CAs and one more line.
    """
    plane, name = release.plane, f"copy-{stream.sent}.example.com"
    webhook = plane.call("GET", f"{MUTATING}/zz-{NAME}")["webhooks"][0]
    webhook["clientConfig"]["caBundle"] = base64.b64encode(bundle_of(webhook) + f"# {name}\n".encode()).decode()
    plane.call("POST", MUTATING, {"metadata": {"name": name}, "webhooks": [webhook | {"name": name}]})
    enough = stream.sent + 20
    wait_for(lambda: stream.sent >= enough, "more pods")
    plane.call("DELETE", f"{MUTATING}/{name}")


def roll_over(release, stream):
    """The kubelet updates the files up to a minute after the Secret. Pods come before and after that."""
    send_pods_over_a_new_connection(release, stream)
    release.mount()
    renewed = stored(release.plane, SERVING_SECRET)
    wait_for(lambda: served(release.replicas[0]) == renewed, "the replica to serve the new certificate")
    send_pods_over_a_new_connection(release, stream)


def test_no_renewal_fails_a_pod_even_while_cainjector_is_down(plane, cainjector):
    with installed(plane, VALUES) as release:
        release.wait_until_called(TEAM)
        with stream_of_pods(plane) as stream:
            for number in (1, 2):
                stream.step = f"renewal {number}"
                renew(plane, NAME, SERVING_SECRET)
                roll_over(release, stream)

            stream.step = "the CA's renewal, with no cainjector"
            cainjector.kill()
            renew(plane, ISSUER, ISSUER)
            renew(plane, NAME, SERVING_SECRET)
            roll_over(release, stream)
            assert not is_injected(plane, stored(plane, ISSUER))

            stream.step = "cainjector is back"
            cainjector.start()
            wait_for(lambda: is_injected(plane, stored(plane, ISSUER)), "the renewed CA to be trusted")
            send_pods_over_a_new_connection(release, stream)
        print(f"{stream.sent} pods")
        assert stream.wrong == []


@pytest.fixture
def self_signed(plane):
    """The values for a serving certificate that signs itself, with no CA."""
    issuer = {
        "apiVersion": "cert-manager.io/v1",
        "kind": "Issuer",
        "metadata": {"name": "self-signed"},
        "spec": {"selfSigned": {}},
    }
    plane.call("POST", f"/apis/cert-manager.io/v1/namespaces/{NAMESPACE}/issuers", issuer)
    return VALUES | {"tls": {"mode": "cert-manager", "issuerRef": {"name": "self-signed"}}}


def test_a_self_signed_certificate_does_fail_pods_there(plane, cainjector, self_signed):
    """This is why the chart has a CA, and it shows that the stream notices a gap."""
    with installed(plane, self_signed) as release:
        release.wait_until_called(TEAM)
        cainjector.kill()
        with stream_of_pods(plane) as stream:
            renew(plane, NAME, SERVING_SECRET)
            roll_over(release, stream)
        assert "unknown authority" in str(stream.wrong)


def test_an_upgrade_from_the_self_signed_certificate_fails_no_pod(plane, cainjector, self_signed):
    with installed(plane, self_signed) as release:
        release.wait_until_called(TEAM)
        with stream_of_pods(plane) as stream:
            release.upgrade(VALUES)
            wait_for(lambda: stored(plane, SERVING_SECRET).issuer.rfc4514_string(), "a certificate from the CA", 120)
            roll_over(release, stream)
        print(f"{stream.sent} pods")
        assert stream.wrong == []
        served(release.replicas[0]).verify_directly_issued_by(stored(plane, ISSUER))


def test_the_example_of_an_own_issuer_works(plane, cainjector):
    plane.tool("kubectl", "apply", "-n", NAMESPACE, "-f", ROOT / "certs" / "cert-manager.yaml")
    own = {"tls": {"mode": "cert-manager", "issuerRef": {"name": "accelgate-root"}}}
    with installed(plane, VALUES | own) as release:
        release.wait_until_called(TEAM)
        served(release.replicas[0]).verify_directly_issued_by(stored(plane, "accelgate-root"))


def test_a_server_side_apply_has_no_conflict_with_cainjector(plane, cainjector):
    with contextlib.ExitStack() as stack:
        release = AppliedRelease(plane, stack)
        for default_mode in ("audit", "audit", "enforce"):
            release.upgrade(VALUES | {"scope": "cluster", "defaultMode": default_mode})
            wait_for(lambda: all(bundles(plane)), "the CA to be injected", 120)
            assert release.drift() == {}

        # The limit that the manual names, and its way round.
        with pytest.raises(RuntimeError, match="Required value"):
            release.upgrade(VALUES)
        plane.tool("kubectl", "delete", "-l", "app.kubernetes.io/name=accelgate", SWITCHED_OFF)
        release.upgrade(VALUES)
        assert release.drift() == {}
