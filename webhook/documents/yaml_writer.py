"""YAML that kubectl reads back unchanged."""

from typing import Any

import yaml

from webhook.documents.scalars import as_kubectl_reads


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = _is_harmless(text)  # PyYAML takes U+202E and its like for letters
        super().write_double_quoted(text, split)
        self.allow_unicode = True


def _is_harmless(text: str) -> bool:
    return text.replace("\n", "").isprintable()


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # PyYAML leaves `y` and `1e3` unquoted, which kubectl takes for a boolean and a number.
    style = "'" if as_kubectl_reads(text) != text else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style if _is_harmless(text) else '"')


_Dumper.add_representer(str, _text)


def as_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=120, allow_unicode=True)
