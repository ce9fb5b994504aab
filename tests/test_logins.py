"""Who needs a login, and what a flood of tokens can cost. tests/cluster has the real reviews."""

import asyncio
import json
import threading
from unittest import mock

import httpx
import pytest

from tests.builders import pod, review
from tests.in_process import accelgate
from webhook.cluster.access import Access
from webhook.cluster.client import ClusterError
from webhook.errors import BusyError
from webhook.review import BAD_POLICY_FILE, PROBE_ANNOTATION
from webhook.server import access_cache
from webhook.server.access_cache import AccessCache
from webhook.server.admission import admit
from webhook.server.app import create_app
from webhook.server.logins import Logins
from webhook.server.policy_source import PolicySource
from webhook.server.state import State
from webhook.tls.certificates import now

READER, STRANGER = "10.0.0.1", "10.0.0.2"


def status_of_policy(address, trust_loopback=True, **headers):
    app = create_app(State(), Logins(None, trust_loopback=trust_loopback))

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(address, 1))) as client:
            return (await client.get("http://localhost/policy", headers=headers)).status_code

    with mock.patch("webhook.server.logins._REFUSAL_SECONDS", 0):
        return asyncio.run(get())


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_loopback_needs_no_login_unless_that_is_turned_off(address):
    assert (status_of_policy(address), status_of_policy(address, trust_loopback=False)) == (200, 403)


@pytest.mark.parametrize("address", ["127.0.0.2", "127.0.0.6", "127.0.0.10", "::ffff:127.0.0.6", "::6", "10.0.0.1"])
def test_no_other_address_passes_for_loopback(address):
    assert status_of_policy(address, **{"X-Forwarded-For": "127.0.0.1"}) == 403


class Reviews:
    """A cache with a clock that the test moves, and a record of what it asks."""

    def __init__(self):
        self.now, self.asked, self.readers, self.is_down = 0.0, [], {"reader", "renewed"}, False
        self.bad_tokens_return = threading.Event()
        self.bad_tokens_return.set()
        self.cache = AccessCache(self.review, lambda: self.now)

    def review(self, token, path):
        assert threading.current_thread() is not threading.main_thread()
        self.asked.append(token)
        if self.is_down:
            raise ClusterError("down")
        if token not in self.readers:
            self.bad_tokens_return.wait(60)
            return Access.UNAUTHENTICATED
        return Access.FORBIDDEN if path == "/other" else Access.ALLOWED

    def flood(self, address, count=100):
        asks = [self.cache.access(f"bad-{self.now}-{number}", "/report", address) for number in range(count)]
        return asyncio.gather(*asks, return_exceptions=True)

    def ask(self, token="reader", path="/report"):
        return asyncio.run(self.cache.access(token, path, READER))


def test_a_flood_gets_a_bounded_number_of_checks():
    reviews = Reviews()

    async def a_minute():
        for second in range(61):
            reviews.now = second
            await reviews.flood(f"10.1.0.{second}")

    asyncio.run(a_minute())
    assert len(reviews.asked) == 10 + 2 * 60


@pytest.mark.parametrize("token", ["reader", "bad"])
def test_one_token_is_checked_once_however_many_send_it(token):
    reviews = Reviews()

    async def together():
        return await asyncio.gather(*(reviews.cache.access(token, "/report", READER) for _ in range(50)))

    assert set(asyncio.run(together())) == {reviews.ask(token)}
    assert reviews.asked == [token]


@pytest.mark.parametrize(("flooder", "token"), [(READER, "reader"), (STRANGER, "reader"), (STRANGER, "renewed")])
def test_a_known_reader_is_checked_while_a_flood_waits_for_a_slow_api_server(flooder, token):
    reviews = Reviews()
    reviews.ask()
    reviews.now += access_cache.OUTAGE_SECONDS
    reviews.bad_tokens_return.clear()

    async def during_the_flood():
        flood = reviews.flood(flooder)
        await asyncio.sleep(0)
        reviews.now += 5  # the lane has earned new checks, but its old ones haven't ended
        try:
            with pytest.raises(BusyError):
                await reviews.cache.access("one more", "/report", flooder)
            return await reviews.cache.access(token, "/report", READER)
        finally:
            reviews.bad_tokens_return.set()
            await flood

    assert asyncio.run(during_the_flood()) is Access.ALLOWED


def test_an_answer_holds_for_one_path_and_one_minute():
    reviews = Reviews()
    assert (reviews.ask(), reviews.ask(path="/other")) == (Access.ALLOWED, Access.FORBIDDEN)
    reviews.readers.clear()
    reviews.now = 59
    assert reviews.ask() is Access.ALLOWED
    reviews.now = 60
    assert reviews.ask() is Access.UNAUTHENTICATED
    reviews.now, reviews.is_down = 80, True
    with pytest.raises(ClusterError):  # an outage doesn't bring the old answer back
        reviews.ask()


def test_an_outage_lets_in_only_known_readers_and_only_for_a_while():
    reviews = Reviews()
    reviews.ask()
    reviews.now, reviews.is_down = 599, True
    assert reviews.ask() is Access.ALLOWED
    with pytest.raises(ClusterError):
        reviews.ask("renewed")
    reviews.now = 600
    with pytest.raises(ClusterError):
        reviews.ask()


@pytest.mark.parametrize(
    "flags", [["--no-trust-loopback"], ["--tls-secret=name"], ["--tls-secret=a/b", "--service=caf\u00e9"]]
)
def test_the_monitor_names_a_bad_flag(flags):
    done = accelgate("monitor", *flags)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert flags[-1].partition("=")[0] in done.stderr


def test_a_probe_learns_that_the_policy_file_is_bad_but_not_what_it_says(tmp_path):
    state, bad, good = State(), tmp_path / "bad", tmp_path / "good"
    bad.write_text("excludedNamespaces: [Tenant_Ruby]")
    good.write_text("version: 1")
    PolicySource(state, str(bad), "", now, str(good))
    probe = review(pod(annotations={PROBE_ANNOTATION: "true"}), dryRun=True)
    answer = admit(state, "mutate", "audit", json.dumps(probe).encode()).decode()
    assert (BAD_POLICY_FILE in answer, "Tenant_Ruby" in answer) == (True, False)
