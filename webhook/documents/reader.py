"""Documents from files as people save them, with errors that give the file, the line and the cause."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from webhook import limits
from webhook.documents.yaml_reader import LineError, LineLimitError, Parsed, as_kubectl_reads, read_yaml
from webhook.errors import InputError, LimitError
from webhook.text import quoted

_JSON_START = re.compile(r"\s*(?=[\[{])")
_UNQUOTED_TEMPLATE = re.compile(r"""^[^#"'\n]*\{\{""", re.MULTILINE)
_MOST_QUOTES = 200_000  # even, so that what follows them counts in full


class Document(NamedTuple):
    source: str
    line: int
    value: Any

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"


def read_bytes(name: str) -> bytes:
    with opened(name) as file:
        return file.read()


@contextlib.contextmanager
def opened(name: str) -> Iterator[BinaryIO]:
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{name}: no such file; check the path") from None
    except OSError as error:
        raise InputError(f"{name}: can't be read: {error.strerror}") from None


class WatchedFiles:
    """Compares contents, because Kubernetes updates a mounted file by swapping a link above it."""

    def __init__(self, *paths: str) -> None:
        self._paths = paths
        self.contents = self._last_seen = self._read()
        self._handled: object = self.contents

    def _read(self) -> list[bytes]:
        return [read_bytes(path) for path in self._paths]

    def changed(self) -> bool:
        """True once for each change. A file that can't be read raises, also once."""
        try:
            seen = self._read()
        except InputError as error:
            if self._handled == str(error):
                return False
            self._handled = str(error)
            raise
        # An editor truncates a file before it writes, and half a policy may be valid: wait until two reads agree.
        steady, self._last_seen = seen == self._last_seen, seen
        if not steady or seen == self._handled:
            return False
        self._handled = self.contents = seen
        return True


def read_documents(
    data: bytes,
    source: str,
    resolve: Callable[[str], Any] = as_kubectl_reads,
    *,
    bounded: bool = False,
    errors: list[str] | None = None,
    warnings: list[str] | None = None,
    first_line: int = 1,
) -> list[Document]:
    """`bounded` adds the limits on size, for input that comes over the network.

    A repeated key is an error. With `warnings`, it is reported there and its last value counts, as with kubectl.
    With `errors`, it is reported there and its document is left out.
    """
    documents, lines_before = [], first_line - 1
    try:
        for line, value, repeated_keys in _parse(_decode(data), resolve, bounded):
            repeats = [f"{source}:{lines_before + at}: duplicate key {quoted(key)}" for at, key in repeated_keys]
            if warnings is not None:
                warnings.extend(f"{repeat}; the last one counts" for repeat in repeats)
            elif repeats:
                if errors is None:
                    raise InputError(f"{repeats[0]}; keep one of them")
                errors.append(f"{repeats[0]}; keep one of them")
                continue
            documents.append(Document(source, lines_before + line, value))
            if bounded and len(documents) > limits.DOCUMENTS:
                raise LineLimitError(line, f"more than {limits.DOCUMENTS:,} documents; send fewer at a time")
    except LineError as error:
        kind = LimitError if isinstance(error, LimitError) else InputError
        raise kind(f"{source}:{lines_before + error.line}: {error}") from None
    return documents


def read_text(name: str) -> str:
    """For tables, whose cells that matter are ASCII in any encoding."""
    data = read_bytes(name)
    return data.decode(json.detect_encoding(data), errors="replace")


def _decode(data: bytes) -> str:
    try:
        # Files that were joined with `cat` keep a byte order mark each.
        return data.decode(json.detect_encoding(data)).replace("\n\ufeff", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise LineError(line, f"not valid {error.encoding.upper()} text; save the file as UTF-8") from None


def _parse(text: str, resolve: Callable[[str], Any], bounded: bool) -> Iterator[Parsed]:
    """JSON values, one after another as `jq` prints them. The slower YAML reader takes over at anything else."""
    if bounded and _JSON_START.match(text):
        check_value_count(text.encode())
    position, line = 0, 1
    while start := _JSON_START.match(text, position):
        try:
            value, end = _JSON.raw_decode(text, start.end())
            _check_writable(value)
        except (ValueError, RecursionError, orjson.JSONEncodeError):
            break  # the YAML reader names the line at fault
        yield Parsed(line + start[0].count("\n"), value)
        position, line = end, line + text.count("\n", position, end)
    if position and not text[position:].strip():
        return
    try:
        yield from read_yaml("\n" * (line - 1) + text[position:], resolve, limits.YAML_VALUES if bounded else math.inf)
    except LineLimitError:
        raise
    except LineError as error:
        raise _explain(error, text) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=as_kubectl_reads, parse_constant=str)


def _check_writable(value: Any) -> None:
    """orjson writes 254 levels at most, so wrapping the value checks the nesting limit at the speed of C."""
    for _ in range(254 - limits.NESTING):
        value = [value]
    orjson.dumps(value)


def check_value_count(data: bytes) -> None:
    """Refuse JSON whose values would take far more memory than its bytes do, before it is parsed."""
    if len(data) > limits.JSON_VALUES and _separators(data) > limits.JSON_VALUES:
        # Commas and brackets inside strings are not values. Bounded, so that this split stays small too.
        pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', _MOST_QUOTES)
        if _separators(b"".join(pieces[::2])) > limits.JSON_VALUES:
            raise LimitError(f"more than {limits.JSON_VALUES:,} values; send less at a time")


def _separators(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def _explain(error: LineError, text: str) -> LineError:
    """Replace the parser's words where the cause is a common one."""
    lines = text.split("\n")[max(0, error.line - 2) : error.line]
    for offset, line in reversed(list(enumerate(lines, error.line - len(lines) + 1))):
        if _UNQUOTED_TEMPLATE.match(line):
            return LineError(offset, "an unrendered template ({{ }}); render it first, as in: helm template CHART")
        if line.startswith("```"):
            return LineError(offset, "a Markdown fence (```); remove it")
        if ":\xa0" in line or line.lstrip(" ").startswith("\xa0"):
            return LineError(offset, "a no-break space, as web pages leave; type a plain one")
    if lines and "\t" in lines[-1][: len(lines[-1]) - len(lines[-1].lstrip())]:
        return LineError(error.line, "a tab in the indentation, which YAML doesn't allow; indent with spaces")
    return error
