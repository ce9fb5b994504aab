"""The alert on the watches of the replicas and the monitor, run by promtool."""

import pytest

from tests.alerts import assert_firing, rendered_rules

AGE, ERRORS = "accelgate_watch_age_seconds", "accelgate_watch_errors_total"


@pytest.fixture(scope="module")
def rules(tools):
    return rendered_rules(tools)


@pytest.mark.parametrize(
    ("metric", "service", "values", "fires"),
    [
        pytest.param(AGE, "accelgate-monitor", "0+60x40", True, id="the monitor has lost a watch"),
        pytest.param(ERRORS, "accelgate", "0+5x40", True, id="it lists, but may not watch"),
        pytest.param(ERRORS, "accelgate", "0x9 9 15 20x30", False, id="the API server restarts"),
        pytest.param(AGE, "another", "0+60x40", False, id="another release"),
    ],
)
def test_only_a_watch_that_keeps_failing_raises_the_alert(prometheus, tmp_path, rules, metric, service, values, fires):
    series = {
        'up{namespace="own",service="accelgate"}': "1x40",
        f'{metric}{{namespace="own",service="{service}",resource="nodepools"}}': values,
    }
    firing = ["AccelgateSnapshotStale"] if fires else []
    assert_firing(prometheus, tmp_path, rules, series, {5: [], 16: firing, 21: firing, 30: firing})
