"""Sends a dry-run pod through the API server, and sees which webhooks answer."""

import time
from typing import NamedTuple

from webhook.admission.request import PROBE_ANNOTATION, PROBLEM, probe_answer
from webhook.cluster.client import Cluster
from webhook.kube import Json

_AMOUNTS = {"cpu": "10m", "memory": "16Mi"}
# Acceptable to the restricted Pod Security profile and to a ResourceQuota, so that it gets as far as the webhooks.
_POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"generateName": "accelgate-verify-", "annotations": {PROBE_ANNOTATION: "true"}},
    "spec": {
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "probe",
                "image": "never-pulled",
                "resources": {"requests": _AMOUNTS, "limits": _AMOUNTS},
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ],
    },
}


class Probe(NamedTuple):
    modes: dict[str, str]  # the mode in which each webhook answered
    refusal: str
    seconds: float
    problems: list[str]  # as the replicas that answered report them


def probe(cluster: Cluster, namespace: str) -> Probe:
    started = time.monotonic()
    answer = cluster.send("POST", f"/api/v1/namespaces/{namespace}/pods", _POD, 75, dryRun="All")
    modes: Json = {
        webhook: warning.rpartition(" ")[2]
        for warning in answer.warnings
        for webhook in ("mutate", "validate")
        if warning.startswith(probe_answer(webhook, ""))
    }
    refusal = str(answer.body.get("message")) if answer.status >= 400 else ""
    problems = [warning.removeprefix(PROBLEM) for warning in answer.warnings if warning.startswith(PROBLEM)]
    return Probe(modes, refusal, time.monotonic() - started, problems)
