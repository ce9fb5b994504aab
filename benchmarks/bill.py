"""The bill for a mix of GPU jobs beside the real Karpenter, in four arms. docs/performance.md has the method."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.jobs import MINUTE, Job, floor, generated, read_jobs, strays
from benchmarks.replay import ARMS, Lane, Settings, replay
from devcluster.karpenter_build import karpenter_tools
from devcluster.tools import Unavailable
from webhook.capacity.instances import InstanceType, instance_table
from webhook.capacity.prices import dollars
from webhook.errors import InputError
from webhook.kube.times import parse_duration
from webhook.text import listed, quoted

_POOLS = ("g5", "g5.48xlarge")
_SEEDS = (101, 102, 103, 104, 105)  # packing was tuned on seeds below 100


def run(_folder: Path) -> None:
    main([])


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    try:
        pools = {names: types_named(names) for names in options.types or _POOLS}
        workloads = {names: _workloads(options, types) for names, types in pools.items()}
        karpenter_tools()
    except (InputError, Unavailable) as error:
        sys.exit(str(error))
    for names, types in pools.items():
        rows = {
            title: [Lane(f"{arm.namespace}-{number}", arm, jobs) for arm in ARMS]
            for number, (title, jobs) in enumerate(workloads[names].items())
        }
        # With consolidation each lane is a cluster, and one machine can run only a few.
        turns = list(rows.values()) if options.consolidate else [[lane for row in rows.values() for lane in row]]
        seconds = sum(max(job.arrives + job.seconds for lane in turn for job in lane.jobs) for turn in turns)
        minutes = seconds / options.speed / MINUTE + 2 * len(turns)
        print(f"replaying on {names}, which takes about {minutes:.0f} minutes", file=sys.stderr)
        for turn in turns:
            replay(turn, [it.name for it in types], Settings(options.speed, options.consolidate, options.remove_after))
        report(names, rows, types)


def _parser() -> argparse.ArgumentParser:
    def speed(text: str) -> float:
        if not 1 <= float(text) <= 1000:
            raise argparse.ArgumentTypeError("give a number from 1 to 1000")
        return float(text)

    def duration(text: str) -> float:
        if (seconds := parse_duration(text)) is None:
            raise argparse.ArgumentTypeError("give a duration such as 5m")
        return seconds

    parser = argparse.ArgumentParser(prog="python -m benchmarks.bill", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--jobs", metavar="FILE", help="a CSV file with the columns start, end, gpus, cpu and memory")
    source.add_argument("--seeds", type=int, nargs="+", default=_SEEDS, help="generate a list of jobs from each")
    parser.add_argument(
        "--types", action="append", help="a NodePool's types or families, with commas; one run for each"
    )
    parser.add_argument("--strays", action="store_true", help="add ten CPU pods that tolerate every taint")
    parser.add_argument("--consolidate", action="store_true", help="Karpenter's default, in place of WhenEmpty")
    parser.add_argument("--remove-after", type=duration, metavar="5m", help="remove a node that has been empty so long")
    parser.add_argument("--speed", type=speed, default=120, help="the jobs' seconds in a real one (120)")
    return parser


def types_named(names: str) -> list[InstanceType]:
    known = [it for it in instance_table().values() if it.vendor == "nvidia" and it.usd_per_hour and it.allocatable_mib]
    found: dict[str, InstanceType] = {}
    for name in map(str.strip, names.split(",")):
        if not (rows := {it.name: it for it in known if name in (it.name, it.name.partition(".")[0])}):
            raise InputError(f"--types: {quoted(name)} is no NVIDIA type or family with a known price; try g5")
        found |= rows
    return list(found.values())


def _workloads(options: argparse.Namespace, types: Sequence[InstanceType]) -> dict[str, list[Job]]:
    def with_strays(jobs: list[Job], seed: int) -> list[Job]:
        return jobs + strays(seed) if options.strays else jobs

    if options.jobs:
        return {"your jobs": with_strays(read_jobs(options.jobs, types), 0)}
    workloads = {f"seed {seed}": with_strays(generated(seed), seed) for seed in options.seeds}
    try:
        for jobs in workloads.values():
            floor(jobs, types)
    except ValueError:
        raise InputError(f"--types: some jobs fit on none of {listed(it.name for it in types)}; add a larger") from None
    return workloads


def report(title: str, rows: dict[str, list[Lane]], types: Sequence[InstanceType]) -> None:
    """Each row has one list of jobs, and a lane for each arm."""
    floors = [floor(row[0].jobs, types) for row in rows.values()]
    arms = list(zip(*rows.values(), strict=True))
    print_table(
        f"The bill on {title}",
        ["jobs", "floor", *(lanes[0].arm.title for lanes in arms)],
        [
            [name, dollars(least), *(dollars(lane.dollars) for lane in row)]
            for (name, row), least in zip(rows.items(), floors, strict=True)
        ],
    )
    print_table(
        "Means, with the range",
        ["arm", "bill", "of no webhook's", "of the floor", "started", "median wait", "mean wait", "evictions"],
        [_summary(lanes, [lane.dollars for lane in arms[0]], floors) for lanes in arms],
    )
    lanes = [lane for row in rows.values() for lane in row]
    lags, empty_for = sorted(it for lane in lanes for it in lane.lags), [it for lane in lanes for it in lane.empty_for]
    print(
        f"\nIn the jobs' time, a node stood empty for a median of {statistics.median(empty_for) / MINUTE:.0f} min."
        f" The replay was late by a median of {statistics.median(lags):.0f} s,"
        f" and {lags[len(lags) * 99 // 100]:.0f} s at the 99th percentile. A lower --speed shortens both.",
        flush=True,
    )


def _summary(lanes: Sequence[Lane], unguarded: list[float], floors: list[float]) -> list[object]:
    bills, waits = [lane.dollars for lane in lanes], [wait for lane in lanes for wait in lane.waits]
    return [
        lanes[0].arm.title,
        dollars(statistics.mean(bills)),
        ratio(bills, unguarded),
        ratio(bills, floors),
        f"{len(waits)} of {sum(len(lane.jobs) for lane in lanes)}",
        f"{statistics.median(waits):.1f} s",
        f"{statistics.mean(waits):.0f} s",
        sum(lane.evictions for lane in lanes),
    ]


def ratio(bills: list[float], others: list[float]) -> str:
    """Of the means, and the range of the single ratios."""
    each = [bill / other for bill, other in zip(bills, others, strict=True)]
    spread = f" ({min(each):.2f} to {max(each):.2f})" if min(each) < max(each) else ""
    return f"{sum(bills) / sum(others):.2f}{spread}"


if __name__ == "__main__":
    main(sys.argv[1:])
