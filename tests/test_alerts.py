"""Every alert of the chart, run by promtool. tests/cluster/test_alerts.py gives it a real API server's series."""

from typing import NamedTuple

import pytest

from tests.alerts import assert_firing, rendered_rules

API_SERVER = 'job="apiserver",instance="a"'


def own(metric, more="", pod="a", namespace="own"):
    return f'{metric}{{namespace="{namespace}",service="accelgate",pod="{pod}",{more}}}'


def failed_open(name="enforce.mutate.accelgate.io"):
    return f'apiserver_admission_webhook_fail_open_count{{{API_SERVER},name="{name}",type="admit"}}'


def rejected(error_type="calling_webhook_error", name="enforce.validate.accelgate.io"):
    labels = f'name="{name}",type="validating",operation="CREATE",error_type="{error_type}"'
    return f"apiserver_admission_webhook_rejection_count{{{API_SERVER},{labels}}}"


def errors(kind):
    return own("accelgate_errors_total", f'kind="{kind}"')


def stuck(fence):
    return own("accelgate_stuck_pods", f'fence="{fence}"')


def rescues(action):
    return own("accelgate_rescues_total", f'action="{action}"')


class Case(NamedTuple):
    name: str
    series: dict[str, str]
    fires_at: tuple[int, ...] = ()
    quiet_at: tuple[int, ...] = ()


HEALTHY = {own("up"): "1x120", f"up{{{API_SERVER}}}": "1x120"}
ALWAYS = tuple(range(0, 121, 4))
FROM_MINUTE_40, ONCE_AT_MINUTE_40 = "_x40 1+1x80", "_x40 1x80"
EVERY_15_MINUTES = " ".join(str(minute // 15) for minute in range(121))
EXPIRY = "accelgate_certificate_expiry_timestamp_seconds"
RESCUE_READY = "accelgate_rescue_ready"

CASES = {
    "AccelgateDown": [
        Case("every replica is down", {own("up"): "1x9 0x20 1x20"}, (16, 30), (9, 13, 32)),
        Case("every replica is gone", {own("up"): "1x9 stale"}, (16,), (9,)),
        Case("one of two is down", {own("up", pod="b"): "0x120"}, (), ALWAYS),
        Case("only another release is up", {own("up"): "0x120", own("up", namespace="other"): "1x120"}, (6,)),
    ],
    "AccelgateCallsFail": [
        *(
            case
            for policy, series in (("Ignore", failed_open()), ("Fail", rejected()))
            for case in (
                Case(f"{policy}: every call", {series: FROM_MINUTE_40}, (43, 120), (39,)),
                Case(f"{policy}: one in 15 minutes", {series: EVERY_15_MINUTES}, tuple(range(18, 121)), (14,)),
                Case(f"{policy}: a first sample", {series: ONCE_AT_MINUTE_40}, (43, 65), (39, 75, 120)),
            )
        ),
        Case("both policies", {failed_open(): FROM_MINUTE_40, rejected(): FROM_MINUTE_40}, (43, 120), (39,)),
        Case("a patch that can't be applied", {rejected("apiserver_internal_error"): ONCE_AT_MINUTE_40}, (43,)),
        Case("after the API server's restart", {rejected(): "7x59 stale _x4 1x50"}, (68,), (59,)),
        Case("its own denials", {rejected("no_error"): FROM_MINUTE_40}, (), ALWAYS),
        Case(
            "other webhooks",
            {failed_open("pods.notaccelgate.io"): FROM_MINUTE_40, rejected(name="a.example.com"): FROM_MINUTE_40},
            quiet_at=ALWAYS,
        ),
        Case(
            "old failures and missed scrapes",
            {failed_open(): "7x49 stale _x9 7x60", f"up{{{API_SERVER}}}": "1x49 0x9 1x60"},
            quiet_at=tuple(range(35, 121)),
        ),
    ],
    "AccelgateErrors": [
        *(
            Case(kind, {errors(kind): "0x19 1+1x20 21x80"}, (33, 45), (19, 25, 90))
            for kind in ("internal", "certificate", "registration", "rescue")
        ),
        Case("one in 15 minutes", {errors("internal"): EVERY_15_MINUTES}, tuple(range(41, 121)), (14,)),
        Case("only once", {errors("registration"): "0x49 1x70"}, (), ALWAYS),
        Case("a client's faults", {errors("bad-request"): "0+9x120", errors("over-limit"): "0+9x120"}, (), ALWAYS),
    ],
    "AccelgateCertificateEnding": [
        Case("it ends after five hours", {own(EXPIRY): f"{5 * 3600}x79 {30 * 3600}x40"}, (67, 79), (59, 81)),
        Case("it has ended", {own(EXPIRY): "0x120"}, (6, 120)),
    ],
    "AccelgatePolicyInvalid": [
        Case("a bad file", {own("accelgate_policy_file_valid"): "1x9 0x20 1x20"}, (16, 30), (9, 13, 32)),
    ],
    "AccelgateSnapshotStale": [
        Case("a lost watch", {own("accelgate_watch_age_seconds"): "0+60x30 5x20"}, (17, 30), (10, 32)),
        Case("a quiet cluster", {own("accelgate_watch_age_seconds"): "60x120"}, (), ALWAYS),
    ],
    "AccelgateFencedPodsStuck": [
        Case("a firm fence", {stuck("firm"): "0x9 3x20 0x20"}, (21, 30), (9, 15, 32)),
        Case("until its rescue", {stuck("firm"): "0x9 1 0x60"}, (), ALWAYS),
        Case("no fence is to blame", {stuck("soft"): "2x120", stuck("none"): "2x120"}, (), ALWAYS),
    ],
    "AccelgatePodsRescued": [
        Case("a pod is replaced", {rescues("replaced"): "0x39 1x80"}, (41, 65), (39, 75, 120)),
        Case("a toleration is added", {rescues("tolerated"): "0+1x120"}, (), ALWAYS),
        Case("after a restart", {rescues("replaced"): "3x39 0x80"}, (), ALWAYS),
    ],
    "AccelgateRescueUnable": [
        Case("no replica is able", {own(RESCUE_READY): "1x9 0x20 1x20"}, (21, 30), (9, 15, 32)),
        Case("one of two is", {own(RESCUE_READY): "0x120", own(RESCUE_READY, pod="b"): "1x120"}, (), ALWAYS),
    ],
    "AccelgateUndeclaredPools": [
        Case("a new pool", {own("accelgate_undeclared_pools"): "0x9 2x20 0x20"}, (21, 30), (9, 15, 32)),
        Case("another release's", {own("accelgate_undeclared_pools", namespace="other"): "1x120"}, (), ALWAYS),
    ],
}


@pytest.fixture(scope="module")
def rules(tools):
    return rendered_rules(tools)


def test_every_alert_has_a_case_in_which_it_fires(rules):
    alerts = {rule["alert"] for group in rules["groups"] for rule in group["rules"]}
    assert alerts == {alert for alert, cases in CASES.items() if any(case.fires_at for case in cases)}


@pytest.mark.parametrize(
    ("alert", "case"),
    [pytest.param(alert, case, id=f"{alert}: {case.name}") for alert, cases in CASES.items() for case in cases],
)
def test_an_alert_fires_when_it_should_and_alone(prometheus, tmp_path, rules, alert, case):
    expected = {minute: [alert] for minute in case.fires_at} | {minute: [] for minute in case.quiet_at}
    assert_firing(prometheus, tmp_path, rules, HEALTHY | case.series, expected)
