"""Remembers the API server's answers about tokens, and bounds how often callers can make us ask it."""

import asyncio
import hashlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from webhook.cluster.access import Access
from webhook.cluster.client import ClusterError
from webhook.errors import BusyError
from webhook.log import log

ALLOWED_SECONDS = 60  # until a reader is checked again
OUTAGE_SECONDS = 600  # for which a reader's last check counts, if no new one can be made
REFUSED_SECONDS = 10
CHECKS_A_SECOND = 2  # in each lane; a check is one or two API calls
CHECKS_AT_ONCE = 10

_MOST_REMEMBERED = 1000

Key = TypeVar("Key")
Question = tuple[bytes, str]  # a token's digest, and a path


class _LastSeen(Generic[Key]):
    """When each key was last noted. Once it is full, the oldest is forgotten."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._times: dict[Key, float] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._times

    def age(self, key: Key) -> float:
        return self._clock() - self._times.get(key, -math.inf)

    def note(self, key: Key) -> None:
        self.forget(key)
        self._times[key] = self._clock()
        if len(self._times) > _MOST_REMEMBERED:
            self.forget(next(iter(self._times)))

    def forget(self, key: Key) -> None:
        self._times.pop(key, None)


class _Lane:
    """Runs checks off the event loop, at a bounded rate. It has its own threads, so no other lane can hold it up."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._threads = ThreadPoolExecutor(CHECKS_AT_ONCE, "login")
        self._credit, self._credited_at = float(CHECKS_AT_ONCE), clock()
        self._running = 0

    def has_room(self) -> bool:
        now = self._clock()
        earned = (now - self._credited_at) * CHECKS_A_SECOND
        self._credit, self._credited_at = min(CHECKS_AT_ONCE, self._credit + earned), now
        return self._credit >= 1 and self._running < CHECKS_AT_ONCE

    def start(self, check: Callable[[], Access]) -> asyncio.Future[Access]:
        self._credit -= 1
        self._running += 1
        running = asyncio.get_running_loop().run_in_executor(self._threads, check)
        running.add_done_callback(self._finished)
        return running

    def _finished(self, _check: object) -> None:
        self._running -= 1


class AccessCache:
    """Only one event loop may use it. It keeps digests, never tokens.

    Checks take one of three lanes, so that a flood of bad tokens fills only its own: that of the tokens that have been
    let in, that of the addresses they came from (a pod's token is replaced every hour), and that of strangers.
    """

    def __init__(self, review: Callable[[str, str], Access], clock: Callable[[], float] = time.monotonic) -> None:
        self._review = review
        self._answers = {access: _LastSeen[Question](clock) for access in Access}
        self._known_tokens, self._known_addresses = _LastSeen[bytes](clock), _LastSeen[str](clock)
        self._token_lane, self._address_lane, self._stranger_lane = _Lane(clock), _Lane(clock), _Lane(clock)
        self._under_way: dict[Question, asyncio.Task[Access]] = {}

    async def access(self, token: str, path: str, address: str) -> Access:
        """Raises BusyError if the caller's lane is full, and ClusterError if the API server gives no answer."""
        question = hashlib.sha256(token.encode()).digest(), path
        for access, answers in self._answers.items():
            if answers.age(question) < (ALLOWED_SECONDS if access is Access.ALLOWED else REFUSED_SECONDS):
                return access

        try:
            if question not in self._under_way:
                self._start_check(question, token, address)
            return await asyncio.shield(self._under_way[question])  # other requests may wait for the same check
        except (BusyError, ClusterError):
            if self._answers[Access.ALLOWED].age(question) < OUTAGE_SECONDS:
                return Access.ALLOWED
            raise

    def _start_check(self, question: Question, token: str, address: str) -> None:
        digest, path = question
        lane = self._lane_of(digest, address)
        if not lane.has_room():
            raise BusyError("too many logins are being checked; try again")
        check = lane.start(lambda: self._review(token, path))
        self._under_way[question] = asyncio.create_task(self._note_answer(question, address, check))

    def _lane_of(self, digest: bytes, address: str) -> _Lane:
        if digest in self._known_tokens:
            return self._token_lane
        return self._address_lane if address in self._known_addresses else self._stranger_lane

    async def _note_answer(self, question: Question, address: str, check: asyncio.Future[Access]) -> Access:
        try:
            access = await check
        except ClusterError as error:
            log("error", "login-check-failed", error=str(error))
            raise
        finally:
            del self._under_way[question]

        digest, _ = question
        self._answers[Access.ALLOWED].forget(question)
        self._answers[access].note(question)
        if access is Access.ALLOWED:
            self._known_tokens.note(digest)
            self._known_addresses.note(address)
        elif access is Access.UNAUTHENTICATED:
            self._known_tokens.forget(digest)
        return access
