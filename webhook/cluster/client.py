"""Raw JSON through the `kubernetes` client, whose typed models drop unknown fields and cost memory."""

import contextlib
import itertools
import json
import logging
import logging.handlers
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import urllib3
import yaml

from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.store import Kind
from webhook.text import brief

_CONNECT_SECONDS = 5
_WATCH_SECONDS = 90
_MOST_TRIES = 6


class ClusterError(InputError):
    def __init__(self, message: str, status: int = 0, resume: str = "") -> None:
        super().__init__(message)
        self.resume = resume  # with a 410, a token that goes on from the same place in a newer list
        self.status = status  # 0 where there was no HTTP answer


class Answer(NamedTuple):
    status: int
    body: Json
    warnings: list[str]


class Cluster:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None, *, in_cluster: bool = False) -> None:
        from kubernetes import client, config  # slow to import, and most commands never need it

        logging.getLogger("urllib3").setLevel(logging.ERROR)
        settings, self.namespace = client.Configuration(), "default"
        try:
            if in_cluster and not kubeconfig:
                config.load_incluster_config(settings)
            else:
                context, self.namespace = load_kubeconfig(settings, kubeconfig, context)
        except Exception as error:  # the loader lets YAML, base64 and key errors through as they are
            where = kubeconfig or ("the pod's service account" if in_cluster else "the kubeconfig")
            raise InputError(f"{where}: can't be used: {brief(str(error).splitlines()[0], 200)}") from None
        settings.retries = False
        settings.connection_pool_maxsize = 32  # each watch keeps one
        self.host: str = settings.host
        self._last_date = datetime.now(UTC), time.monotonic()  # the API server's time, and when we heard it
        self.name = context or self.host
        self._api = client.ApiClient(settings)
        self._failures = (
            urllib3.exceptions.HTTPError,
            client.ApiException,
            config.ConfigException,
            OSError,
            ValueError,
        )

    def now(self) -> datetime:
        """The API server's time, to a second. Until it has answered once, this machine's."""
        date, heard_at = self._last_date
        return date + timedelta(seconds=time.monotonic() - heard_at)

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            cause = " ".join(str(error.__cause__ or error).split())
            raise ClusterError(f"can't reach the cluster at {self.host}: {brief(cause, 200)}") from None

    def _open(self, method: str, path: str, query: Json, body: Any, seconds: float) -> Any:
        patch_type = "application/json-patch+json" if isinstance(body, list) else "application/merge-patch+json"
        content_type = patch_type if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": content_type}
        request = self._api.param_serialize(
            method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
        )
        response = self._api.call_api(*request, _request_timeout=(_CONNECT_SECONDS, seconds)).response
        with contextlib.suppress(ValueError):
            date = parsedate_to_datetime(response.headers.get("Date", "")).replace(tzinfo=UTC)
            self._last_date = date, time.monotonic()
        return response

    def _open_patiently(self, method: str, path: str, query: Json, body: Any, seconds: float) -> Any:
        """Only a read waits out a 429: to an eviction, that is a budget's refusal."""
        deadline = time.monotonic() + seconds
        for tries in itertools.count(1):
            response = self._open(method, path, query, body, seconds)
            asked = response.headers.get("Retry-After", "")
            pause = int(asked) if asked.isdecimal() else tries
            if (method, response.status) != ("GET", 429) or tries == _MOST_TRIES or time.monotonic() + pause > deadline:
                break
            response.drain_conn()
            time.sleep(pause)
        return response

    def send(self, method: str, path: str, body: Any = None, seconds: float = 60, **query: object) -> Answer:
        """Any HTTP answer, a refusal too."""
        with self._own_errors():
            response = self._open_patiently(method, path, query, body, seconds)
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
            message = f"{method} {path}: {brief(answer.body.get('message'), 300)}"
            raise ClusterError(message, answer.status, dig(answer.body, "metadata", "continue") or "")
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
        """Each object once, also when the list outlasts its continue token."""
        seen: set[str] = set()
        for tries in itertools.count(1):
            try:
                for page in self.pages(path, **query):
                    for item in page.get("items") or ():
                        if (key := f"{dig(item, 'metadata', 'namespace')}/{dig(item, 'metadata', 'name')}") not in seen:
                            seen.add(key)
                            yield item
                return
            except ClusterError as error:
                if error.status != 410 or tries == _MOST_TRIES:
                    raise
                query["continue"] = error.resume

    def base_of(self, group: str) -> str:
        """Where an API group is served. Empty if the cluster doesn't have it."""
        if not group:
            return "/api/v1"
        version = dig(self.get(f"/apis/{group}"), "preferredVersion", "version")
        # Alpha versions describe their objects differently.
        return f"/apis/{group}/{version}" if version and "alpha" not in version else ""

    def path_of(self, kind: Kind) -> str:
        """Where its objects are listed. Empty if the cluster doesn't have the kind."""
        base, scope = self.base_of(kind.group), f"namespaces/{kind.only_in}/" if kind.only_in else ""
        return base and f"{base}/{scope}{kind.plural}"

    def events(self, path: str, version: str, **selectors: str) -> Iterator[Json]:
        """One watch request. It ends by itself after 90 seconds, which also bounds a dead connection."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_SECONDS,
            **selectors,
        }
        with (
            self._own_errors(),
            contextlib.closing(self._open("GET", path, query, None, _WATCH_SECONDS + 15)) as response,
        ):
            if response.status >= 400:
                raise ClusterError(f"watch {path}: HTTP {response.status}", response.status)
            # The watch is open, which in a quiet cluster nothing else would show for a minute.
            yield {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": version}}}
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


def load_kubeconfig(settings: Any, path: str | None, context: str | None) -> tuple[str | None, str]:
    """Fill in the client's settings, and return the name and the namespace of the context."""
    from kubernetes import config

    names = (path or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = [Path(name).expanduser() for name in names if name]
    files = {str(each): content for each in paths if each.exists() and (content := yaml.safe_load(each.read_bytes()))}
    if not files:
        raise ValueError("there is no such file, or it is empty; give --kubeconfig or set KUBECONFIG")
    context = context or next(filter(None, (dig(each, "current-context") for each in files.values())), None)
    with _logged_errors_raise():
        config.load_kube_config(os.pathsep.join(files), context, settings, persist_config=False)
    contexts = (entry for each in files.values() for entry in each.get("contexts") or ())
    chosen = next((entry for entry in contexts if entry.get("name") == context), None)
    return context, str(dig(chosen, "context", "namespace") or "default")


@contextlib.contextmanager
def _logged_errors_raise() -> Iterator[None]:
    """The client only logs a credential plugin's failure, and then goes on as nobody."""
    logged = logging.handlers.BufferingHandler(capacity=100)
    logged.setLevel(logging.ERROR)
    logging.root.addHandler(logged)
    try:
        yield
    finally:
        logging.root.removeHandler(logged)
    if logged.buffer:
        raise ValueError(f"its credential plugin failed: {logged.buffer[0].getMessage()}")
