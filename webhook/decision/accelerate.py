"""What an accelerated pod gets: limits, a model of device, its share of EFA, tolerations and node affinity."""

from collections.abc import Mapping

from webhook.capacity.accelerators import EFA_TAINT_KEYS
from webhook.capacity.fit import Answer, Why, best_fit, running_node_for
from webhook.capacity.index import Shape, Shapes
from webhook.capacity.instances import EFA, NEURON_CORE
from webhook.capacity.pools import NodeTemplate
from webhook.decision import kueue
from webhook.decision.demand import (
    EFA_ANNOTATION,
    MODEL_ANNOTATION,
    Demand,
    amounts_to_add,
    target_container,
    unequal_amounts,
    with_counts,
)
from webhook.decision.exemptions import accelerated_follower
from webhook.decision.packing import packing_for
from webhook.decision.plan import Amount, Judgement, Plan
from webhook.decision.record import MODEL, MODEL_AFFINITY, Affinity
from webhook.decision.result import Code, Reason, UnmetRequest, Verdict, annotation_field
from webhook.decision.steering import Placement, opening_for, place
from webhook.decision.view import PodView
from webhook.kube.pods import SIDES, Ask, effective_amounts
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, NODE_NAME, Requirement, Selection
from webhook.kube.snapshot import Snapshot
from webhook.kube.taints import Taint, Tolerations, tolerations_of
from webhook.policy.model import Policy
from webhook.text import brief, listed

_EFA_TAINTS = [Taint(key, None) for key in EFA_TAINT_KEYS]

_PRODUCT_LABEL_ENDINGS = ("accelerator", "product", "family", "-name")

_HUGEPAGES = "hugepages-2Mi"
_ADD_A_POOL = "It may stay Pending; change what it asks for, or add a pool."
_NAME_A_NUMBER = f"Select one instance type, or put a number in the annotation {EFA_ANNOTATION}."


def accelerate(pod: PodView, demand: Demand, policy: Policy, snapshot: Snapshot) -> Judgement:
    """Each optional step gives its result, or the reason why it can't, or None where it doesn't apply."""
    reasons = [*demand.reasons, *unequal_amounts(demand)]
    demand = with_counts(pod, demand)
    required, record = [], []

    model = model_affinity(pod, demand, policy)
    if isinstance(model, Affinity):
        terms = model.added_to(pod.terms)
        pod = pod._replace(terms=terms, selection=Selection.of({"nodeSelector": pod.node_selector}, terms))
        required.append(model)
        record += [(MODEL, listed(demand.models)), (MODEL_AFFINITY, model.signature)]

    placement = place(pod, demand, policy)
    efa = efa_share(pod, demand, placement, policy)
    if isinstance(efa, Ask):
        demand = demand.granting(efa)
        placement = place(pod, demand, policy)

    pages = hugepages(pod, demand, placement, policy)
    taints = _taints(demand, placement)
    no_pool = placement.warning or fits_no_pool(pod, demand, taints, policy, snapshot)
    reasons += [it for it in (model, efa, pages, no_pool, accelerated_follower(pod, policy)) if isinstance(it, Reason)]
    amounts: list[Amount] = amounts_to_add(demand) + (pages if isinstance(pages, list) else [])
    if placement.affinity:
        required.append(placement.affinity)
    plan = Plan(amounts, taints, required, placement.preference, [*record, *placement.record])
    packing, limited = packing_for(pod, demand, plan, policy, snapshot)
    plan = Plan(amounts, taints, required, placement.preference, plan.record, packing=packing)
    return Judgement(Verdict.ACCELERATED, [*reasons, limited] if limited else reasons, plan)


def _taints(demand: Demand, placement: Placement) -> list[Taint]:
    usual = [taint for accelerator in demand.accelerators for taint in accelerator.taints]
    efa = _EFA_TAINTS if EFA in placement.amounts else []
    return list(dict.fromkeys([*usual, *efa, *placement.taints]))


def fits_no_pool(
    pod: PodView, demand: Demand, taints: list[Taint], policy: Policy, snapshot: Snapshot
) -> Reason | None:
    """The warning for a pod that no known pool can take, once it has the devices and the tolerations that we add."""
    accelerator, places = demand.accelerators[0], policy.derived(_accelerator_places)
    if not (policy.inventory.seen and places and pod.takes_affinity) or pod.selection.names_nodes:
        return None
    if accelerator.name not in places:
        cause = f"no known pool has {accelerator.name} devices"
        return Reason(Code.NO_POOL, "spec", cause, _ADD_A_POOL) if accelerator.has_known_types else None
    if not pod.is_worth_fitting():
        return None
    likeness = pod.likeness(accelerator.name, *taints, *((ask.resource, ask.amount) for ask in demand.granted))
    if policy.likely_pools.has_one_for(likeness, snapshot):
        return None
    tolerations = Tolerations([*(pod.spec.get("tolerations") or ()), *tolerations_of(taints)])
    needs = pod.needs(effective_amounts(demand.asks).items(), tolerations)
    best = best_fit(needs, places[accelerator.name], snapshot)
    if best and best[1].is_likely:
        policy.likely_pools.keep(likeness, best[0], snapshot)
    if not best or best[1].for_now or (best[1].answer is not Answer.NO and best[1].code is not Why.NO_KNOWN_TYPE):
        return None
    if running_node_for(needs, snapshot, lambda node: policy.accelerator_of(node) is accelerator):
        return None
    cause = f"no known pool can take the pod ({brief(best[0], 40)}: {best[1].message})"
    return Reason(Code.NO_POOL, "spec", cause, _ADD_A_POOL)


