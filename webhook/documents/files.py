"""Finds and reads the files that a command was given. A repository has much that is no manifest."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from webhook.documents.reader import Document, read_bytes, read_documents
from webhook.errors import InputError
from webhook.text import counted

SUFFIXES = (".yaml", ".yml", ".json")

# Helm, Jinja and Terraform directives on a line of their own, and unquoted values.
_DIRECTIVE = re.compile(rb"^[ \t]*(?:- )?(?:\{\{|\{%|%\{|\$\{)", re.MULTILINE)
_UNQUOTED_VALUE = re.compile(rb"""^[^#"'\n]*(?:\{\{|[\[{][^#"'\n]*\$\{)""", re.MULTILINE)
# A line that opens a block of text, or a quoted text that it doesn't close.
_OPENS_A_TEXT = re.compile(rb"""[:-] (?:[|>][-+0-9]*\s*(?:#.*)?|"[^"]*|'[^']*)$""")
_MEANT_FOR_US = re.compile(rb"""\b(?:kind|apiVersion|format_version|nodegroupName)["']?\s*:""")
_ERROR_LINE = re.compile(r":([0-9]+): ")


class Skip(StrEnum):
    TEMPLATE = "unrendered template"
    NO_MANIFEST = "values or other file"
    EXCLUDED = "excluded path"


class File(NamedTuple):
    name: str
    documents: list[Document]
    in_folder: bool  # and so not named by the user


@dataclass
class Search:
    exclude: Sequence[str] = ()
    passed_over: dict[str, Skip] = field(default_factory=dict)
    in_folders: set[str] = field(default_factory=set)
    warnings: dict[str, list[str]] = field(default_factory=dict)  # by file

    @property
    def summary(self) -> str:
        counts = Counter(self.passed_over.values())
        parts = [counted(counts[why], why) for why in Skip if counts[why]]
        return f"passed over {', '.join(parts)}" if parts else ""

    @property
    def warnings_of_used_files(self) -> list[str]:
        return [each for path, found in self.warnings.items() if path not in self.passed_over for each in found]

    def read(self, names: Iterable[str], resolve: Callable[[str], Any], errors: list[str]) -> Iterator[File]:
        """A bad file costs only its own documents."""
        for name in names:
            if name == "-" or not os.path.isdir(name):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
                paths, in_folder = [] if self._excludes(Path(name), Path()) else [name], False
            else:
                before, paths, in_folder = len(self.passed_over), self.files_under(Path(name), SUFFIXES), True
                self.in_folders.update(paths)
                if not paths and len(self.passed_over) == before:
                    errors.append(f"{name}: the folder has no .yaml, .yml or .json file")
            for path in paths:
                try:
                    data = read_bytes(path)
                except InputError as error:
                    errors.append(str(error))
                    continue
                documents, fault = self._parse(data, path, resolve)
                if in_folder and (why := _reason_to_skip(Path(path), data.replace(b"\0", b""), fault)):
                    self.passed_over[path] = why
                elif fault:
                    errors.append(fault)
                else:
                    yield File(path, documents, in_folder)

    def _parse(self, data: bytes, path: str, resolve: Callable[[str], Any]) -> tuple[list[Document], str]:
        source, warnings = "<stdin>" if path == "-" else path, self.warnings.setdefault(path, [])
        try:
            return read_documents(data, source, resolve, warnings=warnings), ""
        except InputError as error:
            return [], str(error)

    def files_under(self, folder: Path, suffixes: tuple[str, ...]) -> list[str]:
        found = []
        for parent, folders, files in os.walk(folder):
            folders[:] = [it for it in folders if it[0] != "." and not self._excludes(Path(parent, it), folder)]
            paths = (Path(parent, it) for it in files if it[0] != "." and it.lower().endswith(suffixes))
            found += [str(path) for path in paths if not self._excludes(path, folder)]
        return sorted(found)

    def _excludes(self, path: Path, folder: Path) -> bool:
        """A pattern fits the path as it is printed, or any run of its parts below the folder."""
        parts = path.parts[len(folder.parts) :]
        runs = ["/".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)]
        patterns = (Path(each).as_posix().removeprefix("**/").removesuffix("/**") for each in self.exclude)
        if fits := any(fnmatchcase(text, pattern) for pattern in patterns for text in (path.as_posix(), *runs)):
            self.passed_over[str(path)] = Skip.EXCLUDED
        return fits


def _reason_to_skip(path: Path, data: bytes, fault: str) -> Skip | None:
    charts = (
        [folder for folder in path.absolute().parents if (folder / "Chart.yaml").is_file()] if b"{{" in data else []
    )
    if any(path.absolute().is_relative_to(chart / "templates") for chart in charts):
        return Skip.TEMPLATE
    if not fault:
        return None
    if _is_due_to_a_template(_without_long_texts(data.split(b"\n")), fault.removeprefix(str(path))):
        return Skip.TEMPLATE
    return Skip.NO_MANIFEST if path.stem.startswith("values") or not _MEANT_FOR_US.search(data) else None


def _without_long_texts(lines: list[bytes]) -> list[bytes]:
    """Scripts and chat templates have {{ }} too, and that must not hide a fault elsewhere in the file."""
    kept, key_column = [], None
    for line in lines:
        if key_column is not None and not line[: key_column + 1].strip():
            kept.append(b"")
            continue
        kept.append(line)
        key = line.lstrip(b" -")
        is_list_item = key[:1] in (b"|", b">")  # its text need only be deeper than its dash
        key_column = len(line) - len(key) - 2 * is_list_item if _OPENS_A_TEXT.search(line) else None
    return kept


def _is_due_to_a_template(lines: list[bytes], fault: str) -> bool:
    """A parser may stumble well after a directive, but at once after a value."""
    end = int(match[1]) if (match := _ERROR_LINE.match(fault)) else len(lines)
    return any(map(_DIRECTIVE.search, lines[:end])) or any(map(_UNQUOTED_VALUE.search, lines[max(0, end - 2) : end]))
