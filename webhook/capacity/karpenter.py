"""What a NodePool can launch: its instance types, and the labels that Karpenter can give a new node.

A NodePool's requirements are held against the table of instance types. The table may be older than the cluster, so
"no type in the table" doesn't mean "no type": several functions here say what a newer type could be. The first part
of this module describes a NodePool for discovery, and the rest answers `fit`'s questions about one pod.
"""

import re
from dataclasses import replace

from webhook.capacity.accelerators import Accelerator, Accelerators
from webhook.capacity.answers import FITS, Fit, Why
from webhook.capacity.groups import ANY_VALUE, Group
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
_AWS_LOCATION = re.compile(r"[a-z]{2,4}(-[a-z]+)+-[0-9].*")  # us-east-1, us-east-1a, us-west-2-lax-1a
# Labels that a new node may get although its NodePool doesn't list them.
_SET_AT_LAUNCH = re.compile(
    r"topology\.k8s\.aws/zone-id|node\.kubernetes\.io/windows-build|karpenter\.(azure\.com|kwok\.sh)/.*"
    r"|karpenter\.sh/(initialized|registered)|topology\.ebs\.csi\.(aws|eks\.amazonaws)\.com/zone"
)


# A NodePool as discovery sees it.


def checked_nodepool(nodepool: NodePool) -> NodePool:
    """Return the NodePool, with a problem noted if one of its labels or taints is invalid.

    Its words go into other people's pods, and the API server would refuse those for a bad one.
    """
    keys = list(nodepool.labels)
    values = list(nodepool.labels.values())
    for requirement in nodepool.requirements:
        keys.append(requirement.key)
        values += requirement.values
    for taint in nodepool.taints:
        keys.append(taint.key)
        values.append(taint.value or "")

    invalid = [key for key in keys if not is_label_key(key)]
    invalid += [value for value in values if not is_label_value(value)]
    if invalid:
        return nodepool._replace(problem=f"{quoted(invalid[0])} can't be in a label or a taint; correct it")
    return nodepool


def nodepool_group(nodepool: NodePool, accelerators: Accelerators) -> Group:
    """Return the NodePool as a node group. Its instance types are only those that have an accelerator."""
    labels = _fixed_labels(nodepool)
    instance_types = _narrowed_by_taint(_accelerator_types(nodepool, accelerators), nodepool, accelerators)
    needs_a_device = any(_rules_out_cpu_types(requirement, accelerators) for requirement in nodepool.requirements)
    group = Group(
        name=nodepool.name,
        instance_types=instance_types,
        labels=labels,
        known_labels=labels,
        taints=list(nodepool.taints),
        possible_labels=_possible_labels(nodepool),
        is_nodepool=True,
        cpu_only=not instance_types and not needs_a_device,
        has_cpu_types=not needs_a_device,
        tolerate=nodepool.tolerate,
    )
    if needs_a_device and not instance_types:
        named = _named_accelerators(nodepool, accelerators)
        group.accelerator = named[0] if named else ""
        group.notes.append("no instance type in accelgate's table meets its requirements")
    return group


def _fixed_labels(nodepool: NodePool) -> dict[str, str]:
    """Return the labels that all its nodes have: its own, and those for which a requirement allows one value."""
    required = {}
    for requirement in nodepool.requirements:
        key = requirement.key
        if requirement.operator != "In" or len(requirement.values) != 1:
            continue
        if is_restricted(key) and key not in ALWAYS_SHARED:
            continue
        if key not in nodepool.labels and not _DEVICE_LABEL.fullmatch(key):
            required[key] = requirement.values[0]
    return nodepool.labels | required


def _possible_labels(nodepool: NodePool) -> list[tuple[str, str]]:
    """Return the labels that its requirements may put on a node."""
    named: list[tuple[str, str]] = []
    with_any_value = []
    for requirement in nodepool.requirements:
        if requirement.operator == "In":
            named += [(requirement.key, value) for value in requirement.values]
        elif requirement.operator in ("Exists", "NotIn"):
            with_any_value.append((requirement.key, ANY_VALUE))
    return named + with_any_value


def _rules_out_cpu_types(requirement: Requirement, accelerators: Accelerators) -> bool:
    if requirement.key in HARDWARE_KEYS and requirement.operator == "In":
        return all(accelerators.of_hardware(requirement.key, value) for value in requirement.values)
    return requires_a_device(requirement)


