"""AccelgateCallsFail, on the series that a real API server has."""

import pytest

from devcluster.release import FAIL_CLOSED, installed
from tests.alerts import assert_firing, rendered_rules
from tests.cluster.helpers import AIMED, NEURON_POD, dry_run


def webhook_counts(plane):
    lines = plane.http.get("/metrics").text.splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if line.startswith("apiserver_admission_webhook_"))


@pytest.mark.parametrize("values", [{}, FAIL_CLOSED], ids=["ignore", "fail"])
def test_a_failed_call_fires_it_and_a_denial_does_not(plane, tools, prometheus, new_namespace, tmp_path, values):
    def assert_effect(raw, status, alerts):
        before = webhook_counts(plane)
        assert dry_run(plane, namespace, raw).status_code == status
        series = {
            name: f"{before[name]}x39 {count}x9" if name in before else f"_x40 {count}x9"
            for name, count in webhook_counts(plane).items()
        }
        series['up{namespace="own",service="accelgate"}'] = "1x50"
        assert_firing(prometheus, tmp_path, rendered_rules(tools), series, {39: [], 45: alerts})

    namespace = new_namespace("enforce")
    with installed(plane, values) as release:
        release.wait_until_called(namespace)
        assert_effect(AIMED, 403, [])
        release.replicas[0].kill()
        assert_effect(NEURON_POD, 500 if values else 201, ["AccelgateCallsFail"])
