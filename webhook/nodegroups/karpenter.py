"""NodePools of Karpenter and EKS Auto Mode."""

from webhook.decision.aim import only_accelerator_nodes_meet
from webhook.kube import dig
from webhook.kube.schema import EXPRESSIONS, METADATA, TAINTS
from webhook.kube.selectors import Requirement
from webhook.kube.snapshot import Snapshot
from webhook.kube.taints import Taint
from webhook.manifests.objects import Object
from webhook.nodegroups.group import Group
from webhook.policy.instances import PROVISIONER_DOMAINS, TYPE_KEYS, Instance, instance_table
from webhook.policy.model import Policy
from webhook.policy.pools import ALWAYS_SHARED, NODEPOOL_LABEL
from webhook.text import listed

_TEMPLATE = {"metadata": METADATA, "spec": {"requirements": EXPRESSIONS, "taints": TAINTS}}
_TABLE_FACTS = (
    "family",
    "category",
    "generation",
    "size",
    "gpu-name",
    "gpu-manufacturer",
    "gpu-count",
    "accelerator-name",
    "accelerator-manufacturer",
    "accelerator-count",
)
# Requirements on other keys (zone, memory) can only narrow the list that these give.
_TABLE_KEYS = {
    *TYPE_KEYS,
    "kubernetes.io/arch",
    *(f"{domain}/instance-{fact}" for domain in PROVISIONER_DOMAINS for fact in _TABLE_FACTS),
}


def karpenter_group(nodepool: Object, policy: Policy) -> Group:
    nodepool.conform({"spec": {"template": _TEMPLATE}})
    template = dig(nodepool.raw, "spec", "template")
    needs = [Requirement.of(raw) for raw in dig(template, "spec", "requirements") or ()]
    labels = {key: value or "" for key, value in (dig(template, "metadata", "labels") or {}).items()}
    labels |= {
        it.key: it.values[0] for it in needs if it.key in ALWAYS_SHARED and it.operator == "In" and len(it.values) == 1
    }
    labels[NODEPOOL_LABEL] = nodepool.name
    # startupTaints are left out: pods need not tolerate them.
    group = Group(nodepool.name, [], labels, labels, [Taint.of(raw) for raw in dig(template, "spec", "taints") or ()])
    group.possible_labels = [(it.key, value) for it in needs if it.operator == "In" for value in it.values]
    group.possible_labels += [(it.key, "*") for it in needs if it.operator in ("Exists", "NotIn")]

    named = next((it.values for it in needs if it.key in TYPE_KEYS and it.operator == "In"), None)
    matching = [row.name for row in instance_table().values() if _allowed(row, needs)]
    if named is not None:
        group.instance_types = [name for name in named if name in matching or name not in instance_table()]
    elif any(only_accelerator_nodes_meet(need, policy, Snapshot()) for need in needs):
        group.instance_types = matching
        kinds = [
            policy.accelerators.of_hardware(it.key, value) for it in needs if it.operator == "In" for value in it.values
        ]
        group.accelerator = "" if matching else next((kind.name for kind in kinds if kind), "")
        group.doubt = "no instance type in accelgate's table meets its requirements"
        group.notes += [] if matching else [group.doubt]
    elif matching:
        group.doubt = (
            f"it can launch accelerator types ({listed(matching, 2)}) beside CPU "
            "ones; give those a NodePool of their own"
        )
        group.notes.append("its requirements also allow CPU instance types; limit its instance-category")
    return group


def _allowed(row: Instance, needs: list[Requirement]) -> bool:
    labels = row.provisioner_labels() | dict.fromkeys(TYPE_KEYS, row.name) | {"kubernetes.io/arch": row.arch}
    return all(need.accepts(labels.get(need.key)) for need in needs if need.key in _TABLE_KEYS)
