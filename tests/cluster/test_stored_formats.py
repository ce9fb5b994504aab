"""The CA's Secret and the eviction Lease outlive a release, so their formats are spelled out here."""

import base64
import json
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, installed
from tests.cluster.helpers import bundles, served
from webhook.cluster.client import Cluster
from webhook.monitor.in_flight import EvictionLease

SECRET = "/api/v1/namespaces/accelgate/secrets/accelgate-ca"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/accelgate/leases"
STORED_EVICTION = (
    '{"workload":["Deployment","shop","web"],"controller":{"apiVersion":"apps/v1","kind":"Deployment","name":"web"},'
    '"pod":"web-5d8f7c9b6-x2x4q","uid":"7d2e4a90-13bc-4f6e-8a55-c0ffee123456","at":1798761600.5,'
    '"strays":["0b9f3c1e-6f0a-4c57-9d38-2a1f5e7c8d90"]}'
)


@pytest.fixture(scope="module")
def release(plane):
    """It starts with no CA's Secret, and leaves none."""
    plane.http.delete(SECRET)
    with installed(plane, FAIL_CLOSED) as running:
        yield running
    plane.http.delete(SECRET)


def new_ca(name):
    """Return a P-256 key, and its self-signed certificate that is valid for a year."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    start = datetime.now(UTC) - timedelta(hours=1)
    builder = x509.CertificateBuilder(
        issuer_name=subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=start + timedelta(days=365),
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    return key, builder.sign(key, hashes.SHA256())


def test_the_ca_is_written_in_this_format(plane, release):
    data = plane.call("GET", SECRET)["data"]
    assert sorted(data) == ["ca.crt", "ca.key", "previous.crt"]
    key = load_pem_private_key(base64.b64decode(data["ca.key"]), password=None)
    certificate = x509.load_pem_x509_certificate(base64.b64decode(data["ca.crt"]))
    assert (key.curve.name, key.public_key()) == ("secp256r1", certificate.public_key())


def test_a_stored_ca_signs_and_the_previous_one_stays_trusted(plane, release):
    key, certificate = new_ca("current")
    _, previous = new_ca("previous")
    files = {
        "ca.crt": certificate.public_bytes(Encoding.PEM),
        "ca.key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        "previous.crt": previous.public_bytes(Encoding.PEM),
    }
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    plane.call("PATCH", SECRET, {"data": data})

    replica = release.restart()
    served(replica).verify_directly_issued_by(certificate)
    wait_for(lambda: bundles(plane) == {files["ca.crt"] + files["previous.crt"]}, "both CAs to be trusted")
    assert plane.call("GET", SECRET)["data"] == data


def test_the_eviction_lease_is_read_and_written_in_this_format(plane, release):
    metadata = {"name": "accelgate-eviction", "annotations": {"accelgate.io/eviction": STORED_EVICTION}}
    plane.call("POST", LEASES, {"metadata": metadata, "spec": {"holderIdentity": "Deployment shop/web"}})
    lease = EvictionLease(Cluster(str(plane.kubeconfig)))

    held = lease.read()
    workload = held.eviction.workload
    assert (workload.kind, workload.namespace, workload.name) == ("Deployment", "shop", "web")
    lease.release(held)

    held_again = lease.acquire(held.eviction)
    written = plane.call("GET", f"{LEASES}/accelgate-eviction")
    lease.release(held_again)
    assert json.loads(written["metadata"]["annotations"]["accelgate.io/eviction"]) == json.loads(STORED_EVICTION)
    assert written["spec"] == {"holderIdentity": "Deployment shop/web"}
