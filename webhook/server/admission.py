"""Answers one AdmissionReview."""

from time import perf_counter

import orjson

from webhook.admission.request import PROBE_ANNOTATION, PROBLEM, Request, decide_request, probe_answer, read_review
from webhook.admission.response import MUTATE, VALIDATE, encode, respond
from webhook.decision.result import Decision, Verdict
from webhook.documents.json_reader import check_value_count
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.pods import display_name, metadata_of
from webhook.kube.wire import Metadata
from webhook.log import log
from webhook.server.state import State
from webhook.text import brief


def admit(state: State, webhook: str, mode: str, body: bytes) -> bytes:
    started = perf_counter()
    check_value_count(body)
    try:
        request = read_review(orjson.loads(body))
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not JSON: {error}") from None
    if request.pod is None:
        return encode({"uid": request.uid, "allowed": True})

    decision = decide_request(request, request.pod, state.policy, state.snapshot)
    response = respond(request.uid, decision, webhook, mode)
    if request.dry_run:
        state.metrics.dry_runs.labels(webhook, decision.verdict).inc()
        if dig(request.pod, "metadata", "annotations", PROBE_ANNOTATION):
            problems = [
                PROBLEM + brief(text, 250) for each in list(state.problems.values()) for text in each.splitlines()[:3]
            ]
            response.setdefault("warnings", []).extend([probe_answer(webhook, mode), *problems])
        return encode(response)
    if _acts(webhook, decision, response):
        _log(request, metadata_of(request.pod), decision, mode, response)
    answer = encode(response)
    state.metrics.admissions.count(webhook, mode, decision, perf_counter() - started)
    return answer


def _acts(webhook: str, decision: Decision, response: Json) -> bool:
    """Whether this call is the one that acts on the pod, or would in `enforce`. That makes one log line a pod."""
    if decision.verdict is Verdict.REJECTED:
        return webhook == VALIDATE or not response["allowed"]
    return webhook == MUTATE and bool(decision.patch)


def _log(request: Request, metadata: Metadata, decision: Decision, mode: str, response: Json) -> None:
    log(
        "info",
        "admission",
        verdict=decision.verdict,
        mode=mode,
        action="patched" if "patch" in response else "none" if response["allowed"] else "denied",
        namespace=request.namespace[:253],
        pod=display_name(metadata)[:253],
        reasons=[{"code": reason.code, "field": reason.field} for reason in decision.reasons[:8]],
        requester=request.requester[:253],
        uid=request.uid[:64],
    )
