"""What a NodePool can launch."""

import re
from collections.abc import Iterator

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.groups import Group
from webhook.capacity.index import HARDWARE_KEYS
from webhook.capacity.instances import PROVISIONER_DOMAINS, TYPE_KEYS, Instance, instance_table
from webhook.capacity.pools import ALWAYS_SHARED, CpuPool, is_restricted
from webhook.kube.nodepools import NodePool
from webhook.kube.selectors import Requirement

# Labels that a provisioner gives only to the types that have such a device.
_DEVICE_LABEL = re.compile(r".*/(?:instance|sku)-(gpu|accelerator)-.*")
# Requirements on other keys (zone, memory) can only narrow the list that these give.
_TABLE_FACTS = ("family", "category", "generation", "size")
_TABLE_FACTS_OF_DEVICES = [
    f"{device}-{fact}" for device in ("gpu", "accelerator") for fact in ("name", "manufacturer", "count")
]
_TABLE_KEYS = {
    *TYPE_KEYS,
    "kubernetes.io/arch",
    *(
        f"{domain}/instance-{fact}"
        for domain in PROVISIONER_DOMAINS
        for fact in (*_TABLE_FACTS, *_TABLE_FACTS_OF_DEVICES)
    ),
}


def nodepool_group(nodepool: NodePool, accelerators: Accelerators) -> Group:
    needs = nodepool.requirements
    labels = nodepool.labels | {
        need.key: need.values[0]
        for need in needs
        if need.operator == "In"
        and len(need.values) == 1
        and (need.key in ALWAYS_SHARED or not is_restricted(need.key))
        if not _DEVICE_LABEL.fullmatch(need.key) and need.key not in nodepool.labels
    }
    group = Group(nodepool.name, [], labels, labels, list(nodepool.taints), tolerate=nodepool.tolerate)
    group.possible_labels = [(need.key, value) for need in needs if need.operator == "In" for value in need.values]
    group.possible_labels += [(need.key, "*") for need in needs if need.operator in ("Exists", "NotIn")]
    group.has_cpu_types = not any(_rules_out_cpu_types(need, accelerators) for need in needs)
    group.instance_types = _meant(_types(nodepool, accelerators), nodepool, accelerators)
    if not group.instance_types and not group.has_cpu_types:
        group.accelerator = next(_named(nodepool, accelerators), "")
        group.notes.append("no instance type in accelgate's table meets its requirements")
    group.cpu_only = not group.instance_types and group.has_cpu_types
    return group


def launchable(nodepool: NodePool, accelerators: Accelerators) -> frozenset[str] | None:
    """The accelerators that it can launch. None unless a requirement rules out types that the table doesn't have."""
    if not nodepool.on_ec2:
        return None
    if not any(_names_known_hardware(need, accelerators) or _requires_a_device(need) for need in nodepool.requirements):
        return None
    types = _types(nodepool, accelerators)
    found = [accelerators.of_instance_type(name) for name in types]
    found += [
        each for each in accelerators.all if not set(each.instance_types).isdisjoint(types)
    ]  # a type may have two
    return frozenset([*(each.name for each in found if each), *_named(nodepool, accelerators)])


def cpu_pool(nodepool: NodePool) -> CpuPool:
    labels: dict[str, tuple[Requirement, ...]] = {}
    for need in (*nodepool.requirements, *(Requirement(key, "In", (value,)) for key, value in nodepool.labels.items())):
        labels[need.key] = (*labels.get(need.key, ()), need)
    return CpuPool(nodepool.name, labels, nodepool.taints, is_nodepool=True)


def _requires_a_device(need: Requirement) -> bool:
    return bool(_DEVICE_LABEL.fullmatch(need.key)) and not need.accepts(None)


def _names_known_hardware(need: Requirement, accelerators: Accelerators) -> bool:
    return (need.key in HARDWARE_KEYS and need.operator == "In") and all(
        accelerators.of_hardware(need.key, value) or accelerators.is_cpu_hardware(need.key, value)
        for value in need.values
    )


def _rules_out_cpu_types(need: Requirement, accelerators: Accelerators) -> bool:
    if need.key in HARDWARE_KEYS and need.operator == "In":
        return all(accelerators.of_hardware(need.key, value) for value in need.values)
    return _requires_a_device(need)


def _named(nodepool: NodePool, accelerators: Accelerators) -> Iterator[str]:
    for need in nodepool.requirements:
        found = [accelerators.of_hardware(need.key, value) for value in need.values if need.operator == "In"]
        found += [accelerators.of_label(need.key)] if _requires_a_device(need) else []
        yield from (each.name for each in found if each)


def _types(nodepool: NodePool, accelerators: Accelerators) -> list[str]:
    """Its accelerator types: those in the table, and newer ones that it names."""
    needs, table = nodepool.requirements, instance_table()
    named = next(
        (need.values for need in needs if need.key in TYPE_KEYS and need.operator == "In"),
        table if nodepool.on_ec2 else (),
    )
    deciding = [need for need in needs if need.key in _TABLE_KEYS or _requires_a_device(need)]
    return [
        name
        for name in dict.fromkeys(named)
        if accelerators.of_instance_type(name) and (name not in table or _allowed(table[name], deciding))
    ]


def _allowed(row: Instance, needs: list[Requirement]) -> bool:
    labels = row.provisioner_labels() | dict.fromkeys(TYPE_KEYS, row.name) | {"kubernetes.io/arch": row.arch}
    # The table has no device memory, but does show which types have that label at all.
    return all(
        need.accepts(labels.get(need.key))
        if need.key in _TABLE_KEYS
        else f"{need.key.rpartition('-')[0]}-manufacturer" in labels
        for need in needs
    )


def _meant(types: list[str], nodepool: NodePool, accelerators: Accelerators) -> list[str]:
    """A broad requirement fits other vendors' types too. Then an accelerator's own taint shows what the pool is for."""
    meant = {accelerators.by_taint_key.get(taint.key) for taint in nodepool.taints} - {None}
    names_types = any(
        need.operator == "In" and need.key in HARDWARE_KEYS and "category" not in need.key
        for need in nodepool.requirements
    )
    return types if names_types else [name for name in types if accelerators.of_instance_type(name) in meant] or types
