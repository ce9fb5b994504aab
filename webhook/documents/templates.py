"""Recognises a file that Helm, Jinja or Terraform has yet to render, so that a search can pass over it.

A file under a chart's `templates` folder is one if it has `{{`. Any other file is one only if a template's syntax
explains why it can't be parsed. A manifest with an ordinary typing error must still be reported.
"""

import re
from pathlib import Path

# A directive on a line of its own.
_DIRECTIVE = re.compile(rb"^[ \t]*(?:- )?(?:\{\{|\{%|%\{|\$\{)", re.MULTILINE)
# A placeholder outside quotes, where YAML takes its brace for the start of a mapping.
_UNQUOTED_VALUE = re.compile(rb"""^[^#"'\n]*(?:\{\{|[\[{][^#"'\n]*\$\{)""", re.MULTILINE)
# A line that opens a block of text, or a quoted text that it doesn't close.
_OPENS_A_TEXT = re.compile(rb"""[:-] (?:[|>][-+0-9]*\s*(?:#.*)?|"[^"]*|'[^']*)$""")


def is_chart_template(path: Path, data: bytes) -> bool:
    if b"{{" not in data:
        return False
    path = path.absolute()
    charts = [folder for folder in path.parents if (folder / "Chart.yaml").is_file()]
    return any(path.is_relative_to(chart / "templates") for chart in charts)


def is_due_to_a_template(data: bytes, error_line: int | None) -> bool:
    """Return whether a template's syntax explains a parse error at this line, or at the end if it names none."""
    lines = _without_long_texts(data.split(b"\n"))
    end = len(lines) if error_line is None else error_line
    # A parser may stumble well after a directive, but at once after a value.
    if any(_DIRECTIVE.search(line) for line in lines[:end]):
        return True
    last_two_lines = lines[max(0, end - 2) : end]
    return any(_UNQUOTED_VALUE.search(line) for line in last_two_lines)


def _without_long_texts(lines: list[bytes]) -> list[bytes]:
    """Return the lines, with those inside a text of several lines emptied.

    Scripts and chat templates have {{ }} too, and that must not hide a fault elsewhere in the file.
    """
    kept = []
    text_column = None  # while a text is open, its lines are indented at least this far
    for line in lines:
        is_in_a_text = text_column is not None and not line[:text_column].strip()
        if is_in_a_text:
            kept.append(b"")
        else:
            kept.append(line)
            text_column = _column_of_opened_text(line)
    return kept


def _column_of_opened_text(line: bytes) -> int | None:
    """Return the least indent of the text that this line opens, or None if it opens none."""
    if not _OPENS_A_TEXT.search(line):
        return None
    content = line.lstrip(b" -")
    column = len(line) - len(content)
    if content.startswith((b"|", b">")):  # the text is a list's item, and need only be deeper than its dash
        column -= len("- ")
    return column + 1
