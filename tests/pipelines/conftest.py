from pathlib import Path

import pytest

from devcluster.objects import create_namespace
from devcluster.pipelines import API_FLAGS, running_argo, running_kueue
from tests.autoscaler.builders import cpu_pool, gpu_pool
from tests.autoscaler.cluster import autoscaled_cluster

_HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(config):
    """These tests need three Go builds, so they run only when the command line names them."""
    named = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    return None if any(path.is_relative_to(_HERE) for path in named) else True


@pytest.fixture(scope="package")
def shared_cluster(tools):
    with autoscaled_cluster(*API_FLAGS) as running, running_argo(running.plane), running_kueue(running.plane):
        running.add_pools(cpu_pool(), gpu_pool("g5", labels={"workload": "gpu"}))
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """With Karpenter, Argo Workflows and Kueue, and no node."""
    yield shared_cluster
    shared_cluster.remove_pods_and_nodes()


@pytest.fixture
def new_namespace(cluster):
    made = []

    def create(name, mode=None):
        made.append(create_namespace(cluster.plane, name, mode))
        if mode:
            cluster.release.wait_until_called(name)
        return name

    yield create
    for name in made:
        # Kueue keeps the deleted pod of a group until it is replaced.
        cluster.plane.tool("kubectl", "delete", "-n", name, "workflows,jobs,pods", "--all", "--wait=false")
