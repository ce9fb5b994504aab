"""The pods that the real Argo Workflows and Kueue made, submitted again under `redirect`."""

import pytest

from devcluster.objects import clear_namespace, create_namespace, pods_in
from tests.autoscaler.builders import cpu_pool, gpu_pool, is_accelerated, name_of
from tests.pipelines.recording import recorded


@pytest.fixture
def redirecting(cluster):
    cluster.add_pools(cpu_pool(), gpu_pool("g5", labels={"workload": "gpu"}))
    namespace = create_namespace(cluster.plane, "pipelines", "redirect")
    cluster.release.wait_until_called(namespace)
    yield namespace
    clear_namespace(cluster.plane, namespace)


def test_only_the_steps_that_request_a_gpu_launch_a_gpu_node_or_run_on_one(cluster, redirecting):
    def submit(name, raw):
        named = raw | {"metadata": raw["metadata"] | {"name": name.replace(" ", "-")}}
        return cluster.plane.http.post(f"/api/v1/namespaces/{redirecting}/pods", json=named)

    def run(pods):
        """Returns those that are on accelerator nodes."""
        for name, raw in pods.items():
            submit(name, raw).raise_for_status()
        cluster.outcomes(redirecting)
        nodes, stored = cluster.nodes(), pods_in(cluster.plane, redirecting)
        return {name_of(it) for it in stored if is_accelerated(nodes[it["spec"]["nodeName"]])}

    def steps(*names):
        return {name: raw for name, raw in recorded("argo").items() if name.endswith(names)}

    assert run(steps("prepare") | {"no-gpu": recorded("kueue")["no-gpu"]}) == set()
    assert not any(map(is_accelerated, cluster.nodes().values()))
    training = run(steps("train"))
    assert len(training) == 6
    assert run(steps("upload", "notify")) == training
    assert "Kueue doesn't see this annotation" in submit("by-annotation", recorded("kueue")["by-annotation"]).text
