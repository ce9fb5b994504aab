"""What a NodePool can launch: its instance types, and the labels that Karpenter can give a new node."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import filterfalse

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.answers import FITS, Fit, Why
from webhook.capacity.groups import Group
from webhook.capacity.instances import (
    FACT_OF,
    HARDWARE_KEYS,
    PROVISIONER_DOMAINS,
    TYPE_KEYS,
    Types,
    all_types,
    count_values,
    facts_in_name,
    instance_table,
    is_in_table,
    names_of,
    types_meeting,
)
from webhook.capacity.pools import ALWAYS_SHARED, NodeTemplate, Source, is_restricted
from webhook.kube.nodepools import AUTO_MODE, CAPACITY_TYPE, KARPENTER_AWS, NodePool
from webhook.kube.selectors import (
    OS,
    REGION,
    ZONE,
    Requirement,
    Selection,
    Term,
    can_all_hold,
    canonical,
    is_label_key,
    is_label_value,
)
from webhook.text import brief, quoted

# Labels that a provisioner gives only to the types that have such a device.
_DEVICE_LABEL = re.compile(r".*/(?:instance|sku)-(gpu|accelerator)-.*")
_SIZE_FACTS = ("cpu", "memory", "size", "gpu-count", "accelerator-count")
_UNITS = {"cpu": 1, "memory": 2**20}  # of the labels instance-cpu and instance-memory
_NODE_CLASS_LABELS = {KARPENTER_AWS: f"{KARPENTER_AWS}/ec2nodeclass", AUTO_MODE: f"{AUTO_MODE}/nodeclass"}
_AWS_PLACE = re.compile(r"[a-z]{2,4}(-[a-z]+)+-[0-9].*")  # us-east-1, us-east-1a, us-west-2-lax-1a
_SET_AT_LAUNCH = re.compile(
    r"topology\.k8s\.aws/zone-id|node\.kubernetes\.io/windows-build|karpenter\.(azure\.com|kwok\.sh)/.*"
    r"|karpenter\.sh/(initialized|registered)|topology\.ebs\.csi\.(aws|eks\.amazonaws)\.com/zone"
)


def checked_nodepool(nodepool: NodePool) -> NodePool:
    """Its words go into other people's pods, and the API server would refuse those for a bad one."""
    keys = [*nodepool.labels, *(it.key for it in nodepool.requirements), *(it.key for it in nodepool.taints)]
    values = [*nodepool.labels.values(), *(value for it in nodepool.requirements for value in it.values)]
    values += [taint.value or "" for taint in nodepool.taints]
    if bad := [*filterfalse(is_label_key, keys), *filterfalse(is_label_value, values)]:
        return nodepool._replace(problem=f"{quoted(bad[0])} can't be in a label or a taint; correct it")
    return nodepool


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
    group.is_nodepool = True
    group.possible_labels = [(need.key, value) for need in needs if need.operator == "In" for value in need.values]
    group.possible_labels += [(need.key, "*") for need in needs if need.operator in ("Exists", "NotIn")]
    group.has_cpu_types = not any(_rules_out_cpu_types(need, accelerators) for need in needs)
    group.instance_types = _narrowed_by_taint(_accelerator_types(nodepool, accelerators), nodepool, accelerators)
    if not group.instance_types and not group.has_cpu_types:
        group.accelerator = next(_named_accelerators(nodepool, accelerators), "")
        group.notes.append("no instance type in accelgate's table meets its requirements")
    group.cpu_only = not group.instance_types and group.has_cpu_types
    return group


def nodepool_places(nodepool: NodePool, group: Group, accelerators: Accelerators) -> Iterator[NodeTemplate]:
    """One for its CPU types, and one for each accelerator that it can launch."""
    by_key: dict[str, Term] = {}
    for need in label_requirements(nodepool):
        by_key[need.key] = (*by_key.get(need.key, ()), need)
    types = _table_types(nodepool)
    whole = NodeTemplate(
        name=nodepool.name,
        accelerator="",
        source=Source.NODEPOOL,
        taints=nodepool.taints,
        requirements=by_key,
        types=types,
        resources={},
        karpenter=nodepool._replace(used={}),
    )
    if group.has_cpu_types and not nodepool.hides_its_types:
        yield replace(whole, types=types & accelerators.cpu_types)
    found = [accelerators.of_instance_type(name) for name in group.instance_types]
    named = {group.accelerator, *(accelerator.name for accelerator in found if accelerator)}
    for accelerator in accelerators.all:
        if (own := types & accelerator.types) or accelerator.name in named:
            yield replace(whole, accelerator=accelerator.name, types=own)


