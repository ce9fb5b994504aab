"""Documents from files as people save them, with errors that give the file, the line and the cause."""

import codecs
import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from webhook import limits
from webhook.documents.json_reader import check_value_count, parse_plain_json, split_json_stream
from webhook.documents.scalars import as_kubectl_reads
from webhook.documents.yaml_reader import LineError, LineLimitError, read_yaml
from webhook.errors import InputError, LimitError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_START = re.compile(rb"\s*[\[{]")
_UNQUOTED_TEMPLATE = re.compile(r"""^[^#"'\n]*\{\{""", re.MULTILINE)
_INNER_MARK = re.compile(b"^" + codecs.BOM_UTF8, re.MULTILINE)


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


def read_documents(
    data: bytes,
    source: str,
    resolve: Callable[[str], Any] = as_kubectl_reads,
    *,
    bounded: bool = False,
    errors: list[str] | None = None,
    first_line: int = 1,
) -> list[Document]:
    """`bounded` adds the limits on size, for input that comes over the network.

    With `errors`, a document that has a repeated key is reported there, and the rest of the stream is still read.
    """
    before = first_line - 1
    try:
        documents = []
        for line, value in _values(_as_utf8(data), resolve, bounded):
            if not isinstance(value, LineError):
                documents.append(Document(source, before + line, value))
            elif errors is None:
                raise value
            else:
                errors.append(f"{source}:{before + value.line}: {value}")
            if bounded and len(documents) > limits.DOCUMENTS:
                raise LineLimitError(line, f"more than {limits.DOCUMENTS:,} documents; send fewer at a time")
    except LineError as error:
        kind = LimitError if isinstance(error, LimitError) else InputError
        raise kind(f"{source}:{before + error.line}: {error}") from None
    return documents


def read_text(name: str) -> str:
    """For tables, whose cells that matter are ASCII in any encoding."""
    data = read_bytes(name)
    return data.decode(encoding_of(data) or "utf-8-sig", errors="replace")


def encoding_of(data: bytes) -> str | None:
    """None for UTF-8."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    return encoding


def _as_utf8(data: bytes) -> bytes:
    if encoding := encoding_of(data):
        data = _decode(data, encoding).encode()
    # Files that were joined with `cat` keep a mark each.
    return _INNER_MARK.sub(b"", data) if codecs.BOM_UTF8 in data else data


def _decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise LineError(line, f"not valid {encoding.upper()} text; save the file as UTF-8") from None


def _values(data: bytes, resolve: Callable[[str], Any], bounded: bool) -> Iterator[tuple[int, Any]]:
    looks_like_json = _JSON_START.match(data) is not None
    if looks_like_json:
        if bounded:
            check_value_count(data)
        if (value := parse_plain_json(data)) is not None:
            yield 1, value
            return
    text = _decode(data, "utf-8")
    most_values = limits.YAML_VALUES if bounded else math.inf
    try:
        for line, piece in split_json_stream(text) if looks_like_json else [(1, text)]:
            if looks_like_json and (value := parse_plain_json(piece.encode())) is not None:
                yield line, value
            else:
                yield from read_yaml("\n" * (line - 1) + piece, resolve, most_values)
    except LineLimitError:
        raise
    except LineError as error:
        raise _explain(error, text) from None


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
    if lines and "\t" in lines[-1][: len(lines[-1]) - len(lines[-1].lstrip())] and "duplicate" not in str(error):
        return LineError(error.line, "a tab in the indentation, which YAML doesn't allow; indent with spaces")
    return error
