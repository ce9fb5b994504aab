"""What an unquoted YAML scalar means to kubectl. Dates, `=` and `12:30` stay text, unlike in PyYAML."""

import math
import re

NULLS = frozenset({"", "~", "null", "Null", "NULL"})

_WORDS: dict[str, bool | None] = dict.fromkeys(NULLS) | {
    spelling: truth
    for words, truth in ((("y", "yes", "true", "on"), True), (("n", "no", "false", "off"), False))
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(?:0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+|(0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")


def as_kubectl_reads(text: str) -> str | int | float | bool | None:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or len(text) > 64:
        return text
    digits = text.replace("_", "")
    if (match := _INTEGER.fullmatch(digits)) and abs(number := int(digits, 8 if match[1] else 0)) < 2**63:
        return number
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


def as_written(text: str) -> str | None:
    """For files with a schema of their own, where `true` and `1.10` may be label values."""
    return None if text in NULLS else text