def _named_accelerators(nodepool: NodePool, accelerators: Accelerators) -> list[str]:
    """Return the accelerators that its requirements name, by their hardware or by a device label."""
    found: list[Accelerator | None] = []
    for requirement in nodepool.requirements:
        if requirement.operator == "In":
            found += [accelerators.of_hardware(requirement.key, value) for value in requirement.values]
        if requires_a_device(requirement):
            found.append(accelerators.of_label(requirement.key))
    return [accelerator.name for accelerator in found if accelerator]


def _table_types(nodepool: NodePool) -> Types:
    """Return the types in the table that it can launch. Outside EC2 that is none, unless it names some."""
    requirements = [requirement for requirement in label_requirements(nodepool) if requirement.key in FACT_OF]
    if not nodepool.on_ec2 and not names_hardware(requirements):
        return 0
    types = all_types()
    for requirement in requirements:
        types &= types_meeting(requirement)
    return types


def _accelerator_types(nodepool: NodePool, accelerators: Accelerators) -> list[str]:
    """Return its instance types that have an accelerator: those in the table, and newer ones that it names."""
    in_table = names_of(_table_types(nodepool) & ~accelerators.cpu_types)
    by_name = _requirement_naming_types(nodepool)
    if by_name is None:
        return in_table
    types = []
    for name in dict.fromkeys(by_name.values):
        is_newer = name not in instance_table()
        if name in in_table or (is_newer and accelerators.of_instance_type(name)):
            types.append(name)
    return types


def _requirement_naming_types(nodepool: NodePool) -> Requirement | None:
    for requirement in nodepool.requirements:
        if requirement.key in TYPE_KEYS and requirement.operator == "In":
            return requirement
    return None


def _narrowed_by_taint(types: list[str], nodepool: NodePool, accelerators: Accelerators) -> list[str]:
    """Return the types of the accelerator whose taint the NodePool has, or all of them if that leaves none.

    A broad requirement fits other vendors' types too. Then an accelerator's own taint shows what the pool is for.
    """
    if names_hardware(nodepool.requirements):
        return types
    tainted_for = {accelerators.by_taint_key.get(taint.key) for taint in nodepool.taints} - {None}
    intended = [name for name in types if accelerators.of_instance_type(name) in tainted_for]
    return intended or types


def nodepool_templates(nodepool: NodePool, group: Group, accelerators: Accelerators) -> list[NodeTemplate]:
    """Return one template for its CPU types, and one for each accelerator that it can launch."""
    requirements: dict[str, Term] = {}
    for requirement in label_requirements(nodepool):
        earlier = requirements.get(requirement.key, ())
        requirements[requirement.key] = (*earlier, requirement)
    types = _table_types(nodepool)
    cpu_template = NodeTemplate(
        name=nodepool.name,
        accelerator="",
        source=Source.NODEPOOL,
        taints=nodepool.taints,
        requirements=requirements,
        types=types & accelerators.cpu_types,
        resources={},
        karpenter=nodepool._replace(used={}),  # usage changes with every node, so `fit` is given it separately
    )

    templates = []
    if group.has_cpu_types and not nodepool.hides_its_types:
        templates.append(cpu_template)
    # An accelerator that it names gets a template even if the table has none of its types.
    named = {group.accelerator} | _accelerators_of_types(group.instance_types, accelerators)
    for accelerator in accelerators.all:
        own_types = types & accelerator.types
        if own_types or accelerator.name in named:
            templates.append(replace(cpu_template, accelerator=accelerator.name, types=own_types))
    return templates


def _accelerators_of_types(instance_types: list[str], accelerators: Accelerators) -> set[str]:
    found = map(accelerators.of_instance_type, instance_types)
    return {accelerator.name for accelerator in found if accelerator}


def launchable(nodepool: NodePool, accelerators: Accelerators) -> frozenset[str] | None:
    """Return the names of the accelerators that it can launch, or None if that could be any.

    It could be any unless a requirement rules out the types that the table doesn't have.
    """
    if not nodepool.on_ec2:
        return None
    if not any(_limits_the_accelerators(requirement, accelerators) for requirement in nodepool.requirements):
        return None
    types = _accelerator_types(nodepool, accelerators)
    names = _accelerators_of_types(types, accelerators)
    for accelerator in accelerators.all:  # a type may have two
        if not set(accelerator.instance_types).isdisjoint(types):
            names.add(accelerator.name)
    names.update(_named_accelerators(nodepool, accelerators))
    return frozenset(names)


def _limits_the_accelerators(requirement: Requirement, accelerators: Accelerators) -> bool:
    """Return whether the requirement asks for a device, or names only hardware that accelgate knows."""
    if requires_a_device(requirement):
        return True
    key = requirement.key
    if key not in HARDWARE_KEYS or requirement.operator != "In":
        return False
    return all(
        accelerators.of_hardware(key, value) or accelerators.is_cpu_hardware(key, value) for value in requirement.values
    )


