"""Child processes that end when their owner does."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

_handed_out: set[int] = set()


def free_port() -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port: int = listener.getsockname()[1]
        if port not in _handed_out:
            _handed_out.add(port)
            return port


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return result


def clean_environment() -> dict[str, str]:
    """Without the ambient cluster, proxy or accelgate settings."""
    ambient = ("KUBERNETES_", "ACCELGATE_", "HELM_", "ETCD_")
    kept = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(ambient) and not key.lower().endswith("_proxy")
    }
    return kept | {"KUBECONFIG": os.devnull}


class Process:
    def __init__(self, command: Sequence[object], log: Path) -> None:
        self.command, self.log = [str(part) for part in command], log
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as output:
            self.popen = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=clean_environment()
            )

    def check_alive(self) -> bool:
        if self.popen.poll() is not None:
            raise RuntimeError(f"{Path(self.command[0]).name} ended:\n{self.log.read_text()[-2000:]}")
        return True

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
