"""Pods that exist already: what the replacement of one would get, and whether a change to one is allowed."""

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
from webhook.decision.record import FENCE, PACKED, RECORD, SOFT_FENCE, TAKEN_OUT, parse_record
from webhook.decision.result import ENFORCE, Code, Decision, Reason, UnmetRequest, Verdict
from webhook.decision.view import PodView, view_of
from webhook.kube import Json, dig
from webhook.kube.patch import Patch
from webhook.kube.pods import CONTROLLERS, MIRROR_ANNOTATION, claims_of, controller_of, metadata_of
from webhook.kube.selectors import PREFERRED, REQUIRED, Selection, required_terms
from webhook.kube.snapshot import Snapshot
from webhook.kube.times import timestamp
from webhook.kube.wire import NodeSelectorTerm, PodSpec, Toleration
from webhook.policy.model import Policy

_PLACEMENT = ("nodeSelector", "affinity", "tolerations")
_TOO_LATE = "The pod exists, so it can't be fenced off accelerator nodes any more: create it anew with this change."


class Running(NamedTuple):
    view: PodView
    demand: Demand
    only_watches: bool = False  # all that it asks for is DRA's adminAccess, as a validator or an exporter does

    @property
    def uses_device(self) -> bool:
        """A pod on an accelerator node whose request we can't resolve most likely holds the device."""
        return bool(self.demand.accelerators or self.demand.unresolved) and not self.only_watches

    @property
    def is_mirror(self) -> bool:
        return MIRROR_ANNOTATION in self.view.annotations

    @property
    def is_stray(self) -> bool:
        """On an accelerator node: it has no use for the device, and doesn't come and go with the node."""
        return not (self.uses_device or self.view.from_daemonset or self.is_mirror)

    def selects_accelerators(self, policy: Policy, snapshot: Snapshot) -> bool:
        """Whether its author left it no other nodes, be it exempt or not."""
        raw, _ = resubmitted({"metadata": self.view.metadata, "spec": self.view.spec})
        return bool(aimed_selection(self.view._replace(spec=raw["spec"]), policy, snapshot))

    def replacement(self, policy: Policy, snapshot: Snapshot, mode: str = ENFORCE, now: float = 0) -> Decision:
        raw, requester = resubmitted({"metadata": self.view.metadata, "spec": self.view.spec})
        return decide(raw, self.view.namespace, requester, policy, snapshot, mode=mode, now=now)


def read_running(raw: Json, namespace: str, policy: Policy, snapshot: Snapshot) -> Running:
    view = view_of(raw, namespace, creator_of(raw))
    try:
        demand = read_demand(view, policy, snapshot)
    except UnmetRequest:  # it was admitted with a malformed annotation, so only its resources count
        demand = read_demand(view._replace(annotations={}), policy, snapshot)
    claims = [snapshot.is_admin_claim(kind, namespace, name) for kind, name in claims_of(view.spec)]
    return Running(view, demand, bool(claims) and all(claims) and not demand.asks)


def resubmitted(raw: Json) -> tuple[Json, str | None]:
    """The pod as its replacement would be submitted, and by whom if that can be known."""
    metadata, requester = metadata_of(raw), creator_of(raw)
    if MIRROR_ANNOTATION in (metadata.get("annotations") or {}) or names_its_own_node(metadata):
        return raw, requester
    # The scheduler wrote nodeName.
    return raw | {"spec": {key: value for key, value in raw["spec"].items() if key != "nodeName"}}, requester


def creator_of(raw: Json) -> str | None:
    """None unless a kubelet or a built-in controller made the pod."""
    metadata = metadata_of(raw)
    if MIRROR_ANNOTATION in (metadata.get("annotations") or {}):
        return f"system:node:{raw['spec'].get('nodeName')}"
    owner = controller_of(metadata) or {}
    # OpenKruise and Volcano have a DaemonSet and a Job of their own.
    return None if "." in str(owner.get("apiVersion")) else CONTROLLERS.get(owner.get("kind", ""))


def restoring_patch(old: Json, new: Json) -> list[Json]:
    """Keeps our changes, where `kubectl apply` would undo them. The API server would refuse that."""
    if not (record := parse_record(dig(old, "metadata", "annotations", RECORD) or "")):
        return []
    patch, written = Patch(new), view_of(old, "", None)
    # Whoever lifts a gate may add the same selector, and that update is judged.
    if TAKEN_OUT in written.annotations and old["spec"].get("schedulingGates") == new["spec"].get("schedulingGates"):
        stored = dig(old, *NODE_SELECTOR) or {}
        if stored != dig(new, *NODE_SELECTOR) == written.node_selector:
            patch.set_or_remove(NODE_SELECTOR, stored)
    if required_terms(old["spec"]) != required_terms(new["spec"]) == written.terms:
        patch.set((*NODE_AFFINITY, REQUIRED), dig(old, *NODE_AFFINITY, REQUIRED))
    preferred, now = dig(old, *NODE_AFFINITY, PREFERRED) or [], dig(new, *NODE_AFFINITY, PREFERRED) or []
    loses_marker = "prefers" in record and preferred and preferred[:-1] == now
    loses_soft_fence = SOFT_FENCE in record and preferred != now == written.preferences
    if loses_marker or loses_soft_fence:
        patch.set((*NODE_AFFINITY, PREFERRED), preferred)
    if PACKED in record:
        for path in (PREFERRED_PODS, PACKING_LABEL):
            if dig(old, *path) and not dig(new, *path):
                patch.set(path, dig(old, *path))
    kept, recorded = new["spec"].get("tolerations") or [], record.get("tolerations", "")
    present = set(map(_identity, kept))
    if lost := [
        each
        for each in old["spec"].get("tolerations") or ()
        if _identity(each) not in present and (recorded.endswith(" more") or each.get("key") in recorded.split(", "))
    ]:
        patch.extend(("spec", "tolerations"), kept, lost)
    return patch.operations


