"""make release: the wheel, the image, the chart, an SBOM and checksums. With a registry, it pushes image and chart."""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from devcluster import ROOT
from devcluster.buildah import STAND_IN, Buildah, buildah, is_loopback
from devcluster.release import CHART
from devcluster.tools import Unavailable, install
from webhook import __version__

_NAME = f"accelgate-{__version__}"
_OWN_PLATFORM = f"linux/{'arm64' if os.uname().machine == 'aarch64' else 'amd64'}"


def _run(*command: object, **variables: str) -> str:
    """Returns all that it printed, which is shown only if it fails."""
    arguments, environment = list(map(str, command)), os.environ | variables
    return subprocess.check_output(arguments, stderr=subprocess.STDOUT, text=True, env=environment)


def _helm(*arguments: object) -> str:
    return _run(install("helm", "kubernetes-helm=4") / "helm", *arguments)


def build_wheel(output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:  # in the checkout, setuptools would add what an earlier build left
        shutil.copytree(ROOT / "webhook", Path(folder, "webhook"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder)
        _run(sys.executable, "-m", "build", "--wheel", "--no-isolation", f"--outdir={output}", folder)


def package_chart(output: Path, registry: str | None) -> Path:
    """With a registry, the packaged chart names the image there, so that it installs with no values."""
    with tempfile.TemporaryDirectory() as folder:
        values = Path(shutil.copytree(CHART, Path(folder, "accelgate"))) / "values.yaml"
        if registry:
            named = f"  repository: {json.dumps(f'{registry}/accelgate')}\n"
            values.write_text(values.read_text().replace("  repository: accelgate\n", named))
        _helm("package", values.parent, f"--destination={output}")
    return output / f"{_NAME}.tgz"


def build_image(builder: Buildah, output: Path, platform: str, base_image: str | None) -> str:
    """Writes its archive and its SBOM, and returns its name in the builder's storage."""
    name = f"{_NAME}-{platform.replace('/', '-')}"
    archive, label = output / f"{name}.tar", f"--label=org.opencontainers.image.version={__version__}"
    builder.build(ROOT, name, base_image, f"--platform={platform}", label)
    builder.save(name, archive, f"accelgate:{__version__}")
    print(f"The image for {platform} adds {added_bytes(archive) / 1e6:.0f} MB to its base.")
    scan = [install("syft", "syft") / "syft", "scan", f"docker-archive:{archive}", "--source-name=accelgate"]
    offline = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "SYFT_CACHE_TTL": "0"}
    _run(*scan, f"--source-version={__version__}", f"--output=spdx-json={output}/{name}.spdx.json", **offline)
    return name


def added_bytes(archive: Path) -> int:
    """The Dockerfile's last stage is one layer, which the archive holds uncompressed."""
    with tarfile.open(archive) as files:
        manifest = files.extractfile("manifest.json")
        assert manifest
        return files.getmember(json.load(manifest)[0]["Layers"][-1]).size


def push(builder: Buildah, images: list[str], chart: Path, registry: str) -> list[str]:
    """Returns both addresses by digest. The image goes first, so that no chart names one that is missing."""
    image_digest = builder.push(images, f"{registry}/accelgate:{__version__}")
    said = _helm("push", chart, f"oci://{registry}/charts", f"--plain-http={is_loopback(registry)}")
    [chart_digest] = re.findall(r"Digest: (\S+)", said)
    return [f"{registry}/accelgate@{image_digest}", f"{registry}/charts/accelgate@{chart_digest}"]


def checksums(folder: Path) -> str:
    """As `sha256sum --check` reads them."""
    return "".join(f"{hashlib.sha256(it.read_bytes()).hexdigest()}  {it.name}\n" for it in sorted(folder.iterdir()))


def release(output: Path, registry: str | None, platforms: list[str], base_image: str | None) -> None:
    with buildah() as builder:
        made = builder.folder / "made"  # so that a failure leaves no half of a release
        build_wheel(made)
        chart = package_chart(made, registry)
        images = [build_image(builder, made, platform, base_image) for platform in platforms]
        if registry:
            pushed = push(builder, images, chart, registry)
            (made / "pushed.txt").write_text("".join(f"{address}\n" for address in pushed))
            print(*(f"Pushed {address}" for address in pushed), sep="\n")
        (made / "SHA256SUMS").write_text(checksums(made))
        (output / "pushed.txt").unlink(missing_ok=True)
        shutil.copytree(made, output, dirs_exist_ok=True)
        print(f"Wrote to {output}:", *sorted(it.name for it in made.iterdir()), sep="\n  ")


def _registry(text: str) -> str:
    if text and not re.fullmatch(r"[A-Za-z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*/?", text):
        raise argparse.ArgumentTypeError("write a host and perhaps a lower-case path, as in registry.example.com/team")
    return text.removesuffix("/")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make release", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    parser.add_argument("--registry", type=_registry)
    parser.add_argument("--platforms", help=f"with commas between them; by default {_OWN_PLATFORM}")
    parser.add_argument("--base-image", help=f"by default the Dockerfile's; {STAND_IN} needs no registry")
    given = parser.parse_args()
    platforms = (given.platforms or _OWN_PLATFORM).split(",")
    if given.base_image == STAND_IN and platforms != [_OWN_PLATFORM]:
        parser.error(f"the {STAND_IN} base image is made for this machine's platform only, {_OWN_PLATFORM}")
    try:
        release(given.output, given.registry, platforms, given.base_image)
    except Unavailable as error:
        sys.exit(f"error: {error}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.output or ''}\nerror: {Path(error.cmd[0]).name} failed, and says why above.")


if __name__ == "__main__":
    main()
