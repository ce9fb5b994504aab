"""Builds a pinned Go module's program under .tools/, with the Go on the PATH."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from devcluster import ROOT
from devcluster.tools import Unavailable

# Unoptimised: the build takes far longer than any test keeps the program busy.
_QUICK_BUILD = ("-trimpath", "-buildvcs=false", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w")


class Edit(NamedTuple):
    """A change to the source, for an address or a path that has no flag."""

    file: str
    old: str
    new: str
    times: int = 1


class GoProgram(NamedTuple):
    name: str
    module: str
    version: str
    checksum: str  # it covers the module's own go.sum, which pins everything else
    oldest_go: str
    package: str
    edits: Sequence[Edit]
    manifests: Mapping[str, Sequence[str]]  # for each folder beside the program, patterns of the files to copy there

    @property
    def command(self) -> str:
        return self.name.lower()

    def tools(self) -> Path:
        """Returns the folder with the program and its manifests."""
        prefix = ROOT / ".tools" / f"{self.command}-{self.version}"
        if not (prefix / "complete").exists():
            self.check_go()
            print(f"Building {self.name} {self.version}, once. It takes a few minutes.", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="accelgate-") as folder:
                self._build(self._fetch(Path(folder)), prefix)
            (prefix / "complete").touch()
        return prefix

    def check_go(self) -> None:
        needed = f"building {self.name} {self.version} needs Go {self.oldest_go} or newer"
        if not shutil.which("go"):
            raise Unavailable(f"{needed}, and there is no go on the PATH")
        found = _go(ROOT, "env", "GOVERSION").strip()
        if _numbers(found) < _numbers(self.oldest_go):
            raise Unavailable(f"{needed}, and the PATH has {found or 'an older one'}")

    def _fetch(self, folder: Path) -> Path:
        """A copy of the source that can be changed: Go's module cache is read-only."""
        pinned = f"{self.module}@v{self.version}"
        _go(folder, "mod", "download", pinned)  # with -json, an error is not on standard error
        module = json.loads(_go(folder, "mod", "download", "-json", pinned))
        if module["Sum"] != self.checksum:
            raise Unavailable(f"{pinned} has the checksum {module['Sum']}, not {self.checksum}")
        return Path(shutil.copytree(module["Dir"], folder / "source", copy_function=shutil.copyfile))

    def _build(self, source: Path, prefix: Path) -> None:
        for file, old, new, times in self.edits:
            text = (source / file).read_text()
            if text.count(old) != times:
                raise Unavailable(f"can't find {old} in {self.name}'s {file}")
            (source / file).write_text(text.replace(old, new))
        for folder, patterns in self.manifests.items():
            (prefix / folder).mkdir(parents=True, exist_ok=True)
            for manifest in (it for pattern in patterns for it in source.glob(pattern)):
                shutil.copyfile(manifest, prefix / folder / manifest.name)
        _go(source, "build", *_QUICK_BUILD, "-o", str(prefix / self.command), self.package)


def build_or_exit(*programs: GoProgram) -> None:
    try:
        for program in programs:
            program.tools()
    except Unavailable as error:
        sys.exit(f"error: {error}")


def _numbers(version: str) -> list[int]:
    match = re.search(r"\d+(\.\d+)+", version)
    return [int(part) for part in match[0].split(".")] if match else []


def _go(folder: Path, *arguments: str) -> str:
    environment = os.environ | {"GOTOOLCHAIN": "local", "GOWORK": "off", "CGO_ENABLED": "0"}
    done = subprocess.run(["go", *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Unavailable(f"go {arguments[0]} failed: {done.stderr.strip().rpartition(os.linesep)[2]}")
    return done.stdout
