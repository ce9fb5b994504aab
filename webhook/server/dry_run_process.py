"""The server's side of the process that does dry runs: it starts it, keeps it informed and ends it."""

import asyncio
import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any, Self

from webhook import limits
from webhook.check.report import Assumptions
from webhook.errors import LimitError, ReportedBug
from webhook.policy.model import Policy
from webhook.server import dry_run_main
from webhook.server.dry_run_messages import LENGTH, OUT_OF_MEMORY, Changes, Job, framed
from webhook.server.dry_run_worker import Outcome

_BATCH = 250  # objects pickled between two turns of the event loop


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._jobs, self._answers = process, process.stdin, process.stdout
        self._idle: asyncio.TimerHandle | None = None
        # What the process has been told.
        self._policy: Policy | None = None
        self._summaries: dict[str, dict[str, Any]] = {}

    @classmethod
    async def start(cls) -> Self:
        command = (sys.executable, "-P", "-m", dry_run_main.__name__, str(os.getpid()))
        same_code = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = asyncio.subprocess.PIPE
        return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=same_code))

    @property
    def is_usable(self) -> bool:
        return self._process.returncode is None and not self._jobs.is_closing()

    async def run(self, body: bytes, assume: Assumptions) -> Outcome:
        if self._idle:
            self._idle.cancel()
        answer = None
        try:
            async with asyncio.timeout(limits.DRY_RUN_SECONDS):
                try:
                    answer = await self._ask(body, assume)
                except (EOFError, OSError):
                    raise _why_it_ended(await self._process.wait()) from None
        except TimeoutError:
            raise LimitError(f"the dry run took more than {limits.DRY_RUN_SECONDS} s; send less at a time") from None
        finally:
            if answer is None:  # also when cancelled: its late answer must not go to the next caller
                self._end()
        self._idle = asyncio.get_running_loop().call_later(limits.DRY_RUN_IDLE_SECONDS, self._end)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _ask(self, body: bytes, assume: Assumptions) -> Outcome | Exception:
        if assume.policy is not self._policy:
            self._policy = assume.policy
            await self._send(assume.policy)
        for kind in assume.snapshot.kinds:
            before, self._summaries[kind] = self._summaries.get(kind, {}), assume.snapshot.all(kind)
            for batch in _differences(before, self._summaries[kind]):
                await self._send(Changes(kind, batch))
                await asyncio.sleep(0)
        await self._send(Job(body, assume.namespace, assume.toleration_plugin))
        [size] = LENGTH.unpack(await self._answers.readexactly(LENGTH.size))
        answer: Outcome | Exception = pickle.loads(await self._answers.readexactly(size))
        return answer

    async def _send(self, message: object) -> None:
        if self._jobs.is_closing():  # uvloop would raise a RuntimeError
            raise BrokenPipeError
        self._jobs.write(framed(message))
        await self._jobs.drain()

    def _end(self) -> None:
        self._jobs.close()
        self._policy, self._summaries = None, {}
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()


def _why_it_ended(status: int) -> Exception:
    if status == OUT_OF_MEMORY:
        return LimitError(f"the dry run needs more than {limits.DRY_RUN_MEMORY // limits.MIB} MiB; send less at a time")
    return ReportedBug(f"the dry run's process ended with status {status}", [])


def _differences(before: dict[str, Any], after: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """In batches. A summary is replaced and never edited, and None stands for an object that is gone."""
    keys = [*(before.keys() - after.keys()), *(key for key in after if before.get(key) is not after[key])]
    for start in range(0, len(keys), _BATCH):
        yield {key: after.get(key) for key in keys[start : start + _BATCH]}
