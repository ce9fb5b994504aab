"""Installs programs from conda-forge under .tools/, with nothing but Python."""

import asyncio
import os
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


def kubernetes_tools() -> Path:
    # Older clusters get Helm 3, so that both ways of applying a release are tested.
    helm = f"kubernetes-helm={4 if MINOR >= 32 else 3}"
    return install(
        f"kubernetes-{KUBERNETES}", f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", helm, "etcd"
    )
