"""Replicas with wrong clocks share a CA through a real API server."""

import base64
import time
from datetime import UTC, datetime, timedelta

import pytest

from webhook.cluster.client import Cluster
from webhook.tls.certificates import from_pem, is_valid, new_authority
from webhook.tls.shared_ca import CaSettings, SharedCa, secret_field

DAY, YEAR = timedelta(days=1), timedelta(days=365)


class Replicas:
    def __init__(self, plane, namespace):
        self.plane, self.namespace = plane, namespace
        self.secrets = f"/api/v1/namespaces/{namespace}/secrets"

    def new(self, ahead=timedelta(0)):
        cluster = Cluster(str(self.plane.kubeconfig))
        cluster._last_date = datetime.now(UTC) + ahead, time.monotonic()  # as it starts on a node with that clock
        return SharedCa(cluster, CaSettings(self.namespace, "ca", "service", "unregistered", YEAR, DAY))

    def reconciled(self, ahead=timedelta(0)):
        replica = self.new(ahead)
        replica.reconcile()
        return replica

    def store(self, issued_in):
        authority = new_authority(YEAR, datetime.now(UTC) + issued_in)
        data = dict(zip(("ca.crt", "ca.key"), (base64.b64encode(it).decode() for it in authority.pem()), strict=True))
        self.plane.http.delete(f"{self.secrets}/ca")
        self.plane.call("POST", self.secrets, {"metadata": {"name": "ca"}, "data": data})
        return authority.certificate

    def stored(self, key="ca.crt"):
        return from_pem(secret_field(self.plane.call("GET", f"{self.secrets}/ca"), key))


@pytest.fixture
def replicas(plane, new_namespace):
    return Replicas(plane, new_namespace())


def serves_validly(replica, ca):
    leaf, now = replica._leaf.certificate, datetime.now(UTC)
    believes_it = replica.ready and replica.is_valid() and replica.serving.is_valid()
    return believes_it and leaf.issuer == ca.subject and is_valid(leaf, now) and is_valid(ca, now)


@pytest.mark.parametrize("ahead", [300 * DAY, 5 * YEAR, -5 * YEAR], ids=str)
def test_a_wrong_clock_rotates_nothing_and_its_replica_still_serves(replicas, ahead):
    ca = replicas.store(-DAY)
    replica = replicas.reconciled(ahead)
    replica.reconcile()
    assert replicas.stored() == [ca]
    assert serves_validly(replica, ca)


@pytest.mark.parametrize("ahead", [5 * YEAR, -5 * YEAR], ids=str)
def test_the_first_ca_is_valid_whichever_replica_makes_it(replicas, ahead):
    assert serves_validly(replicas.reconciled(ahead), *replicas.stored())


def test_a_ca_from_the_future_is_replaced_and_the_one_in_use_stays_trusted(replicas):
    good = replicas.store(-DAY)
    replica = replicas.reconciled()
    future = replicas.store(2 * YEAR)
    replica.reconcile()
    assert serves_validly(replica, good)
    assert (replicas.stored() != [future], replicas.stored("previous.crt")) == (True, [good])
    assert serves_validly(replicas.reconciled(), *replicas.stored())


def test_a_ca_from_the_future_is_not_adopted_by_a_replica_that_lives_there(replicas):
    future, replica = replicas.store(2 * YEAR), replicas.reconciled(2 * YEAR)
    assert replicas.stored() != [future]
    assert serves_validly(replica, *replicas.stored())


def test_a_clock_that_is_behind_holds_up_no_renewal(replicas):
    due = replicas.store(-300 * DAY)
    replicas.reconciled(-200 * DAY)
    assert replicas.stored("previous.crt") == [due]


def test_a_replica_that_was_cut_off_until_its_ca_ended_is_not_ready(replicas):
    replicas.store(-DAY)
    replica = replicas.reconciled()
    replica._cluster._last_date = datetime.now(UTC), time.monotonic() - YEAR.total_seconds()
    assert not replica.is_valid()
