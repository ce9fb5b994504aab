"""Groups as they show in their Nodes."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from webhook.discovery.group import Group
from webhook.kube.quantity import Size
from webhook.kube.selectors import Requirement, Term
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA
from webhook.policy.instances import find_instance
from webhook.policy.inventory import CpuPool
from webhook.policy.model import Policy
from webhook.policy.pools import GROUP_LABELS
from webhook.text import listed

_DIFFERS_BY_NODE = re.compile(r".*(hostname|instance-id|node-name|timestamp)")
_MOST_VALUES = 16  # of one label in a group; beyond that, it may have any


def group_labels(node: Node) -> dict[str, str]:
    """Without those that are the node's own."""
    return {key: value for key, value in node.labels.items() if not _is_per_node(key)}


@lru_cache(maxsize=4096)
def _is_per_node(key: str) -> bool:
    return _DIFFERS_BY_NODE.fullmatch(key) is not None


def _group_name(node: Node) -> str:
    return next((node.labels[key] for key in GROUP_LABELS if key in node.labels), "")


def accelerator_groups(nodes: Iterable[Node], policy: Policy) -> Iterator[Group]:
    members: dict[tuple[str, str, str], list[Node]] = {}
    for node in nodes:
        if accelerator := policy.accelerator_of(node):
            name, declared = _group_name(node) or node.instance_type or accelerator.name, policy.pool_of(node)
            members.setdefault((name, accelerator.name, declared.name if declared else ""), []).append(node)
    for (name, accelerator_name, _), alike in sorted(members.items(), key=lambda item: item[0]):
        yield _group(name, accelerator_name, alike, policy)


def _group(name: str, accelerator: str, nodes: list[Node], policy: Policy) -> Group:
    common = {
        key: value for key, value in group_labels(nodes[0]).items() if all(it.labels.get(key) == value for it in nodes)
    }
    types = sorted({node.instance_type for node in nodes} - {""})
    seen = sorted({taint for node in nodes for taint in node.lasting_taints}, key=str)
    taints = [taint for taint in seen if all(taint in node.taints for node in nodes)]
    group = Group(name, types, common, taints=taints, accelerator=accelerator)
    if partial := [str(taint) for taint in seen if taint not in taints]:  # such as a broken node's quarantine
        group.notes.append(f"left out the taint {listed(partial)}, which only some of its nodes have")
    if types and all(map(policy.accelerators.of_instance_type, types)):
        group.notes.append(
            "a Node doesn't show which labels the autoscaler knows at zero nodes, so the pool is the instance types "
            "seen now; add any others that the group can launch"
        )
    else:
        markers = policy.accelerators.by_name[accelerator].marker_labels
        group.known_labels = {key: value for key, value in common.items() if key in markers}
        group.notes.append(
            "its instance type doesn't tell it apart; check that the autoscaler knows its labels at zero nodes"
        )
    group.resources = _resources(nodes, accelerator, policy) if len(types) <= 1 else {}
    return group


def _resources(nodes: list[Node], accelerator: str, policy: Policy) -> dict[str, int]:
    """A node's own figures show time-slicing, MIG and paired Neuron cores. One that is starting has none yet."""
    amounts: dict[str, set[int]] = {}
    for node in nodes:
        for resource, amount in node.devices.items():
            if amount > 0 and (resource == EFA or policy.accelerators.of_resource(resource)):
                amounts.setdefault(resource, set()).add(int(amount))
    agreed = {resource: min(figures) for resource, figures in amounts.items() if len(figures) == 1}
    # Fewer devices than the type has means a broken one, not a smaller pool.
    main, row = policy.accelerators.by_name[accelerator].resource, find_instance(nodes[0].instance_type)
    if row and agreed.get(main, 0) <= (row.devices or 0):
        agreed.pop(main, None)
    return agreed


def cpu_pools(nodes: Iterable[Node]) -> Iterator[CpuPool]:
    members: dict[tuple[str, tuple[Taint, ...]], list[Node]] = {}
    for node in nodes:
        # A Fargate node is one pod's alone.
        if node.takes_pods and node.labels.get("eks.amazonaws.com/compute-type") != "fargate":
            members.setdefault((_group_name(node), tuple(sorted(node.lasting_taints, key=str))), []).append(node)
    for (name, taints), alike in sorted(members.items(), key=lambda item: str(item[0])):
        devices = frozenset(resource for node in alike for resource, amount in node.devices.items() if amount > 0)
        largest = Size(max(node.size.cpu for node in alike), max(node.size.memory for node in alike))
        yield CpuPool(name or "nodes", _label_values(alike), taints, devices, largest)


def _label_values(nodes: list[Node]) -> dict[str, Term]:
    values: dict[str, set[str]] = {}
    for node in nodes:
        for key, value in group_labels(node).items():
            values.setdefault(key, set()).add(value)
    return {
        key: (Requirement(key, "In", tuple(sorted(seen))) if len(seen) <= _MOST_VALUES else Requirement(key, "Exists"),)
        for key, seen in values.items()
    }
