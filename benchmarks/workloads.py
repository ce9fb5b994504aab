"""The pods and policies that are measured, and their reviews as a real API server sends them."""

from devcluster.objects import apply, create_namespace
from devcluster.other_webhook import other_webhook
from devcluster.plane import Plane
from devcluster.process import wait_for
from webhook.kube import Json
from webhook.kube.nodepools import TOLERATE_ANNOTATION

TAINT = "nvidia.com/gpu=true:NoSchedule"
GPU_TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
NODEPOOLS = "/apis/karpenter.sh/v1/nodepools"


def policy(pools: int, own_taints: bool = False) -> Json:
    """A GPU pod can use every pool, which is the most work."""
    types = ["g5.xlarge", "g5.12xlarge", "g6.xlarge", "p4d.24xlarge"]
    return {
        "version": 1,
        "steering": "declared",
        "pools": [
            {
                "name": f"gpu-{number}",
                "accelerator": "nvidia",
                "instanceTypes": [types[number % len(types)]],
                "labels": {"pool": f"gpu-{number}"},
                "taints": [TAINT, *([f"team-{number}=true:NoSchedule"] if own_taints else [])],
            }
            for number in range(pools)
        ],
    }


def nodepool(name: str, categories: list[str], taints: list[Json], operator: str = "In") -> Json:
    requirement = {"key": "karpenter.k8s.aws/instance-category", "operator": operator, "values": categories}
    template = {"spec": {"requirements": [requirement], "taints": taints}}
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": {"template": template},
    }


def nodepools_over_every_type(count: int) -> list[Json]:
    """Half allow every accelerator category, and half every other one."""
    categories = ["dl", "g", "gr", "inf", "p", "trn"]
    taints = [GPU_TAINT, {"key": "dedicated", "value": "gpu", "effect": "NoSchedule"}]
    gpu = [nodepool(f"gpu-{number}", categories, taints) for number in range(count // 2)]
    for pool in gpu:  # so that a GPU pod needs a patch
        pool["metadata"]["annotations"] = {TOLERATE_ANNOTATION: "dedicated"}
    return gpu + [nodepool(f"cpu-{number}", categories, [], "NotIn") for number in range(count // 2)]


def pod_spec(gpus: int = 0, containers: int = 1, variables: int = 10, **more: object) -> Json:
    def container(number: int) -> Json:
        limits = {"cpu": "2", "memory": "4Gi"} | ({"nvidia.com/gpu": str(gpus)} if gpus and not number else {})
        return {
            "name": f"c{number}",
            "image": "example.com/team/model-server:1.2.3",
            "env": [{"name": f"SETTING_{each}", "value": f"value-{each}"} for each in range(variables)],
            "ports": [{"containerPort": 8000 + number}],
            "resources": {"limits": limits},
        }

    return {"containers": [container(number) for number in range(containers)], **more}


SPECS = {
    "gpu": pod_spec(1),
    "fenced": pod_spec(tolerations=[{"operator": "Exists"}]),
    "plain": pod_spec(),
    "gpu-x10": pod_spec(1, containers=10, variables=34),
    "gpu-100kb": pod_spec(1, containers=25, variables=34),
}


def capture_reviews(plane: Plane) -> dict[str, Json]:
    reviews: dict[str, Json] = {}

    def keep(review: Json) -> list[Json]:
        reviews[review["request"]["object"]["metadata"].get("labels", {}).get("app", "")] = review
        return []

    namespace = create_namespace(plane, "capture")
    with other_webhook(plane, namespace, keep):
        probe = {"metadata": {"name": "probe"}, "spec": SPECS["plain"]}
        wait_for(
            lambda: plane.call("POST", f"/api/v1/namespaces/{namespace}/pods", probe, dryRun="All") and reviews,
            "the capture",
        )
        for name, spec in SPECS.items():
            template = {"metadata": {"labels": {"app": name}}, "spec": spec}
            deployment = {"selector": {"matchLabels": {"app": name}}, "template": template}
            apply(
                plane,
                namespace,
                [{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": deployment}],
            )
        wait_for(lambda: SPECS.keys() <= reviews.keys(), "the reviews")
    return {name: reviews[name] for name in SPECS}
