"""Reading an AdmissionReview."""

from typing import Any, NamedTuple

from webhook.decision.engine import decide
from webhook.decision.result import Decision
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.schema import POD, conform
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy

API_VERSION = "admission.k8s.io/v1"
# A dry-run pod with this annotation gets a warning from each webhook, which shows the call even in `audit`.
PROBE_ANNOTATION = "accelgate.io/verify"
# It also gets one that starts like this for each thing that is wrong with the replica.
PROBLEM = "accelgate: problem: "


def probe_answer(webhook: str, mode: str) -> str:
    return f"accelgate: {webhook} was called in mode {mode}"


class Request(NamedTuple):
    uid: str
    pod: Json | None  # None unless a pod is being created
    namespace: str = ""
    requester: str = ""
    dry_run: bool = False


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
    if operation != "CREATE" or request.get("subResource") or not _is_for_pods(request):
        return Request(uid, None)
    if not isinstance(pod, dict) or not isinstance(pod.get("spec"), dict):
        raise InputError("request.object must be a Pod with a spec")
    namespace = request.get("namespace") or dig(pod, "metadata", "namespace") or "default"
    requester = dig(request, "userInfo", "username") or ""
    if not isinstance(namespace, str) or not isinstance(requester, str):
        raise InputError("request.namespace and request.userInfo.username must be text")
    return Request(uid, pod, namespace, requester, request.get("dryRun") is True)


def _is_for_pods(request: Json) -> bool:
    if isinstance(resource := request.get("resource"), dict):
        return resource.get("resource") == "pods" and not resource.get("group")
    return (dig(request, "kind", "kind") or dig(request, "object", "kind") or "Pod") == "Pod"


def decide_request(request: Request, pod: Json, policy: Policy, snapshot: Snapshot) -> Decision:
    try:
        return decide(pod, request.namespace, request.requester, policy, snapshot)
    except Exception:
        # The API server sends only well-typed pods, so types are checked only to tell bad input from our own bug.
        conform(pod, POD, "request.object")
        raise
