"""Raw JSON through the `kubernetes` client, whose typed models drop unknown fields and cost memory."""

import contextlib
import itertools
import json
import logging
import logging.handlers
import os
import re
import time
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import urllib3
import yaml

from webhook.cluster.health import WatchHealth
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.store import Kind
from webhook.text import brief

ANSWER_SECONDS = 60
_CONNECT_SECONDS = 5
_WATCH_SECONDS = 90
_OVERDUE_SECONDS = 10  # a watch that is silent this long after its end has a dead connection
_MOST_TRIES = 6
_PAGE_PAUSES = (0.2, 1, 3)  # before each new try of a page
_LOGIN_IN_URL = re.compile(r"(?<=://)\S*@")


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
        where = kubeconfig or ("the pod's service account" if in_cluster else "the kubeconfig")
        try:
            if in_cluster and not kubeconfig:
                config.load_incluster_config(settings)
            else:
                context, self.namespace = load_kubeconfig(settings, kubeconfig, context)
        except (InputError, config.ConfigException, OSError) as error:
            raise InputError(f"{where}: can't be used: {brief(str(error).splitlines()[0], 200)}") from None
        except Exception as error:  # the loader lets base64 and key errors through, and their text can quote a secret
            raise InputError(f"{where}: can't be used: a value in it is malformed ({type(error).__name__})") from None
        settings.retries = False
        settings.connection_pool_maxsize = 64  # each watch keeps one, and takes another while it is checked
        self.host = _without_logins(settings.host)
        self._last_date = datetime.now(UTC), time.monotonic()  # the API server's time, and when we heard it
        self.name = context or self.host
        self.read_seconds: float = ANSWER_SECONDS  # how long a GET waits, unless its caller says
        self.watches: list[WatchHealth] = []  # of all watches that have been started
        self._api = _api_client(settings, where)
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
            # The idle connections may be dead too, and each would cost a later call its whole timeout.
            self._api.rest_client.pool_manager.clear()
            cause = _without_logins(" ".join(str(error.__cause__ or error).split()))
            raise ClusterError(f"can't reach the cluster at {self.host}: {brief(cause, 200)}") from None

    def _open(self, method: str, path: str, query: Json, body: Any, seconds: float) -> Any:
        patch_type = "application/json-patch+json" if isinstance(body, list) else "application/merge-patch+json"
        content_type = patch_type if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": content_type}
        if authorization := self._api.configuration.get_api_key_with_prefix("BearerToken"):
            headers["Authorization"] = _trimmed(authorization)
        request = self._api.param_serialize(method, path, None, list(query.items()), headers, body)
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

    def send(self, method: str, path: str, body: Any = None, seconds: float | None = None, **query: object) -> Answer:
        """Any HTTP answer, a refusal too."""
        if seconds is None:
            seconds = self.read_seconds if method == "GET" else ANSWER_SECONDS
        with self._own_errors():
            response = self._open_patiently(method, path, query, body, seconds)
            data = response.data
        try:
            parsed = dict(orjson.loads(data))
        except (ValueError, TypeError):
            status = response.status if response.status >= 400 else 502
            return Answer(status, {"message": f"HTTP {response.status}, and not a Kubernetes answer"}, [])
        return Answer(response.status, parsed, list(map(_warning_text, response.headers.getlist("Warning"))))

    def call(self, method: str, path: str, body: Any = None, seconds: float | None = None, **query: Any) -> Json:
        answer = self.send(method, path, body, seconds, **query)
        if answer.status >= 400:
            message = f"{method} {path}: {brief(answer.body.get('message'), 300)}"
            raise ClusterError(message, answer.status, dig(answer.body, "metadata", "continue") or "")
        return answer.body

    def get(self, path: str, seconds: float | None = None) -> Json | None:
        try:
            return self.call("GET", path, None, seconds)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    def pages(self, path: str, size: int = 500, **query: Any) -> Iterator[Json]:
        while True:
            page = self._page(path, limit=size, **query)
            yield page
            if not (token := dig(page, "metadata", "continue")):
                return
            query["continue"] = token

    def _page(self, path: str, **query: Any) -> Json:
        """A later page is tried again, so that a passing failure doesn't cost all the pages before it."""
        for pause in _PAGE_PAUSES if query.get("continue") else ():
            try:
                return self.call("GET", path, **query)
            except ClusterError as error:
                if 0 < error.status < 500:
                    raise
            time.sleep(pause)
        return self.call("GET", path, **query)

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

    def base_of(self, kind: Kind) -> str:
        """Return the path of the best API version that has this kind. It is empty if none has."""
        if not kind.group:
            return "/api/v1"
        # The preferred version comes first, but it need not have all the kinds of its group.
        for entry in dig(self.get(f"/apis/{kind.group}"), "versions") or ():
            if "alpha" in entry["version"] and is_built_in(kind.group):  # DRA's describe their objects differently
                continue
            base = f"/apis/{kind.group}/{entry['version']}"
            resources = self.call("GET", base).get("resources") or ()
            if any(resource["name"] == kind.plural for resource in resources):
                return base
        return ""

    def path_of(self, kind: Kind) -> str:
        """Where its objects are listed. Empty if the cluster doesn't have the kind."""
        base, scope = self.base_of(kind), f"namespaces/{kind.only_in}/" if kind.only_in else ""
        return base and f"{base}/{scope}{kind.plural}"

    def events(self, path: str, version: str, seconds: int = _WATCH_SECONDS, /, **selectors: str) -> Iterator[Json]:
        """One watch request. It ends by itself after these seconds, which also bounds a dead connection."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
            **selectors,
        }
        with (
            self._own_errors(),
            contextlib.closing(self._open("GET", path, query, None, seconds + _OVERDUE_SECONDS)) as response,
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


def is_built_in(group: str) -> bool:
    """Whether Kubernetes itself defines an API group that not every cluster has."""
    return group.endswith(".k8s.io")


def _without_logins(text: str) -> str:
    return _LOGIN_IN_URL.sub("", text)


def _trimmed(authorization: str) -> str:
    """Drop the white space around a token, as kubectl does. The HTTP client would quote a bad header in its error."""
    scheme, _, token = authorization.partition(" ")
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise ClusterError("the bearer token can't be sent; its file or field must hold the token alone, in ASCII")
    return f"{scheme} {token}"


def _api_client(settings: Any, where: str) -> Any:
    from kubernetes import client

    try:
        with warnings.catch_warnings(action="ignore", category=urllib3.exceptions.DependencyWarning):
            return client.ApiClient(settings)
    except ImportError:
        raise InputError(f"{where}: a SOCKS proxy needs one more package; run: pip install pysocks") from None
    except (ValueError, TypeError, AttributeError):  # its text could quote the proxy's password
        raise InputError(f"{where}: its proxy can't be used; write proxy-url as in http://HOST:PORT") from None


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
    files = {str(each): content for each in paths if each.exists() and (content := _read_kubeconfig(each))}
    if not files:
        raise InputError("there is no such file, or it is empty; give --kubeconfig or set KUBECONFIG")
    context = context or next(filter(None, (dig(each, "current-context") for each in files.values())), None)
    with _logged_errors_raise():
        config.load_kube_config(os.pathsep.join(files), context, settings, persist_config=False)
    contexts = (entry for each in files.values() for entry in each.get("contexts") or ())
    chosen = next((entry for entry in contexts if entry.get("name") == context), None)
    return context, str(dig(chosen, "context", "namespace") or "default")


def _read_kubeconfig(path: Path) -> Any:
    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:  # its text quotes the file
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1} of {path.name}" if mark else path.name
        raise InputError(f"{place} is not valid YAML") from None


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
        raise InputError(f"its credential plugin failed: {logged.buffer[0].getMessage()}")
