"""The labels and taints that a launch template gives its kubelet. User data holds secrets, so nothing else is kept."""

import base64
import gzip
import io
import re
import tomllib
import zlib
from typing import NamedTuple

from webhook.kube import dig
from webhook.kube.taints import EFFECTS, Taint
from webhook.manifests.template import mapping
from webhook.nodegroups.gaps import Gaps, Hidden

_MOST_BYTES = 1 << 20
_FLAG = re.compile(r"""--(node-labels|register-with-taints)[= ]\\?["']?([^\s"'\\]*)""")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_LABEL = re.compile(r"([\w./-]+)=([\w.-]*)", re.ASCII)
_TAINT = re.compile(rf"[\w./-]+(?:=[\w.-]*)?:(?:{'|'.join(EFFECTS)})", re.ASCII)


class Registration(NamedTuple):
    labels: dict[str, str]
    taints: list[Taint]


def read_user_data(encoded: object, field: str, gaps: Gaps) -> Registration:
    if isinstance(encoded, Hidden):
        gaps.lacks("labels", encoded, field)
        gaps.lacks("taints", encoded, field)
    text = _decoded(encoded) if isinstance(encoded, str) else ""
    labels, taints = _bottlerocket_settings(text) or _kubelet_flags(text)
    if not all(map(_LABEL.fullmatch, labels)):
        gaps.add("labels", f"{field} works out a label at boot")
    if not all(map(_TAINT.fullmatch, taints)):
        gaps.add("taints", f"{field} works out a taint at boot")
    return Registration(
        {match[1]: match[2] for match in map(_LABEL.fullmatch, labels) if match},
        [Taint.parse(taint) for taint in taints if _TAINT.fullmatch(taint)],
    )


def _decoded(encoded: str) -> str:
    try:
        data = base64.b64decode(encoded)
        if data.startswith(b"\x1f\x8b"):  # cloud-init takes gzip
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_BYTES)
    except (ValueError, OSError, EOFError, zlib.error):
        return ""
    return data.decode(errors="replace")


def _kubelet_flags(text: str) -> tuple[list[str], list[str]]:
    """In a call of bootstrap.sh, or in a NodeConfig."""
    found: dict[str, list[str]] = {"node-labels": [], "register-with-taints": []}
    for flag, values in _FLAG.findall(_COMMENT.sub("", text)):
        found[flag] += filter(None, values.split(","))
    return found["node-labels"], found["register-with-taints"]


def _bottlerocket_settings(text: str) -> tuple[list[str], list[str]] | None:
    try:
        settings = dig(tomllib.loads(text), "settings", "kubernetes")
    except (tomllib.TOMLDecodeError, RecursionError):
        return None
    labels, taints = mapping(dig(settings, "node-labels")), mapping(dig(settings, "node-taints"))
    return (
        [f"{key}={value}" for key, value in labels.items()],
        [f"{key}={one}" for key, value in taints.items() for one in (value if isinstance(value, list) else [value])],
    )
