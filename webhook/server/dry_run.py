"""The queue of dry runs. They take turns in a process of their own, since even a tiny one can cost seconds."""

import asyncio

from webhook import limits
from webhook.check.report import Assumptions
from webhook.server.dry_run_process import Worker
from webhook.server.dry_run_worker import Outcome
from webhook.server.transport import BusyError


class DryRuns:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting: list[int] = []  # their sizes, with the one that runs
        self._worker: Worker | None = None

    async def run(self, body: bytes, assume: Assumptions) -> Outcome:
        if not _has_room([*self._waiting, len(body)]):
            raise BusyError("too many dry runs are waiting; try again")
        self._waiting.append(len(body))
        try:
            async with asyncio.timeout(limits.DRY_RUN_WAIT_SECONDS) as patience, self._turn:
                patience.reschedule(None)
                if not (self._worker and self._worker.is_usable):
                    self._worker = await Worker.start()
                return await self._worker.run(body, assume)
        except TimeoutError:
            raise BusyError(
                f"other dry runs kept this one waiting {limits.DRY_RUN_WAIT_SECONDS} s; try again"
            ) from None
        finally:
            self._waiting.remove(len(body))


def _has_room(sizes: list[int]) -> bool:
    return (
        len(sizes) <= limits.DRY_RUNS_WAITING
        and sum(size > limits.SMALL_DRY_RUN_BYTES for size in sizes) <= limits.LARGE_DRY_RUNS_WAITING
        and sum(sizes) <= limits.BUFFERED_BYTES
    )
