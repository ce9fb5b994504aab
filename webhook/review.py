"""The wire format of admission: reading an AdmissionReview, and what each mode answers."""

import time
from binascii import b2a_base64
from typing import Any, NamedTuple, TypeGuard

import orjson

from webhook.decision.engine import decide
from webhook.decision.result import AUDIT, FENCING_MODES, WARN, Code, Decision, Reason, Verdict
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.schema import POD, conform
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy

API_VERSION = "admission.k8s.io/v1"
# A dry-run pod with this annotation gets a warning from each webhook, which shows the call even in `audit`.
PROBE_ANNOTATION = "accelgate.io/verify"
# It gets the warnings below too. `installation/probe.py` parses them, also from replicas of earlier releases, so
# their wording is a format and must not change.
CAN_RESCUE = "accelgate: rescue is ready"
PROBLEM = "accelgate: problem: "  # starts a warning for each thing that is wrong with the replica
BAD_POLICY_FILE = "the last good policy stays in use: "  # follows PROBLEM if the replica has refused its policy file

_WORKLOADS = ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "Job", "CronJob")

MUTATE, VALIDATE = "mutate", "validate"
BOTH = "both"  # the dry run

_MOST_WARNINGS = 4


def probe_answer(webhook: str, mode: str) -> str:
    return f"accelgate: {webhook} was called in mode {mode}"


class Request(NamedTuple):
    uid: str
    pod: Json | None  # None unless a pod is being created
    namespace: str = ""
    requester: str = ""
    dry_run: bool = False
    update: tuple[Json, Json] | None = None  # a pod before and after
    workload: Json | None = None


def read_review(review: Any) -> Request:
    if (
        not isinstance(review, dict)
        or review.get("kind") != "AdmissionReview"
        or review.get("apiVersion") != API_VERSION
    ):
        raise InputError(f"expected kind AdmissionReview and apiVersion {API_VERSION}")
    request = review.get("request")
    if not isinstance(request, dict):
        raise InputError("request is missing, or is not a mapping")
    uid, operation, pod = request.get("uid"), request.get("operation"), request.get("object")
    if not uid or not isinstance(uid, str):
        raise InputError("request.uid is missing, or is not text")
    if not isinstance(operation, str):
        raise InputError("request.operation is missing, or is not text")
    if operation not in ("CREATE", "UPDATE") or request.get("subResource"):
        return Request(uid, None)
    namespace = request.get("namespace") or dig(pod, "metadata", "namespace") or "default"
    requester = dig(request, "userInfo", "username") or ""
    if not isinstance(namespace, str) or not isinstance(requester, str):
        raise InputError("request.namespace and request.userInfo.username must be text")
    dry_run = request.get("dryRun") is True
    if not _is_for_pods(request):
        is_workload = dig(pod, "kind") in _WORKLOADS and dig(pod, "apiVersion") in ("v1", "apps/v1", "batch/v1")
        return Request(uid, None, namespace, requester, dry_run, workload=pod if is_workload else None)
    if operation == "UPDATE":
        old = request.get("oldObject")
        return Request(
            uid, None, namespace, requester, dry_run, (old, pod) if _has_spec(old) and _has_spec(pod) else None
        )
    if not _has_spec(pod):
        raise InputError("request.object must be a Pod with a spec")
    return Request(uid, pod, namespace, requester, dry_run)


def _has_spec(value: object) -> TypeGuard[Json]:
    return isinstance(value, dict) and isinstance(value.get("spec"), dict)


def _is_for_pods(request: Json) -> bool:
    if isinstance(resource := request.get("resource"), dict):
        return resource.get("resource") == "pods" and not resource.get("group")
    return (dig(request, "kind", "kind") or dig(request, "object", "kind") or "Pod") == "Pod"


def decide_request(request: Request, pod: Json, policy: Policy, snapshot: Snapshot, mode: str) -> Decision:
    try:
        return decide(pod, request.namespace, request.requester, policy, snapshot, mode=mode, now=time.time())
    except Exception:
        # The API server sends only well-typed pods, so types are checked only to tell bad input from our own bug.
        conform(pod, POD, "request.object")
        raise


def encode(response: Json) -> bytes:
    return orjson.dumps({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response})


def with_patch(response: Json, patch: list[Json]) -> Json:
    if patch:
        response["patchType"] = "JSONPatch"
        response["patch"] = b2a_base64(orjson.dumps(patch), newline=False).decode()
    return response


def respond(uid: str, decision: Decision, webhook: str, mode: str) -> Json:
    verdict, reasons, patch = decision
    response: Json = {"uid": uid, "allowed": True}
    if verdict is Verdict.UNTOUCHED and not reasons and not patch:
        return response
    response["auditAnnotations"] = {"verdict": verdict, "reasons": ",".join({it.code: None for it in reasons})}
    if mode == AUDIT:
        return response

    if verdict is Verdict.REJECTED:
        if mode == WARN:
            response["warnings"] = warnings_for(decision, mode)
        # A later webhook may still add the device, so mutation denies only what nothing can put right.
        elif webhook != MUTATE or reasons[0].code is Code.MALFORMED_ANNOTATION:
            response["allowed"] = False
            response["status"] = {"code": 403, "reason": "Forbidden", "message": decision.denial()}
    elif verdict is Verdict.FENCED and mode == WARN:
        response["warnings"] = warnings_for(decision, mode)
    elif webhook == VALIDATE:
        if patch and mode in FENCING_MODES:
            response["warnings"] = [
                "accelgate: this pod is admitted without the patch that it needs; run accelgate verify"
            ]
    else:
        with_patch(response, patch)
        if warnings := warnings_for(decision, mode):
            response["warnings"] = warnings
    return response


def warnings_for(decision: Decision, mode: str) -> list[str]:
    """What the author of an admitted pod is told."""
    verdict, reasons, _ = decision
    if verdict is Verdict.REJECTED:
        return [f"accelgate would deny this pod in enforce mode: {decision.denial()}"]
    if verdict is Verdict.FENCED and mode == WARN:
        stray = reasons[-1]
        would = f"accelgate would keep this pod off accelerator nodes in enforce mode: {stray.field}: {stray.cause}"
        return [would, *_with_fixes([it for it in reasons if it.code in (Code.NOT_ALLOWED, Code.SOFT)])]
    return _with_fixes(reasons)


def _with_fixes(reasons: list[Reason]) -> list[str]:
    return [f"accelgate: {it.field}: {it.message}" for it in reasons if it.fix][:_MOST_WARNINGS]
