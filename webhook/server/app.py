"""The routes."""

import traceback
from functools import partial
from typing import Annotated, Literal

import orjson
from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

from webhook import __version__, limits
from webhook.decision.result import MODES
from webhook.errors import BusyError, InputError, LimitError, ReportedBug
from webhook.log import log
from webhook.policy.model import describe_policy
from webhook.review import MUTATE, VALIDATE
from webhook.server.admission import admit
from webhook.server.dry_run import DryRuns, Report
from webhook.server.dry_run_process import Job
from webhook.server.http import Uploads, check_size
from webhook.server.logins import Logins
from webhook.server.shortcuts import Shortcut
from webhook.server.state import Metrics, State
from webhook.text import printable

_QUERY_TOO_LONG = JSONResponse({"detail": f"the query is longer than {limits.QUERY_BYTES:,} bytes"}, 414)
_EXAMPLE_POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "train"},
    "spec": {
        "containers": [{"name": "main", "image": "train", "resources": {"limits": {"aws.amazon.com/neuroncore": 2}}}]
    },
}
_DRY_RUN_BODY = {
    "required": True,
    "content": {
        "application/json": {"schema": {"type": "object"}, "example": _EXAMPLE_POD},
        "application/yaml": {"schema": {"type": "string"}},
    },
}


class App(FastAPI):
    """Every pod waits for the admission routes, so they are answered ahead of FastAPI's middleware and router."""

    def __init__(self, state: State) -> None:
        description = "The API server posts AdmissionReviews to `/mutate/{mode}` and `/validate/{mode}`."
        super().__init__(title="accelgate", version=__version__, description=description, redoc_url=None)
        self._metrics = state.metrics
        self._uploads = Uploads()
        self.admission_routes: dict[str, Shortcut] = {
            f"/{webhook}/{mode}": partial(_answer_review, state, webhook, mode)
            for webhook in (MUTATE, VALIDATE)
            for mode in MODES
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.admission_routes.get(scope.get("path", ""))
        if answer is None or scope["type"] != "http":
            # FastAPI parses a query on the event loop, where reviews would wait for a long one.
            is_too_long = len(scope.get("query_string", b"")) > limits.QUERY_BYTES
            await (_QUERY_TOO_LONG if is_too_long else super().__call__)(scope, receive, send)
            return
        status, body = 405, b'{"detail":"POST an AdmissionReview"}'
        if scope["method"] == "POST":
            try:
                status, body = answer(await self._uploads.read(scope, receive))
            except Exception as error:
                status, body = _refusal(error, self._metrics)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


def _answer_review(state: State, webhook: str, mode: str, body: bytes) -> tuple[int, bytes]:
    try:
        return 200, admit(state, webhook, mode, body)
    except Exception as error:
        return _refusal(error, state.metrics)


def create_app(state: State, logins: Logins, *, dry_run_route: bool = True) -> App:
    app = App(state)

    @app.get("/healthz", response_class=PlainTextResponse)
    async def healthz() -> str:
        return "ok\n"

    @app.get("/readyz", response_class=PlainTextResponse)
    async def readyz() -> Response:
        waiting = [what for what, is_ready in state.readiness.items() if not is_ready()]
        return (
            PlainTextResponse(f"waiting for {' and '.join(waiting)}\n", 503) if waiting else PlainTextResponse("ok\n")
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if dry_run_route:
        _add_dry_run(app, state)

        @app.get("/policy", dependencies=[Depends(logins.require)])
        async def policy() -> Response:
            """The pools in force, and where each came from. It needs a bearer token, except from loopback."""
            return Response(orjson.dumps(describe_policy(state.policy)), media_type="application/json")

    return app


def _add_dry_run(app: App, state: State) -> None:
    dry_runs = DryRuns()

    @app.post("/mutate", openapi_extra={"requestBody": _DRY_RUN_BODY})
    async def dry_run(
        request: Request,
        namespace: Annotated[str, Query(description="For objects that name none.", max_length=63)] = "default",
        toleration_plugin: Annotated[
            bool, Query(description="Whether ExtendedResourceToleration is on, as on EKS.")
        ] = True,
        mode: Annotated[Literal["enforce", "redirect"], Query(description="The mode to judge with.")] = "enforce",
    ) -> Response:
        """What the mode would do. Manifests in YAML or JSON get a report, and an AdmissionReview gets its answer."""
        options = {"namespace": namespace, "toleration_plugin": toleration_plugin, "mode": mode}
        try:
            check_size(size := int(request.headers.get("content-length", limits.BODY_BYTES)))
            with dry_runs.reserve(size):
                job = Job(await Uploads().read(request.scope, request.receive), options)
                answer = await dry_runs.run(job, state.policy, state.snapshot)
            for verdict in answer.verdicts:
                state.metrics.dry_runs.labels("endpoint", verdict).inc()
            return Report(answer, dry_runs.reserve(len(answer.body)))
        except Exception as error:
            status, body = _refusal(error, state.metrics)
            return Response(body, status, media_type="application/json")


def _refusal(error: Exception, metrics: Metrics) -> tuple[int, bytes]:
    """Our own bug is a 500, which leaves the pod to failurePolicy. It is never a denial."""
    if isinstance(error, InputError):
        status = 429 if isinstance(error, BusyError) else 413 if isinstance(error, LimitError) else 400
        metrics.errors.labels("bad-request" if status == 400 else "over-limit").inc()
        return status, orjson.dumps({"detail": printable(str(error))})
    log_bug(error, metrics)
    return 500, orjson.dumps({"detail": "internal error; accelgate's log has the trace"})


def log_bug(error: Exception, metrics: Metrics) -> None:
    metrics.errors.labels("internal").inc()
    # Without the exception's text, which could quote the pod.
    own = type(error).__name__, traceback.format_tb(error.__traceback__)
    name, trace = error.args if isinstance(error, ReportedBug) else own
    log("error", "internal-error", type=name, trace=trace)
