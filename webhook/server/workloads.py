"""Warnings on a workload whose pods will be denied: its controller's errors reach nobody."""

from webhook.decision.codes import Code
from webhook.decision.result import Verdict
from webhook.kube import Json
from webhook.kube.snapshot import Snapshot
from webhook.manifests.objects import Inputs, Object
from webhook.manifests.report import Assumptions, judge_all
from webhook.policy.model import Policy

_ADVICE = (Code.RETIRED_ACCELERATOR, Code.API_SERVER_REFUSES)


def workload_warnings(workload: Json, namespace: str, mode: str, policy: Policy, snapshot: Snapshot) -> list[str]:
    inputs = Inputs([Object("request", 1, workload)], [])
    result = next(judge_all(inputs, Assumptions(policy, snapshot, namespace)), None)
    if mode == "audit" or result is None or result.verdict is not Verdict.REJECTED:
        return []
    fate = "will be denied" if mode == "enforce" else "would be denied in enforce mode"
    reasons = [it for it in result.reasons if it.fix and it.code not in _ADVICE][:3]
    # One line each, because kubectl may cut a warning at 256 characters.
    return [
        *(f"accelgate: its pods {fate}: {result.template.path}.{reason.field}: {reason.cause}" for reason in reasons),
        *dict.fromkeys(f"accelgate: {reason.fix}" for reason in reasons),
    ]
