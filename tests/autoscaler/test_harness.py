"""The harness itself: what it asks of the machine, and what it opens on it."""

import contextlib
import socket
import sys
from pathlib import Path

import pytest

from devcluster.karpenter_build import KARPENTER
from devcluster.tools import Unavailable

_LISTEN = "0A"


def listening_addresses(pid):
    """As the kernel writes them, in hexadecimal."""
    process, sockets = Path(f"/proc/{pid}"), set()
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    rows = [line.split() for table in process.glob("net/tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == _LISTEN and f"socket:[{row[9]}]" in sockets}


def test_karpenter_listens_on_loopback_only(shared_cluster):
    karpenter = shared_cluster.karpenter
    loopback = int.from_bytes(socket.inet_aton("127.0.0.1"), sys.byteorder)
    expected = {f"{loopback:08X}:{port:04X}" for port in (karpenter.metrics_port, karpenter.health_port)}
    assert listening_addresses(karpenter.popen.pid) == expected


@pytest.mark.parametrize(("version", "said"), [(None, "there is no go on the PATH"), ("go1.9.7", "PATH has go1.9.7")])
def test_a_missing_or_old_go_is_said_in_one_line(version, said, tmp_path, monkeypatch):
    if version:
        (tmp_path / "go").write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / "go").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match=rf"^building Karpenter .* needs Go [\d.]+ or newer, .*{said}$"):
        KARPENTER.check_go()
