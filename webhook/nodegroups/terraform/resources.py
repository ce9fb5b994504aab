"""The resources of a plan or a state, with each unknown or sensitive value replaced, so that none can be printed."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.schema import conform
from webhook.manifests.template import mapping, mappings
from webhook.nodegroups.gaps import Hidden
from webhook.text import quoted

_RESOURCE = {"address": str, "mode": str, "type": str, "name": str, "values": {}}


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
