"""Node groups, whichever tool described them, and the pools that they make."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from webhook.capacity.accelerators import Accelerators, is_on
from webhook.capacity.index import type_capacity
from webhook.capacity.instances import EFA, find_instance
from webhook.capacity.pools import (
    ALWAYS_SHARED,
    GROUP_LABELS,
    UNGROUPED,
    NodeTemplate,
    Pool,
    Source,
    accelerator_of,
    pool_of,
)
from webhook.kube.selectors import Requirement, Term, canonical
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint
from webhook.text import listed

Topic = Literal["name", "types", "labels", "taints", "tags", "other"]

SPEAKS_OF_ACCELERATORS = re.compile(r"gpu|nvidia|neuron|trainium|inferentia|accelerat|gaudi|tpu", re.IGNORECASE)
# CPU groups that we can't see are likely to have these too.
GENERAL_PURPOSE = re.compile(r"spot|demand|lifecycle|capacity|zone|env|team|cluster|owner|cost", re.IGNORECASE)

ANY_VALUE = "*"  # of a label
Labels = set[tuple[str, str]]

_DIFFERS_BY_NODE = re.compile(r".*(hostname|instance-id|node-name|timestamp)")
MOST_VALUES = 16  # of one label in a group; beyond that, it may have any


@dataclass
class Scaling:
    """What cluster-autoscaler can learn of an Auto Scaling group without seeing one of its nodes."""

    to_zero: bool = False
    tags: dict[str, str] = field(default_factory=dict)  # of the Auto Scaling group
    # What EKS says of a managed group, to an autoscaler that may ask.
    eks_labels: dict[str, str] = field(default_factory=dict)
    eks_taints: list[Taint] = field(default_factory=list)
    eks_tags: dict[str, str] = field(default_factory=dict)
    propagated: bool = False  # eksctl's propagateASGTags wrote the tags for its labels and taints
    efa: bool | None = None  # whether its nodes get EFA interfaces, if that is known


@dataclass
class Group:
    name: str
    instance_types: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    known_labels: dict[str, str] = field(default_factory=dict)  # those that the autoscaler knows at zero nodes
    taints: list[Taint] = field(default_factory=list)
    resources: dict[str, int] = field(default_factory=dict)
    accelerator: str = ""  # where something other than its instance types says so
    possible_labels: list[tuple[str, str]] = field(default_factory=list)  # on some of its nodes; "*" is any value
    is_nodepool: bool = False
    cpu_only: bool = False
    has_cpu_types: bool = False  # besides those listed
    tolerate: frozenset[str] = frozenset()  # the keys of the foreign taints that are no reservation
    efa_auto: bool = False
    notes: list[str] = field(default_factory=list)  # shown if it has accelerators
    doubt: str = ""  # shown if no accelerator is found
    # Only files have these.
    place: str = ""
    scaling: Scaling | None = None
    gaps: dict[Topic, list[str]] = field(default_factory=dict)  # the values that the file doesn't give


def types_by_accelerator(group: Group, accelerators: Accelerators) -> dict[str, list[str]]:
    if group.cpu_only or group.accelerator:
        return {} if group.cpu_only else {group.accelerator: group.instance_types}
    found: dict[str, list[str]] = {}
    for name in group.instance_types:
        if accelerator := accelerators.of_instance_type(name):
            found.setdefault(accelerator.name, []).append(name)
    if group.instance_types:
        return found
    hints = [accelerators.by_taint_key.get(taint.key) for taint in group.taints]
    hints += [accelerators.of_label(key) for key, value in group.labels.items() if is_on(value)]
    return next(({each.name: []} for each in hints if each), {})


def mixes_in_cpu_types(group: Group, accelerators: Accelerators) -> bool:
    return group.has_cpu_types or not (
        group.accelerator or all(map(accelerators.of_instance_type, group.instance_types))
    )


def cpu_labels(groups: Iterable[Group], accelerators: Accelerators) -> Labels:
    """The labels that CPU nodes have or may have. The value "*" stands for any."""
    return {
        pair
        for group in groups
        if mixes_in_cpu_types(group, accelerators) or not types_by_accelerator(group, accelerators)
        for pair in (*group.labels.items(), *group.possible_labels)
    }


def pools_of(
    group: Group, accelerators: Accelerators, on_cpu_nodes: Labels, also_own: Callable[[str, str], object] | None = None
) -> list[Pool]:
    """`also_own` can vouch that a label is the group's alone, where neither its name nor its value says so."""

    def is_own(key: str, value: str) -> bool:
        if key in ALWAYS_SHARED or not on_cpu_nodes.isdisjoint({(key, value), (key, ANY_VALUE)}) or not is_on(value):
            return False
        if GENERAL_PURPOSE.search(key):  # whatever its value, as in cluster-name=gpu-cluster
            return False
        telling = key in GROUP_LABELS or accelerators.of_label(key) or SPEAKS_OF_ACCELERATORS.search(f"{key}={value}")
        return bool(telling or (also_own and also_own(key, value)))

    by_accelerator = types_by_accelerator(group, accelerators)
    labels = {key: value for key, value in group.known_labels.items() if is_own(key, value)}
    own = [accelerators.by_name[name] for name in by_accelerator]
    opened = [taint for taint in group.taints if taint.key in group.tolerate or any(it.owns(taint) for it in own)]
    return [
        Pool(
            group.name if len(by_accelerator) == 1 else f"{group.name}-{accelerator}",
            accelerator,
            tuple(types),
            labels,
            {key: value for key, value in group.known_labels.items() if key not in labels},
            tuple(opened),
            tuple(taint for taint in group.taints if taint not in opened),
            group.resources,
            efa_auto=group.efa_auto,
        )
        for accelerator, types in by_accelerator.items()
    ]


