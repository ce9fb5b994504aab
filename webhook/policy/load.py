"""Reads a policy file, and says exactly what is wrong with a bad one."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from webhook.documents.reader import read_bytes, read_documents
from webhook.documents.scalars import as_written
from webhook.errors import InputError
from webhook.kube import Json
from webhook.kube.selectors import INSTANCE_TYPE
from webhook.policy.accelerators import Accelerators
from webhook.policy.model import Policy
from webhook.policy.pools import ALWAYS_SHARED
from webhook.policy.settings import SECTIONS, PolicySettings
from webhook.text import brief, nearest, quoted

_MOST_PROBLEMS = 10
_PLAIN_WORDS = {
    "missing": "is missing",
    "model_type": "must be a mapping",
    "dict_type": "must be a mapping",
    "list_type": "must be a list",
    "string_type": 'must be text; write "" for an empty value',
}


def load_policy(path: str) -> Policy:
    return parse_policy(read_bytes(path), path)


def parse_policy(data: bytes, source: str) -> Policy:
    documents = read_documents(data, source, as_written)
    if len(documents) > 1:
        raise InputError(f"{documents[1].place}: a policy is one document; merge this one into the first")
    return Policy(validate(documents[0].value if documents else {}, source))


def validate(data: Any, source: str) -> Json:
    try:
        settings = PolicySettings.model_validate(data).model_dump(by_alias=True, exclude_unset=True)
        problems = list(_conflicts(settings))
    except ValidationError as error:
        problems = [_describe(detail) for detail in error.errors()[:_MOST_PROBLEMS]]
    if problems:
        raise InputError("\n".join(f"{source}: {problem}" for problem in problems[:_MOST_PROBLEMS]))
    return settings


def _describe(detail: Any) -> str:
    path = [step for step in detail["loc"] if step != "[key]"]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{brief(step)}" for step in path).lstrip(".")
    if detail["type"] == "extra_forbidden":
        section = SECTIONS[path[0]] if len(path) > 1 else PolicySettings
        keys = [info.alias or name for name, info in section.model_fields.items()]
        cause = f"unknown key; the nearest valid one is {nearest(path[-1], keys)}"
    elif field == "version":
        cause = f"this release reads version 1, not {quoted(detail['input'])}; upgrade accelgate or write version: 1"
    else:
        cause = _PLAIN_WORDS.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
    return f"{field or 'the policy'}: {cause.replace('Input should', 'must')}"


def _conflicts(settings: Json) -> Iterator[str]:
    """What is wrong across keys."""
    accelerators = Accelerators(settings.get("accelerators", {}))
    for name, data in settings.get("accelerators", {}).items():
        kind = accelerators.by_name[name]
        if not (kind.resources or kind.annotations or data.get("deviceClasses")):
            yield f"accelerators.{name}: no pod could request it; give resources, annotations or deviceClasses"
        for other in accelerators.all:
            if other is not kind and (shared := set(kind.resources) & set(other.resources)):
                yield f"accelerators.{name}.resources: {other.name} has {min(shared)} too; keep it in one of them"
    names = set()
    for position, pool in enumerate(settings.get("pools", ())):
        field = f"pools[{position}]"
        if pool["name"] in names:
            yield f"{field}.name: another pool is called {pool['name']}; rename one"
        names.add(pool["name"])
        if pool["accelerator"] not in accelerators.by_name:
            known = nearest(pool["accelerator"], accelerators.by_name)
            yield (
                f"{field}.accelerator: unknown accelerator "
                f"{quoted(pool['accelerator'])}; the nearest valid one is {known}"
            )
        if not pool.get("labels", {}).keys() - ALWAYS_SHARED:
            types = pool.get("instanceTypes", ())
            if not types:
                yield (
                    f"{field}: nothing tells its nodes from CPU nodes; give "
                    "instanceTypes, or labels that only they have"
                )
            if plain := [name for name in types if accelerators.is_cpu_hardware(INSTANCE_TYPE, name)]:
                yield f"{field}.instanceTypes: CPU nodes can be {plain[0]} too; give labels that only this pool has"