def _accelerator_places(policy: Policy) -> Mapping[str, tuple[NodeTemplate, ...]]:
    places = policy.inventory.places
    names = {place.accelerator for place in places} - {""}
    return {name: tuple(place for place in places if place.accelerator == name) for name in names}


def tolerating_any_accelerator(pod: PodView, plan: Plan, policy: Policy) -> Plan:
    """For a pod whose claim doesn't exist yet: Helm creates it after the workload. The claim will pick its node."""
    accelerators, index = [each for each in policy.accelerators.all if each.device_classes], policy.index
    shapes = index.of(accelerators) & index.in_pools & index.selected(pod.selection).possibly
    shapes &= ~(policy.closed_to(pod.namespace) | index.reserved_against(pod.tolerations))
    opening = policy.derived(opening_for, shapes, 0)
    of_pools = [taint for taint in opening.taints if taint not in opening.shared_taints]
    usual = [taint for each in accelerators for taint in each.taints]
    return plan._replace(taints=list(dict.fromkeys([*plan.taints, *usual, *of_pools])))


def efa_alone(pod: PodView, demand: Demand) -> tuple[list[Reason], Plan]:
    """EFA without an accelerator gets its limit and its own taints, and no way onto accelerator nodes."""
    if not (demand.asks_for(EFA) or demand.counts):
        raise unsized("it requests no accelerator")
    requested = Reason(Code.EFA, "spec.containers", "requests EFA, which is no accelerator")
    reasons = [*demand.reasons, *unequal_amounts(demand), requested]
    return reasons, Plan(amounts_to_add(with_counts(pod, demand)), _EFA_TAINTS)


def model_affinity(pod: PodView, demand: Demand, policy: Policy) -> Affinity | Reason | None:
    """Every autoscaler knows a node's instance type at zero nodes, which it doesn't of a GPU product label."""
    if not demand.models:
        return None
    index, models = policy.index, listed(demand.models)
    shapes = index.of(demand.accelerators) & sum(index.of_model[model] for model in demand.models)
    if not shapes:
        cause = f"{models} is not a model of {listed(each.name for each in demand.accelerators)}"
        raise UnmetRequest(Code.CONFLICTING_REQUEST, MODEL_ANNOTATION, cause, "Name a model of what the pod requests.")
    affinity = policy.derived(_of_instance_types, shapes & ~index.unnamed_hyperpod(pod.selection))
    if pod.selection.implies(affinity.alternatives):
        return None
    if pod.takes_affinity and pod.has_room_for(affinity) and shapes & _left_open(pod.selection, policy):
        return affinity
    cause = f"the pod's own choice of nodes wins over {models}"
    return Reason(Code.MODEL_IGNORED, annotation_field(MODEL_ANNOTATION), cause, "Remove one of them.")


def _left_open(selection: Selection, policy: Policy) -> Shapes:
    """A selection of a node, a pool or a product has chosen the hardware, so "possibly" is not enough there."""
    shapes = policy.index.selected(selection).possibly
    for need in (need for need in selection.requirements if need.operator == "In"):
        names_pool = not policy.pool_labels.get(need.key, set()).isdisjoint(need.values)
        names_product = need.key.endswith(_PRODUCT_LABEL_ENDINGS) and policy.accelerators.of_label(need.key)
        if need.key in (HOSTNAME, NODE_NAME) or names_product or (names_pool and not need.key.endswith(".present")):
            shapes &= policy.index.meeting([need]).surely
    return shapes


def _of_instance_types(policy: Policy, shapes: Shapes) -> Affinity:
    types = {shape.instance_type for shape in policy.index.members(shapes)}
    return Affinity.of([Requirement(INSTANCE_TYPE, "In", tuple(sorted(types)))])


def unsized(cause: str) -> UnmetRequest:
    return UnmetRequest(
        Code.EFA_UNSIZED, EFA_ANNOTATION, f"the pod's share of EFA can't be worked out: {cause}", _NAME_A_NUMBER
    )