def label_requirements(nodepool: NodePool) -> list[Requirement]:
    """All that is known of its nodes' labels."""
    labels = dict(nodepool.labels)
    if key := _NODE_CLASS_LABELS.get(nodepool.provider):
        labels[key] = nodepool.node_class
    if nodepool.provider == AUTO_MODE:
        labels[f"{AUTO_MODE}/compute-type"] = "auto"
    needs = [*nodepool.requirements, *(Requirement(key, "In", (value,)) for key, value in labels.items())]
    return [need._replace(key=canonical(need.key)) for need in needs]


def can_launch(nodepool: NodePool, selection: Selection) -> Fit:
    """What holds for any node that it might launch for a pod with this selection."""
    if nodepool.switched_off:
        return Fit(Why.SWITCHED_OFF, nodepool.switched_off)
    if nodepool.replicas is not None:
        return Fit(Why.STATIC)
    if nodepool.hides_its_types:
        return Fit(Why.RESERVATION)
    if selection.names_nodes:  # Karpenter ignores such a pod, even if another of its terms would do
        return Fit(Why.UNMODELLED, "pod's affinity to nodes by name")
    for need in nodepool.requirements:
        if need.key not in FACT_OF and _is_the_providers(need.key, nodepool):
            return Fit(Why.UNMODELLED, f"NodePool's requirement on {brief(need.key)}")
        if need.key == OS and not need.accepts("linux"):
            return Fit(Why.UNMODELLED, "sizes of Windows nodes")
    return FITS


def has_enough_choice(nodepool: NodePool, types: Types) -> Fit:
    """Whether the types that are left for a pod meet the NodePool's minValues."""
    for key, minimum in nodepool.min_values.items():
        fact = FACT_OF.get(canonical(key))
        if not fact or count_values(fact, types) < minimum:
            return Fit(Why.MIN_VALUES, f"{minimum} for {brief(key)}", key)
    return FITS


def can_give_label(key: str, asked: Term, own: Term, nodepool: NodePool) -> Why:
    """Whether a new node can meet what a pod asks of one label, where the NodePool's `own` requirements allow it."""
    if key == CAPACITY_TYPE:
        offered = [value for value in ("on-demand", "spot") if all(it.accepts(value) for it in (*own, *asked))]
        return Why.RESERVATION if not offered else Why.FITS if own or "on-demand" in offered else Why.UNKNOWN_LABEL
    if own or _is_in_the_table(key, nodepool):
        return Why.FITS
    if key == OS:  # the node class decides, and few are for Windows
        return Why.FITS if all(need.accepts("linux") for need in asked) else Why.OPERATING_SYSTEM
    if key in (ZONE, REGION):
        named = [need.values for need in asked if need.operator == "In"]
        is_on_premises = nodepool.on_ec2 and any(not any(map(_AWS_PLACE.fullmatch, values)) for values in named)
        return Why.SELECTOR if is_on_premises else Why.UNKNOWN_LABEL
    may_be_absent = all(need.accepts(None) for need in asked)
    if _is_the_providers(key, nodepool) or _SET_AT_LAUNCH.fullmatch(key):
        return Why.RESERVATION if "/capacity-reservation-" in key and not may_be_absent else Why.UNKNOWN_LABEL
    if may_be_absent:  # but Karpenter may ignore a pod for a key in its own domain
        return Why.UNKNOWN_LABEL if key.startswith(f"{KARPENTER_AWS}/") else Why.FITS
    # Karpenter launches no node for a custom label that the NodePool lacks, though it reads Exists and NotIn as NotIn.
    return Why.UNKNOWN_LABEL if {need.operator for need in asked} == {"Exists", "NotIn"} else Why.SELECTOR


def is_custom_label(key: str) -> bool:
    """Whether a NodePool's nodes have it only if the NodePool says so."""
    return not (canonical(key) in ALWAYS_SHARED or is_restricted(key) or _SET_AT_LAUNCH.fullmatch(key))


def _is_the_providers(key: str, nodepool: NodePool) -> bool:
    """Karpenter's AWS provider and Auto Mode each set such labels in their own domain only."""
    domain, _, name = key.partition("/")
    domains = [nodepool.provider] if nodepool.provider in PROVISIONER_DOMAINS else PROVISIONER_DOMAINS
    return nodepool.on_ec2 and domain in domains and name.startswith(("instance-", "capacity-reservation-"))


def _is_in_the_table(key: str, nodepool: NodePool) -> bool:
    return key in FACT_OF and (FACT_OF[key] in ("type", "arch") or _is_the_providers(key, nodepool))


def narrowed(types: Types, key: str, asked: Term, nodepool: NodePool | None) -> Types:
    """The types that meet what a pod asks of one label."""
    if key in FACT_OF and (not nodepool or _is_in_the_table(key, nodepool)):
        for need in asked:
            types &= types_meeting(need._replace(key=key))
    return types


def _table_types(nodepool: NodePool) -> Types:
    needs = [need for need in label_requirements(nodepool) if need.key in FACT_OF]
    types = all_types() if nodepool.on_ec2 or names_hardware(needs) else 0
    for need in needs:
        types &= types_meeting(need)
    return types


