"""cert-manager's real controllers and cainjector, beside the local control plane. cert_manager.go starts them."""

from pathlib import Path

from devcluster.go_build import GoProgram, build_or_exit
from devcluster.plane import Plane
from devcluster.process import Process

CERT_MANAGER = GoProgram(
    name="cert-manager",
    module="github.com/cert-manager/cert-manager",
    version="1.21.3",
    checksum="h1:s5xNJPfWSiBWLAxMmXw8runfcXMVVWM4kcMpZ1OODbY=",
    oldest_go="1.26.0",
    package=str(Path(__file__).with_suffix(".go")),
    edits=[],
    manifests={"crds": ["deploy/crds/*.yaml"]},
)


def add_kinds(plane: Plane) -> None:
    definitions = CERT_MANAGER.tools() / "crds"
    plane.tool("kubectl", "apply", "--server-side", "-f", definitions)
    plane.tool("kubectl", "wait", "--for=condition=Established", "--timeout=120s", "-f", definitions)


def start(plane: Plane, program: str) -> Process:
    """Start `controller` or `cainjector`. cert-manager's own webhook isn't run."""
    command = ["env", f"KUBECONFIG={plane.kubeconfig}", CERT_MANAGER.tools() / CERT_MANAGER.command, program]
    return Process(command, plane.folder / f"cert-manager-{program}.log")


if __name__ == "__main__":
    build_or_exit(CERT_MANAGER)
