"""Builds Karpenter with its kwok provider under .tools/, with the Go on the PATH."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from devcluster import ROOT
from devcluster.tools import Unavailable

VERSION = "1.14.1"
PROGRAM = "karpenter"
_MODULE = f"sigs.k8s.io/karpenter@v{VERSION}"
# The module's own go.sum is covered by this, and pins everything else.
_CHECKSUM = "h1:GjqvOHLjl2+OXM0ti5VEZSQuvcitB0pETd8zdChXEtI="
_OLDEST_GO = "1.26.6"
_CRDS = ("pkg/apis/crds", "kwok/apis/crds")
# Unoptimised: the build takes far longer than any test keeps Karpenter busy.
_QUICK_BUILD = ("-trimpath", "-buildvcs=false", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w")


def karpenter_tools() -> Path:
    """Returns the folder with the program and its `crds`."""
    prefix = ROOT / ".tools" / f"karpenter-{VERSION}"
    if not (prefix / "complete").exists():
        check_go()
        print(f"Building Karpenter {VERSION}, once. It takes a few minutes.", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="accelgate-") as folder:
            _build(_fetch(Path(folder)), prefix)
        (prefix / "complete").touch()
    return prefix


def check_go() -> None:
    needed = f"building Karpenter {VERSION} needs Go {_OLDEST_GO} or newer"
    if not shutil.which("go"):
        raise Unavailable(f"{needed}, and there is no go on the PATH")
    found = _go(ROOT, "env", "GOVERSION").strip()
    if _numbers(found) < _numbers(_OLDEST_GO):
        raise Unavailable(f"{needed}, and the PATH has {found or 'an older one'}")


def _numbers(version: str) -> list[int]:
    match = re.search(r"\d+(\.\d+)+", version)
    return [int(part) for part in match[0].split(".")] if match else []


def _go(folder: Path, *arguments: str) -> str:
    environment = os.environ | {"GOTOOLCHAIN": "local", "GOWORK": "off", "CGO_ENABLED": "0"}
    done = subprocess.run(["go", *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Unavailable(f"go {arguments[0]} failed: {done.stderr.strip().rpartition(os.linesep)[2]}")
    return done.stdout


def _fetch(folder: Path) -> Path:
    """A copy of the source that can be changed: Go's module cache is read-only."""
    _go(folder, "mod", "download", _MODULE)  # with -json, an error is not on standard error
    module = json.loads(_go(folder, "mod", "download", "-json", _MODULE))
    if module["Sum"] != _CHECKSUM:
        raise Unavailable(f"{_MODULE} has the checksum {module['Sum']}, not {_CHECKSUM}")
    return Path(shutil.copytree(module["Dir"], folder / "source", copy_function=shutil.copyfile))


def _listen_on_loopback(source: Path) -> None:
    """The only change to Karpenter. It has flags for its metrics and health ports, but none for their address."""
    file, everywhere = source / "pkg/operator/operator.go", 'fmt.Sprintf(":%d"'
    text = file.read_text()
    if text.count(everywhere) != 2:
        raise Unavailable(f"can't find the two addresses that Karpenter listens on in {file.name}")
    file.write_text(text.replace(everywhere, 'fmt.Sprintf("127.0.0.1:%d"'))


def _build(source: Path, prefix: Path) -> None:
    _listen_on_loopback(source)
    (prefix / "crds").mkdir(parents=True, exist_ok=True)
    _go(source, "build", *_QUICK_BUILD, "-o", str(prefix / PROGRAM), "./kwok")
    for folder in _CRDS:
        for file in (source / folder).glob("*.yaml"):
            shutil.copyfile(file, prefix / "crds" / file.name)


if __name__ == "__main__":
    try:
        karpenter_tools()
    except Unavailable as error:
        sys.exit(f"error: {error}")
