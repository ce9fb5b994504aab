"""Groups as they show in `kubectl get nodes`."""

from collections.abc import Iterator

from webhook.kube.snapshot import Node
from webhook.nodegroups.group import Group
from webhook.policy.accelerators import EFA
from webhook.policy.instances import find_instance
from webhook.policy.model import Policy
from webhook.policy.pools import NODEPOOL_LABEL
from webhook.text import listed

_GROUP_LABELS = (
    NODEPOOL_LABEL,
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "agentpool",
)


def node_groups(nodes: list[Node], policy: Policy) -> Iterator[Group]:
    members: dict[tuple[str, str], list[Node]] = {}
    for node in nodes:
        if accelerator := policy.accelerator_of(node):
            name = next((node.labels[key] for key in _GROUP_LABELS if key in node.labels), node.instance_type)
            members.setdefault((name or accelerator.name, accelerator.name), []).append(node)
        else:
            yield Group(node.name, labels=node.labels, cpu_only=True)
    for (name, kind), group in members.items():
        yield _group(name, kind, group, policy)


def _group(name: str, accelerator: str, nodes: list[Node], policy: Policy) -> Group:
    common = {key: value for key, value in nodes[0].labels.items() if all(it.labels.get(key) == value for it in nodes)}
    types = sorted({node.instance_type for node in nodes} - {""})
    seen = dict.fromkeys(taint for node in nodes for taint in node.lasting_taints)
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
        group.known_labels = {
            key: value for key, value in common.items() if key in policy.accelerators.by_name[accelerator].marker_labels
        }
        group.notes.append(
            "its instance type doesn't tell it apart; check that the autoscaler knows its labels at zero nodes"
        )
    # A node's own figures show time-slicing, MIG and paired Neuron cores.
    group.resources = {
        resource: int(amount)
        for resource, amount in nodes[0].devices.items()
        if len(types) <= 1 and amount > 0 and (resource == EFA or policy.accelerators.of_resource(resource))
        if all(node.devices.get(resource) == amount for node in nodes)
    }
    # Fewer devices than the type has means a broken one, not a smaller pool.
    main, row = policy.accelerators.by_name[accelerator].resource, find_instance(nodes[0].instance_type)
    if row and group.resources.get(main, 0) <= (row.devices or 0):
        group.resources.pop(main, None)
    return group
