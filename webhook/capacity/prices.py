"""What an instance type costs an hour."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from webhook.capacity.instances import instance_table
from webhook.documents.table import read_table
from webhook.errors import InputError
from webhook.text import quoted

HOURS_A_MONTH = 730

_BUILT_IN = "on-demand list prices for us-east-1 as of 2026-07-20, from Karpenter's AWS provider"
_COLUMNS = ("instance_type", "usd_per_hour")
_AMOUNT = re.compile(r"([0-9]{1,6}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?0?[0-9])?")
_DECIMAL_COMMA = re.compile(r"0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,})")  # 1,006 may be a thousand and six


class Prices(NamedTuple):
    hourly: Mapping[str, float]
    source: str


def load_prices(path: str | None = None) -> Prices:
    """A file's prices stand in for the built-in ones of the types that it names."""
    hourly = {row.name: row.usd_per_hour for row in instance_table().values() if row.usd_per_hour}
    source = f"{_BUILT_IN}; a spot or reserved node costs less"
    if path is None:
        return Prices(hourly, source)
    return Prices(hourly | read_prices(path), f"{path}, and for other types {source}")


def dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def rate(hourly: float) -> str:
    return f"{dollars(hourly)} an hour, ${hourly * HOURS_A_MONTH:,.0f} a month"


def read_prices(source: str) -> dict[str, float]:
    prices: dict[str, float] = {}
    for line, row in read_table(source, _COLUMNS):
        name, written = (row[column] for column in _COLUMNS)
        amount = written.removeprefix("USD").removesuffix("USD").strip("$ \xa0")
        amount = amount.replace(",", ".") if _DECIMAL_COMMA.fullmatch(amount) else amount
        if not name or len(name.split()) > 1 or name.lower() in ("total", "sum"):
            raise InputError(f"{source}:{line}: instance_type: {quoted(name)} is no type; write one such as g5.xlarge")
        if not _AMOUNT.fullmatch(amount):
            raise InputError(f"{source}:{line}: usd_per_hour: {quoted(written)} is no price; write one such as 1.25")
        if prices.setdefault(name, float(amount)) != float(amount):
            raise InputError(f"{source}:{line}: instance_type: {quoted(name)} has two prices; keep one")
    if not prices:
        raise InputError(f"{source}: no prices; add a line such as g5.xlarge,1.25")
    return prices
