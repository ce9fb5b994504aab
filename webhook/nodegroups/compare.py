"""`pools --check`: what a policy lacks of the groups in the files. The server calls the same thing drift."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from webhook.discovery.declared import beyond_the_declared, standing_for
from webhook.discovery.group import Group
from webhook.documents.yaml_writer import as_yaml
from webhook.nodegroups.derive import Derived, as_written
from webhook.policy.model import Policy
from webhook.policy.pools import Pool


class Difference(NamedTuple):
    message: str
    lines: list[str]  # of the pool's YAML, each after "+ " if it is to be added


def differences(derived: Derived, policy: Policy) -> Iterator[Difference]:
    for group, found in derived.pools:
        if group.gaps.keys() & {"labels", "name"}:
            group = _with_declared_labels(group, found, policy)
        if drift := beyond_the_declared(found, group, policy)[1]:
            same = standing_for(found, group, policy)
            before, after = (_lines(same[0]), _lines(_completed(same[0], found))) if same else ([], _lines(found))
            yield Difference(drift.message, [line for line in difflib.ndiff(before, after) if line[0] != "?"])


def _with_declared_labels(group: Group, found: Pool, policy: Policy) -> Group:
    """A label that the file doesn't give may be the one that the policy has, so it is no difference."""
    alike = (
        it for it in policy.declared_pools if it.name == found.name or {*it.instance_types} & {*found.instance_types}
    )
    return replace(group, labels={key: value for it in alike for key, value in it.labels.items()} | group.labels)


def _completed(declared: Pool, found: Pool) -> Pool:
    types = (*declared.instance_types, *found.instance_types) if declared.instance_types else ()
    return replace(
        declared,
        instance_types=tuple(dict.fromkeys(types)),
        taints=(*declared.taints, *(it for it in found.taints if it not in declared.all_taints)),
        reserved_taints=(
            *declared.reserved_taints,
            *(it for it in found.reserved_taints if it not in declared.all_taints),
        ),
    )


def _lines(pool: Pool) -> list[str]:
    return as_yaml([as_written(pool)]).splitlines()
