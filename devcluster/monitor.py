"""The chart's monitor, run as its pod would be."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from devcluster.process import free_port, wait_for
from devcluster.release import NAME, NAMESPACE, Release
from devcluster.server import Server


class MonitorServer(Server):
    def __init__(self, arguments: Sequence[object], log: Path, program: Sequence[object]) -> None:
        self.tls_port = free_port()
        super().__init__([*arguments, f"--tls-port={self.tls_port}"], log, program=program)


@contextlib.contextmanager
def running_monitor(release: Release, *more: str) -> Iterator[MonitorServer]:
    """With the rendered arguments and its own ServiceAccount's token, once it has a report or asks for a login."""
    deployment = release.plane.call("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{NAME}-monitor")
    spec, log = deployment["spec"]["template"]["spec"], release.plane.folder / f"monitor-{free_port()}.log"
    arguments, program = [*spec["containers"][0]["args"], *more], release.in_pod(spec["serviceAccountName"])
    with MonitorServer(arguments, log, program) as monitor:
        monitor.wait_until_ready("/healthz" if "--no-trust-loopback" in arguments else "/report")
        yield monitor


def why_not_evicted(monitor: Server, node: str, words: str) -> str:
    """Waits until the report gives a reason with these words."""
    reasons = [""]

    def said() -> bool:
        rows = monitor.http.get("/report").json().get("nodes", ())
        reasons[0] = next((row["eviction"]["whyNot"] or "" for row in rows if row["name"] == node), "")
        return monitor.check_alive() and words in reasons[0]

    try:
        wait_for(said, f"the reason {words!r}")
    except TimeoutError as error:
        raise TimeoutError(f"{error}; it says {reasons[0]!r}\n{monitor.log.read_text()[-1000:]}") from None
    return reasons[0]
