"""Measuring and printing."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from devcluster.process import Process


def resident_mib(process: Process, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{process.popen.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as docs/performance.md has it."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
