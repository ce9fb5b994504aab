"""What each mode makes of a decision, as an AdmissionReview."""

from binascii import b2a_base64

import orjson

from webhook.admission.request import API_VERSION
from webhook.decision.codes import Code
from webhook.decision.result import Decision, Verdict
from webhook.kube import Json

MODES = ("enforce", "warn", "audit")
MUTATE, VALIDATE = "mutate", "validate"
BOTH = "both"  # the dry run

_MOST_WARNINGS = 4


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
    if mode == "audit":
        return response

    if verdict is Verdict.REJECTED:
        if mode == "warn":
            response["warnings"] = [f"accelgate would deny this pod in enforce mode: {decision.denial()}"]
        # A later webhook may still add the device, so mutation denies only what nothing can put right.
        elif webhook != MUTATE or reasons[0].code is Code.MALFORMED_ANNOTATION:
            response["allowed"] = False
            response["status"] = {"code": 403, "reason": "Forbidden", "message": decision.denial()}
    elif verdict is Verdict.FENCED and mode == "warn":
        stray = reasons[-1]
        response["warnings"] = [
            f"accelgate would keep this pod off accelerator nodes in enforce mode: {stray.field}: {stray.cause}"
        ]
    elif webhook == VALIDATE:
        if patch and mode == "enforce":
            response["warnings"] = [
                "accelgate: this pod is admitted without the patch that it needs; run accelgate verify"
            ]
    else:
        with_patch(response, patch)
        if warnings := [f"accelgate: {it.field}: {it.message}" for it in reasons if it.fix]:
            response["warnings"] = warnings[:_MOST_WARNINGS]
    return response
