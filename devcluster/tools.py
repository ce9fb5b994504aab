"""Installs programs under .tools/, without root: from conda-forge with nothing but Python, or else from apt."""

import asyncio
import os
import subprocess
import tempfile
from pathlib import Path

from devcluster import ROOT

KUBERNETES = os.environ.get("KUBERNETES", "1.34")
MINOR = int(KUBERNETES.split(".")[1])


class Unavailable(Exception):
    pass


def install(name: str, *packages: str) -> Path:
    """Returns the folder with the programs."""
    prefix = ROOT / ".tools" / name
    if not (prefix / "complete").exists():
        try:
            asyncio.run(_install(prefix, packages))
        except Exception as error:  # rattler's errors have no common base
            raise Unavailable(f"can't install {', '.join(packages)}: {str(error).splitlines()[0]}") from error
        (prefix / "complete").touch()
    return prefix / "bin"


async def _install(prefix: Path, packages: tuple[str, ...]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def unpack_debian(name: str, *packages: str) -> Path:
    """Returns the folder with the programs. Nothing that they depend on is fetched, and none of their scripts runs."""
    prefix = ROOT / ".tools" / name
    if not (prefix / "complete").exists():
        prefix.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix="accelgate-apt-") as folder:
                for archive in _download(Path(folder), packages):
                    _run(Path(folder), "dpkg-deb", "--extract", archive, prefix)
        except (OSError, Unavailable) as error:
            raise Unavailable(f"can't install {', '.join(packages)} with apt: {error}") from error
        (prefix / "complete").touch()
    return prefix / "usr" / "bin"


def _download(folder: Path, packages: tuple[str, ...]) -> list[Path]:
    try:
        _run(folder, "apt-get", "download", *packages)
    except Unavailable:  # the machine's lists are old or absent, and only root may renew them
        (folder / "lists" / "partial").mkdir(parents=True)
        own_lists = ("-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}")
        _run(folder, "apt-get", *own_lists, "update")
        _run(folder, "apt-get", *own_lists, "download", *packages)
    return list(folder.glob("*.deb"))


def _run(folder: Path, *command: str | Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Unavailable(done.stderr.strip().rpartition("\n")[2])


def prometheus_tools() -> Path:
    """`prometheus` and `promtool`. conda-forge's package lacks the second."""
    programs = unpack_debian("prometheus", "prometheus")
    if not (programs / "promtool").exists():  # newer releases of Debian and Ubuntu pack it apart
        (programs / "promtool").symlink_to(
            os.path.relpath(unpack_debian("promtool", "promtool") / "promtool", programs)
        )
    return programs


def kubernetes_tools() -> Path:
    # Older clusters get Helm 3, so that both ways of applying a release are tested.
    helm = f"kubernetes-helm={4 if MINOR >= 32 else 3}"
    return install(
        f"kubernetes-{KUBERNETES}", f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", helm, "etcd"
    )
