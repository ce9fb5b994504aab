"""Picks the cluster as kubectl does. The client's own loader lets the last file of a list choose."""

import contextlib
import logging
import logging.handlers
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from webhook.kube import dig


def load_kubeconfig(settings: Any, path: str | None, context: str | None) -> str | None:
    """Fill in the client's settings, and return the name of the context."""
    from kubernetes import config

    names = (path or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = [Path(name).expanduser() for name in names if name]
    files = {str(each): content for each in paths if each.exists() and (content := yaml.safe_load(each.read_bytes()))}
    if not files:
        raise ValueError("there is no such file, or it is empty; give --kubeconfig or set KUBECONFIG")
    context = context or next(filter(None, (dig(each, "current-context") for each in files.values())), None)
    with _logged_errors_raise():
        config.load_kube_config(os.pathsep.join(files), context, settings, persist_config=False)
    return context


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
