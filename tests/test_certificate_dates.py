"""Certificate files that have ended, or have not begun."""

import ssl
from datetime import UTC, datetime, timedelta

import pytest

from devcluster.process import wait_for
from devcluster.server import Server
from webhook.errors import InputError
from webhook.tls.certificates import ServingCertificate, from_pem, new_authority, new_leaf

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def pair(starts_in=-HOUR, lasts=DAY):
    backdated = datetime.now(UTC) + starts_in + HOUR
    return new_leaf(new_authority(DAY), ["localhost"], lasts - HOUR, backdated)


@pytest.fixture
def write(tmp_path):
    def write_pair(leaf):
        for name, content in zip(("tls.crt", "tls.key"), leaf.pem(), strict=True):
            (tmp_path / name).write_bytes(content)
        return leaf.certificate

    return write_pair


def serve(folder):
    return Server(["serve", "--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"], folder / "log")


def served(server):
    return from_pem(ssl.get_server_certificate((server.host, server.port)).encode())[0]


@pytest.mark.programs
@pytest.mark.parametrize(("starts_in", "words"), [(-2 * DAY, "ended at"), (DAY, "is not valid until")])
def test_a_file_that_is_not_valid_now_leaves_the_good_one_in_use(tmp_path, write, starts_in, words):
    good = write(pair())
    with serve(tmp_path) as server:
        server.wait_until_ready()
        write(pair(starts_in))
        assert words in wait_for(lambda: server.events("certificate-failed"), "the complaint")[0]["error"]
        assert (served(server), server.http.get("/readyz").status_code) == (good, 200)
        assert server.metric("accelgate_errors_total", kind="certificate") == 1


@pytest.mark.programs
def test_a_file_that_came_early_is_used_once_it_is_valid(tmp_path, write):
    write(pair())
    with serve(tmp_path) as server:
        server.wait_until_ready()
        early = write(pair(timedelta(seconds=6)))
        wait_for(lambda: served(server) == early, "the new certificate")
        assert datetime.now(UTC) >= early.not_valid_before_utc


@pytest.mark.programs
@pytest.mark.parametrize("starts_in", [-2 * DAY, DAY])
def test_it_is_ready_only_while_its_certificate_is_valid(tmp_path, write, starts_in):
    write(pair(starts_in))
    with serve(tmp_path) as server:
        server.wait_until_ready("/healthz")
        assert server.http.get("/readyz").text == "waiting for a certificate that is valid now\n"
        write(pair(-DAY, DAY + timedelta(seconds=8)))
        server.wait_until_ready()
        assert wait_for(lambda: server.http.get("/readyz").status_code == 503, "the certificate to end")


def test_an_early_pair_is_forgotten_when_the_files_change_again():
    now = datetime.now(UTC)
    serving = ServingCertificate(*pair().pem(), lambda: now)
    for offered in (pair(HOUR).pem(), (b"damaged", b"")):
        with pytest.raises(InputError):
            serving.offer(*offered)
    now += 2 * HOUR
    assert not serving.take_offer()
