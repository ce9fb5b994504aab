"""Reads a file of any size. A large JSON list comes an item at a time, so that it is never in memory whole."""

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import BinaryIO

import ijson

from webhook.documents.reader import Document, read_documents
from webhook.errors import InputError
from webhook.text import brief

_CHUNK = 64 * 1024
_SMALL = 1024 * 1024  # up to here the usual reader takes a value, since its errors say more
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*\{\s*")')
# Within one JSON value a comma would stand between these, and no string holds a line break.
_NEXT_VALUE = re.compile(rb"(?<=[}\]])\s*\n(?=[{\[])")
_LINE_OPENS = re.compile(rb"\n[{\[]")  # much quicker to look for


def stream_documents(file: BinaryIO, source: str) -> Iterator[Document]:
    head = file.read(_SMALL)
    encoding = json.detect_encoding(head)
    if len(head) < _SMALL or not _JSON_START.match(head[:_CHUNK].decode(encoding, "ignore")):
        yield from read_documents(head + file.read(), source)
        return
    chunks = _as_utf8(itertools.chain([head], iter(lambda: file.read(_CHUNK), b"")), encoding, source)
    for line, pieces in itertools.groupby(_by_value(chunks), itemgetter(0)):
        yield from _read_value(map(itemgetter(1), pieces), source, line)


def _as_utf8(chunks: Iterable[bytes], encoding: str, source: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError:
        raise InputError(f"{source}: not valid {encoding.upper()} text; save the file as UTF-8") from None


def _by_value(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each piece with the line on which its value starts. `cat` and `jq` put several values in a file.

    ijson's `multiple_values` takes one shape of value only, unless its events go through Python at half the speed.
    """
    first_line = line = 1
    held_back = b""
    for chunk in chunks:
        data = held_back + chunk
        start, end = 0, len(data.rstrip(b"}] \t\r\n"))  # the gap between two values is never cut
        for gap in _NEXT_VALUE.finditer(data, 0, end) if _LINE_OPENS.search(data) else ():
            yield first_line, data[start : gap.end()]
            first_line = line = line + data.count(b"\n", start, gap.end())
            start = gap.end()
        yield first_line, data[start:end]
        line, held_back = line + data.count(b"\n", start, end), data[end:]
    yield first_line, held_back


def _read_value(pieces: Iterator[bytes], source: str, line: int) -> Iterator[Document]:
    head = b""
    while len(head) < _SMALL and (piece := next(pieces, None)) is not None:
        head += piece
    if len(head) < _SMALL:
        yield from read_documents(head, source, first_line=line)
        return
    prefix, kind = _shape(head)
    count = 0
    try:
        for item in ijson.items(ijson.from_iter(itertools.chain([head], filter(None, pieces))), prefix, use_float=True):
            count += 1
            yield Document(source, line, item if kind == "List" else {"kind": kind, "items": [item]})
    except (ijson.JSONError, UnicodeError) as error:
        cause = brief(str(error).partition("\n")[0])
        raise InputError(f"{source}:{line}: not valid JSON after item {count:,} ({cause}); export it again") from None


def _shape(head: bytes) -> tuple[str, str]:
    """Where the items are, and the list's kind, which the items of a PodList leave out."""
    kind = "List"
    with contextlib.suppress(ijson.JSONError, UnicodeError):
        for prefix, event, value in ijson.parse(head):
            if event == "start_array" and prefix in ("", "items"):
                return f"{prefix}.item".lstrip("."), kind
            if (prefix, event) == ("kind", "string") and value.endswith("List"):
                kind = value
    return "", kind
