"""Builds and pushes images without a container engine."""

import contextlib
import json
import os
import resource
import shlex
import shutil
import ssl
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from devcluster.tools import install, unpack_debian

STAND_IN = "stand-in"  # as a base image: one that is made here, for a machine that reaches no registry
# conda-forge's Python is built for an old C library. It lacks this call, with which the server keeps its key in memory.
_MEMFD = "import ctypes, os\nos.memfd_create = lambda name: ctypes.CDLL(None).memfd_create(name.encode(), 1)\n"


def is_loopback(reference: str) -> bool:
    """Only a registry on this machine is spoken to without TLS."""
    return reference.partition("/")[0].partition(":")[0] in ("127.0.0.1", "localhost")


def _programs() -> Path:
    return install("buildah", "buildah", "netavark")


def _python() -> Path:
    return install("python-3.12", "python=3.12").parent


def _debian() -> Path:
    return unpack_debian("base", "libc6", "busybox").parents[1]


def install_build_tools() -> None:
    """Ahead of builds that run side by side, which would each install them."""
    for installed in (_programs, _python, _debian):
        installed()


def _settings(prefix: Path) -> str:
    # By default it raises these limits, which not every root may do.
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    present = ["{}={}:{}".format(name, *resource.getrlimit(limit)) for name, limit in limits.items()]
    # It won't start without finding netavark, though it sets up no network here.
    helpers = [str(it.parent) for it in prefix.rglob("netavark")]
    return f"containers.default_ulimits = {json.dumps(present)}\nengine.helper_binaries_dir = {json.dumps(helpers)}\n"


class Buildah:
    def __init__(self, folder: Path) -> None:
        self.folder, programs = folder, _programs()
        self.command = [
            f"{programs}/buildah",
            f"--root={folder}/root",
            f"--runroot={folder}/run",
            "--storage-driver=vfs",
        ]
        (folder / "containers.conf").write_text(_settings(programs.parent))
        self.environment = os.environ | {"CONTAINERS_CONF": f"{folder}/containers.conf", "TMPDIR": str(folder)}
        self._trust = f"--signature-policy={programs.parent}/etc/containers/policy.json"

    def run(self, *arguments: object) -> str:
        """Returns what it printed. Its errors go to the terminal."""
        command = [*self.command, *map(str, arguments)]
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, env=self.environment
        ).stdout.strip()

    def build(self, tree: Path, name: str, base_image: str | None, *flags: str) -> None:
        if base_image:
            flags += (f"--build-arg=BASE_IMAGE={self.stand_in() if base_image == STAND_IN else base_image}",)
        flags += tuple(shlex.split(os.environ.get("BUILD_FLAGS", "")))
        # With chroot isolation it needs no container runtime.
        self.run("build", self._trust, "--isolation=chroot", f"--tag={name}", *flags, tree)

    def container(self, image: str) -> str:
        return self.run("from", self._trust, image)

    def save(self, image: str, archive: Path, name: str) -> None:
        """As a file for `docker load`."""
        self.run("push", self._trust, "--quiet", image, f"docker-archive:{archive}:{name}")

    def push(self, images: list[str], reference: str) -> str:
        """As one image with an entry for each platform. Returns its digest."""
        index, digest = self.run("manifest", "create", f"{images[0]}-index", *images), self.folder / "digest"
        flags = ["--quiet", "--all", f"--digestfile={digest}", f"--tls-verify={not is_loopback(reference)}"]
        self.run("manifest", "push", self._trust, *flags, index, f"docker://{reference}")
        return digest.read_text()

    def stand_in(self) -> str:
        """Like python:3.12-slim, from Debian's C library and BusyBox and conda-forge's Python. For tests only."""
        root = self._small_system()
        python = _python()
        unused = shutil.ignore_patterns("include", "share", "*.a", "test", "idlelib", "tcl8*", "tk8*", "site-packages")
        shutil.copytree(python, root / "usr/local", symlinks=True, ignore=unused)
        (root / "usr/local/lib/python3.12/sitecustomize.py").write_text(_MEMFD)
        if trusted := ssl.get_default_verify_paths().cafile:  # for a package mirror with a private CA
            shutil.copy(trusted, root / "etc/trusted.pem")
            (root / "etc/pip.conf").write_text("[global]\ncert = /etc/trusted.pem\n")
        return self._commit(root, STAND_IN, "--env=PATH=/usr/local/bin:/usr/bin")

    def sleeper(self) -> str:
        """What containerd runs to hold a pod's namespaces."""
        return self._commit(self._small_system(), "sleeper", '--entrypoint=["/bin/sleep", "2147483647"]')

    def _small_system(self) -> Path:
        root, debian = Path(tempfile.mkdtemp(dir=self.folder)), _debian()
        for name in ("bin", "lib", "lib64"):
            for source in filter(Path.is_dir, (debian / name, debian / "usr" / name)):
                unused = shutil.ignore_patterns("gconv")
                shutil.copytree(source, root / "usr" / name, symlinks=True, dirs_exist_ok=True, ignore=unused)
            (root / name).symlink_to(f"usr/{name}")
        for program in ("sh", "id", "rm", "sleep"):
            (root / "usr/bin" / program).symlink_to("busybox")
        for name in ("etc", "tmp"):
            (root / name).mkdir()
        return root

    def _commit(self, root: Path, name: str, *settings: str) -> str:
        container = self.container("scratch")
        self.run("copy", "--quiet", container, root, "/")
        self.run("config", *settings, container)
        self.run("commit", self._trust, "--quiet", "--rm", container, name)
        return f"localhost/{name}"


@contextlib.contextmanager
def buildah() -> Iterator[Buildah]:
    """With storage of its own, which leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="accelgate-image-") as folder:
        builder = Buildah(Path(folder))
        try:
            yield builder
        finally:  # without root, the files belong to ids that only buildah can act as
            builder.run("rm", "--all")
            builder.run("rmi", "--all", "--force")
