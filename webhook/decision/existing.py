"""Applies the decision to pods that exist already.

For a running pod, `read_running` says whether it uses a device, and what its replacement would get. For an update,
`restoring_patch` keeps our earlier changes, and `decide_update` judges a change to where the pod can go. The API server
lets little change in an existing pod: it can gain tolerations, and only behind a scheduling gate can it gain affinity.
"""

from typing import NamedTuple

from webhook.decision.demand import Demand, read_demand
from webhook.decision.engine import decide, judge
from webhook.decision.exemptions import names_its_own_node
from webhook.decision.guard import aimed_selection
from webhook.decision.plan import (
    NODE_AFFINITY,
    NODE_SELECTOR,
    PACKING_LABEL,
    PREFERRED_PODS,
    Judgement,
    Plan,
    patch_for,
)
from webhook.decision.record import (
    FENCE,
    PACKED,
    PREFERS,
    RECORD,
    SOFT_FENCE,
    TAKEN_OUT,
    AddedTolerations,
    parse_record,
)
from webhook.decision.result import ENFORCE, Code, Decision, Reason, UnmetRequest, Verdict
from webhook.decision.view import PodView, view_of
from webhook.kube import Json, dig
from webhook.kube.device_signs import DeviceSign, device_sign
from webhook.kube.patch import Patch
from webhook.kube.pods import CONTROLLERS, MIRROR_ANNOTATION, claims_of, controller_of, is_built_in, metadata_of
from webhook.kube.selectors import PREFERRED, REQUIRED, Selection, required_terms
from webhook.kube.snapshot import Snapshot
from webhook.kube.times import timestamp
from webhook.kube.wire import Metadata, NodeSelectorTerm, PodSpec, Toleration
from webhook.policy.model import Policy

_PLACEMENT_FIELDS = ("nodeSelector", "affinity", "tolerations")
_TOO_LATE = "The pod exists, so it can't be fenced off accelerator nodes any more: create it anew with this change."


class Running(NamedTuple):
    """A pod that exists, and what it requests."""

    view: PodView
    demand: Demand
    only_watches: bool = False  # all that it asks for is DRA's adminAccess, as a validator or an exporter does

    @property
    def uses_device(self) -> bool:
        """Whether it holds a device. On an accelerator node, a request that we can't resolve most likely does."""
        return bool(self.demand.accelerators or self.demand.unresolved) and not self.only_watches

    @property
    def is_mirror(self) -> bool:
        return MIRROR_ANNOTATION in self.view.annotations

    @property
    def is_stray(self) -> bool:
        """Whether, on an accelerator node, it has no use for the device and doesn't come and go with the node."""
        return not (self.uses_device or self.view.from_daemonset or self.is_mirror)

    @property
    def device_sign(self) -> DeviceSign | None:
        """What suggests that a stray uses a device after all. Drivers, plugins and exporters show such signs too."""
        return device_sign(self.view.spec) if self.is_stray else None

    @property
    def may_use_device(self) -> bool:
        return self.uses_device or self.device_sign is not None

    def selects_accelerators(self, policy: Policy, snapshot: Snapshot) -> bool:
        """Return whether its author left it no other nodes, be it exempt or not."""
        raw, _ = resubmitted({"metadata": self.view.metadata, "spec": self.view.spec})
        return bool(aimed_selection(self.view._replace(spec=raw["spec"]), policy, snapshot))

    def replacement(self, policy: Policy, snapshot: Snapshot, mode: str = ENFORCE, now: float = 0) -> Decision:
        """Return what admission would decide if the pod were created again."""
        raw, requester = resubmitted({"metadata": self.view.metadata, "spec": self.view.spec})
        return decide(raw, self.view.namespace, requester, policy, snapshot, mode=mode, now=now)


def read_running(raw: Json, namespace: str, policy: Policy, snapshot: Snapshot) -> Running:
    view = view_of(raw, namespace, creator_of(raw))
    try:
        demand = read_demand(view, policy, snapshot)
    except UnmetRequest:  # it was admitted with a malformed annotation, so only its resources count
        demand = read_demand(view._replace(annotations={}), policy, snapshot)
    claims = claims_of(view.spec)
    has_only_admin_claims = bool(claims) and all(
        snapshot.is_admin_claim(kind, namespace, name) for kind, name in claims
    )
    return Running(view, demand, only_watches=has_only_admin_claims and not demand.asks)


def resubmitted(raw: Json) -> tuple[Json, str | None]:
    """Return the pod as its replacement would be submitted, and by whom if that can be known."""
    metadata = metadata_of(raw)
    requester = creator_of(raw)
    if _is_mirror(metadata) or names_its_own_node(metadata):
        return raw, requester
    # The scheduler wrote nodeName.
    spec = {key: value for key, value in raw["spec"].items() if key != "nodeName"}
    return raw | {"spec": spec}, requester


