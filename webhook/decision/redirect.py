"""The mode `redirect`: an aimed stray is sent to the CPU nodes instead of being denied.

The requirements that aim it at accelerator nodes are taken out, and kept in an annotation. What is left, the *freed*
pod, gets a fence like any other stray. If anything suggests that it needs those nodes, or that no CPU node would take
it, the pod stays as it is and its author gets a warning.
"""

import re
from collections.abc import Callable, Mapping

from webhook.capacity.fit import fit
from webhook.capacity.groups import SPEAKS_OF_ACCELERATORS
from webhook.capacity.index import Shapes
from webhook.capacity.instances import FACT_OF
from webhook.capacity.needs import Needs
from webhook.capacity.pools import GROUP_LABELS, NodeTemplate, Source
from webhook.capacity.volumes import volumes_of
from webhook.decision import kueue
from webhook.decision.demand import Demand
from webhook.decision.exemptions import ask_to_be_allowed, reason_to_stay
from webhook.decision.fence import cpu_templates_within
from webhook.decision.fencing import fence
from webhook.decision.guard import Stray, aimed_selection, only_accelerator_nodes_meet
from webhook.decision.plan import Judgement, Plan
from webhook.decision.reach import pinned_nodes, reach_of
from webhook.decision.record import KEPT, Affinity, TakenOut, has_room
from webhook.decision.result import Code, Reason, Verdict
from webhook.decision.view import PodView
from webhook.kube.selectors import ANYWHERE, ARCH, Requirement, Selection, Term
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy
from webhook.text import listed, quoted

_REST_OF_A_RECORD = 4096  # bytes
# A pod's images or its data may depend on these, whichever nodes have them.
_BINDS_ANY_POD = re.compile(r"/(arch|os|windows-build|hostname|compute-type)$|topology|zone|region")
_ARCHITECTURES = ("amd64", "arm64")
# Every node meets this. It fills a term that has lost all its expressions, since an empty term matches no node.
_ANY_NODE = Requirement("accelgate.io/no-such-label", "DoesNotExist")

_STAYS = "so it was not redirected"
_MAY_HOLD_A_NODE = "It may keep an accelerator node up"
_ADD_CPU_NODES = f"{_MAY_HOLD_A_NODE}; add CPU nodes that fit it."
_HAS_A_TOPOLOGY = Reason(
    code=Code.KUEUE,
    field="metadata.annotations",
    cause=f"Kueue assigns this pod its nodes by topology, {_STAYS}",
    fix=f"{_MAY_HOLD_A_NODE}; cover cpu with a flavor that has no topology.",
)
_AWAITS_A_FLAVOR = Reason(
    code=Code.KUEUE,
    field="spec.affinity",
    cause=f"Kueue has yet to choose a flavor that meets this pod's affinity, {_STAYS}",
    fix="Use a nodeSelector.",
)
_NO_ROOM = Reason(
    code=Code.ANNOTATIONS_FULL,
    field="metadata.annotations",
    cause=f"have no room for a record, {_STAYS}",
    fix="Make them smaller.",
)


def aims_of(pod: PodView, stray: Stray, policy: Policy, snapshot: Snapshot) -> list[Reason]:
    """Return how the stray is aimed at accelerator nodes, which is nothing if it only drifts."""
    if pod.selection is ANYWHERE:
        return stray.reasons if stray.aimed else []
    by_toleration = [reason for reason in stray.reasons if reason.code is Code.AIMED_TOLERATION]
    return aimed_selection(pod, policy, snapshot, _no_known_cpu_node_meets) + by_toleration


def _no_known_cpu_node_meets(need: Requirement, policy: Policy, snapshot: Snapshot) -> bool:
    """Return whether, of the known pools, only those with accelerators meet this requirement.

    A denial needs more certainty, since there may be a CPU group that was never seen. Redirecting a pod doesn't.
    """
    if only_accelerator_nodes_meet(need, policy, snapshot):
        return True
    if need.operator not in ("In", "Exists"):
        return False
    seen_values = policy.derived(_labels_of_discovered_pools).get(need.key)
    if not seen_values or not seen_values.issuperset(need.values):
        return False
    if not need.values:
        return policy.derived(_no_cpu_place_meets, need._replace(values=()))
    # Value by value, so that the answers that the policy keeps are few.
    return all(policy.derived(_no_cpu_place_meets, need._replace(values=(value,))) for value in need.values)


def _labels_of_discovered_pools(policy: Policy) -> Mapping[str, set[str]]:
    """Return, for each label key, the values that discovered accelerator pools have."""
    labels: dict[str, set[str]] = {}
    for template in policy.inventory.templates:
        if not template.accelerator or template.source is Source.POLICY:
            continue
        for key, needs in template.requirements.items():
            if not _BINDS_ANY_POD.search(key):
                values = [value for need in needs if need.operator == "In" for value in need.values]
                labels.setdefault(key, set()).update(values)
    return labels


