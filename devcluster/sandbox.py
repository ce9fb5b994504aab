"""Linux namespaces in which a kubelet and containerd can be root without being able to change the machine.

Their root is an unprivileged id outside. Their network has no way out, and all that they write is in memory.
"""

import contextlib
import getpass
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from devcluster.tools import Unavailable

_IDS = 65536
_UNUSED_ID = 1_900_000_000  # above the ranges that useradd and systemd hand out
_NAMESPACES = ("--user", "--net", "--mount", "--uts", "--ipc", "--pid")
_PATH = "/opt/node/bin:/opt/containerd/bin:/opt/containerd/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_PREPARE = """
for folder in /run /var/lib /var/log /opt /tmp; do mount -t tmpfs tmpfs $folder; done
mount --make-rshared /
ip link set lo up
"""
_TRY_OVERLAY = "cd /tmp; mkdir a b c d; mount -t overlay -o userxattr,lowerdir=a,upperdir=b,workdir=c overlay d"


class Sandbox:
    def __init__(self, pid: int) -> None:
        self.pid = pid

    def command(self, *arguments: object) -> list[str]:
        """Runs as the sandbox's root."""
        is_inside = Path(f"/proc/{self.pid}/ns/user").samefile("/proc/self/ns/user")  # and can't enter it again
        enter = ["nsenter", f"--target={self.pid}", *(it for it in _NAMESPACES if not (it == "--user" and is_inside))]
        return [*enter, "env", "--ignore-environment", f"PATH={_PATH}", *map(str, arguments)]

    def on_its_network(self, *arguments: object) -> list[str]:
        """Runs as the caller, with the caller's files."""
        as_owner = ["--user", "--preserve-credentials"] if os.geteuid() else []
        return ["nsenter", f"--target={self.pid}", "--net", *as_owner, *map(str, arguments)]

    def shell(self, script: str, stdin: bytes = b"") -> None:
        done = subprocess.run(self.command("sh", "-ec", script), input=stdin, capture_output=True, check=False)
        if done.returncode:
            raise Unavailable(f"in a user namespace, {done.stderr.decode().strip()}")

    def write(self, path: str, text: str) -> None:
        self.shell(f"mkdir -p {Path(path).parent}; cat > {path}", text.encode())

    def copy_in(self, folder: Path, path: str) -> None:
        """Its root may have no right to read the checkout."""
        archive = subprocess.check_output(["tar", "-cC", folder, "."])
        self.shell(f"mkdir -p {path}; tar -xC {path} --no-same-owner", archive)


@contextlib.contextmanager
def sandbox() -> Iterator[Sandbox]:
    """Raises Unavailable with what the machine lacks."""
    _check_programs()
    # The shell is process 1 inside, and ends when this process does, however that ends. All else ends with it.
    first = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "bash", "-c", "echo started; read"]
    pipe = subprocess.PIPE
    with subprocess.Popen(first, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, cwd="/", text=True) as outer:
        assert outer.stdout
        if (said := outer.stdout.readline().strip()) != "started":
            raise Unavailable(
                f"user namespaces are not allowed ({said}). Look at the sysctls user.max_user_namespaces and "
                "kernel.apparmor_restrict_unprivileged_userns, or in a container at its seccomp profile"
            )
        made = Sandbox(int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text()))
        _map_ids(made.pid, "uid", os.getuid())
        _map_ids(made.pid, "gid", os.getgid())
        made.shell(_PREPARE)
        for feature, script in (
            (
                "bridge and veth",
                "for kind in bridge veth; do ip link add name try type $kind; ip link del dev try; done",
            ),
            ("overlayfs for unprivileged users (Linux 5.11)", _TRY_OVERLAY),
        ):
            try:
                made.shell(script)
            except Unavailable as error:
                raise Unavailable(f"the kernel lacks {feature}: {error}") from None
        yield made


def _check_programs() -> None:
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    packages = {"unshare": "util-linux", "nsenter": "util-linux", "mount": "mount", "ip": "iproute2"}
    packages |= {"newuidmap": "uidmap"} if os.geteuid() else {}
    if missing := {package for program, package in packages.items() if not shutil.which(program, path=_PATH)}:
        raise Unavailable(f"install {' and '.join(sorted(missing))}")


def _map_ids(pid: int, kind: str, own: int) -> None:
    if not os.geteuid():
        try:
            Path(f"/proc/{pid}/{kind}_map").write_text(f"0 {_UNUSED_ID} {_IDS}")
        except OSError as error:
            raise Unavailable(f"root may not map ids here ({error.strerror}), as in a rootless container") from None
        return
    user, ranges = getpass.getuser(), Path(f"/etc/sub{kind}")
    for line in ranges.read_text().splitlines() if ranges.exists() else ():
        match line.split(":"):
            case [name, start, count] if name in (user, str(os.getuid())) and int(count) >= _IDS:
                subprocess.run([f"new{kind}map", str(pid), "0", str(own), "1", "1", start, str(_IDS - 1)], check=True)
                return
    raise Unavailable(f"{ranges} gives {user} no range of {_IDS:,} ids. Add one with usermod --add-sub{kind}s")
