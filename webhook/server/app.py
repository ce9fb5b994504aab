"""The routes."""

from typing import Annotated

import orjson
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from webhook import __version__
from webhook.check.report import Assumptions
from webhook.policy.model import describe_policy
from webhook.review import MODES, MUTATE, VALIDATE
from webhook.server.admission import admit
from webhook.server.dry_run import DryRuns
from webhook.server.dry_run_gate import DryRunGate
from webhook.server.state import State
from webhook.server.transport import Message, Receive, Send, Uploads, refusal, send_json

ADMISSION_PATHS = {f"/{webhook}/{mode}": (webhook, mode) for webhook in (MUTATE, VALIDATE) for mode in MODES}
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
        self._server_state = state
        self._uploads = Uploads()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        route = ADMISSION_PATHS.get(scope.get("path", ""))
        if route is None or scope["type"] != "http":
            await super().__call__(scope, receive, send)
        elif scope["method"] != "POST":
            await send_json(send, 405, b'{"detail":"POST an AdmissionReview"}')
        else:
            try:
                status, body = 200, admit(self._server_state, *route, await self._uploads.read(scope, receive))
            except Exception as error:
                status, body = refusal(error, self._server_state.metrics)
            await send_json(send, status, body)


def create_app(state: State, *, dry_run_route: bool = True) -> App:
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

        @app.get("/policy")
        async def policy() -> Response:
            """The pools in force, and where each came from."""
            return Response(orjson.dumps(describe_policy(state.policy)), media_type="application/json")

    return app


def _add_dry_run(app: App, state: State) -> None:
    dry_runs, uploads = DryRuns(), Uploads()  # not the reviews' own, whose room they could use up
    app.add_middleware(DryRunGate, "/mutate", state.metrics)

    @app.post("/mutate", openapi_extra={"requestBody": _DRY_RUN_BODY})
    async def dry_run(
        request: Request,
        namespace: Annotated[str, Query(description="For objects that name none.", max_length=63)] = "default",
        toleration_plugin: Annotated[
            bool, Query(description="Whether ExtendedResourceToleration is on, as on EKS.")
        ] = True,
    ) -> Response:
        """What `enforce` would do. Manifests in YAML or JSON get a report, and an AdmissionReview gets its answer."""
        try:
            upload = await uploads.read(request.scope, request.receive)
            assume = Assumptions(state.policy, state.snapshot, namespace, toleration_plugin)
            status, body, verdicts = await dry_runs.run(upload, assume)
            for verdict in verdicts:
                state.metrics.dry_runs.labels("endpoint", verdict).inc()
        except Exception as error:
            status, body = refusal(error, state.metrics)
        return Response(body, status, media_type="application/json")
