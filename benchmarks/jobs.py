"""The jobs that the bill's benchmark replays: generated from a seed, or read from a user's CSV file."""

import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from webhook.capacity.instances import InstanceType
from webhook.documents.table import read_table
from webhook.errors import InputError
from webhook.kube.quantity import parse_quantity
from webhook.kube.times import timestamp
from webhook.text import listed, quoted

MINUTE, HOUR, MIB = 60, 3600, 2**20

_WINDOW, _JOBS, _STRAYS = 10 * HOUR, 100, 10
_SHORTEST = 5 * MINUTE
_FOR_EACH_GPU = ((3.0, 12288.0), (6.0, 24576.0), (10.0, 40960.0))  # cores and MiB; the first is the default
_FOR_A_STRAY = 0.25, 512
_SECONDS = re.compile(r"[0-9]{1,10}(\.[0-9]*)?")
_COUNT = re.compile(r"[0-9]{1,3}(\.0*)?")


class Job(NamedTuple):
    arrives: float  # seconds after the first
    seconds: float
    gpus: int  # a job with none is a stray: it tolerates every taint
    cpus: float
    mib: float


def generated(seed: int) -> list[Job]:
    """A fifth of the jobs take several GPUs, and a fifth of the others are services. All end within ten hours."""
    chance = random.Random(seed)

    def job() -> Job:
        if chance.random() < 0.2:
            gpus, seconds = chance.choice((2, 2, 4, 4, 8)), chance.lognormvariate(math.log(45 * MINUTE), 1)
        elif chance.random() < 0.2:
            gpus, seconds = 1, chance.uniform(3 * HOUR, 8 * HOUR)
        else:
            gpus, seconds = 1, chance.lognormvariate(math.log(20 * MINUTE), 1)
        cpus, mib = chance.choice(_FOR_EACH_GPU)
        return Job(*_within_the_window(chance, seconds), gpus, gpus * cpus, gpus * mib)

    return sorted(job() for _ in range(_JOBS))


def strays(seed: int) -> list[Job]:
    chance = random.Random(f"strays {seed}")
    return [Job(*_within_the_window(chance, chance.uniform(HOUR, 6 * HOUR)), 0, *_FOR_A_STRAY) for _ in range(_STRAYS)]


def _within_the_window(chance: random.Random, seconds: float) -> tuple[float, float]:
    arrives = chance.uniform(0, _WINDOW - _SHORTEST)
    return arrives, min(max(seconds, _SHORTEST), _WINDOW - arrives)


def floor(jobs: Iterable[Job], types: Sequence[InstanceType]) -> float:
    """In dollars: each GPU job pays for its share of the node on which that share is cheapest."""
    return sum(min(_hourly_shares(job, types)) * job.seconds / HOUR for job in jobs if job.gpus)


def _hourly_shares(job: Job, types: Sequence[InstanceType]) -> list[float]:
    return [share * (row.usd_per_hour or 0) for row in types if (share := _share_of(row, job)) <= 1]


def _share_of(row: InstanceType, job: Job) -> float:
    sizes = (job.gpus, row.devices), (job.cpus * 1000, row.allocatable_millicpus), (job.mib, row.allocatable_mib)
    return max(asked / offered if offered else math.inf for asked, offered in sizes if asked)


def read_jobs(source: str, types: Sequence[InstanceType]) -> list[Job]:
    jobs, kinds_of_time = [], set()
    for line, row in read_table(source, ("start", "end", "gpus")):
        try:
            jobs.append(job := _job_of(row))
            kinds_of_time |= {bool(_SECONDS.fullmatch(row[column])) for column in ("start", "end")}
            if len(kinds_of_time) > 1:
                raise InputError("start, end: the file has both dates and seconds; write all times one way")
            if not _hourly_shares(job, types):
                raise InputError(f"the job fits on none of {listed(it.name for it in types)}; give others with --types")
        except InputError as error:
            raise InputError(f"{source}:{line}: {error}") from None
    if not any(job.gpus for job in jobs):
        raise InputError(f"{source}: no job asks for a GPU; add a line such as 0,3600,1")
    first = min(job.arrives for job in jobs)
    return sorted(job._replace(arrives=job.arrives - first) for job in jobs)


def _job_of(row: dict[str, str]) -> Job:
    def cell(column: str, parse: Callable[[str], float | None], wanted: str) -> float:
        if (value := parse(row.get(column, ""))) is None:
            raise InputError(f"{column}: {quoted(row.get(column, ''))} is not {wanted}")
        return value

    start, end = (cell(it, _time, "a time such as 2030-12-31T18:00:00Z, or seconds") for it in ("start", "end"))
    if end < start:
        raise InputError("end: is before start; swap them")
    gpus = int(cell("gpus", lambda text: float(text) if _COUNT.fullmatch(text) else None, "a whole number"))
    cpus, mib = (gpus * amount for amount in _FOR_EACH_GPU[0]) if gpus else _FOR_A_STRAY
    if row.get("cpu"):
        cpus = cell("cpu", lambda text: _quantity(text, 0.001), "an amount such as 4 or 500m")
    if row.get("memory"):
        mib = cell("memory", lambda text: _quantity(text, MIB), "an amount with a unit, such as 16Gi") / MIB
    return Job(start, end - start, gpus, cpus, mib)


def _time(text: str) -> float | None:
    return float(text) if _SECONDS.fullmatch(text) else timestamp(text)


def _quantity(text: str, least: float) -> float | None:
    try:
        return amount if (amount := parse_quantity(text)) >= least else None
    except InputError:
        return None
