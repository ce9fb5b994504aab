"""The mode `redirect`: an aimed stray is sent to the CPU nodes instead of being denied."""

import re
from collections.abc import Callable, Mapping

from webhook.capacity.fit import fit
from webhook.capacity.groups import SPEAKS_OF_ACCELERATORS
from webhook.capacity.instances import FACT_OF
from webhook.capacity.needs import Needs
from webhook.capacity.pools import GROUP_LABELS, NodeTemplate, Source
from webhook.capacity.volumes import volumes_of
from webhook.decision import guard, kueue
from webhook.decision.demand import Demand
from webhook.decision.exemptions import ask_to_be_allowed, reason_to_stay
from webhook.decision.fence import cpu_places_within
from webhook.decision.fencing import fence
from webhook.decision.plan import Judgement, Plan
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

_HAS_A_TOPOLOGY = Reason(
    Code.KUEUE,
    "metadata.annotations",
    f"Kueue assigns this pod its nodes by topology, {_STAYS}",
    f"{_MAY_HOLD_A_NODE}; cover cpu with a flavor that has no topology.",
)
_NO_ROOM = Reason(
    Code.ANNOTATIONS_FULL, "metadata.annotations", f"have no room for a record, {_STAYS}", "Make them smaller."
)


def aims_of(pod: PodView, stray: guard.Stray, policy: Policy, known: Snapshot) -> list[Reason]:
    """How the stray is aimed at accelerator nodes. Nothing if it only drifts."""
    if pod.selection is ANYWHERE:
        return stray.reasons if stray.aimed else []
    by_toleration = [reason for reason in stray.reasons if reason.code is Code.AIMED_TOLERATION]
    return guard.aimed_selection(pod, policy, known, _no_cpu_node_meets) + by_toleration


def _no_cpu_node_meets(need: Requirement, policy: Policy, known: Snapshot) -> bool:
    """A denial needs certainty, since there may be a CPU group that was never seen. Redirecting a pod doesn't."""
    if guard.only_accelerator_nodes_meet(need, policy, known):
        return True
    seen = policy.derived(_labels_of_discovered_pools).get(need.key)
    if not seen or need.operator not in ("In", "Exists") or not seen.issuperset(need.values):
        return False
    each_value = [need._replace(values=(value,)) for value in need.values] or [need._replace(values=())]
    return all(policy.derived(_no_cpu_place_meets, each) for each in each_value)


def _labels_of_discovered_pools(policy: Policy) -> Mapping[str, set[str]]:
    labels: dict[str, set[str]] = {}
    for pool in (it for it in policy.inventory.places if it.accelerator and it.source is not Source.POLICY):
        for key, needs in pool.requirements.items():
            if not _BINDS_ANY_POD.search(key):
                labels.setdefault(key, set()).update(*(need.values for need in needs if need.operator == "In"))
    return labels


def _no_cpu_place_meets(policy: Policy, need: Requirement) -> bool:
    return bool(policy.cpu_places) and not cpu_places_within(policy, Affinity.of([need]))


def redirect(
    pod: PodView, demand: Demand, aims: list[Reason], reasons: list[Reason], plan: Plan, policy: Policy, known: Snapshot
) -> Judgement:
    """Add to the reasons and the plan so far what moves the pod, or else why it stays as it is."""

    def unchanged(why: Reason, verdict: Verdict = Verdict.UNTOUCHED) -> Judgement:
        return Judgement(verdict, [*reasons, *aims, why], plan)

    if kueue.has_a_topology(pod):
        return unchanged(_HAS_A_TOPOLOGY, Verdict.EXEMPT)

    def is_aim(need: Requirement) -> bool:
        is_pin = guard.pinned_nodes(need, known) is not None
        return not is_pin and _is_about_accelerators(need, policy) and _no_cpu_node_meets(need, policy, known)

    freed, taken_out = _without(pod, is_aim)
    reach = guard.reach_of(freed, policy, known).possibly
    if why := _pin(freed, reach, policy, known) or reason_to_stay(pod, _STAYS) or _other_aim(freed, policy, known):
        return unchanged(why)
    if any(taken_out) and (why := _first_user_of_a_volume(pod, policy, known)):
        return unchanged(why)
    if not has_room(pod.annotations, len(taken_out.text().encode()) + _REST_OF_A_RECORD):
        return unchanged(_NO_ROOM)

    kept = _architecture_to_keep(pod, freed, policy) if any(taken_out) else []
    if kept:
        freed = freed._replace(selection=Selection([*freed.selection.selector, *kept], freed.selection.terms))
    # Where no taint lets it in, the fence is not needed. It still fills the terms that were emptied.
    reachable = reach & policy.index.tolerated(pod.tolerations) or policy.index.all
    verdict, warnings, fenced = fence(freed, demand, guard.Stray([], True, reachable), [], plan, policy, known)
    if verdict is not Verdict.FENCED or not fenced:
        return unchanged(_no_fence(warnings))
    if fenced.soft_fence and taken_out.expressions and not kept:
        kept = [_ANY_NODE]
    if kept:
        affinity = Affinity.of(kept)
        fenced = fenced._replace(
            required=[*fenced.required, affinity], record=[*fenced.record, (KEPT, affinity.signature)]
        )

    if kueue.waits_in_a_queue(pod):
        # A fence would rule out the queue's flavor, so it comes with the update in which Kueue admits the pod.
        # No update may take anything out of the author's selector, so that is done now.
        if taken_out.expressions:
            cause = f"Kueue has yet to choose a flavor that meets this pod's affinity, {_STAYS}"
            return unchanged(Reason(Code.KUEUE, "spec.affinity", cause, "Use a nodeSelector."), Verdict.EXEMPT)
        fenced = plan
    fix = f"Redirected to CPU nodes; to run on accelerator nodes, request a device or {ask_to_be_allowed(policy)}."
    aims = [reason._replace(fix=fix) for reason in aims]
    return Judgement(
        Verdict.REDIRECTED,
        [*reasons, *warnings, *_unchecked_labels(freed, policy), *aims],
        fenced._replace(taken_out=taken_out),
    )