def _identity(toleration: Toleration) -> tuple[object, ...]:
    return tuple(toleration.get(key) or "" for key in ("key", "operator", "value", "effect"))


def moves(old: Json, new: Json) -> bool:
    """Whether the update changes where an unbound pod can go."""
    before, after = old["spec"], new["spec"]
    return not before.get("nodeName") and any(before.get(key) != after.get(key) for key in _PLACEMENT)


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
    """As at creation, except that only a gated pod can still be fenced, and nothing else can be added."""
    now = timestamp(metadata_of(old).get("creationTimestamp")) or now  # an exemption ends only for new pods
    pod = view_of(new, namespace, creator_of(old), mode, now)
    judgement = judge(pod, policy, snapshot)
    verdict, reasons, plan = judgement
    if pod.redirects and verdict is Verdict.UNTOUCHED:  # the reasons say why it can't be moved
        return Decision(verdict, reasons, [])
    is_stray = verdict.is_fenced or (verdict is Verdict.REJECTED and reasons[0].field.startswith("spec"))
    if not is_stray or judge(pod._replace(requester=requester), policy, snapshot).verdict is Verdict.EXEMPT:
        return Decision(Verdict.UNTOUCHED if is_stray or verdict is Verdict.REJECTED else verdict, [], [])
    if verdict is Verdict.REJECTED:
        return Decision(verdict, reasons, [])
    if verdict is Verdict.REDIRECTED and plan:
        return _redirect_update(old["spec"], new, pod, reasons, plan._replace(amounts=(), taints=()))
    if plan and plan.soft_fence:
        return _soft_update(old, new, pod, reasons, plan)
    if not plan or not _lacks_its_fence(pod, judgement):
        return Decision(Verdict.UNTOUCHED, [], [])
    if old["spec"].get("schedulingGates"):  # its terms may gain expressions, and lose none
        stored = pod._replace(terms=required_terms(pod.spec))
        return Decision(verdict, reasons, patch_for(new, stored, Plan(required=plan.required, record=plan.record)))
    before = view_of(old, namespace, pod.requester, mode, now)
    is_not_to_blame = _lacks_its_fence(before, judge(before, policy, snapshot))
    if is_not_to_blame or not _lacks_its_fence(pod, judge(pod, policy.without_remembered_pools, snapshot)):
        return Decision(Verdict.UNTOUCHED, [], [])
    return _too_late(pod, reasons)


def _soft_update(old: Json, new: Json, pod: PodView, reasons: list[Reason], plan: Plan) -> Decision:
    """A gated pod can still gain a preference. No update is denied for lacking one, since it would promise nothing."""
    has_firm_fence = FENCE in parse_record(pod.annotations.get(RECORD) or "")
    if has_firm_fence or not old["spec"].get("schedulingGates"):
        return Decision(Verdict.UNTOUCHED, [], [])
    return Decision(Verdict.FENCED, reasons, patch_for(new, pod, Plan(soft_fence=plan.soft_fence, record=plan.record)))


def _too_late(pod: PodView, reasons: list[Reason]) -> Decision:
    reason = reasons[-1]._replace(code=Code.TOO_LATE_TO_FENCE, fix=_TOO_LATE)
    return Decision(Verdict.UNTOUCHED if pod.redirects else Verdict.REJECTED, [reason], [])


def _redirect_update(old: PodSpec, new: Json, pod: PodView, reasons: list[Reason], plan: Plan) -> Decision:
    """Kueue aims a gated pod in the update that admits it. What the update adds can still be taken out."""
    patch = patch_for(new, pod, plan)
    if patch and not (old.get("schedulingGates") and _only_narrows(old, plan.selector_for(pod), plan.terms_for(pod))):
        return _too_late(pod, reasons)
    return Decision(Verdict.REDIRECTED, reasons, patch)


def _only_narrows(old: PodSpec, selector: dict[str, str], terms: list[NodeSelectorTerm] | None) -> bool:
    """The API server's rule for a gated pod: its selector and each of its terms may only grow."""
    before = [term.get("matchExpressions") or [] for term in required_terms(old) or ()]
    after = [term.get("matchExpressions") or [] for term in terms or ()]
    keeps_terms = [now[: len(then)] for then, now in zip(before, after, strict=False)] == before
    return (old.get("nodeSelector") or {}).items() <= selector.items() and keeps_terms


def _lacks_its_fence(pod: PodView, judgement: Judgement) -> bool:
    if judgement.verdict is not Verdict.FENCED or not judgement.plan:
        return False
    stored = Selection.of(pod.spec, required_terms(pod.spec))
    return not all(stored.implies(fence.alternatives) for fence in judgement.plan.required)