def creator_of(raw: Json) -> str | None:
    """Return the user name of the kubelet or built-in controller that made the pod, or None if another did."""
    metadata = metadata_of(raw)
    if _is_mirror(metadata):
        return f"system:node:{raw['spec'].get('nodeName')}"
    owner = controller_of(metadata) or {}
    if not is_built_in(owner):
        return None
    return CONTROLLERS.get(owner.get("kind", ""))


def _is_mirror(metadata: Metadata) -> bool:
    return MIRROR_ANNOTATION in (metadata.get("annotations") or {})


def restoring_patch(old: Json, new: Json) -> list[Json]:
    """Return a patch that keeps our changes where `kubectl apply` would undo them, which the API server refuses."""
    record = parse_record(dig(old, "metadata", "annotations", RECORD) or "")
    if not record:
        return []
    patch = Patch(new)
    as_written = view_of(old, namespace="", requester=None)
    _restore_selector(patch, old, new, as_written)
    _restore_required_affinity(patch, old, new, as_written)
    _restore_preferences(patch, old, new, as_written, record)
    if PACKED in record:
        _restore_packing(patch, old, new)
    _restore_tolerations(patch, old, new, AddedTolerations.of(record))
    return patch.operations


def _restore_selector(patch: Patch, old: Json, new: Json, as_written: PodView) -> None:
    """Take out again what `redirect` took out of the nodeSelector."""
    if TAKEN_OUT not in as_written.annotations:
        return
    # Whoever lifts a gate may add the same selector, and that update is judged.
    if old["spec"].get("schedulingGates") != new["spec"].get("schedulingGates"):
        return
    stored = dig(old, *NODE_SELECTOR) or {}
    submitted = dig(new, *NODE_SELECTOR)
    if submitted != stored and submitted == as_written.node_selector:
        patch.set_or_remove(NODE_SELECTOR, stored)


def _restore_required_affinity(patch: Patch, old: Json, new: Json, as_written: PodView) -> None:
    submitted = required_terms(new["spec"])
    if submitted != required_terms(old["spec"]) and submitted == as_written.terms:
        patch.set((*NODE_AFFINITY, REQUIRED), dig(old, *NODE_AFFINITY, REQUIRED))


def _restore_preferences(patch: Patch, old: Json, new: Json, as_written: PodView, record: dict[str, str]) -> None:
    stored = dig(old, *NODE_AFFINITY, PREFERRED) or []
    submitted = dig(new, *NODE_AFFINITY, PREFERRED) or []
    if submitted == stored:
        return
    loses_marker = PREFERS in record and submitted == stored[:-1]  # we put it last
    loses_soft_fence = SOFT_FENCE in record and submitted == as_written.preferences
    if loses_marker or loses_soft_fence:
        patch.set((*NODE_AFFINITY, PREFERRED), stored)


def _restore_packing(patch: Patch, old: Json, new: Json) -> None:
    for path in (PREFERRED_PODS, PACKING_LABEL):
        stored = dig(old, *path)
        if stored and not dig(new, *path):
            patch.set(path, stored)


def _restore_tolerations(patch: Patch, old: Json, new: Json, added: AddedTolerations) -> None:
    submitted = new["spec"].get("tolerations") or []
    still_there = set(map(_identity, submitted))
    lost = []
    for toleration in old["spec"].get("tolerations") or ():
        if _identity(toleration) not in still_there and added.may_include(toleration.get("key")):
            lost.append(toleration)
    if lost:
        patch.extend(("spec", "tolerations"), submitted, lost)


def _identity(toleration: Toleration) -> tuple[object, ...]:
    return tuple(toleration.get(key) or "" for key in ("key", "operator", "value", "effect"))


def moves(old: Json, new: Json) -> bool:
    """Return whether the update changes where an unbound pod can go."""
    before, after = old["spec"], new["spec"]
    return not before.get("nodeName") and any(before.get(key) != after.get(key) for key in _PLACEMENT_FIELDS)