def _no_cpu_place_meets(policy: Policy, need: Requirement) -> bool:
    return bool(policy.cpu_templates) and not cpu_templates_within(policy, Affinity.of([need]))


def redirect(
    pod: PodView,
    demand: Demand,
    aims: list[Reason],
    reasons: list[Reason],
    plan: Plan,
    policy: Policy,
    snapshot: Snapshot,
) -> Judgement:
    """Return the judgement that moves the pod to CPU nodes, or that says why it stays as it is.

    `reasons` and `plan` are what the pod has got so far.
    """

    def unchanged(why: Reason, verdict: Verdict = Verdict.UNTOUCHED) -> Judgement:
        return Judgement(verdict, [*reasons, *aims, why], plan)

    if kueue.has_a_topology(pod):
        return unchanged(_HAS_A_TOPOLOGY, Verdict.EXEMPT)

    freed, taken_out = _take_out(pod, lambda need: _can_be_taken_out(need, policy, snapshot))
    reach = reach_of(freed, policy, snapshot).possibly
    if why := _why_it_must_stay(pod, freed, taken_out, reach, policy, snapshot):
        return unchanged(why)

    kept = [] if taken_out.is_empty else _architecture_to_keep(pod, freed, policy)
    if kept:
        selector, terms = freed.selection
        freed = freed._replace(selection=Selection([*selector, *kept], terms))

    # Where no taint lets it in, the fence is not needed. It still fills the terms that were emptied.
    reachable = (reach & policy.index.tolerated(pod.tolerations)) or policy.index.all
    stray = Stray(reasons=[], aimed=True, reachable=reachable)
    verdict, warnings, fenced = fence(freed, demand, stray, [], plan, policy, snapshot)
    if verdict is not Verdict.FENCED or not fenced:
        return unchanged(_why_no_fence(warnings))
    if fenced.soft_fence and taken_out.expressions and not kept:  # a soft fence fills no term
        kept = [_ANY_NODE]
    if kept:
        fenced = _also_requiring(fenced, Affinity.of(kept))

    if kueue.waits_in_a_queue(pod):
        # A fence would rule out the queue's flavor, so it comes with the update in which Kueue admits the pod.
        # No update may take anything out of the author's selector, so that is done now.
        if taken_out.expressions:
            return unchanged(_AWAITS_A_FLAVOR, Verdict.EXEMPT)
        fenced = plan

    fix = f"Redirected to CPU nodes; to run on accelerator nodes, request a device or {ask_to_be_allowed(policy)}."
    explained_aims = [aim.with_fix(fix) for aim in aims]
    all_reasons = [*reasons, *warnings, *_unchecked_labels(freed, policy), *explained_aims]
    return Judgement(Verdict.REDIRECTED, all_reasons, fenced._replace(taken_out=taken_out))


def _also_requiring(plan: Plan, kept: Affinity) -> Plan:
    return plan._replace(required=[*plan.required, kept], record=[*plan.record, (KEPT, kept.signature)])


def _can_be_taken_out(need: Requirement, policy: Policy, snapshot: Snapshot) -> bool:
    if pinned_nodes(need, snapshot) is not None:
        return False
    return _is_about_accelerators(need, policy) and _no_known_cpu_node_meets(need, policy, snapshot)


def _is_about_accelerators(need: Requirement, policy: Policy) -> bool:
    """Return whether a requirement is there only to choose accelerator nodes. A label such as pci=true may not be."""
    if need.key in FACT_OF or need.key in GROUP_LABELS or policy.accelerators.of_label(need.key):
        return True
    if any(need.key in pool.labels for pool in policy.declared_pools):
        return True
    values = need.values or [""]
    return all(SPEAKS_OF_ACCELERATORS.search(f"{need.key}={value}") for value in values)


def _take_out(pod: PodView, is_aim: Callable[[Requirement], bool]) -> tuple[PodView, TakenOut]:
    """Return the pod without the requirements that aim it, and those requirements."""

    def without_aims(term: Term) -> Term:
        return [need for need in term if not is_aim(need)]

    selector, terms = pod.selection
    labels = {need.key: need.values[0] for need in selector if is_aim(need)}

    # One term that allows CPU nodes is the author's own answer, so the others must not be opened up.
    expressions = []
    every_term_is_aimed = all(any(map(is_aim, term)) for term in terms)
    if every_term_is_aimed:
        terms = [without_aims(term) for term in terms]
        for number, written in enumerate(pod.terms or ()):
            for position, expression in enumerate(written.get("matchExpressions") or ()):
                if is_aim(Requirement.of(expression)):
                    expressions.append((number, position, expression))

    freed = pod._replace(selection=Selection(without_aims(selector), terms))
    return freed, TakenOut(labels, expressions)


