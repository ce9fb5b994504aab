"""wrk on one core, against a server on the other."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from devcluster.tools import install
from webhook.kube import Json

CONNECTIONS = 16


class Run(NamedTuple):
    requests: int
    per_second: float
    p50_ms: float
    p99_ms: float


def bench_tools() -> Path:
    return install("bench", "opa", "wrk")


def on_core(position: int) -> list[str]:
    return ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[position])]


def write_body(review: Json, path: Path) -> Path:
    """With a mark that load.lua replaces in each request."""
    request = review["request"]
    pod = request["object"] | {"metadata": request["object"]["metadata"] | {"generateName": "pod-@@-"}}
    path.write_text(
        json.dumps(
            review | {"request": request | {"uid": "0f3c1a52-7b7e-4c0e-9d1a-@@", "object": pod}}, separators=(",", ":")
        )
    )
    return path


def hammer(url: str, body: Path, seconds: int) -> Run:
    script = Path(__file__).with_name("load.lua")
    command = [
        *on_core(1),
        f"{bench_tools()}/wrk",
        "-t1",
        f"-c{CONNECTIONS}",
        f"-d{seconds}s",
        f"-s{script}",
        url,
        "--",
        str(body),
    ]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    requests, duration, p50, p99, errors = map(float, output.splitlines()[-1].split())
    if errors:
        raise RuntimeError(f"{errors:.0f} requests to {url} failed")
    return Run(int(requests), requests / duration * 1e6, p50 / 1000, p99 / 1000)
