"""Changes to a pod that exists. Kubernetes lets any pod gain tolerations, and a gated one a narrower selection."""

from webhook.decision.codes import Code
from webhook.decision.edit import NODE_AFFINITY, patch_for
from webhook.decision.engine import judge
from webhook.decision.plan import Judgement, Plan
from webhook.decision.record import RECORD, parse_record
from webhook.decision.result import Decision, Verdict
from webhook.decision.running import creator_of
from webhook.decision.view import PodView, view_of
from webhook.kube import Json, dig
from webhook.kube.patch import Patch
from webhook.kube.selectors import PREFERRED, REQUIRED, Selection, required_terms
from webhook.kube.snapshot import Snapshot
from webhook.kube.wire import Toleration
from webhook.policy.model import Policy

_PLACEMENT = ("nodeSelector", "affinity", "tolerations")
_TOO_LATE = "The pod exists, so it can't be fenced off accelerator nodes any more: create it anew with this change."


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
    if _lacks_its_fence(before, judge(before, policy, snapshot)):  # so the update is not to blame
        return Decision(Verdict.UNTOUCHED, [], [])
    return Decision(Verdict.REJECTED, [reasons[-1]._replace(code=Code.TOO_LATE_TO_FENCE, fix=_TOO_LATE)], [])


def _lacks_its_fence(pod: PodView, judgement: Judgement) -> bool:
    if judgement.verdict is not Verdict.FENCED or not judgement.plan:
        return False
    stored = Selection.of(pod.spec, required_terms(pod.spec))
    return not all(stored.implies(fence.alternatives) for fence in judgement.plan.required)
