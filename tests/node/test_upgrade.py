"""From the release before this one, with `failurePolicy: Fail`, where any gap would show. The tests run in order."""

import pytest

from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED
from tests.builders import pool
from tests.cluster.helpers import MODES, SECRET, behaviour
from tests.node.cluster import TEAM, stream_of_pods
from webhook import __version__


def with_pool(name, accelerator="nvidia"):
    return FAIL_CLOSED | {"policy": {"pools": [pool(name=name, accelerator=accelerator, instanceTypes=["g5.xlarge"])]}}


MISSPELT = with_pool("third", "nvida")
ITS_ERROR = "pools[0].accelerator: unknown accelerator"


def upgrade_past_the_check(cluster):
    """As a tool that runs no hooks does. Returns once a new replica has refused the policy."""
    with pytest.raises(RuntimeError):
        cluster.deploy("upgrade", MISSPELT, "--no-hooks", "--timeout=3s")
    wait_for(lambda: any(ITS_ERROR in str(it["status"]) for it in cluster.pods()), "a new replica to say what is wrong")


def test_no_pod_notices_upgrades_a_bad_policy_a_rollback_or_a_lost_replica(cluster, record_property):
    image = {"image": {"repository": f"{cluster.registry}/accelgate"}}
    cluster.helm("install", cluster.folder / "previous/charts/accelgate", "--wait", values=with_pool("first") | image)
    cluster.wait_until_guarding()
    secret = cluster.plane.call("GET", SECRET)

    with stream_of_pods(cluster.plane) as stream:
        stream.step = "the upgrade"
        cluster.deploy("upgrade", None, "--reuse-values")
        cluster.wait_for_two_replicas()
        assert all(it["spec"]["containers"][0]["image"].endswith(f":{__version__}") for it in cluster.pods())

        stream.step = "a policy change"
        cluster.deploy("upgrade", with_pool("second"))
        assert cluster.pools_in_force() == [["second"]] * 2

        stream.step = "a bad policy"
        replicas = cluster.ready_replicas()
        with pytest.raises(RuntimeError) as failure:
            cluster.deploy("upgrade", MISSPELT)
        assert ITS_ERROR in str(failure.value)
        assert "nvida" not in cluster.kubectl("get", "configmaps,deployments", "-o", "json")
        assert cluster.ready_replicas() == replicas

        stream.step = "a bad policy that nothing checked"
        upgrade_past_the_check(cluster)

        stream.step = "a rollback"
        cluster.helm("rollback", "2", "--wait")
        assert cluster.pools_in_force() == [["first"]] * 2

        stream.step = "the deletion of a replica"
        cluster.kubectl("delete", "pod", min(cluster.ready_replicas()))
        cluster.wait_for_two_replicas()

    record_property("pods sent through the upgrades", stream.sent)
    assert not stream.wrong
    assert stream.sent > 100
    after = cluster.plane.call("GET", SECRET)
    assert (after["metadata"]["uid"], after["data"]) == (secret["metadata"]["uid"], secret["data"])


def test_after_a_bad_upgrade_every_replica_comes_back_with_its_last_good_policy(cluster):
    upgrade_past_the_check(cluster)
    before = cluster.ready_replicas()
    cluster.kubectl("delete", "pods", "-l", "app.kubernetes.io/name=accelgate", "--grace-period=1")
    wait_for(lambda: len(cluster.ready_replicas() - before) == 2, "the replicas to come back")
    cluster.wait_until_guarding()
    assert cluster.pools_in_force() == [["first"]] * 2
    verified = cluster.verify()
    assert (verified.returncode, ITS_ERROR in verified.stdout) == (1, True)


def test_verify_passes_right_after_the_rollback(cluster):
    cluster.helm("rollback", "--wait")
    verified = cluster.verify()
    assert verified.returncode == 0, verified.stdout
    assert behaviour(cluster.plane, TEAM) == MODES["enforce"]
