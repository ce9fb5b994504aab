"""Reads a CSV file as spreadsheets save it: with any usual delimiter, and with titles or empty rows."""

import csv
import re
from collections.abc import Iterator, Sequence

from webhook.documents.reader import read_text
from webhook.errors import InputError
from webhook.text import quoted


def read_table(source: str, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The line and the cells of each row below the header, which must have these columns."""
    lines = read_text(source).splitlines()
    start, delimiter, header = _header(lines, columns, source)
    for name in filter(None, header):
        if header.count(name) > 1:
            raise InputError(f"{source}:{start}: the column {quoted(name)} is there twice; keep one")
    for number, line in enumerate(lines[start:], start + 1):
        cells = _cells(line, delimiter)
        if not any(cells) or cells[0].startswith("#") or _names(cells) == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(f"{source}:{number}: more cells than the header has; write a number with a point: 1.25")
        yield number, dict.fromkeys(columns, "") | dict(zip(header, cells, strict=False))


def _header(lines: list[str], columns: Sequence[str], source: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            if set(header := _names(_cells(line, delimiter))).issuperset(columns):
                return number, delimiter, header
    raise InputError(f"{source}: no header; start the file with the line {','.join(columns)}")


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
