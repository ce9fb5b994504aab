"""JSON that is safe to show in a terminal."""

import json
import re

import orjson

_BEYOND_ASCII = re.compile(rb"[\x7f-\xff]+")


def as_json(value: object) -> bytes:
    data = orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
    return data if data.isascii() and b"\x7f" not in data else _BEYOND_ASCII.sub(_escaped, data)


def _escaped(match: re.Match[bytes]) -> bytes:
    """JSON lets U+009B and U+202E stand, but they drive a terminal."""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in match[0].decode()).encode()
