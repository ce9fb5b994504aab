"""Resource quantities: `1`, `500m`, `2Gi`, `1e3`."""

import re
import sys
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache

from webhook.errors import InputError
from webhook.text import quoted

_QUANTITY = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE]([+-]?[0-9]{1,19})|([KMGTPE]i)|([numkMGTPE]))?")
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_LONGEST = 256
_LARGEST = float(2**63 - 1)
_SMALLEST = 1e-9


def parse_quantity(value: object) -> float:
    """The amount, rounded up to 1n and capped at 2^63 - 1, so that `1e999999999` costs no more than `1`."""
    if value is None:  # the API server reads null as zero
        return 0.0
    text = str(value).strip()
    if len(text) > _LONGEST or (amount := _amount(text)) is None:
        raise InputError(f"{quoted(value)} is not a quantity; write a number such as 1, 500m or 2Gi")
    return amount


@lru_cache(maxsize=1024)
def _amount(text: str) -> float | None:
    if (match := _QUANTITY.fullmatch(text)) is None:
        return None
    digits, exponent, binary, decimal = match.groups()
    number = Decimal(digits)
    if not number:
        return 0.0
    if binary:
        number *= 1024 ** ("KMGTPE".index(binary[0]) + 1)
    power = int(exponent) if exponent else _POWERS_OF_TEN.get(decimal, 0)
    amount = float(number.scaleb(max(-2 * _LONGEST, min(power, 2 * _LONGEST))))
    size = max(_SMALLEST, min(abs(amount), _LARGEST))
    return size if number > 0 else -size


def differ(one: object, other: object) -> bool:
    return one != other and parse_quantity(one) != parse_quantity(other)


def parse_amounts(amounts: Mapping[str, object] | None) -> dict[str, float]:
    return {sys.intern(name): parse_quantity(amount) for name, amount in (amounts or {}).items()}
