"""Before apply an id is unknown, but a plan's configuration still says which resource it will come from."""

import re
from collections.abc import Iterator
from typing import Any

from webhook.kube import Json, dig
from webhook.nodegroups.terraform.resources import Resource, first_block

_KEY = r'\[(?:"(?:[^"\\]|\\.)*"|[0-9]+)\]'
_MODULE = re.compile(rf"module\.([\w-]+)(?:{_KEY})?")
_OUTPUT = re.compile(rf"({_MODULE.pattern})\.([\w-]+)")
_VARIABLE = re.compile(r"var\.([\w-]+)")
_OWN_KEY = ("each.key", "count.index")


class Configuration:
    def __init__(self, document: Json) -> None:
        self._root = dig(document, "configuration", "root_module")

    def expressions(self, resource: Resource) -> Json | None:
        """Its arguments as they are written, but for dynamic blocks. None in a state."""
        written = dig(self._module(resource.module), "resources")
        for each in written if isinstance(written, list) else ():
            if dig(each, "address") == f"{resource.type}.{resource.name}" and isinstance(each.get("expressions"), dict):
                return dict(each["expressions"])
        return None

    def source_of(self, resource: Resource, path: tuple[str, ...], candidates: list[Resource]) -> Resource | None:
        """The one candidate that an argument refers to, also through variables and outputs. Locals aren't in a plan."""
        expression = first_block(self.expressions(resource), *path)
        found = {it.address: it for it in self._follow(expression, resource.module, resource.key, candidates, set())}
        return next(iter(found.values())) if len(found) == 1 else None

    def _module(self, address: str) -> Any:
        module = self._root
        for name in _MODULE.findall(address):
            module = dig(module, "module_calls", name, "module")
        return module

    def _follow(
        self, expression: Any, module: str, key: str | None, candidates: list[Resource], seen: set[tuple[str, str]]
    ) -> Iterator[Resource]:
        written = dig(expression, "references")
        references = [each for each in written if isinstance(each, str)] if isinstance(written, list) else []
        neighbours = [each for each in candidates if each.module == module]
        yield from _named(references, key, neighbours)
        for reference in references:
            if (module, reference) in seen:
                continue
            seen.add((module, reference))
            if (variable := _VARIABLE.fullmatch(reference)) and (calls := list(_MODULE.finditer(module))):
                parent, call = module[: calls[-1].start()].removesuffix("."), calls[-1]
                argument = dig(self._module(parent), "module_calls", call[1], "expressions", variable[1])
                call_key = call[0].partition("[")[2].strip('"]') or None
                yield from self._follow(argument, parent, call_key, candidates, seen)
            elif output := _OUTPUT.fullmatch(reference):
                child = f"{module}.{output[1]}".removeprefix(".")
                value = dig(self._module(child), "outputs", output[3], "expression")
                yield from self._follow(value, child, None, candidates, seen)


def _named(references: list[str], key: str | None, neighbours: list[Resource]) -> list[Resource]:
    if exact := [each for each in neighbours if each.local_address in references]:
        return exact
    instances = [each for each in neighbours if each.local_address.partition("[")[0] in references]
    others = {reference for reference in references if reference not in _OWN_KEY}
    if len(others) == 1 and len(references) > 1:  # as in aws_launch_template.this[each.key]
        return [each for each in instances if each.key == key]
    return instances