def decide_update(
    old: Json,
    new: Json,
    namespace: str,
    requester: str,
    policy: Policy,
    snapshot: Snapshot,
    *,
    mode: str = ENFORCE,
    now: float = 0,
) -> Decision:
    """Judge the updated pod as at its creation. Only a gated pod can still be fenced, and nothing else is added."""
    now = timestamp(metadata_of(old).get("creationTimestamp")) or now  # an exemption ends only for new pods
    pod = view_of(new, namespace, creator_of(old), mode, now)
    judgement = judge(pod, policy, snapshot)
    verdict, reasons, plan = judgement

    if pod.redirects and verdict is Verdict.UNTOUCHED:  # the reasons say why it can't be moved
        return Decision(verdict, reasons, [])
    if verdict is Verdict.REJECTED:
        if not reasons[0].field.startswith("spec"):  # an annotation is at fault, and not where the pod can go
            return _untouched()
    elif not verdict.is_fenced:
        return Decision(verdict, [], [])

    # The pod is a stray. The policy may exempt the one who updates it, if not the one who created it.
    if judge(pod._replace(requester=requester), policy, snapshot).verdict is Verdict.EXEMPT:
        return _untouched()
    if verdict is Verdict.REJECTED:
        return Decision(verdict, reasons, [])
    if plan is None:
        return _untouched()
    if verdict is Verdict.REDIRECTED:
        return _redirect_update(old["spec"], new, pod, reasons, plan._replace(amounts=(), taints=()))
    if plan.soft_fence:
        return _soft_update(old, new, pod, reasons, plan)
    if not _lacks_its_fence(pod, judgement):
        return _untouched()

    if old["spec"].get("schedulingGates"):  # its terms may gain expressions, and lose none
        as_stored = pod._replace(terms=required_terms(pod.spec))
        only_the_fence = Plan(required=plan.required, record=plan.record)
        return Decision(verdict, reasons, patch_for(new, as_stored, only_the_fence))

    before = view_of(old, namespace, pod.requester, mode, now)
    if _lacks_its_fence(before, judge(before, policy, snapshot)):  # the update is not to blame
        return _untouched()
    # A remembered group may be gone, so it never causes a denial.
    if not _lacks_its_fence(pod, judge(pod, policy.without_remembered_pools, snapshot)):
        return _untouched()
    return _too_late(pod, reasons)


def _untouched() -> Decision:
    return Decision(Verdict.UNTOUCHED, [], [])


def _soft_update(old: Json, new: Json, pod: PodView, reasons: list[Reason], plan: Plan) -> Decision:
    """Give a gated pod its soft fence. No update is denied for lacking one, since it would promise nothing."""
    has_firm_fence = FENCE in parse_record(pod.annotations.get(RECORD) or "")
    if has_firm_fence or not old["spec"].get("schedulingGates"):
        return _untouched()
    only_the_fence = Plan(soft_fence=plan.soft_fence, record=plan.record)
    return Decision(Verdict.FENCED, reasons, patch_for(new, pod, only_the_fence))


def _too_late(pod: PodView, reasons: list[Reason]) -> Decision:
    """Deny an update that makes a stray of a pod which can't be fenced any more. The mode `redirect` only warns."""
    reason = reasons[-1]._replace(code=Code.TOO_LATE_TO_FENCE, fix=_TOO_LATE)
    verdict = Verdict.UNTOUCHED if pod.redirects else Verdict.REJECTED
    return Decision(verdict, [reason], [])


def _redirect_update(old: PodSpec, new: Json, pod: PodView, reasons: list[Reason], plan: Plan) -> Decision:
    """Redirect a gated pod that this update aims, as Kueue's does. Only what the update adds can be taken out."""
    patch = patch_for(new, pod, plan)
    if patch:
        is_gated = bool(old.get("schedulingGates"))
        if not is_gated or not _only_narrows(old, plan.selector_for(pod), plan.terms_for(pod)):
            return _too_late(pod, reasons)
    return Decision(Verdict.REDIRECTED, reasons, patch)


def _only_narrows(old: PodSpec, selector: dict[str, str], terms: list[NodeSelectorTerm] | None) -> bool:
    """Return whether the API server allows this of a gated pod: its selector and each of its terms may only grow."""
    old_terms = required_terms(old) or []
    new_terms = terms or []
    if len(new_terms) < len(old_terms):
        return False
    for old_term, new_term in zip(old_terms, new_terms, strict=False):
        before = old_term.get("matchExpressions") or []
        after = new_term.get("matchExpressions") or []
        if after[: len(before)] != before:
            return False
    old_selector = old.get("nodeSelector") or {}
    return old_selector.items() <= selector.items()


def _lacks_its_fence(pod: PodView, judgement: Judgement) -> bool:
    """Return whether the judgement gives the pod a firm fence, and the stored pod can go beyond that."""
    if judgement.verdict is not Verdict.FENCED or not judgement.plan:
        return False
    stored = Selection.of(pod.spec, required_terms(pod.spec))
    return not all(stored.implies(fence.alternatives) for fence in judgement.plan.required)
