"""Raw JSON through the `kubernetes` client, whose typed models drop unknown fields and cost memory."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
import urllib3

from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.text import brief

_CONNECT_SECONDS = 5
_WATCH_SECONDS = 60


class ClusterError(InputError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 where there was no HTTP answer


class Answer(NamedTuple):
    status: int
    body: Json
    warnings: list[str]


class Cluster:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None, *, in_cluster: bool = False) -> None:
        from kubernetes import client, config  # slow to import, and most commands never need it

        logging.getLogger("urllib3").setLevel(logging.ERROR)
        settings = client.Configuration()
        try:
            if in_cluster and not kubeconfig:
                config.load_incluster_config(settings)
            else:
                config.load_kube_config(kubeconfig, context, settings, persist_config=False)
        except Exception as error:  # the loader lets YAML, base64 and key errors through as they are
            where = kubeconfig or ("the pod's service account" if in_cluster else "the kubeconfig")
            raise InputError(f"{where}: can't be used: {brief(str(error).splitlines()[0], 200)}") from None
        settings.retries = False
        settings.connection_pool_maxsize = 8
        self.host: str = settings.host
        self.last_date: tuple[str, float] | None = None  # a Date header, and the monotonic time at which it came
        self._api = client.ApiClient(settings)
        self._failures = (
            urllib3.exceptions.HTTPError,
            client.ApiException,
            config.ConfigException,
            OSError,
            ValueError,
        )

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            cause = " ".join(str(error.__cause__ or error).split())
            raise ClusterError(f"can't reach the cluster at {self.host}: {brief(cause, 200)}") from None

    def _open(self, method: str, path: str, query: Json, body: Any, seconds: float) -> Any:
        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": content_type}
        request = self._api.param_serialize(
            method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
        )
        response = self._api.call_api(*request, _request_timeout=(_CONNECT_SECONDS, seconds)).response
        if date := response.headers.get("Date"):
            self.last_date = date, time.monotonic()
        return response

    def send(self, method: str, path: str, body: Any = None, seconds: float = 60, **query: object) -> Answer:
        """Any HTTP answer, a refusal too."""
        with self._own_errors():
            response = self._open(method, path, query, body, seconds)
            data = response.data
        try:
            parsed = dict(orjson.loads(data))
        except (ValueError, TypeError):
            status = response.status if response.status >= 400 else 502
            return Answer(status, {"message": f"HTTP {response.status}, and not a Kubernetes answer"}, [])
        return Answer(response.status, parsed, list(map(_warning_text, response.headers.getlist("Warning"))))

    def call(self, method: str, path: str, body: Any = None, seconds: float = 60, **query: Any) -> Json:
        answer = self.send(method, path, body, seconds, **query)
        if answer.status >= 400:
            raise ClusterError(f"{method} {path}: {brief(answer.body.get('message'), 300)}", answer.status)
        return answer.body

    def get(self, path: str, seconds: float = 60) -> Json | None:
        try:
            return self.call("GET", path, None, seconds)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    def pages(self, path: str, size: int = 500, **query: Any) -> Iterator[Json]:
        while True:
            page = self.call("GET", path, limit=size, **query)
            yield page
            if not (token := dig(page, "metadata", "continue")):
                return
            query["continue"] = token

    def items(self, path: str, **query: Any) -> Iterator[Json]:
        for page in self.pages(path, **query):
            yield from page.get("items") or ()

    def events(self, path: str, version: str) -> Iterator[Json]:
        """One watch request. It ends by itself after a minute, which also bounds a dead connection."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_SECONDS,
        }
        with (
            self._own_errors(),
            contextlib.closing(self._open("GET", path, query, None, _WATCH_SECONDS + 15)) as response,
        ):
            if response.status >= 400:
                raise ClusterError(f"watch {path}: HTTP {response.status}", response.status)
            for line in response:
                event = orjson.loads(line)
                if event.get("type") == "ERROR":
                    raise ClusterError(
                        f"watch {path}: {dig(event, 'object', 'message')}", dig(event, "object", "code") or 0
                    )
                yield event


def _warning_text(header: str) -> str:
    """From `299 - "text"`."""
    try:
        return str(json.loads(header.split(" ", 2)[-1]))
    except ValueError:
        return header