def _why_it_must_stay(
    pod: PodView, freed: PodView, taken_out: TakenOut, reach: Shapes, policy: Policy, snapshot: Snapshot
) -> Reason | None:
    """Return the first reason not to redirect the pod. `reach` is that of the freed pod."""
    if reason := _pin(freed, reach, policy, snapshot):
        return reason
    if reason := reason_to_stay(pod, _STAYS):
        return reason
    if reason := _remaining_aim(freed, policy, snapshot):
        return reason
    if not taken_out.is_empty:
        reason = _first_user_of_a_volume(pod, policy, snapshot)
        if reason:
            return reason
    if not has_room(pod.annotations, len(taken_out.text().encode()) + _REST_OF_A_RECORD):
        return _NO_ROOM
    return None


def _pin(pod: PodView, reach: Shapes, policy: Policy, snapshot: Snapshot) -> Reason | None:
    """Return a reason if the pod names a node that is or may be an accelerator node. It has a reason to be there."""
    if pod.spec.get("nodeName"):
        field = "spec.nodeName"
    else:
        names_a_node = any(pinned_nodes(need, snapshot) is not None for need in pod.selection.requirements)
        # A pin to a node that we don't know leaves it no reach.
        if not names_a_node or (reach and not aimed_selection(pod, policy, snapshot)):
            return None
        field = "spec"
    return Reason(Code.PINNED, field, f"the pod is pinned to a node, {_STAYS}", f"{_MAY_HOLD_A_NODE}; remove the pin.")


def _remaining_aim(freed: PodView, policy: Policy, snapshot: Snapshot) -> Reason | None:
    """Return a reason if the pod still selects accelerator nodes, by something that can't be taken out."""
    aims = aimed_selection(freed, policy, snapshot, _no_known_cpu_node_meets)
    if not aims:
        return None
    cause = f"{aims[0].cause}, which the pod may need for another reason than their devices, {_STAYS}"
    return Reason(Code.NO_CPU_NODES, aims[0].field, cause, _ADD_CPU_NODES)


def _first_user_of_a_volume(pod: PodView, policy: Policy, snapshot: Snapshot) -> Reason | None:
    """Return a reason if a volume will be made where this pod runs.

    It would be made near a CPU node, perhaps where the later pods that share it find no device.
    """
    for volume in volumes_of(pod.spec, pod.namespace, snapshot):
        if volume.awaits_first_user and policy.inventory.seen:
            cause = f"the volume of the claim {quoted(volume.name)} will be made where this pod runs, {_STAYS}"
            fix = f"{_MAY_HOLD_A_NODE}; a pod that finds the claim bound is redirected."
            return Reason(Code.UNBOUND_VOLUME, volume.field, cause, fix)
    return None


def _architecture_to_keep(pod: PodView, freed: PodView, policy: Policy) -> Term:
    """Return the requirement that keeps the pod on the architecture that it was aimed at, if it could get another.

    Its images may be built only for that one.
    """
    accelerator_templates = [template for template in policy.inventory.templates if template.accelerator]
    before = _architectures(pod, accelerator_templates)
    after = _architectures(freed, list(policy.cpu_templates))
    if len(before) == 1 and after and after != before:
        return [Requirement(ARCH, "In", tuple(before))]
    return []


def _architectures(pod: PodView, templates: list[NodeTemplate]) -> list[str]:
    """Return the architectures of the nodes that the pod selects among these."""
    found = []
    for arch in _ARCHITECTURES:
        needs = Needs(requests={}, selection=pod.selection, tolerations=pod.tolerations, arch=arch, budget=pod.budget)
        fits = (fit(needs, template) for template in templates)
        if any(answer.is_likely or answer.is_sure_but_for_room for answer in fits):
            found.append(arch)
    return found


def _unchecked_labels(freed: PodView, policy: Policy) -> list[Reason]:
    """Return a warning if the pod still needs labels, and no node is known on which to look for them."""
    if policy.inventory.seen:
        return []
    kept = []
    for need in freed.selection.requirements:
        needs_the_label = not need.accepts(None)
        if needs_the_label and not _BINDS_ANY_POD.search(need.key):
            kept.append(str(need))
    if not kept:
        return []
    cause = f"no node is known, so the pod keeps {listed(kept, 2)}"
    fix = "See that CPU nodes have that; check takes them with --nodes."
    return [Reason(Code.MAY_STAY_PENDING, "spec", cause, fix)]


def _why_no_fence(warnings: list[Reason]) -> Reason:
    if not warnings:
        return Reason(Code.NO_CPU_NODES, "spec", "no fence would leave the pod a CPU node", _ADD_CPU_NODES)
    why = warnings[-1]
    return why.with_fix(_ADD_CPU_NODES) if why.code is Code.NO_CPU_NODES else why
