"""The policy file's schema, version 1. docs/policy.md describes it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from webhook.errors import InputError
from webhook.kube.quantity import parse_quantity
from webhook.kube.taints import EFFECTS, Taint
from webhook.text import nearest, quoted

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_KEY = rf"(?=[^/]{{1,253}}(?:/|$))(?:{_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{_NAME}"


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


def _text(pattern: str, wanted: str) -> tuple[BeforeValidator, AfterValidator]:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{quoted(value)} is not {wanted}")
        return value

    return BeforeValidator(_as_text), AfterValidator(check)


def _taint(value: Any) -> str:
    """Accepts kubectl's spelling, and a Node's."""
    if isinstance(value, dict) and value.keys() <= {"key", "value", "effect"}:
        taint = Taint.of({key: str(_as_text(part)) for key, part in value.items() if part is not None})
    elif isinstance(value, str):
        taint = Taint.parse(value)
    else:
        raise ValueError('write a taint as "key=value:Effect", or as a mapping of key, value and effect')
    if not re.fullmatch(_KEY, taint.key) or not re.fullmatch(f"({_NAME})?", taint.value or "") or not taint.effect:
        raise ValueError(f'{quoted(value)} is not a taint; write one like "nvidia.com/gpu=true:NoSchedule"')
    if taint.effect not in EFFECTS:
        raise ValueError(f"unknown effect {quoted(taint.effect)}; did you mean {nearest(taint.effect, EFFECTS)}?")
    return str(taint)


def _hugepages(value: str) -> str:
    try:
        amount = parse_quantity(value)
    except InputError as error:
        raise ValueError(str(error)) from None
    if amount <= 0 or amount % 2**21:
        raise ValueError(f"{quoted(value)} must be a multiple of 2Mi, such as 5120Mi")
    return value.strip()


Name = Annotated[str, *_text(_NAME, "a name: up to 63 letters, digits, '-', '_' and '.'")]
Key = Annotated[str, *_text(_KEY, "a Kubernetes key, such as example.com/name")]
Value = Annotated[str, *_text(f"({_NAME})?", "a label value: up to 63 letters, digits, '-', '_' and '.'")]
Namespace = Annotated[str, *_text(_DNS_LABEL, "the name of a namespace")]
Pattern = Annotated[str, *_text(r"[A-Za-z0-9_.:/@+=*-]{1,317}", "a name, or a pattern with *")]
Resource = Annotated[str, *_text(r"[A-Za-z0-9_.*-]+/[A-Za-z0-9_.*-]+", "an extended resource, such as nvidia.com/gpu")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, data: Any) -> Any:
        """`pools:` with nothing under it means no pools."""
        known = {field.alias for field in cls.model_fields.values()}
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None or key not in known}
        return data


class PoolSettings(_Section):
    name: Name
    accelerator: Name
    instance_types: list[Name] = []
    labels: dict[Key, Value] = {}
    shared_labels: dict[Key, Value] = {}
    taints: list[Annotated[str, BeforeValidator(_taint)]] = []
    resources: dict[Resource, Annotated[int, Field(ge=0, le=10**9)]] = {}
    namespaces: list[Pattern] = []
    # Helm turns an unquoted `off` into false.
    efa: Annotated[Literal["auto", "off"], BeforeValidator(lambda it: "off" if it in ("false", False) else it)] = "off"
    hugepages: Annotated[str, BeforeValidator(_as_text), AfterValidator(_hugepages)] = Field("", alias="hugepages2Mi")


class AcceleratorSettings(_Section):
    resources: list[Resource] = []
    annotations: list[Key] = []
    taint_keys: list[Key] = []
    marker_labels: list[Key] = []
    other_labels: list[Pattern] = []
    device_classes: list[Pattern] = []
    instance_types: list[Name] = []


class ExemptionSettings(_Section):
    reason: str = ""
    namespaces: list[Pattern] = []
    service_accounts: list[Pattern] = []
    requesters: list[Pattern] = []
    labels: dict[Key, Value] = {}

    @model_validator(mode="after")
    def _matches_something(self) -> Self:
        if not (self.namespaces or self.service_accounts or self.requesters or self.labels):
            raise ValueError("it would exempt every pod; give namespaces, serviceAccounts, requesters or labels")
        return self


class GuardSettings(_Section):
    aimed: Literal["reject", "fence"] = "reject"
    drifting: Literal["fence", "reject"] = "fence"
    self_declared_exemptions: bool = True


class PolicySettings(_Section):
    version: Annotated[Literal["1"], BeforeValidator(_as_text)] = "1"
    pools: list[PoolSettings] = []
    accelerators: dict[Name, AcceleratorSettings] = {}
    guard: GuardSettings = GuardSettings()
    exemptions: list[ExemptionSettings] = []
    excluded_namespaces: list[Namespace] = []


SECTIONS: dict[object, type[_Section]] = {
    "pools": PoolSettings,
    "accelerators": AcceleratorSettings,
    "guard": GuardSettings,
    "exemptions": ExemptionSettings,
}
