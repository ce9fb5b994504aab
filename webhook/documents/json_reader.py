"""JSON, read by orjson within the limits."""

import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from webhook import limits
from webhook.errors import LimitError

_NEXT_OBJECT = re.compile(r"\s*(?=\{)")
_MOST_QUOTES = 200_000  # even, so that what follows them counts in full


def check_value_count(data: bytes) -> None:
    """Refuse JSON whose values would take far more memory than its bytes do, before it is parsed."""
    if len(data) > limits.JSON_VALUES and _separators(data) > limits.JSON_VALUES:
        # Commas and brackets inside strings are not values. Bounded, so that this split stays small too.
        pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', _MOST_QUOTES)
        if _separators(b"".join(pieces[::2])) > limits.JSON_VALUES:
            raise LimitError(f"more than {limits.JSON_VALUES:,} values; send less at a time")


def _separators(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def parse_plain_json(data: bytes) -> Any:
    """The value, or None unless this is one JSON value with no repeated key, within the nesting limit.

    The slower YAML reader takes whatever this declines, and names the line at fault.
    """
    try:
        value = orjson.loads(data)
        wrapped = value
        for _ in range(254 - limits.NESTING):  # orjson writes 254 levels, which makes this a depth check in C
            wrapped = [wrapped]
        rewritten = orjson.dumps(wrapped)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None
    # Parsing drops a repeated key, and with it a colon. A colon written as an escape adds one.
    colons = data.count(b":") + data.count(b"\\u003a") + data.count(b"\\u003A")
    return value if rewritten.count(b":") == colons else None


def split_json_stream(text: str) -> Iterator[tuple[int, str]]:
    """Objects that follow each other, as `jq` prints them, each with its line. Other text comes back whole."""
    decoder, start, line = json.JSONDecoder(), 0, 1
    while True:
        try:
            first = _NEXT_OBJECT.match(text, start)
            following = first and _NEXT_OBJECT.match(text, decoder.raw_decode(text, first.end())[1])
        except (ValueError, RecursionError):
            following = None
        if not following:
            yield line, text[start:]
            return
        yield line, text[start : following.end()]
        line += text.count("\n", start, following.end())
        start = following.end()