def group_labels(node: Node) -> dict[str, str]:
    """Without those that are the node's own."""
    return {key: value for key, value in node.labels.items() if not _is_per_node(key)}


@lru_cache(maxsize=4096)
def _is_per_node(key: str) -> bool:
    return _DIFFERS_BY_NODE.fullmatch(key) is not None


def group_name(node: Node) -> str:
    return next((node.labels[key] for key in GROUP_LABELS if key in node.labels), "")


def accelerator_groups(nodes: Iterable[Node], declared: tuple[Pool, ...], accelerators: Accelerators) -> list[Group]:
    members: dict[tuple[str, str, str], list[Node]] = {}
    for node in nodes:
        if accelerator := accelerator_of(node, declared, accelerators):
            name, pool = group_name(node) or node.instance_type or accelerator.name, pool_of(node, declared)
            members.setdefault((name, accelerator.name, pool.name if pool else ""), []).append(node)
    return [
        _group(name, accelerator, members[name, accelerator, pool], accelerators)
        for name, accelerator, pool in sorted(members)
    ]


def _group(name: str, accelerator: str, nodes: list[Node], accelerators: Accelerators) -> Group:
    common = {
        key: value
        for key, value in group_labels(nodes[0]).items()
        if value != ANY_VALUE and all(it.labels.get(key) == value for it in nodes)
    }
    types = sorted({node.instance_type for node in nodes} - {""})
    seen = sorted({taint for node in nodes for taint in node.lasting_taints}, key=str)
    taints = [taint for taint in seen if all(taint in node.taints for node in nodes)]
    group = Group(name, types, common, taints=taints, accelerator=accelerator)
    if partial := [str(taint) for taint in seen if taint not in taints]:  # such as a broken node's quarantine
        group.notes.append(f"left out the taint {listed(partial)}, which only some of its nodes have")
    if types and all(map(accelerators.of_instance_type, types)):
        group.notes.append(
            "a Node doesn't show which labels the autoscaler knows at zero nodes, so the pool is the instance types "
            "seen now; add any others that the group can launch"
        )
    else:
        markers = accelerators.by_name[accelerator].marker_labels
        group.known_labels = {key: value for key, value in common.items() if key in markers}
        group.notes.append(
            "its instance type doesn't tell it apart; check that the autoscaler knows its labels at zero nodes"
        )
    group.resources = _resources(nodes, accelerator, accelerators) if len(types) <= 1 else {}
    return group


def _resources(nodes: list[Node], accelerator: str, accelerators: Accelerators) -> dict[str, int]:
    """A node's own figures show time-slicing, MIG and paired Neuron cores. One that is starting has none yet."""
    amounts: dict[str, set[int]] = {}
    for node in nodes:
        for resource, amount in node.devices.items():
            if amount > 0 and (resource == EFA or accelerators.of_resource(resource)):
                amounts.setdefault(resource, set()).add(int(amount))
    agreed = {resource: min(figures) for resource, figures in amounts.items() if len(figures) == 1}
    # Fewer devices than the type has means a broken one, not a smaller pool.
    main, row = accelerators.by_name[accelerator].resource, find_instance(nodes[0].instance_type)
    if row and agreed.get(main, 0) <= (row.devices or 0):
        agreed.pop(main, None)
    return agreed


def group_places(
    nodes: Iterable[Node], source: Source, declared: tuple[Pool, ...], accelerators: Accelerators
) -> Iterator[NodeTemplate]:
    """One for each group's nodes that have the same instance type, accelerator and taints."""
    members: dict[tuple[str, str, str, tuple[Taint, ...]], list[Node]] = {}
    for node in nodes:
        accelerator = accelerator_of(node, declared, accelerators)
        name = group_name(node) or (node.instance_type or accelerator.name if accelerator else UNGROUPED)
        taints = tuple(sorted(node.lasting_taints, key=str))
        members.setdefault((name, node.instance_type, accelerator.name if accelerator else "", taints), []).append(node)
    for (name, _, accelerator_name, taints), alike in sorted(members.items(), key=lambda item: str(item[0])):
        sizes = [_size_once_booted(node, accelerators) for node in alike]
        largest = {resource: max(size.get(resource, 0) for size in sizes) for resource in set().union(*sizes)}
        yield NodeTemplate(
            name=name,
            accelerator=accelerator_name,
            source=source,
            taints=taints,
            requirements=_label_values(alike),
            types=0,
            resources=largest,
            karpenter=None,
        )


def _size_once_booted(node: Node, accelerators: Accelerators) -> dict[str, float]:
    """A node advertises its devices only when their plugin has started."""
    accelerator, size = accelerators.of_instance_type(node.instance_type), node.size
    if accelerator and not any(map(accelerator.is_resource, size)):
        return type_capacity(accelerator, node.instance_type) | size
    return size


def _label_values(nodes: list[Node]) -> dict[str, Term]:
    """For each key, the values that these nodes have. None is among them if a node lacks the label."""
    labels = [{canonical(key): value for key, value in group_labels(node).items()} for node in nodes]
    values: dict[str, set[Any]] = {key: {each.get(key) for each in labels} for key in set().union(*labels)}
    return {
        key: (Requirement(key, "In", tuple(sorted(seen, key=str))),)
        if len(seen) <= MOST_VALUES and ANY_VALUE not in seen
        else (Requirement(key, "NotIn" if None in seen else "Exists"),)
        for key, seen in values.items()
    }
