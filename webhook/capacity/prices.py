"""What an instance type costs an hour, and how an amount of money is written.

The built-in prices come from the instance table. A user's CSV file can replace the price of any type. Such a file
often comes from a spreadsheet, so an amount may have a currency sign or a decimal comma.
"""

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
    hourly: Mapping[str, float]  # in dollars, by instance type
    source: str  # where they come from, in words for the report


def load_prices(path: str | None = None) -> Prices:
    """Return the built-in prices, overridden by those in the file if one is given."""
    built_in = {row.name: row.usd_per_hour for row in instance_table().values() if row.usd_per_hour}
    source = f"{_BUILT_IN}; a spot or reserved node costs less"
    if path is None:
        return Prices(built_in, source)
    return Prices(built_in | read_prices(path), f"{path}, and for other types {source}")


def read_prices(source: str) -> dict[str, float]:
    """Return the hourly price of each instance type in a CSV file."""
    prices: dict[str, float] = {}
    for line, row in read_table(source, _COLUMNS):
        name = row["instance_type"]
        if not _could_be_instance_type(name):
            raise InputError(f"{source}:{line}: instance_type: {quoted(name)} is no type; write one such as g5.xlarge")

        written = row["usd_per_hour"]
        price = _parse_price(written)
        if price is None:
            raise InputError(f"{source}:{line}: usd_per_hour: {quoted(written)} is no price; write one such as 1.25")

        if name in prices and prices[name] != price:
            raise InputError(f"{source}:{line}: instance_type: {quoted(name)} has two prices; keep one")
        prices[name] = price

    if not prices:
        raise InputError(f"{source}: no prices; add a line such as g5.xlarge,1.25")
    return prices


def _could_be_instance_type(name: str) -> bool:
    """Return whether the name is one word, and not the label of a spreadsheet's row of totals."""
    if not name or len(name.split()) > 1:
        return False
    return name.lower() not in ("total", "sum")


def _parse_price(written: str) -> float | None:
    """Return the number in an amount such as "1.25", "$1.25" or "1,25 USD", or None if it isn't one."""
    amount = written.removeprefix("USD").removesuffix("USD").strip("$ \xa0")
    if _DECIMAL_COMMA.fullmatch(amount):
        amount = amount.replace(",", ".")
    if not _AMOUNT.fullmatch(amount):
        return None
    return float(amount)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def rate(hourly: float) -> str:
    """Return an hourly cost in words, with what it comes to in a month."""
    return f"{dollars(hourly)} an hour, ${hourly * HOURS_A_MONTH:,.0f} a month"
