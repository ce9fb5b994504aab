"""The server's side of dry runs: their queue, and starting and stopping the process that does them."""

import asyncio
import contextlib
import os
import pickle
import sys
from typing import Self

from fastapi import Response
from starlette.types import Receive, Scope, Send

from webhook import limits
from webhook.errors import BusyError, LimitError, ReportedBug
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.server.dry_run_process import ANSWER_LENGTH, OUT_OF_MEMORY, Answer, Job, main


class DryRuns:
    """They take turns. One bound covers the bodies that are arriving or waiting, and the reports being sent."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._reserved_bytes = 0
        self._worker: _Worker | None = None

    def reserve(self, size: int) -> contextlib.ExitStack:
        """Takes room in the queue until the result is closed."""
        size = max(size, limits.SMALL_BODY_BYTES)  # so that their number is bounded too
        if self._reserved_bytes + size > limits.DRY_RUN_QUEUE_BYTES:
            raise BusyError("too many dry runs are waiting or being answered; try again")

        def release() -> None:
            self._reserved_bytes -= size

        self._reserved_bytes += size
        room = contextlib.ExitStack()
        room.callback(release)
        return room

    async def run(self, job: Job, policy: Policy, snapshot: Snapshot) -> Answer:
        async with self._turn:
            if not (self._worker and self._worker.is_usable):
                self._worker = await _Worker.start()
            return await self._worker.run(job, policy, snapshot)


class Report(Response):
    """Keeps its room in the queue until the client has read it."""

    def __init__(self, answer: Answer, room: contextlib.ExitStack) -> None:
        super().__init__(answer.body, answer.status, media_type="application/json")
        self._room = room

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._room, contextlib.suppress(TimeoutError):  # uvicorn closes a connection whose answer is unfinished
            async with asyncio.timeout(limits.UPLOAD_SECONDS):
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                # In pieces, so that reviews don't wait while all of it is encrypted.
                for start in range(0, len(self.body), limits.SMALL_BODY_BYTES):
                    piece = self.body[start : start + limits.SMALL_BODY_BYTES]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)
                await send({"type": "http.response.body"})


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout
        self._idle_timer: asyncio.TimerHandle | None = None
        self._policy_sent: Policy | None = None
        self._objects_sent: object = None

    @classmethod
    async def start(cls) -> Self:
        program = f"from {main.__module__} import main; main({os.getpid()})"
        same_code = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-P", "-c", program)
        return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=same_code))

    @property
    def is_usable(self) -> bool:
        return self._process.returncode is None and not self._stdin.is_closing()

    async def run(self, job: Job, policy: Policy, snapshot: Snapshot) -> Answer:
        if self._idle_timer:
            self._idle_timer.cancel()
        answer = None
        try:
            async with asyncio.timeout(limits.DRY_RUN_SECONDS):
                try:
                    answer = await self._ask(job, policy, snapshot)
                except (EOFError, OSError):
                    raise _why_it_ended(await self._process.wait()) from None
        except TimeoutError:
            raise LimitError(f"the dry run took more than {limits.DRY_RUN_SECONDS} s; send less at a time") from None
        finally:
            if answer is None:  # also when cancelled: its late answer must not go to the next caller
                self.stop()
        self._idle_timer = asyncio.get_running_loop().call_later(limits.DRY_RUN_IDLE_SECONDS, self.stop)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _ask(self, job: Job, policy: Policy, snapshot: Snapshot) -> Answer | Exception:
        objects = snapshot.contents()
        if policy is not self._policy_sent:
            await self._send(policy)
        if objects != self._objects_sent:
            await self._send(snapshot)
        self._policy_sent, self._objects_sent = policy, objects
        await self._send(job)
        [size] = ANSWER_LENGTH.unpack(await self._stdout.readexactly(ANSWER_LENGTH.size))
        answer: Answer | Exception = pickle.loads(await self._stdout.readexactly(size))
        return answer

    async def _send(self, message: object) -> None:
        data = await asyncio.to_thread(pickle.dumps, message)  # thousands of nodes take a while
        if self._stdin.is_closing():  # uvloop would raise a RuntimeError
            raise BrokenPipeError
        self._stdin.write(data)
        await self._stdin.drain()

    def stop(self) -> None:
        self._stdin.close()
        self._policy_sent, self._objects_sent = None, None
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()


def _why_it_ended(status: int) -> Exception:
    if status == OUT_OF_MEMORY:
        return LimitError(f"the dry run needs more than {limits.DRY_RUN_MEMORY // limits.MIB} MiB; send less at a time")
    return ReportedBug(f"the dry run's process ended with status {status}", [])