def efa_share(pod: PodView, demand: Demand, placement: Placement, policy: Policy) -> Ask | Reason | None:
    """The interfaces to give a pod where it or its pool asks for `auto`."""
    if not (demand.efa_auto or placement.usable & policy.with_automatic_efa) or any(
        ask.resource == EFA for ask in demand.asks
    ):
        return None
    if demand.efa_auto:
        count = _asked_share(placement, policy)
        return Ask(target_container(pod, demand, EFA_ANNOTATION), EFA, count)
    if EFA_ANNOTATION in pod.annotations:  # "0" opts out
        return None
    shapes = policy.index.members(placement.usable)
    whole = [_fraction(shape, placement.amounts) == 1 for shape in shapes]
    automatic = policy.index.members(placement.usable & policy.with_automatic_efa)
    if not any(_fraction(shape, placement.amounts) == 1 for shape in automatic):
        return None
    try:
        if (
            not all(whole)
            or not _only_there(placement, shapes, policy)
            or placement.usable & ~policy.with_automatic_efa
        ):
            raise unsized("it may also run on other nodes")
        count = _share(shapes, placement.amounts)
        if kueue.misses_added_devices(pod):
            fix = f"Write it in the container, as resources: {{limits: {{{EFA}: {count}}}}}."
            raise UnmetRequest(Code.COUNT_REFUSED, EFA_ANNOTATION, "Kueue would not charge its queue for it", fix)
        return Ask(target_container(pod, demand, EFA_ANNOTATION), EFA, count)
    except UnmetRequest as unmet:
        # The pod didn't ask, so it is admitted. Without a warning its job would fall back to TCP in silence.
        return unmet.reason._replace(cause=f"no EFA was added: {unmet.reason.cause}")


def _only_there(placement: Placement, shapes: list[Shape], policy: Policy) -> bool:
    """By our affinity or its own, or because it selects only the pools' instance types."""
    types = {shape.instance_type for shape in shapes} - {""}
    return placement.confined or all(
        shape.instance_type in types for shape in policy.index.members(placement.conventional)
    )


def _asked_share(placement: Placement, policy: Policy) -> int:
    declared, conventional = policy.index.members(placement.usable), policy.index.members(placement.conventional)
    if not declared:
        return _share(conventional, placement.amounts)
    # A pool that states no figures leaves it to the instance types that the pod selects.
    known = [shape for shape in declared if shape.instance_type or shape.capacity]
    return _share(known if known == declared else known + (conventional or declared), placement.amounts)


def _fraction(shape: Shape, amounts: dict[str, float]) -> float | None:
    """How much of the node's devices the pod takes."""
    fractions = []
    for resource, amount in amounts.items():
        stated = shape.pool is not None and resource in shape.pool.resources
        # Trainium2 advertises half of its cores by default, or all of them, as the node is set up.
        if not shape.capacity.get(resource) or (resource == NEURON_CORE and shape.model == "trainium2" and not stated):
            return None
        fractions.append(amount / shape.capacity[resource])
    return max(fractions, default=None)


def _share(shapes: list[Shape], amounts: dict[str, float]) -> int:
    shares = {}
    for shape in shapes:
        name = shape.instance_type or (f"pool {shape.pool.name}" if shape.pool else "")
        fraction = _fraction(shape, amounts)
        if fraction is None or EFA not in shape.capacity:
            raise unsized(
                f"the figures for its request on {name} aren't known" if name else "it may run on any instance type"
            )
        shares[int(shape.capacity[EFA] * fraction + 1e-9)] = name
    if not shares:
        raise unsized("no known instance type can hold it")
    if 0 in shares:
        raise unsized(f"on {shares[0]} it is less than one interface")
    if len(shares) > 1:
        raise unsized(f"it is {listed(f'{count} on {name}' for count, name in shares.items())}")
    return next(iter(shares))


def hugepages(pod: PodView, demand: Demand, placement: Placement, policy: Policy) -> list[Amount] | Reason | None:
    """Only where every pool that the pod can use asks for the same: hugepages stop scale-from-zero elsewhere."""
    if not placement.usable & policy.with_hugepages or not placement.confined or pod.spec.get("resources"):
        return None
    wanted = {pool.hugepages for pool in policy.index.pools_in(placement.usable)}
    users = [ask.container for ask in demand.asks if ask.resource == EFA and ask.amount > 0]
    if len(wanted) > 1 or not users:
        return None
    container, amount = users[-1], wanted.pop()
    named = container.amounts("requests") | container.amounts("limits")
    if any(name.startswith("hugepages-") for name in named):
        return None
    if "cpu" not in named and "memory" not in named:
        cause = "no hugepages were added, because the API server accepts them only beside cpu or memory"
        return Reason(Code.HUGEPAGES_SKIPPED, f"{container.field}.resources", cause, "Request cpu or memory.")
    return [Amount(container, side, _HUGEPAGES, amount) for side in SIDES]
