"""Pods that exist already: what the replacement of one would get, and whether a change to one is allowed."""

from typing import NamedTuple

from webhook.decision.demand import Demand, read_demand
from webhook.decision.engine import decide, judge
from webhook.decision.exemptions import names_its_own_node
from webhook.decision.guard import aimed_selection
from webhook.decision.plan import NODE_AFFINITY, Judgement, Plan, patch_for
from webhook.decision.record import RECORD, parse_record
from webhook.decision.result import Code, Decision, UnmetRequest, Verdict
from webhook.decision.view import PodView, view_of
from webhook.kube import Json, dig
from webhook.kube.patch import Patch
from webhook.kube.pods import CONTROLLERS, MIRROR_ANNOTATION, controller_of, metadata_of
from webhook.kube.selectors import PREFERRED, REQUIRED, Selection, required_terms
from webhook.kube.snapshot import Snapshot
from webhook.kube.wire import Toleration
from webhook.policy.model import Policy

_PLACEMENT = ("nodeSelector", "affinity", "tolerations")
_TOO_LATE = "The pod exists, so it can't be fenced off accelerator nodes any more: create it anew with this change."


class Running(NamedTuple):
    view: PodView
    demand: Demand

    @property
    def uses_device(self) -> bool:
        """A pod on an accelerator node whose request we can't resolve most likely holds the device."""
        return bool(self.demand.accelerators or self.demand.unresolved)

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

    def replacement(self, policy: Policy, snapshot: Snapshot) -> Decision:
        raw, requester = resubmitted({"metadata": self.view.metadata, "spec": self.view.spec})
        return decide(raw, self.view.namespace, requester, policy, snapshot)


def read_running(raw: Json, namespace: str, policy: Policy, snapshot: Snapshot) -> Running:
    view = view_of(raw, namespace, creator_of(raw))
    try:
        return Running(view, read_demand(view, policy, snapshot))
    except UnmetRequest:  # it was admitted with a malformed annotation, so only its resources count
        return Running(view, read_demand(view._replace(annotations={}), policy, snapshot))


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
    """Puts back what we added, where `kubectl apply` would take it away again. The API server would refuse that."""
    if not (record := parse_record(dig(old, "metadata", "annotations", RECORD) or "")):
        return []
    patch = Patch(new)
    if required_terms(old["spec"]) != required_terms(new["spec"]) == view_of(old, "", None).terms:
        patch.set((*NODE_AFFINITY, REQUIRED), dig(old, *NODE_AFFINITY, REQUIRED))
    preferred, now = dig(old, *NODE_AFFINITY, PREFERRED) or [], dig(new, *NODE_AFFINITY, PREFERRED) or []
    if "prefers" in record and preferred and preferred[:-1] == now:
        patch.set((*NODE_AFFINITY, PREFERRED), preferred)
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


def decide_update(old: Json, new: Json, namespace: str, requester: str, policy: Policy, snapshot: Snapshot) -> Decision:
    """As at creation, except that only a gated pod can still be fenced, and nothing else can be added."""
    pod = view_of(new, namespace, creator_of(old))
    judgement = judge(pod, policy, snapshot)
    verdict, reasons, plan = judgement
    is_stray = verdict is Verdict.FENCED or (verdict is Verdict.REJECTED and reasons[0].field.startswith("spec"))
    if not is_stray or judge(pod._replace(requester=requester), policy, snapshot).verdict is Verdict.EXEMPT:
        return Decision(Verdict.UNTOUCHED if is_stray or verdict is Verdict.REJECTED else verdict, [], [])
    if verdict is Verdict.REJECTED:
        return Decision(verdict, reasons, [])
    if not plan or not _lacks_its_fence(pod, judgement):
        return Decision(Verdict.UNTOUCHED, [], [])
    if old["spec"].get("schedulingGates"):  # its terms may gain expressions, and lose none
        stored = pod._replace(terms=required_terms(pod.spec))
        return Decision(verdict, reasons, patch_for(new, stored, Plan(required=plan.required, record=plan.record)))
    before = view_of(old, namespace, pod.requester)
    is_not_to_blame = _lacks_its_fence(before, judge(before, policy, snapshot))
    if is_not_to_blame or not _lacks_its_fence(pod, judge(pod, policy.without_remembered_pools, snapshot)):
        return Decision(Verdict.UNTOUCHED, [], [])
    return Decision(Verdict.REJECTED, [reasons[-1]._replace(code=Code.TOO_LATE_TO_FENCE, fix=_TOO_LATE)], [])


def _lacks_its_fence(pod: PodView, judgement: Judgement) -> bool:
    if judgement.verdict is not Verdict.FENCED or not judgement.plan:
        return False
    stored = Selection.of(pod.spec, required_terms(pod.spec))
    return not all(stored.implies(fence.alternatives) for fence in judgement.plan.required)
