"""The printed fixes lower the hourly bill by what the report says."""

import pytest

from devcluster.objects import pods_in
from tests.autoscaler.builders import deployment, gpu_pool, name_of
from tests.autoscaler.test_scan import has_just_these_nodes, paste, scan
from tests.builders import GPU
from webhook.capacity.instances import instance_table
from webhook.kube.selectors import INSTANCE_TYPE


def hourly_bill(cluster):
    types = [node["metadata"]["labels"][INSTANCE_TYPE] for node in cluster.nodes().values()]
    return sum(instance_table()[name].usd_per_hour for name in types)


def test_savings_are_real(cluster):
    pool, namespace = gpu_pool("g5"), cluster.guarded
    pool["spec"]["disruption"]["consolidateAfter"] = "1h"
    cluster.add_pools(pool)
    # Four nodes of four GPUs. When the jobs end, they have 3, 1, 1 and 0 in use.
    services = [deployment(name, {GPU: gpus}, cpu="5") for name, gpus in (("large", 3), ("one", 1), ("another", 1))]
    jobs = [deployment(f"job-{number}", {GPU: gpus}) for number, gpus in enumerate((1, 3, 3, 4))]
    launched = set()
    for together in (*zip(services, jobs, strict=False), jobs[-1:]):
        launched.update(*(outcome.node_names for outcome in cluster.run(namespace, *together).values()))
    cluster.wait_for(lambda: has_just_these_nodes(cluster, launched), "the nodes to be initialised")
    for job in jobs:
        cluster.stop(namespace, job)

    report = scan(cluster)
    savings = report["savings"]
    assert report["totals"]["hourlyCost"] == pytest.approx(hourly_bill(cluster)) == 4 * 5.672
    assert [saving["code"] for saving in savings] == ["repack", "repack", "shorter-delay"]
    assert "1 new g5.2xlarge node" in savings[1]["message"]
    assert 5.672 * 0.9 < savings[2]["oneTimeSaving"] < 5.672  # the rest of an hour
    for saving, fall in zip(savings, [savings[0]["hourlySaving"], savings[1]["hourlySaving"], 5.672], strict=True):
        before, going = hourly_bill(cluster), set(saving["nodes"])
        assert len(going) == 1
        for command in saving["commands"]:
            paste(cluster, command)
        cluster.wait_for(lambda going=going: going.isdisjoint(cluster.nodes()), f"{going} to go")
        cluster.outcomes(namespace, *services)
        assert before - hourly_bill(cluster) == pytest.approx(fall, rel=0.1)
        assert [pod["status"]["phase"] for pod in pods_in(cluster.plane, namespace)] == ["Running"] * 3
    assert not [name_of(node) for node in cluster.nodes().values() if node["spec"].get("unschedulable")]
    assert scan(cluster)["savings"] == []
