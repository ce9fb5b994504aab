"""Reads a user's CSV file of prices, and finds the row for a node.

A row may name a capacity type and a region, and is for all of them where it doesn't. Such a file often comes from a
spreadsheet, so an amount may have a currency sign or a decimal comma.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from webhook.capacity.offerings import Offering, parse_capacity_type
from webhook.documents.table import read_table
from webhook.errors import InputError
from webhook.text import quoted

_REQUIRED_COLUMNS = ("instance_type", "usd_per_hour")
COLUMNS = (*_REQUIRED_COLUMNS, "capacity_type", "region")

_AMOUNT = re.compile(r"([0-9]{1,6}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?0?[0-9])?")
_DECIMAL_COMMA = re.compile(r"0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,})")  # 1,006 may be a thousand and six
_REGION = re.compile(r"[a-z][a-z0-9-]+")


class PriceRow(NamedTuple):
    line: int
    offering: Offering  # with no zone, and with only what the row names
    hourly: float


class PriceFile(NamedTuple):
    path: str
    rows: Mapping[Offering, PriceRow]
    unused_columns: tuple[str, ...] = ()

    def row_for(self, offering: Offering) -> PriceRow | None:
        """Return the row that fits most closely. Naming the capacity type counts for more than naming the region."""
        for capacity_type in (offering.capacity_type, None):
            for region in (offering.region, ""):
                if row := self.rows.get(Offering(offering.instance_type.lower(), capacity_type, region)):
                    return row
        return None


def read_price_file(path: str) -> PriceFile:
    rows: dict[Offering, PriceRow] = {}
    filled_columns: set[str] = set()
    for line, cells in read_table(path, _REQUIRED_COLUMNS):
        try:
            row = PriceRow(line, _offering(cells), _price(cells["usd_per_hour"]))
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None

        first = rows.setdefault(row.offering, row)
        if first.hourly != row.hourly:
            raise InputError(
                f"{path}:{line}: instance_type: {quoted(cells['instance_type'])} has two prices, here and on line "
                f"{first.line}; keep one, or tell them apart in a column capacity_type or region"
            )
        filled_columns.update(column for column, cell in cells.items() if cell)

    if not rows:
        raise InputError(f"{path}: no prices; add a line such as g5.xlarge,1.25")
    return PriceFile(path, rows, unused_columns=tuple(sorted(filled_columns.difference(COLUMNS))))


def _offering(cells: dict[str, str]) -> Offering:
    name = cells["instance_type"]
    if not _could_be_instance_type(name):
        raise InputError(f"instance_type: {quoted(name)} is no type; write one such as g5.xlarge")

    written = cells.get("capacity_type", "")
    capacity_type = parse_capacity_type(written)
    if written and capacity_type is None:
        raise InputError(f"capacity_type: {quoted(written)} is not known; write on-demand, spot, reserved or nothing")

    region = cells.get("region", "")
    if region and not _REGION.fullmatch(region.lower()):
        raise InputError(f"region: {quoted(region)} is no region's code; write one such as us-east-1, or nothing")
    return Offering(name.lower(), capacity_type, region.lower())


def _could_be_instance_type(name: str) -> bool:
    """Return whether the name is one word, and not the label of a spreadsheet's row of totals."""
    if not name or len(name.split()) > 1:
        return False
    return name.lower() not in ("total", "sum")


def _price(written: str) -> float:
    """Return the number in an amount such as "1.25", "$1.25" or "1,25 USD"."""
    amount = written.removeprefix("USD").removesuffix("USD").strip("$ \xa0")
    if _DECIMAL_COMMA.fullmatch(amount):
        amount = amount.replace(",", ".")
    if not _AMOUNT.fullmatch(amount):
        raise InputError(f"usd_per_hour: {quoted(written)} is no price; write one such as 1.25")
    return float(amount)
