"""Turns node groups into a policy's pools."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from webhook.errors import InputError
from webhook.kube import Json
from webhook.kube.schema import SNAPSHOT_KINDS
from webhook.kube.snapshot import Node
from webhook.manifests.objects import Inputs
from webhook.nodegroups.eksctl import eksctl_groups
from webhook.nodegroups.group import Group
from webhook.nodegroups.karpenter import karpenter_group
from webhook.nodegroups.nodes import node_groups
from webhook.policy.accelerators import is_on
from webhook.policy.load import validate
from webhook.policy.model import Policy
from webhook.policy.pools import ALWAYS_SHARED, NODEPOOL_LABEL
from webhook.text import listed

_SPEAKS_OF_ACCELERATORS = re.compile(r"gpu|nvidia|neuron|trainium|inferentia|accelerat|gaudi|tpu", re.IGNORECASE)
# CPU groups that aren't in the input are likely to have these too.
_GENERAL_PURPOSE = re.compile(r"spot|demand|lifecycle|capacity|zone|env|team|cluster|owner|cost", re.IGNORECASE)


class Derived(NamedTuple):
    policy: Json
    warnings: list[str]


def derive_policy(inputs: Inputs) -> Derived:
    """What can't be read is added to `inputs.errors`."""
    defaults, warnings = Policy(), list[str]()
    groups = [(group, _types_by_accelerator(group, defaults)) for group in _read_groups(inputs, defaults, warnings)]
    cpu_groups = [group for group, kinds in groups if not kinds or _has_cpu_types(group, defaults)]
    cpu_labels = {pair for group in cpu_groups for pair in (*group.labels.items(), *group.possible_labels)}
    pools: dict[str, Json] = {}
    for group, kinds in groups:
        notes = (
            [*group.notes, *_faults(group, defaults)] if kinds else [f"left out: {group.doubt}"] if group.doubt else []
        )
        for accelerator, types in kinds.items():
            name = _unused(group.name if len(kinds) == 1 else f"{group.name}-{accelerator}", pools)
            pool = _pool(name, accelerator, types, group, cpu_labels if cpu_groups else None, defaults)
            try:
                validate({"pools": [pool]}, "left out")
                pools[name] = pool
            except InputError as error:
                notes.append(str(error).replace("pools[0].", "").replace("pools[0]: ", ""))
        warnings += [f"{group.name}: {note}" for note in notes]
    if not pools:
        warnings.append("found no accelerator node group, so the policy declares no pool")
    return Derived({"version": 1, "pools": list(pools.values())}, warnings)


def _read_groups(inputs: Inputs, policy: Policy, warnings: list[str]) -> Iterator[Group]:
    nodes, others = [], []
    for each in inputs.objects:
        try:
            if each.kind == "ClusterConfig":
                yield from eksctl_groups(each, policy.accelerators)
            elif each.kind == "NodePool":
                yield karpenter_group(each, policy)
            elif each.kind == "Node":
                each.conform(SNAPSHOT_KINDS["Node"])
                nodes.append(Node.of(each.raw))
            elif not each.kind.endswith("NodeClass"):
                others.append(each.kind)
        except InputError as error:
            inputs.errors.append(str(error if str(error).startswith(each.source) else each.error(error)))
    if others:
        warnings.append(f"passed over {listed(others)}: only ClusterConfig, NodePool and Node describe node groups")
    yield from node_groups(nodes, policy)


def _types_by_accelerator(group: Group, policy: Policy) -> dict[str, list[str]]:
    kinds = policy.accelerators
    if group.cpu_only or group.accelerator:
        return {} if group.cpu_only else {group.accelerator: group.instance_types}
    found: dict[str, list[str]] = {}
    for name in group.instance_types:
        if kind := kinds.of_instance_type(name):
            found.setdefault(kind.name, []).append(name)
    if group.instance_types:
        return found
    hints = [kinds.by_taint_key.get(taint.key) for taint in group.taints]
    hints += [kinds.of_label(key) for key, value in group.labels.items() if is_on(value)]
    return next(({kind.name: []} for kind in hints if kind), {})


def _has_cpu_types(group: Group, policy: Policy) -> bool:
    return not group.accelerator and not all(map(policy.accelerators.of_instance_type, group.instance_types))


def _faults(group: Group, policy: Policy) -> Iterator[str]:
    if _has_cpu_types(group, policy):
        yield "it mixes CPU and accelerator instance types, so its labels prove nothing; split the group"
    if not any(taint.blocks for taint in group.taints):
        yield "untainted: no taint stops plain pods, so accelgate must fence every pod; add a NoSchedule taint"
    elif not any(taint.effect == "NoSchedule" for taint in group.taints):
        yield "it has no NoSchedule taint, and many controllers tolerate every NoExecute taint; add one"


def _pool(
    name: str, accelerator: str, types: list[str], group: Group, cpu_labels: set[tuple[str, str]] | None, policy: Policy
) -> Json:
    def singles_out(key: str, value: str) -> bool:
        if key in ALWAYS_SHARED or not {(key, value), (key, "*")}.isdisjoint(cpu_labels or ()) or not is_on(value):
            return False
        if _GENERAL_PURPOSE.search(key):  # whatever its value, as in cluster-name=gpu-cluster
            return False
        if (
            key == NODEPOOL_LABEL
            or policy.accelerators.of_label(key)
            or _SPEAKS_OF_ACCELERATORS.search(f"{key}={value}")
        ):
            return True
        return cpu_labels is not None and not _GENERAL_PURPOSE.search(value)

    labels = {key: value for key, value in group.known_labels.items() if singles_out(key, value)}
    pool = {
        "name": name,
        "accelerator": accelerator,
        "instanceTypes": types,
        "labels": labels,
        "sharedLabels": {key: value for key, value in group.known_labels.items() if key not in labels},
        "taints": list(map(str, group.taints)),
        "resources": group.resources,
        "efa": "auto" if group.efa_auto else None,
    }
    return {key: value for key, value in pool.items() if value}


def _unused(wanted: str, taken: Json) -> str:
    base = re.sub(r"[^A-Za-z0-9_.-]", "-", wanted)[:58].strip("-_.") or "pool"
    return next(name for name in (base, *(f"{base}-{n}" for n in range(2, len(taken) + 2))) if name not in taken)
