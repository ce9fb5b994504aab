"""Whether a pod's author pointed it at accelerator nodes."""

from collections.abc import Iterator

from webhook.decision.demand import Demand
from webhook.decision.draft import Draft
from webhook.decision.result import Reason
from webhook.kube import Json
from webhook.kube.selectors import HOSTNAME, NODE_NAME, TERMS_FIELD, Requirement, Selection, Term
from webhook.kube.snapshot import Node, Snapshot
from webhook.policy.accelerators import Accelerator, is_on
from webhook.policy.index import HARDWARE_KEYS, Shapes
from webhook.policy.model import Policy
from webhook.text import brief, listed


def pinned_nodes(need: Requirement, snapshot: Snapshot) -> list[Node | None] | None:
    """The nodes that a requirement names, with None for each that we don't know."""
    if need.operator != "In" or need.key not in (HOSTNAME, NODE_NAME):
        return None
    return list(map(snapshot.node if need.key == NODE_NAME else snapshot.node_by_hostname, dict.fromkeys(need.values)))


def only_accelerator_nodes_meet(need: Requirement, policy: Policy, snapshot: Snapshot) -> bool:
    if need.operator == "In" and need.values:
        if (nodes := pinned_nodes(need, snapshot)) is not None:
            return all(node and policy.accelerator_of(node) for node in nodes)
        return all(_marks_accelerator(need.key, value, policy) for value in set(need.values))
    if need.operator == "Exists" and need.key.endswith(".present") and need.key in policy.pool_labels:
        return True
    if need.operator in ("Exists", "Gt", "Lt"):
        return policy.accelerators.of_label(need.key) is not None and not (need.operator == "Lt" and need.accepts("0"))
    return False


def _marks_accelerator(key: str, value: str, policy: Policy) -> bool:
    if value in policy.pool_labels.get(key, ()):
        return True
    if key in HARDWARE_KEYS:
        return policy.accelerators.of_hardware(key, value) is not None or value in policy.pool_types
    return policy.accelerators.of_label(key) is not None and is_on(value)


def aimed_selection(pod: Draft, policy: Policy, snapshot: Snapshot) -> Iterator[Reason]:
    def first_aimed(term: Term) -> Requirement | None:
        return next((need for need in term if only_accelerator_nodes_meet(need, policy, snapshot)), None)

    def reason(field: str, need: Requirement) -> Reason:
        wanted = f"{brief(need.key.removeprefix('field:'))} {need.operator} {listed(need.values, 2)}".rstrip()
        return Reason("aimed-selector", field, f"only accelerator nodes have {wanted.replace(' In ', '=', 1)}")

    if name := pod.spec.get("nodeName"):
        if (node := snapshot.node(name)) and policy.accelerator_of(node):
            yield Reason("aimed-node", "spec.nodeName", f"{brief(name)} is an accelerator node")
        if node:
            return
    if pod.selection.selector and (need := first_aimed(pod.selection.selector)):
        yield reason("spec.nodeSelector", need)
    if pod.terms and (needs := list(map(first_aimed, pod.selection.terms))) and all(needs) and needs[0]:
        yield reason(TERMS_FIELD, needs[0])


def aimed_tolerations(pod: Draft, demand: Demand, possible: Shapes, policy: Policy) -> Iterator[Reason]:
    seen = set()
    for position, toleration in enumerate(pod.spec.get("tolerations") or ()):
        key = toleration.get("key")
        accelerator = policy.accelerators.by_taint_key.get(key)
        if accelerator and key not in seen and not added_for_zero(toleration, demand):
            seen.add(key)
            own = policy.index.of_accelerator.get(accelerator.name, policy.index.all)
            # Where pools are declared, a selection that rules them out has said enough.
            if possible & (own & policy.index.declared or own) and not _avoids(pod.selection, accelerator):
                yield Reason(
                    "aimed-toleration", f"spec.tolerations[{position}]", f"tolerates the accelerator taint {key}"
                )


def added_for_zero(toleration: Json, demand: Demand) -> bool:
    """The ExtendedResourceToleration plugin adds exactly this for any amount, zero too."""
    exact = toleration.get("operator") == "Exists" and toleration.get("effect") == "NoSchedule"
    return exact and toleration.get("key") in demand.named


def _avoids(selection: Selection, accelerator: Accelerator) -> bool:
    """The author tried to stay off these nodes. That may not be enough, but then a fence is the answer."""

    def stays_off(term: Term) -> bool:
        return any(
            accelerator.is_label(need.key)
            and (need.operator == "DoesNotExist" or (need.operator in ("In", "NotIn") and not need.accepts("true")))
            for need in term
        )

    return stays_off(selection.selector) or all(map(stays_off, selection.terms))
