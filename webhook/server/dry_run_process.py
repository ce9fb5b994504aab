"""The process that does dry runs, for as long as the server keeps its standard input open.

Even a tiny manifest can cost seconds, so the process that admits pods never reads one.
"""

import copy
import gc
import os
import pickle
import signal
import struct
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from webhook import limits
from webhook.check.report import Assumptions, judge_all
from webhook.documents.objects import objects_in
from webhook.documents.reader import read_documents
from webhook.errors import InputError, LimitError, ReportedBug
from webhook.kube import dig
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.review import BOTH, decide_request, encode, read_review, respond
from webhook.text import brief

ANSWER_LENGTH = struct.Struct("!I")
OUT_OF_MEMORY = 3  # an exit status

_NICENESS = 5  # on a shared core, admission gets three quarters of the time
_CHECK_SECONDS = 0.05
_LONGEST_ERROR = 2_000
_MOST_WARNINGS = 100


class Job(NamedTuple):
    body: bytes
    options: dict[str, Any]  # the fields of `Assumptions` that the request sets


class Answer(NamedTuple):
    status: int
    body: bytes
    verdicts: list[str]


def dry_run(body: bytes, assume: Assumptions) -> Answer:
    warnings: list[str] = []
    documents = read_documents(body, "request", bounded=True, warnings=warnings)
    if not documents:
        raise InputError("the body is empty; send a manifest, as in: curl --data-binary @pod.yaml")
    if len(documents) == 1 and dig(documents[0].value, "kind") == "AdmissionReview":
        request = read_review(documents[0].value)
        if request.pod is None:
            return Answer(200, encode({"uid": request.uid, "allowed": True}), [])
        decision = decide_request(request, request.pod, assume.policy, assume.snapshot, assume.mode)
        return Answer(200, encode(respond(request.uid, decision, BOTH, assume.mode)), [decision.verdict])

    inputs = objects_in(documents)
    too_many = LimitError(f"more than {limits.DOCUMENTS:,} documents or pods; send fewer at a time")
    if len(inputs.objects) > limits.DOCUMENTS:
        raise too_many
    # Each result is encoded at once, since a short template can stand for a large pod.
    results, verdicts, size = [], [], 0
    for result in judge_all(inputs, assume):
        results.append(orjson.Fragment(encoded := orjson.dumps(result.as_json())))
        verdicts.append(result.verdict.value)
        size += len(encoded)
        if len(results) > limits.DOCUMENTS:
            raise too_many
        if size > limits.REPORT_BYTES:
            raise LimitError(f"the report is larger than {limits.REPORT_BYTES // limits.MIB} MiB; send less at a time")
    detail = {"detail": inputs.errors[0]} if inputs.errors else {}
    report = {**detail, "results": results, "errors": inputs.errors, "warnings": warnings[:_MOST_WARNINGS]}
    return Answer(400 if detail else 200, orjson.dumps(report), verdicts)


def _answer_or_error(job: Job, policy: Policy, snapshot: Snapshot) -> Answer | Exception:
    gc.disable()  # parsing a large manifest would set off collection after collection
    try:
        # A copy, since the request's own nodes and claims go into it.
        return dry_run(job.body, Assumptions(policy, copy.copy(snapshot), **job.options))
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


def _give_way_to(server_pid: int) -> None:
    """The server shares its cores and its container's memory limit with this process."""

    def check(*_: object) -> None:
        if os.getppid() != server_pid:  # in the middle of a job, nothing notices that standard input is closed
            os._exit(0)
        if _resident_bytes() > limits.DRY_RUN_MEMORY:  # an rlimit would count what orjson reserves and never uses
            os._exit(OUT_OF_MEMORY)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes, and the server finishes its requests
    if sys.platform != "win32":
        os.nice(_NICENESS)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS, _CHECK_SECONDS)


def main(server_pid: int) -> None:
    _give_way_to(server_pid)
    gc.freeze()
    policy, snapshot = Policy(), Snapshot()
    while True:
        try:
            message = pickle.load(sys.stdin.buffer)  # from the server that started this process
        except (EOFError, pickle.UnpicklingError):
            os._exit(0)  # Python's own exit would drop the handler while the timer still runs
        if isinstance(message, Policy):
            policy = message
        elif isinstance(message, Snapshot):
            snapshot = message
        else:
            answer = pickle.dumps(_answer_or_error(message, policy, snapshot))
            # With PYTHONUNBUFFERED, sys.stdout would stop short where the timer interrupts it.
            with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) as output:
                output.write(ANSWER_LENGTH.pack(len(answer)) + answer)
