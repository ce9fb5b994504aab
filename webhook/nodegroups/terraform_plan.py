"""The resources of a Terraform plan or state, without unknown or sensitive values, and what each refers to."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from webhook.documents.values import mapping, mappings
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.schema import conform
from webhook.nodegroups.gaps import Hidden
from webhook.text import quoted

_RESOURCE = {"address": str, "mode": str, "type": str, "name": str, "values": {}}

_KEY = r'\[(?:"(?:[^"\\]|\\.)*"|[0-9]+)\]'
_MODULE = re.compile(rf"module\.([\w-]+)(?:{_KEY})?")
_OUTPUT = re.compile(rf"({_MODULE.pattern})\.([\w-]+)")
_VARIABLE = re.compile(r"var\.([\w-]+)")
_OWN_KEY = ("each.key", "count.index")


class Resource(NamedTuple):
    address: str
    module: str  # the address of its module instance
    type: str
    name: str
    key: str | None  # of its count or for_each
    is_data: bool
    values: Json

    @property
    def local_address(self) -> str:
        """How its own module refers to it."""
        return self.address.removeprefix(f"{self.module}.")


def is_terraform(value: Any) -> bool:
    return isinstance(value, dict) and "format_version" in value


def read_resources(document: Json, types: Collection[str]) -> list[Resource]:
    """As they are after the plan, so without those that it destroys."""
    if (version := str(document["format_version"])).partition(".")[0] not in ("0", "1"):
        raise InputError(f"format_version {quoted(version)} is newer than this release reads; upgrade accelgate")
    if dig(document, "errored") in (True, "true"):
        raise InputError("the plan failed, so it lacks resources; correct it and plan again")
    changes = {
        str(it.get("address")): it.get("change")
        for it in mappings(document.get("resource_changes"))
        if not it.get("deposed")
    }
    # A data source that was read while planning is only in the prior state.
    prior = [
        pair for pair in _walk(dig(document, "prior_state", "values", "root_module")) if pair[1].get("mode") == "data"
    ]
    current = _walk(dig(document, "planned_values" if "planned_values" in document else "values", "root_module"))
    found = [
        _resource(module, raw, changes.get(raw.get("address") or ""))
        for module, raw in (*prior, *current)
        if raw.get("type") in types and not raw.get("deposed_key")
    ]
    return list({each.address: each for each in found}.values())


def first_block(values: Any, *path: str) -> Any:
    """A nested block that occurs at most once is still a list."""
    for key in path:
        if not isinstance(values, dict):
            break
        values = values.get(key)
        if isinstance(values, list):
            values = next(iter(values), None)
    return values


def attribute(block: Any, key: str) -> Any:
    return block if isinstance(block, Hidden) else dig(block, key)


def _walk(module: Any) -> Iterator[tuple[str, Json]]:
    conform(module, {"address": str, "resources": [_RESOURCE], "child_modules": [{}]}, "module")
    for raw in dig(module, "resources") or ():
        yield module.get("address") or "", raw
    for child in dig(module, "child_modules") or ():
        yield from _walk(child)


def _resource(module: str, raw: Json, change: Any) -> Resource:
    values = _masked(raw.get("values") or {}, raw.get("sensitive_values"), Hidden.SENSITIVE)
    if isinstance(dig(change, "after"), dict):  # only here are the unknown values marked
        values = _masked(change["after"], change.get("after_sensitive"), Hidden.SENSITIVE)
        values = _masked(values, change.get("after_unknown"), Hidden.UNKNOWN)
    key = None if raw.get("index") is None else str(raw["index"])
    address, name = raw.get("address") or raw["type"], raw.get("name") or ""
    return Resource(address, module, raw["type"], name, key, raw.get("mode") == "data", mapping(values))


def _masked(value: Any, mask: Any, hidden: Hidden) -> Any:
    """A mask has the shape of its value, with true where the value is hidden."""
    if mask is True or mask == "true":  # the slower of the two JSON readers leaves scalars as they are written
        return hidden
    if isinstance(mask, dict) and isinstance(value, dict):
        return value | {key: _masked(value.get(key), inner, hidden) for key, inner in mask.items() if inner}
    if isinstance(mask, list) and isinstance(value, list):
        return [_masked(item, inner, hidden) for item, inner in zip(value, mask, strict=False)] + value[len(mask) :]
    return value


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
