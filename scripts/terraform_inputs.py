"""Makes the JSON in tests/terraform again, with the real tofu and providers. All that it starts stays on loopback.

micromamba create -p DIR -c conda-forge opentofu terraform-provider-{aws,kubernetes,kubectl}
pip install 'moto[server]'    # a mock of AWS, which lets tofu apply and so gives a state
python -m scripts.terraform_inputs DIR "$(which moto_server)"
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx

from devcluster import ROOT
from devcluster.karpenter_build import karpenter_tools
from devcluster.plane import Plane, control_plane
from devcluster.process import Process, free_port, wait_for

FOLDER = ROOT / "tests" / "terraform"
_PROVIDER = re.compile(r"provider\[([^/]+)/([^/]+)/([^\]]+)\]")
# Moto tells the service from the signature's scope.
_AS_EKS = {"Authorization": "AWS4-HMAC-SHA256 Credential=dummy/20260101/us-east-1/eks/aws4_request"}


def regenerate(prefix: Path, plane: Plane, aws: str) -> None:
    work, mirror = plane.folder / "terraform", plane.folder / "providers"
    shutil.copytree(FOLDER, work, ignore=shutil.ignore_patterns("*.json"))
    environment = {
        "PATH": os.defpath,
        "HOME": str(plane.folder),
        "AWS_ENDPOINT_URL": aws,
        "AWS_EC2_METADATA_DISABLED": "true",
        "KUBE_CONFIG_PATH": str(plane.kubeconfig),
    }

    def tofu(*arguments: str) -> str:
        command = [str(prefix / "bin" / "tofu"), *arguments]
        return subprocess.run(command, cwd=work, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    tofu("get")
    providers = set(_PROVIDER.findall(tofu("providers")))
    for host, owner, name in providers:
        if packaged := next(prefix.glob(f"plugins/*/*/{name}"), None):
            shutil.copytree(packaged, mirror / host / owner / name, copy_function=os.symlink)

    def save(name: str, text: str) -> None:
        for host, _, _ in providers:
            text = text.replace(f"{host}/", "")
        text = re.sub(r"https://[^\"\\]+", "https://example.com", text)  # the mock's made-up addresses
        (FOLDER / name).write_text(json.dumps(json.loads(text), separators=(",", ":")) + "\n")

    tofu("init", f"-plugin-dir={mirror}")
    tofu("plan", "-out=plan")
    save("plan.json", tofu("show", "-json", "plan"))
    # The mock makes no Auto Scaling group for a managed group, so there is none to tag.
    tofu("apply", "-auto-approve", "-exclude=aws_autoscaling_group_tag.cores")
    save("state.json", tofu("show", "-json"))
    tofu("plan", "-out=plan")
    save("later-plan.json", tofu("show", "-json", "plan"))
    described = httpx.get(f"{aws}/clusters/main/node-groups/inference", headers=_AS_EKS, trust_env=False)
    save("describe-nodegroup.json", described.raise_for_status().text)


def _answers(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/moto-api/", trust_env=False).is_success
    return False


def main(prefix: Path, moto_server: Path) -> None:
    port = free_port()
    aws, crd = f"http://127.0.0.1:{port}", karpenter_tools() / "crds" / "karpenter.sh_nodepools.yaml"
    with control_plane() as plane, Process([moto_server, "-H", "127.0.0.1", "-p", port], plane.folder / "moto.log"):
        plane.tool("kubectl", "apply", "--server-side", "-f", crd)
        plane.tool("kubectl", "wait", "--for=condition=Established", "-f", crd)
        wait_for(lambda: _answers(aws), "the mock of AWS")
        regenerate(prefix.resolve(), plane, aws)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefix", type=Path, help="where tofu and the providers are installed")
    parser.add_argument("moto_server", type=Path)
    main(**vars(parser.parse_args()))
