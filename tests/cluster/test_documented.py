"""The webhook and the monitor still have the metrics that documented.yaml lists. Some exist only in a cluster."""

import re

from devcluster.monitor import running_monitor
from devcluster.release import installed
from tests.test_documented import DOCUMENTED


def metric_names(server):
    """Return the names without their prefix. A metric that has counted nothing yet still has its TYPE line."""
    return set(re.findall(r"^# TYPE accelgate_(\w+)", server.http.get("/metrics").text, re.MULTILINE))


def test_the_webhook_and_the_monitor_have_their_metrics(plane):
    with installed(plane, {"monitor": {"enabled": True}}) as release, running_monitor(release) as monitor:
        assert set(DOCUMENTED["metrics"]["serve"]) <= metric_names(release.replicas[0])
        assert set(DOCUMENTED["metrics"]["monitor"]) <= metric_names(monitor)
