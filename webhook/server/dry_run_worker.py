"""The work of one dry run. The server never calls it in the process that admits pods."""

from typing import NamedTuple

import orjson

from webhook import limits
from webhook.check.objects import objects_in
from webhook.check.report import Assumptions, judge_all
from webhook.documents.reader import read_documents
from webhook.errors import InputError, LimitError
from webhook.kube import dig
from webhook.review import BOTH, decide_request, encode, read_review, respond


class Outcome(NamedTuple):
    status: int
    body: bytes
    verdicts: list[str]


def dry_run(body: bytes, assume: Assumptions) -> Outcome:
    unreadable: list[str] = []
    documents = read_documents(body, "request", bounded=True, errors=unreadable)
    if not documents and not unreadable:
        raise InputError("the body is empty; send a manifest, as in: curl --data-binary @pod.yaml")
    if len(documents) == 1 and dig(documents[0].value, "kind") == "AdmissionReview":
        request = read_review(documents[0].value)
        if request.pod is None:
            return Outcome(200, encode({"uid": request.uid, "allowed": True}), [])
        decision = decide_request(request, request.pod, assume.policy, assume.snapshot)
        return Outcome(200, encode(respond(request.uid, decision, BOTH, "enforce")), [decision.verdict])

    inputs = objects_in(documents)
    inputs.errors.extend(unreadable)
    too_many = LimitError(f"more than {limits.DOCUMENTS:,} documents or pods; send fewer at a time")
    if len(inputs.objects) > limits.DOCUMENTS:
        raise too_many
    # Each result is encoded at once, since a short template can stand for a large pod.
    results, verdicts, size = [], [], 0
    for result in judge_all(inputs, assume):
        results.append(orjson.Fragment(encoded := orjson.dumps(result.as_json())))
        verdicts.append(result.verdict.value)
        size += len(encoded)
        if len(results) > limits.DOCUMENTS:
            raise too_many
        if size > limits.REPORT_BYTES:
            raise LimitError(f"the report is larger than {limits.REPORT_BYTES // limits.MIB} MiB; send less at a time")
    detail = {"detail": inputs.errors[0]} if inputs.errors else {}
    return Outcome(
        400 if detail else 200, orjson.dumps({**detail, "results": results, "errors": inputs.errors}), verdicts
    )
