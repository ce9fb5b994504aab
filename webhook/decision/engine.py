"""The decision table."""

from webhook.decision import guard
from webhook.decision.accelerate import accelerate, give_efa_alone
from webhook.decision.demand import read_demand
from webhook.decision.draft import Draft
from webhook.decision.exemptions import belongs_on_the_node, out_of_scope
from webhook.decision.result import Decision, UnmetRequest, Verdict
from webhook.kube import Json
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy


def decide(pod: Json, namespace: str, requester: str, policy: Policy, snapshot: Snapshot) -> Decision:
    """What `enforce` does with this pod. The pod is not changed."""
    draft = Draft(pod, namespace, requester)
    try:
        return _first_row_that_fits(draft, policy, snapshot)
    except UnmetRequest as unmet:
        # Denying a DaemonSet's pod would leave every node without it.
        return Decision(Verdict.EXEMPT if draft.from_daemonset else Verdict.REJECTED, [unmet.reason], [])


def _first_row_that_fits(pod: Draft, policy: Policy, snapshot: Snapshot) -> Decision:
    if reason := out_of_scope(pod, policy):
        return Decision(Verdict.EXEMPT, [reason], [])

    demand = read_demand(pod, policy, snapshot)
    if demand.accelerators:
        accelerate(pod, demand, policy)
        return pod.finish(Verdict.ACCELERATED)

    exemption = belongs_on_the_node(pod, policy)
    # EFA that is asked for by annotation comes from nobody else, so even a pod that we leave alone gets it.
    if demand.counts or not (exemption or demand.unresolved_claims):
        give_efa_alone(pod, demand)

    if exemption:
        pod.reasons.append(exemption)
        return pod.finish(Verdict.EXEMPT)

    if demand.unresolved_claims:
        pod.reasons += demand.unresolved_claims
        return pod.finish(Verdict.UNKNOWN)

    stray = guard.find_stray(pod, demand, policy, snapshot)
    if stray and stray.must_reject(policy):
        return Decision(Verdict.REJECTED, stray.denials(policy), [])

    if stray and guard.fence(pod, stray, policy):
        return pod.finish(Verdict.FENCED)

    return pod.finish(Verdict.UNTOUCHED)
