"""Writes a policy for node groups."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pydantic import ValidationError

from webhook.discovery.group import Group
from webhook.discovery.karpenter import nodepool_group
from webhook.discovery.nodes import accelerator_groups
from webhook.discovery.pools import GENERAL_PURPOSE, cpu_labels, mixes_in_cpu_types, pools_of
from webhook.errors import InputError
from webhook.kube import Json
from webhook.kube.nodepools import read_nodepool
from webhook.kube.schema import SNAPSHOT_KINDS
from webhook.kube.snapshot import Node
from webhook.manifests.objects import Inputs
from webhook.nodegroups.eksctl import eksctl_groups
from webhook.policy.accelerators import Accelerators
from webhook.policy.describe import describe_pool
from webhook.policy.load import describe
from webhook.policy.model import Policy
from webhook.policy.pools import Pool
from webhook.policy.settings import PoolSettings
from webhook.text import listed


class Derived(NamedTuple):
    policy: Json
    warnings: list[str]


def derive_policy(inputs: Inputs) -> Derived:
    """What can't be read is added to `inputs.errors`."""
    defaults, warnings = Policy(), list[str]()
    accelerators, groups = defaults.accelerators, list(_read_groups(inputs, defaults, warnings))
    on_cpu_nodes = cpu_labels(groups, accelerators)
    saw_cpu_groups = any(mixes_in_cpu_types(it, accelerators) or not pools_of(it, accelerators, set()) for it in groups)
    also_own = (lambda _key, value: not GENERAL_PURPOSE.search(value)) if saw_cpu_groups else None
    found = [(group, pools_of(group, accelerators, on_cpu_nodes, also_own)) for group in groups]
    everyone = [pool for _, pools in found for pool in pools]
    written: dict[str, Json] = {}
    for group, pools in found:
        notes = (
            [*group.notes, *_faults(group, accelerators)]
            if pools
            else [f"left out: {group.doubt}"]
            if group.doubt
            else []
        )
        for pool in pools:
            pool = _with_common_taints_open(replace(pool, name=_unused(pool.name, written)), everyone)
            if problems := _problems(pool, accelerators):
                notes += [f"left out: {problem}" for problem in problems]
                continue
            written[pool.name] = _as_written(pool)
            if reserved := listed(str(taint) for taint in pool.reserved_taints if taint.blocks):
                notes.append(
                    f"{reserved} looks like a reservation, so it is under reservedTaints; "
                    "move it to taints to open the pool to all"
                )
        warnings += [f"{group.name}: {note}" for note in dict.fromkeys(notes)]
    if not written:
        warnings.append("found no accelerator node group, so the policy declares no pool")
    return Derived({"version": 1, "steering": "open", "pools": list(written.values())}, warnings)


def _read_groups(inputs: Inputs, policy: Policy, warnings: list[str]) -> Iterator[Group]:
    nodes, others = [], []
    for each in inputs.objects:
        try:
            if each.kind == "ClusterConfig":
                yield from eksctl_groups(each, policy.accelerators)
            elif each.kind == "NodePool":
                if (nodepool := read_nodepool(each.raw)).problem:
                    raise InputError(nodepool.problem)
                yield nodepool_group(nodepool, policy.accelerators)
            elif each.kind == "Node":
                each.conform(SNAPSHOT_KINDS["Node"])
                nodes.append(Node.of(each.raw))
            elif not each.kind.endswith("NodeClass"):
                others.append(each.kind)
        except InputError as error:
            inputs.errors.append(str(error if str(error).startswith(each.source) else each.error(error)))
    if others:
        warnings.append(f"passed over {listed(others)}: only ClusterConfig, NodePool and Node describe node groups")
    yield from (
        Group(node.name, labels=node.labels, cpu_only=True) for node in nodes if not policy.accelerator_of(node)
    )
    yield from accelerator_groups(nodes, policy)


def _faults(group: Group, accelerators: Accelerators) -> Iterator[str]:
    if group.has_cpu_types:  # a taint would be on its CPU nodes too
        yield "it can launch accelerator types beside CPU ones, so plain pods are fenced by instance type"
        return
    if mixes_in_cpu_types(group, accelerators):
        yield "it mixes CPU and accelerator instance types, so its labels prove nothing; split the group"
    if not any(taint.blocks for taint in group.taints):
        yield "untainted: no taint stops plain pods, so accelgate must fence every pod; add a NoSchedule taint"
    elif not any(taint.effect == "NoSchedule" for taint in group.taints):
        yield "it has no NoSchedule taint, and many controllers tolerate every NoExecute taint; add one"


def _with_common_taints_open(pool: Pool, everyone: list[Pool]) -> Pool:
    """A taint that every pool of an accelerator has reserves none of them."""
    peers = [other for other in everyone if other.accelerator == pool.accelerator]
    reserved = tuple(taint for taint in pool.reserved_taints if not all(taint in other.all_taints for other in peers))
    return replace(pool, taints=tuple(it for it in pool.all_taints if it not in reserved), reserved_taints=reserved)


def _as_written(pool: Pool) -> Json:
    return {key: value for key, value in describe_pool(pool).items() if value and (key, value) != ("efa", "off")}


def _problems(pool: Pool, accelerators: Accelerators) -> list[str]:
    try:
        PoolSettings.model_validate(_as_written(pool))
    except ValidationError as error:
        return list(map(describe, error.errors()))
    return [why for _, why in pool.ambiguities(accelerators)]


def _unused(wanted: str, taken: Json) -> str:
    base = re.sub(r"[^A-Za-z0-9_.-]", "-", wanted)[:58].strip("-_.") or "pool"
    return next(name for name in (base, *(f"{base}-{n}" for n in range(2, len(taken) + 2))) if name not in taken)
