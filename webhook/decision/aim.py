"""Whether a pod's author pointed it at accelerator nodes."""

from webhook.decision.codes import Code
from webhook.decision.demand import Demand
from webhook.decision.reach import pinned_nodes
from webhook.decision.result import Reason
from webhook.decision.view import PodView
from webhook.kube.selectors import TERMS_FIELD, Requirement, Selection, Term
from webhook.kube.snapshot import Snapshot
from webhook.kube.wire import Toleration
from webhook.policy.accelerators import Accelerator, is_on
from webhook.policy.index import HARDWARE_KEYS, Shapes
from webhook.policy.model import Policy
from webhook.text import brief, listed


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


def aimed_selection(pod: PodView, policy: Policy, snapshot: Snapshot) -> list[Reason]:
    def first_aimed(term: Term) -> Requirement | None:
        return next((need for need in term if only_accelerator_nodes_meet(need, policy, snapshot)), None)

    if (name := pod.spec.get("nodeName")) and (node := snapshot.node(name)):
        aimed = Reason(Code.AIMED_NODE, "spec.nodeName", f"{brief(name)} is an accelerator node")
        return [aimed] if policy.accelerator_of(node) else []
    reasons = []
    if pod.selection.selector and (need := first_aimed(pod.selection.selector)):
        reasons.append(_aimed_by("spec.nodeSelector", need))
    if pod.terms and (needs := list(map(first_aimed, pod.selection.terms))) and all(needs) and needs[0]:
        reasons.append(_aimed_by(TERMS_FIELD, needs[0]))
    return reasons


def _aimed_by(field: str, need: Requirement) -> Reason:
    wanted = f"{brief(need.key.removeprefix('field:'))} {need.operator} {listed(need.values, 2)}".rstrip()
    return Reason(Code.AIMED_SELECTOR, field, f"only accelerator nodes have {wanted.replace(' In ', '=', 1)}")


def aimed_tolerations(pod: PodView, demand: Demand, reach: Shapes, policy: Policy) -> list[Reason]:
    seen, reasons = set(), []
    for position, toleration in enumerate(pod.spec.get("tolerations") or ()):
        key = toleration.get("key", "")
        accelerator = policy.accelerators.by_taint_key.get(key)
        if accelerator and key not in seen and not added_for_zero(toleration, demand):
            seen.add(key)
            # A selection that rules out the accelerator's pools has said enough.
            if reach & (policy.expected_shapes(accelerator) or policy.index.all) and not _avoids(
                pod.selection, accelerator
            ):
                cause = f"tolerates the accelerator taint {key}"
                reasons.append(Reason(Code.AIMED_TOLERATION, f"spec.tolerations[{position}]", cause))
    return reasons


def added_for_zero(toleration: Toleration, demand: Demand) -> bool:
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