def _is_about_accelerators(need: Requirement, policy: Policy) -> bool:
    """Whether a requirement only chooses accelerator nodes. A pod may have a use for a label such as pci=true."""
    if need.key in FACT_OF or need.key in GROUP_LABELS or policy.accelerators.of_label(need.key):
        return True
    if any(need.key in pool.labels for pool in policy.declared_pools):
        return True
    return all(SPEAKS_OF_ACCELERATORS.search(f"{need.key}={value}") for value in need.values or [""])


def _other_aim(freed: PodView, policy: Policy, known: Snapshot) -> Reason | None:
    """The pod still selects accelerator nodes, by something that can't be taken out."""
    if not (aims := guard.aimed_selection(freed, policy, known, _no_cpu_node_meets)):
        return None
    cause = f"{aims[0].cause}, which the pod may need for another reason than their devices, {_STAYS}"
    return Reason(Code.NO_CPU_NODES, aims[0].field, cause, f"{_MAY_HOLD_A_NODE}; add CPU nodes that fit it.")


def _first_user_of_a_volume(pod: PodView, policy: Policy, known: Snapshot) -> Reason | None:
    """Its volume would be made near a CPU node, perhaps where the later pods that share it find no device."""
    for volume in volumes_of(pod.spec, pod.namespace, known):
        if volume.awaits_first_user and policy.inventory.seen:
            cause = f"the volume of the claim {quoted(volume.name)} will be made where this pod runs, {_STAYS}"
            fix = f"{_MAY_HOLD_A_NODE}; a pod that finds the claim bound is redirected."
            return Reason(Code.UNBOUND_VOLUME, volume.field, cause, fix)
    return None


def _architecture_to_keep(pod: PodView, freed: PodView, policy: Policy) -> Term:
    """Its images may be built only for the nodes that it was aimed at. Return the requirement that keeps it on such."""
    accelerator_places = [place for place in policy.inventory.places if place.accelerator]
    before = _architectures(pod, accelerator_places)
    after = _architectures(freed, list(policy.cpu_places))
    return [Requirement(ARCH, "In", tuple(before))] if len(before) == 1 and after not in ([], before) else []


def _architectures(pod: PodView, places: list[NodeTemplate]) -> list[str]:
    """Return the architectures of the nodes that the pod selects in these places."""
    found = []
    for arch in _ARCHITECTURES:
        needs = Needs({}, pod.selection, pod.tolerations, arch=arch, budget=pod.budget)
        fits = (fit(needs, place) for place in places)
        if any(answer.is_likely or answer.is_sure_but_for_room for answer in fits):
            found.append(arch)
    return found


def _without(pod: PodView, is_aim: Callable[[Requirement], bool]) -> tuple[PodView, TakenOut]:
    """The pod with every choice of nodes that a CPU node can meet, and the rest."""

    def rest(term: Term) -> Term:
        return [need for need in term if not is_aim(need)]

    selector, terms = pod.selection
    labels = {need.key: need.values[0] for need in selector if is_aim(need)}
    # One term that allows CPU nodes is the author's own answer, so the others must not be opened up.
    if not all(any(map(is_aim, term)) for term in terms):
        return pod._replace(selection=Selection(rest(selector), terms)), TakenOut(labels)
    expressions = [
        (number, position, expression)
        for number, term in enumerate(pod.terms or ())
        for position, expression in enumerate(term.get("matchExpressions") or ())
        if is_aim(Requirement.of(expression))
    ]
    return pod._replace(selection=Selection(rest(selector), list(map(rest, terms)))), TakenOut(labels, expressions)


def _pin(pod: PodView, reach: int, policy: Policy, known: Snapshot) -> Reason | None:
    """A pod that names its node has a reason to be there. A node that we don't know may be an accelerator node."""
    names_a_node = any(guard.pinned_nodes(need, known) is not None for need in pod.selection.requirements)
    if not (pod.spec.get("nodeName") or (names_a_node and (not reach or guard.aimed_selection(pod, policy, known)))):
        return None
    field = "spec.nodeName" if pod.spec.get("nodeName") else "spec"
    return Reason(Code.PINNED, field, f"the pod is pinned to a node, {_STAYS}", f"{_MAY_HOLD_A_NODE}; remove the pin.")


def _unchecked_labels(pod: PodView, policy: Policy) -> list[Reason]:
    kept = [str(it) for it in pod.selection.requirements if not (it.accepts(None) or _BINDS_ANY_POD.search(it.key))]
    if policy.inventory.seen or not kept:
        return []
    cause = f"no node is known, so the pod keeps {listed(kept, 2)}"
    return [
        Reason(Code.MAY_STAY_PENDING, "spec", cause, "See that CPU nodes have that; check takes them with --nodes.")
    ]


def _no_fence(warnings: list[Reason]) -> Reason:
    why = warnings[-1] if warnings else Reason(Code.NO_CPU_NODES, "spec", "no fence would leave the pod a CPU node")
    return why._replace(fix=f"{_MAY_HOLD_A_NODE}; add CPU nodes that fit it.") if why.code is Code.NO_CPU_NODES else why
