"""From the released chart and server to these, and back."""

from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, installed
from tests.builders import pod
from tests.cluster.helpers import MODES, REGISTRATIONS, SECRET, behaviour, dry_run, policy_file, served, stored_ca
from webhook.registration.objects import BACKSTOPS, BINDINGS


def test_an_upgrade_and_a_rollback_keep_the_ca_and_keep_guarding(plane, new_namespace, released):
    namespace, values = new_namespace("enforce"), FAIL_CLOSED | {"policy": policy_file("flyte")}
    with installed(plane, values, tree=released) as release:
        ca = stored_ca(plane)

        def assert_guarding():
            assert behaviour(plane, namespace) == MODES["enforce"]
            assert (stored_ca(plane), served(release.replicas[0]).issuer) == (ca, ca.subject)

        release.wait_until_called(namespace)
        release.upgrade({}, "--reuse-values")
        assert_guarding()  # by the old replica, as during a rollout
        release.restart()
        assert_guarding()
        assert wait_for(lambda: plane.call("GET", BACKSTOPS)["items"][0]["spec"].get("validations"), "the backstop")

        release.roll_back()
        assert not any(plane.call("GET", path).get("items") for path in (BACKSTOPS, BINDINGS))
        assert [len(plane.call("GET", path)["webhooks"]) for path in REGISTRATIONS] == [3, 3]
        assert_guarding()
        release.restart(released)
        assert_guarding()

        # Nothing that the newer server wrote hides pods from a later policy of the older one.
        release.upgrade(FAIL_CLOSED | {"policy": policy_file("shared-cluster")}, tree=released)
        wait_for(lambda: "affinity" in dry_run(plane, namespace, pod()).json()["spec"], "plain pods to be fenced")
    plane.http.delete(SECRET)
