"""Writing CEL."""

import json
import re
from collections.abc import Iterable

from webhook import limits
from webhook.kube import Json
from webhook.kube.selectors import REQUIRED

OURS = "// Written by the accelgate server.\n"
TERMS = f"object.spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms"
HAS_TERMS = (
    "has(object.spec.affinity) && has(object.spec.affinity.nodeAffinity)"
    f" && has(object.spec.affinity.nodeAffinity.{REQUIRED})"
)


def strings(values: Iterable[str]) -> str:
    return json.dumps(sorted(set(values)))


def is_short(values: Iterable[str]) -> bool:
    """Whether a list that grows with the cluster is still small enough to be written out."""
    return len(strings(values)) <= limits.CEL_LIST_CHARACTERS


def fits(variable: str, patterns: Iterable[str]) -> str:
    """Whether the text is one of these names, in which * stands for anything."""
    alternatives = [".*".join(map(re.escape, pattern.split("*"))) for pattern in sorted(set(patterns))]
    return f"{variable}.matches(r'^({'|'.join(alternatives)})$')" if alternatives else "false"


def any_of(conditions: Iterable[str]) -> str:
    return "\n|| ".join(conditions) or "false"


def all_of(conditions: Iterable[str]) -> str:
    return "\n&& ".join(f"({condition})" for condition in conditions)


def some(field: str, variable: str, condition: str) -> str:
    """Whether an item or a key of an optional field meets the condition."""
    return f"has({field}) && {field}.exists({variable}, {condition})"


def some_resource(condition: str) -> str:
    """Whether a resource `name` in the `amounts` of some container meets the condition."""
    return (
        "[object.spec.containers, has(object.spec.initContainers) ? object.spec.initContainers : []].exists(group,"
        " group.exists(c, has(c.resources) && [has(c.resources.requests) ? c.resources.requests : {},"
        " has(c.resources.limits) ? c.resources.limits : {}].exists(amounts,"
        f" amounts.exists(name, name.contains('/') && {condition}))))"
    )


def match_condition(name: str, expression: str) -> Json:
    return {"name": name, "expression": OURS + expression}
