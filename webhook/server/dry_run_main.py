"""The process that does dry runs, for as long as the server keeps its standard input open."""

import gc
import os
import pickle
import signal
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from webhook import limits
from webhook.check.report import Assumptions
from webhook.errors import InputError, LimitError, ReportedBug
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.server.dry_run_messages import LENGTH, OUT_OF_MEMORY, Changes, Job, framed
from webhook.server.dry_run_worker import Outcome, dry_run
from webhook.text import brief

_CHECK_SECONDS = 0.05
_LONGEST_ERROR = 2_000  # the server encodes it


def _messages(stream: BinaryIO) -> Iterator[object]:
    while len(head := stream.read(LENGTH.size)) == LENGTH.size:
        [size] = LENGTH.unpack(head)
        if len(data := stream.read(size)) == size:
            yield pickle.loads(data)  # from the server that started this process


def _write(data: bytes) -> None:
    # With PYTHONUNBUFFERED, sys.stdout would stop short where the timer interrupts it.
    with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) as output:
        output.write(data)


def _outcome(job: Job, policy: Policy, known: dict[str, dict[str, Any]]) -> Outcome | Exception:
    gc.disable()  # parsing a large manifest would set off collection after collection
    try:
        # A copy, since the request's own nodes and claims go into it.
        snapshot = Snapshot({kind: summaries.copy() for kind, summaries in known.items()})
        return dry_run(job.body, Assumptions(policy, snapshot, job.namespace, job.toleration_plugin))
    except InputError as error:
        return (LimitError if isinstance(error, LimitError) else InputError)(brief(error, _LONGEST_ERROR))
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except Exception as error:
        return ReportedBug(type(error).__name__, traceback.format_tb(error.__traceback__))
    finally:
        gc.enable()


def _resident_bytes() -> int:
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _give_way_to(server: int) -> None:
    """The server shares its cores and its container's memory limit with this process."""

    def check(*_: object) -> None:
        if os.getppid() != server:  # in the middle of a job, nothing notices that standard input is closed
            os._exit(0)
        if _resident_bytes() > limits.DRY_RUN_MEMORY:  # an rlimit would count what orjson reserves and never uses
            os._exit(OUT_OF_MEMORY)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes, and the server finishes its requests
    if sys.platform != "win32":
        os.nice(19)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS, _CHECK_SECONDS)


def main() -> None:
    _give_way_to(int(sys.argv[1]))
    gc.freeze()
    policy: Policy | None = None
    known: dict[str, dict[str, Any]] = defaultdict(dict)
    for message in _messages(sys.stdin.buffer):
        match message:
            case Policy():
                policy = message
            case Changes(kind, summaries):
                known[kind] = {key: it for key, it in (known[kind] | summaries).items() if it is not None}
            case Job() if policy:
                _write(framed(_outcome(message, policy, known)))
    os._exit(0)  # Python's own exit would drop the handler while the timer still runs


if __name__ == "__main__":
    main()