# Whether a NodePool launches a node for a pod, and with which labels.


def can_launch(nodepool: NodePool, selection: Selection) -> Fit:
    """Return what holds for any node that the NodePool might launch for a pod with this selection."""
    if nodepool.switched_off:
        return Fit(Why.SWITCHED_OFF, nodepool.switched_off)
    if nodepool.replicas is not None:
        return Fit(Why.STATIC)
    if nodepool.hides_its_types:
        return Fit(Why.RESERVATION)
    if selection.names_nodes:  # Karpenter ignores such a pod, even if another of its terms would do
        return Fit(Why.UNMODELLED, "pod's affinity to nodes by name")
    for requirement in nodepool.requirements:
        if requirement.key not in FACT_OF and _is_provider_label(requirement.key, nodepool):
            return Fit(Why.UNMODELLED, f"NodePool's requirement on {brief(requirement.key)}")
        if requirement.key == OS and not requirement.accepts("linux"):
            return Fit(Why.UNMODELLED, "sizes of Windows nodes")
    return FITS


def meets_min_values(nodepool: NodePool, types: Types) -> Fit:
    """Return whether the types that are left for a pod meet the NodePool's minValues."""
    for key, minimum in nodepool.min_values.items():
        fact = FACT_OF.get(canonical(key))
        if fact is None or count_values(fact, types) < minimum:
            return Fit(Why.MIN_VALUES, f"{minimum} for {brief(key)}", about=key)
    return FITS


def label_requirements(nodepool: NodePool) -> list[Requirement]:
    """Return all that is known of its nodes' labels, as requirements with canonical keys."""
    labels = dict(nodepool.labels)
    if node_class_key := _NODE_CLASS_LABELS.get(nodepool.provider):
        labels[node_class_key] = nodepool.node_class
    if nodepool.provider == AUTO_MODE:
        labels[f"{AUTO_MODE}/compute-type"] = "auto"
    requirements = list(nodepool.requirements)
    requirements += [Requirement(key, "In", (value,)) for key, value in labels.items()]
    return [requirement._replace(key=canonical(requirement.key)) for requirement in requirements]


def can_give_label(key: str, asked: Term, own: Term, nodepool: NodePool) -> Why:
    """Return whether a new node can meet what a pod asks of one label.

    `own` are the NodePool's requirements on that label. The caller has checked that they don't contradict the pod's.
    """
    if key == CAPACITY_TYPE:
        return _can_give_capacity_type(asked, own)
    if own or _is_label_in_table(key, nodepool):
        return Why.FITS
    if key == OS:  # the node class decides, and few are for Windows
        return Why.FITS if _all_accept(asked, "linux") else Why.OPERATING_SYSTEM
    if key in (ZONE, REGION):  # the node class's subnets decide
        return Why.SELECTOR if nodepool.on_ec2 and _is_outside_aws(asked) else Why.UNKNOWN_LABEL

    may_be_absent = _all_accept(asked, None)
    if _is_provider_label(key, nodepool) or _SET_AT_LAUNCH.fullmatch(key):
        needs_a_reservation = "/capacity-reservation-" in key and not may_be_absent
        return Why.RESERVATION if needs_a_reservation else Why.UNKNOWN_LABEL
    if may_be_absent:  # but Karpenter may ignore a pod for a key in its own domain
        return Why.UNKNOWN_LABEL if key.startswith(f"{KARPENTER_AWS}/") else Why.FITS
    # Karpenter launches no node for a custom label that the NodePool lacks, though it reads Exists and NotIn as NotIn.
    operators = {requirement.operator for requirement in asked}
    return Why.UNKNOWN_LABEL if operators == {"Exists", "NotIn"} else Why.SELECTOR


def _can_give_capacity_type(asked: Term, own: Term) -> Why:
    both = [*own, *asked]
    if _all_accept(both, "on-demand"):
        return Why.FITS
    if _all_accept(both, "spot"):
        return Why.FITS if own else Why.UNKNOWN_LABEL
    return Why.RESERVATION


def _all_accept(requirements: Term, value: str | None) -> bool:
    return all(requirement.accepts(value) for requirement in requirements)


def _is_outside_aws(asked: Term) -> bool:
    """Return whether a pod asks for zones or regions of which none has an AWS name, such as one on premises."""
    for requirement in asked:
        if requirement.operator == "In" and not any(map(_AWS_LOCATION.fullmatch, requirement.values)):
            return True
    return False