def _naming_hardware(needs: Term) -> list[Requirement]:
    return [need for need in needs if need.operator == "In" and FACT_OF.get(need.key) in ("type", "family")]


def names_hardware(needs: Term) -> bool:
    return bool(_naming_hardware(needs))


def allows_newer_types(needs: Term) -> bool:
    """Whether a type that the table lacks could meet these. A family that the table has is taken to be complete."""

    def could_be(fact: str, value: str) -> bool:
        facts = facts_in_name(value if fact == "type" else f"{value}.any")
        known = facts if fact == "type" else {name: facts[name] for name in facts.keys() - {"type", "size"}}
        return not is_in_table(fact, value) and all(
            need.accepts(known[name]) for need in needs if (name := FACT_OF.get(need.key, "")) in known
        )

    by_key = ([need for need in needs if need.key == key] for key in {need.key for need in needs})
    return all(map(can_all_hold, by_key)) and all(
        any(could_be(FACT_OF[need.key], value) for value in need.values) for need in _naming_hardware(needs)
    )


def types_of_the_same_size(needs: Term) -> Types:
    """Where requirements cap the size, a newer type is no larger than the largest of these. Otherwise none."""
    types = -1
    for need in needs:
        if (fact := FACT_OF.get(need.key, "")) in _SIZE_FACTS and (
            need.operator == "Lt" or (need.operator == "In" and all(is_in_table(fact, it) for it in need.values))
        ):
            types &= types_meeting(need)
    return max(types, 0)


def most_of_any_type(needs: Term) -> dict[str, float]:
    """Return the CPUs and bytes of memory that these requirements allow a machine, even of a type that is newer."""
    most: dict[str, float] = {}
    for need in needs:
        fact = FACT_OF.get(need.key, "")
        if fact in _UNITS and need.operator in ("Lt", "In") and need.values and all(map(str.isdecimal, need.values)):
            largest = max(map(float, need.values)) * _UNITS[fact]
            most[fact] = min(largest, most.get(fact, largest))
    return most


def launchable(nodepool: NodePool, accelerators: Accelerators) -> frozenset[str] | None:
    """The accelerators that it can launch. None unless a requirement rules out types that the table doesn't have."""
    if not nodepool.on_ec2:
        return None
    if not any(_names_known_hardware(need, accelerators) or requires_a_device(need) for need in nodepool.requirements):
        return None
    types = _accelerator_types(nodepool, accelerators)
    found = [accelerators.of_instance_type(name) for name in types]
    found += [it for it in accelerators.all if not set(it.instance_types).isdisjoint(types)]  # a type may have two
    return frozenset([*(it.name for it in found if it), *_named_accelerators(nodepool, accelerators)])


def requires_a_device(need: Requirement) -> bool:
    return bool(_DEVICE_LABEL.fullmatch(need.key)) and not need.accepts(None)


def _names_known_hardware(need: Requirement, accelerators: Accelerators) -> bool:
    return (need.key in HARDWARE_KEYS and need.operator == "In") and all(
        accelerators.of_hardware(need.key, value) or accelerators.is_cpu_hardware(need.key, value)
        for value in need.values
    )


def _rules_out_cpu_types(need: Requirement, accelerators: Accelerators) -> bool:
    if need.key in HARDWARE_KEYS and need.operator == "In":
        return all(accelerators.of_hardware(need.key, value) for value in need.values)
    return requires_a_device(need)


def _named_accelerators(nodepool: NodePool, accelerators: Accelerators) -> Iterator[str]:
    for need in nodepool.requirements:
        found = [accelerators.of_hardware(need.key, value) for value in need.values if need.operator == "In"]
        found += [accelerators.of_label(need.key)] if requires_a_device(need) else []
        yield from (accelerator.name for accelerator in found if accelerator)


def _accelerator_types(nodepool: NodePool, accelerators: Accelerators) -> list[str]:
    """Those in the table, and newer ones that it names."""
    known, table = names_of(_table_types(nodepool) & ~accelerators.cpu_types), instance_table()
    named = next((it.values for it in nodepool.requirements if it.key in TYPE_KEYS and it.operator == "In"), None)
    if named is None:
        return known
    return [it for it in dict.fromkeys(named) if it in known or (it not in table and accelerators.of_instance_type(it))]


def _narrowed_by_taint(types: list[str], nodepool: NodePool, accelerators: Accelerators) -> list[str]:
    """A broad requirement fits other vendors' types too. Then an accelerator's own taint shows what the pool is for."""
    if names_hardware(nodepool.requirements):
        return types
    tainted_for = {accelerators.by_taint_key.get(taint.key) for taint in nodepool.taints} - {None}
    return [name for name in types if accelerators.of_instance_type(name) in tainted_for] or types
