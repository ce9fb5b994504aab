"""Runs dry runs so that they can't stall admission: one at a time, in a process with the lowest priority."""

import asyncio
import copy
import pickle
import subprocess
import sys
from dataclasses import replace

from webhook import limits
from webhook.errors import InputError, LimitError
from webhook.manifests.report import Assumptions
from webhook.server import dry_run_worker
from webhook.server.dry_run_worker import Outcome
from webhook.server.transport import BusyError

_SMALL = 8 * 1024  # takes a few milliseconds, much less than starting a process


class DryRuns:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting = self._waiting_bytes = 0

    async def run(self, body: bytes, assume: Assumptions) -> Outcome:
        assume = replace(assume, snapshot=copy.copy(assume.snapshot))  # the request's own nodes and claims go into it
        if len(body) <= _SMALL and b"&" not in body:  # without an anchor, YAML can't expand
            return dry_run_worker.dry_run(body, assume)
        if self._waiting >= limits.DRY_RUNS_WAITING or self._waiting_bytes + len(body) > limits.BUFFERED_BYTES:
            raise BusyError("too many dry runs are waiting; try again")
        self._waiting += 1
        self._waiting_bytes += len(body)
        try:
            async with self._turn:
                return await asyncio.to_thread(_in_own_process, body, assume)
        finally:
            self._waiting -= 1
            self._waiting_bytes -= len(body)


def _in_own_process(body: bytes, assume: Assumptions) -> Outcome:
    job = pickle.dumps((body, assume))
    command = [sys.executable, "-P", "-m", dry_run_worker.__name__]
    try:
        done = subprocess.run(command, input=job, stdout=subprocess.PIPE, timeout=limits.DRY_RUN_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise LimitError(f"the dry run took more than {limits.DRY_RUN_SECONDS} s; send less at a time") from None
    answer = pickle.loads(done.stdout)
    if isinstance(answer, InputError):
        raise answer
    return Outcome(*answer)
