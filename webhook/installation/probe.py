"""Creates a pod as a dry run, to see which webhooks the API server calls for it.

The pod carries an annotation that makes each webhook answer with warnings: its mode, and what is wrong with the
replica. A replica may be of another release, so its warnings are text from another program. They are parsed here,
once, into a `Probe`.
"""

import re
import time
from typing import NamedTuple

from webhook.cluster.client import Cluster
from webhook.kube import Json, dig
from webhook.kube.quantity import parse_quantity
from webhook.review import BAD_POLICY_FILE, CAN_RESCUE, MUTATE, PROBE_ANNOTATION, PROBLEM, VALIDATE, probe_answer

_SMALL_AMOUNTS = {"cpu": "10m", "memory": "16Mi"}
_LIMIT_RANGE_MINIMUM = re.compile(r"minimum ([a-z-]+) usage per \w+ is ([0-9]+[A-Za-z]*)")
_ANSWER_SECONDS = 75  # each of the two webhooks may take 30 s to time out


class Problem(NamedTuple):
    """Something that a replica says is wrong with it."""

    message: str
    is_bad_policy_file: bool  # it has refused its policy file, and goes on with the last good one


class Probe(NamedTuple):
    modes: dict[str, str]  # for MUTATE and VALIDATE, the mode in which that webhook answered, if it did
    refusal: str  # why the API server refused the pod, or empty
    seconds: float
    problems: list[Problem]
    pod: Json  # as it was admitted
    can_rescue: bool

    @property
    def was_refused_for_a_failed_call(self) -> bool:
        """Whether the API server refused the pod because it could not call some webhook."""
        return "failed calling webhook" in self.refusal


def probe(cluster: Cluster, namespace: str, pod: Json | None = None) -> Probe:
    """Create this pod as a dry run, or else a small one of our own, and return what the webhooks said."""
    if pod is not None:
        return _dry_run(cluster, namespace, pod)
    result = _dry_run(cluster, namespace, _small_pod(_SMALL_AMOUNTS))
    if minimums := _limit_range_minimums(result.refusal):
        return _dry_run(cluster, namespace, _small_pod(_SMALL_AMOUNTS | minimums))
    return result


def _dry_run(cluster: Cluster, namespace: str, pod: Json) -> Probe:
    annotations = dig(pod, "metadata", "annotations") or {}
    metadata = pod["metadata"] | {"annotations": annotations | {PROBE_ANNOTATION: "true"}}
    path = f"/api/v1/namespaces/{namespace}/pods"
    started = time.monotonic()
    answer = cluster.send("POST", path, pod | {"metadata": metadata}, _ANSWER_SECONDS, dryRun="All")
    return Probe(
        modes=_modes_in(answer.warnings),
        refusal=str(answer.body.get("message")) if answer.status >= 400 else "",
        seconds=time.monotonic() - started,
        problems=_problems_in(answer.warnings),
        pod=answer.body,
        can_rescue=CAN_RESCUE in answer.warnings,
    )


def _modes_in(warnings: list[str]) -> dict[str, str]:
    modes = {}
    for warning in warnings:
        for webhook in (MUTATE, VALIDATE):
            prefix = probe_answer(webhook, mode="")
            if warning.startswith(prefix):
                modes[webhook] = warning.removeprefix(prefix)
    return modes


def _problems_in(warnings: list[str]) -> list[Problem]:
    problems = []
    for warning in warnings:
        if warning.startswith(PROBLEM):
            message = warning.removeprefix(PROBLEM)
            problems.append(Problem(message, is_bad_policy_file=message.startswith(BAD_POLICY_FILE)))
    return problems


def _limit_range_minimums(refusal: str) -> dict[str, str]:
    """Return the largest minimum of each resource that a LimitRange's refusal names."""
    minimums: dict[str, str] = {}
    for resource, amount in _LIMIT_RANGE_MINIMUM.findall(refusal):
        minimums[resource] = max(amount, minimums.get(resource, amount), key=parse_quantity)
    return minimums


def _small_pod(amounts: Json) -> Json:
    """Return a pod that the restricted Pod Security profile and a ResourceQuota accept, so it reaches the webhooks."""
    container = {
        "name": "probe",
        "image": "never-pulled",
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"securityContext": security, "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "accelgate-verify-"}, "spec": spec}