def is_custom_label(key: str) -> bool:
    """Return whether a NodePool's nodes have the label only if the NodePool says so."""
    return not (canonical(key) in ALWAYS_SHARED or is_restricted(key) or _SET_AT_LAUNCH.fullmatch(key))


def requires_a_device(requirement: Requirement) -> bool:
    """Return whether only a type with a GPU or another accelerator can meet the requirement."""
    return bool(_DEVICE_LABEL.fullmatch(requirement.key)) and not requirement.accepts(None)


def _is_provider_label(key: str, nodepool: NodePool) -> bool:
    """Return whether the NodePool's provider sets this label to describe the instance.

    Karpenter's AWS provider and Auto Mode each set such labels in their own domain only.
    """
    if not nodepool.on_ec2:
        return False
    domain, _, name = key.partition("/")
    domains = [nodepool.provider] if nodepool.provider in PROVISIONER_DOMAINS else PROVISIONER_DOMAINS
    return domain in domains and name.startswith(("instance-", "capacity-reservation-"))


def _is_label_in_table(key: str, nodepool: NodePool) -> bool:
    """Return whether the table gives the value of this label on the NodePool's nodes."""
    if key not in FACT_OF:
        return False
    return FACT_OF[key] in ("type", "arch") or _is_provider_label(key, nodepool)


def narrowed(types: Types, key: str, asked: Term, nodepool: NodePool | None) -> Types:
    """Return those of the types that meet what a pod asks of one label. That is all, if the table doesn't have it."""
    is_known = _is_label_in_table(key, nodepool) if nodepool else key in FACT_OF
    if is_known:
        for requirement in asked:
            types &= types_meeting(requirement._replace(key=key))
    return types


# Instance types that are newer than the table.


def names_hardware(requirements: Term) -> bool:
    """Return whether a requirement lists instance types or families."""
    return any(map(_lists_types_or_families, requirements))


def _lists_types_or_families(requirement: Requirement) -> bool:
    return requirement.operator == "In" and FACT_OF.get(requirement.key) in ("type", "family")


def allows_newer_types(requirements: Term) -> bool:
    """Return whether a type that the table lacks could meet these. A family in the table is taken to be complete."""
    by_key: dict[str, list[Requirement]] = {}
    for requirement in requirements:
        by_key.setdefault(requirement.key, []).append(requirement)
    if not all(map(can_all_hold, by_key.values())):
        return False

    for requirement in filter(_lists_types_or_families, requirements):
        fact = FACT_OF[requirement.key]
        if not any(_is_newer_and_allowed(fact, name, requirements) for name in requirement.values):
            return False
    return True


def _is_newer_and_allowed(fact: str, name: str, requirements: Term) -> bool:
    """Return whether the table lacks this type or family, and what its name shows meets the requirements."""
    if is_in_table(fact, name):
        return False
    if fact == "type":
        known = facts_in_name(name)
    else:
        of_any_size = facts_in_name(f"{name}.any")
        known = {shown: value for shown, value in of_any_size.items() if shown not in ("type", "size")}

    for requirement in requirements:
        asked_fact = FACT_OF.get(requirement.key, "")
        if asked_fact in known and not requirement.accepts(known[asked_fact]):
            return False
    return True


def types_of_the_same_size(requirements: Term) -> Types:
    """Return the types in the table that meet the requirements' caps on size, or none if there is no cap.

    A newer type under the same caps is no larger than the largest of these.
    """
    caps = list(filter(_caps_the_size, requirements))
    if not caps:
        return 0
    types = all_types()
    for cap in caps:
        types &= types_meeting(cap)
    return types


def _caps_the_size(requirement: Requirement) -> bool:
    fact = FACT_OF.get(requirement.key, "")
    if fact not in _SIZE_FACTS:
        return False
    if requirement.operator == "In":
        return all(is_in_table(fact, value) for value in requirement.values)
    return requirement.operator == "Lt"


def most_of_any_type(requirements: Term) -> dict[str, float]:
    """Return the CPUs and bytes of memory that these requirements allow a machine, even of a type that is newer."""
    most: dict[str, float] = {}
    for requirement in requirements:
        fact = FACT_OF.get(requirement.key, "")
        if fact not in _UNITS or requirement.operator not in ("Lt", "In"):
            continue
        if requirement.values and all(map(str.isdecimal, requirement.values)):
            largest = max(map(float, requirement.values)) * _UNITS[fact]
            most[fact] = min(largest, most.get(fact, largest))
    return most
