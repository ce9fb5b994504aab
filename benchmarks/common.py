"""Measuring and printing."""

import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from devcluster import ROOT
from devcluster.process import Process
from devcluster.server import ACCELGATE

LAST_RELEASE = "3f920ab"


def programs_to_compare(folder: Path) -> dict[str, list[str]]:
    """The commands that run the last release and this tree."""
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE, "webhook"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {name: ["env", "-C", str(tree), *ACCELGATE] for name, tree in ((LAST_RELEASE, folder), ("now", ROOT))}


def resident_mib(process: Process, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{process.popen.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as docs/performance.md has it."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
