"""Works out the pools of node groups, what is wrong with the groups, and what a policy lacks of them."""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from pydantic import ValidationError

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.declared import beyond_the_declared, standing_for
from webhook.capacity.groups import GENERAL_PURPOSE, Group, cpu_labels, mixes_in_cpu_types, pools_of
from webhook.capacity.pools import Pool
from webhook.documents.writer import as_yaml
from webhook.kube import Json
from webhook.kube.taints import Taint
from webhook.nodegroups.autoscaler import autoscaler_warnings
from webhook.policy.load import describe
from webhook.policy.model import Policy, describe_pool
from webhook.policy.settings import PoolSettings
from webhook.text import brief, listed


@dataclass
class Derived:
    pools: list[tuple[Group, Pool]] = field(default_factory=list)
    in_doubt: list[Group] = field(default_factory=list)  # that may have a pool or a taint besides these
    understood: bool = False  # whether any group gave a pool, or is known to have no accelerator
    notes: dict[str, list[str]] = field(default_factory=dict)  # with the groups that each is about
    errors: list[str] = field(default_factory=list)

    @property
    def policy(self) -> Json:
        return {"version": 1, "pools": [as_written(pool) for _, pool in self.pools]}

    @property
    def warnings(self) -> list[str]:
        return [f"{listed(names, 20)}: {note}" for note, names in self.notes.items()]


def derive(groups: list[Group], accelerators: Accelerators) -> Derived:
    on_cpu_nodes = cpu_labels(groups, accelerators)
    with_cpu_nodes = [
        it
        for it in groups
        if mixes_in_cpu_types(it, accelerators) or not (pools_of(it, accelerators, set()) or _doubts(it))
    ]
    saw_cpu_labels = with_cpu_nodes and not any("labels" in it.gaps for it in with_cpu_nodes)
    also_own = (lambda _key, value: not GENERAL_PURPOSE.search(value)) if saw_cpu_labels else None
    found = [(group, pools_of(group, accelerators, on_cpu_nodes, also_own)) for group in groups]
    cpu_groups = [group for group, pools in found if not pools and not _doubts(group)]
    cpu_taints = {taint for group in cpu_groups for taint in group.taints}
    derived = Derived()
    for group, pools in found:
        notes = list(_notes(group, accelerators)) if pools else [f"left out: {why}" for why in _doubts(group)]
        whole = not (_doubts(group) or (pools and group.gaps.keys() & {"labels", "taints"}))
        for pool in pools:
            name = _unused(pool.name, [each.name for _, each in derived.pools])
            # A NodePool has an annotation to open a taint, and must give the pool that discovery finds.
            opened = [] if group.is_nodepool else [taint for taint in pool.reserved_taints if taint in cpu_taints]
            pool = replace(_with_taints_open(pool, opened), name=name)
            if problems := _invalid_values(pool):
                derived.errors += [f"{group.place or 'Nodes'}: {brief(group.name)}: {it}" for it in problems]
            elif ambiguities := [f"left out: {why}" for _, why in pool.ambiguities(accelerators)]:
                notes, whole = notes + ambiguities, False
            else:
                derived.pools.append((group, pool))
                notes += _reservation(pool, opened)
        derived.understood |= whole or bool(derived.pools)
        derived.in_doubt += [] if whole else [group]
        for note in notes:
            derived.notes.setdefault(note, []).append(group.name)
    return derived


def as_written(pool: Pool) -> Json:
    """Its mappings are sorted, so that every source of a group gives the same text."""
    return {
        key: dict(sorted(value.items())) if isinstance(value, dict) else value
        for key, value in describe_pool(pool).items()
        if value and (key, value) != ("efa", "off")
    }


def _doubts(group: Group) -> list[str]:
    """Why we can't tell all that it launches."""
    return [*filter(None, [group.doubt]), *group.gaps.get("types", ())]


def _notes(group: Group, accelerators: Accelerators) -> Iterator[str]:
    yield from group.notes
    yield from filter(None, [group.doubt])
    yield from (f"{gap}, so the pool is written without it" for gap in dict.fromkeys(chain(*group.gaps.values())))
    yield from autoscaler_warnings(group, accelerators)
    if group.has_cpu_types:  # a taint would be on its CPU nodes too
        yield "it can launch accelerator types beside CPU ones, so plain pods are fenced by instance type"
        return
    if mixes_in_cpu_types(group, accelerators):
        yield "it mixes CPU and accelerator instance types, so its labels prove nothing; split the group"
    if "taints" in group.gaps:
        return
    if not any(taint.blocks for taint in group.taints):
        yield "untainted: no taint stops plain pods, so accelgate must fence every pod; add a NoSchedule taint"
    elif not any(taint.effect == "NoSchedule" for taint in group.taints):
        yield "it has no NoSchedule taint, and many controllers tolerate every NoExecute taint; add one"


def _reservation(pool: Pool, opened: list[Taint]) -> Iterator[str]:
    """Say how each foreign taint was taken, since only the operator knows what it is for."""
    if shared := listed(str(taint) for taint in opened if taint.blocks):
        yield (
            f"a CPU group has {shared} too, so it is under taints, which opens the pool to all; "
            "move it to reservedTaints if it reserves the pool"
        )
    if reserved := listed(str(taint) for taint in pool.reserved_taints if taint.blocks):
        yield (
            f"{reserved} looks like a reservation, so it is under reservedTaints; "
            "move it to taints to open the pool to all"
        )


def _with_taints_open(pool: Pool, opened: list[Taint]) -> Pool:
    reserved = tuple(taint for taint in pool.reserved_taints if taint not in opened)
    return replace(pool, taints=(*pool.taints, *opened), reserved_taints=reserved)


def _invalid_values(pool: Pool) -> list[str]:
    try:
        PoolSettings.model_validate(as_written(pool))
    except ValidationError as error:
        return list(map(describe, error.errors()))
    return []


def _unused(wanted: str, taken: Collection[str]) -> str:
    base = re.sub(r"[^A-Za-z0-9_.-]", "-", wanted)[:58].strip("-_.") or "pool"
    return next(name for name in (base, *(f"{base}-{n}" for n in range(2, len(taken) + 2))) if name not in taken)


class Difference(NamedTuple):
    message: str
    lines: list[str]  # of the pool's YAML, each after "+ " if it is to be added


def differences(derived: Derived, policy: Policy) -> Iterator[Difference]:
    for group, found in derived.pools:
        if group.gaps.keys() & {"labels", "name"}:
            group = _with_declared_labels(group, found, policy)
        if drift := beyond_the_declared(found, group, policy.declared)[1]:
            same = standing_for(found, group, policy.declared)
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
