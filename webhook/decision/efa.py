"""Gives a pod its Elastic Fabric Adapter interfaces, and the hugepages that go with them.

With `auto`, in the pod's annotation or in its pool's settings, a pod gets the same fraction of a node's interfaces as
it takes of the node's devices. That number must be the same on every node that the pod can use.
"""

from webhook.capacity.accelerators import EFA_TAINT_KEYS
from webhook.capacity.index import Shape
from webhook.capacity.instances import EFA, NEURON_CORE
from webhook.decision import kueue
from webhook.decision.amounts import (
    amounts_to_add,
    target_container,
    unequal_amounts,
    with_counts,
    write_in_the_container,
)
from webhook.decision.demand import EFA_ANNOTATION, Demand
from webhook.decision.plan import Amount, Plan
from webhook.decision.result import Code, Reason, UnmetRequest
from webhook.decision.steering import Placement
from webhook.decision.view import PodView
from webhook.kube.pods import SIDES, Ask
from webhook.kube.taints import Taint
from webhook.policy.model import Policy
from webhook.text import listed

EFA_TAINTS = tuple(Taint(key, None) for key in EFA_TAINT_KEYS)

_HUGEPAGES = "hugepages-2Mi"
_ROUNDING_ERROR = 1e-9


def plan_for_efa_alone(pod: PodView, demand: Demand) -> tuple[list[Reason], Plan]:
    """Return the reasons and the plan for a pod that requests EFA and no accelerator.

    It gets its limit and tolerates EFA's own taints, which gives it no way onto accelerator nodes.
    """
    if not demand.asks_for(EFA) and not demand.counts:
        raise _unsized("it requests no accelerator")
    requested = Reason(Code.EFA, "spec.containers", "requests EFA, which is no accelerator")
    reasons = [*demand.reasons, *unequal_amounts(demand), requested]
    return reasons, Plan(amounts=amounts_to_add(with_counts(pod, demand)), taints=EFA_TAINTS)


def efa_share(pod: PodView, demand: Demand, placement: Placement, policy: Policy) -> Ask | Reason | None:
    """Return the interfaces to add for `auto`, the reason why a pool's `auto` adds none, or None if none are due."""
    if not demand.efa_auto and not placement.usable & policy.with_automatic_efa:
        return None
    if any(ask.resource == EFA for ask in demand.asks):
        return None
    if demand.efa_auto:
        count = _share_asked_by_the_pod(placement, policy)
        return Ask(target_container(pod, demand, EFA_ANNOTATION), EFA, count)
    if EFA_ANNOTATION in pod.annotations:  # "0" opts out
        return None

    # A pool's `auto` is only for pods that take a whole node.
    automatic = policy.index.members(placement.usable & policy.with_automatic_efa)
    if not any(_fraction(shape, placement.amounts) == 1 for shape in automatic):
        return None
    try:
        count = _share_given_by_the_pools(pod, placement, policy)
        return Ask(target_container(pod, demand, EFA_ANNOTATION), EFA, count)
    except UnmetRequest as unmet:
        # The pod didn't ask, so it is admitted. Without a warning its job would fall back to TCP in silence.
        return unmet.reason._replace(cause=f"no EFA was added: {unmet.reason.cause}")


def _share_asked_by_the_pod(placement: Placement, policy: Policy) -> int:
    of_pools = policy.index.members(placement.usable)
    conventional = policy.index.members(placement.conventional)
    if not of_pools:
        return _common_share(conventional, placement.amounts)
    with_figures = [shape for shape in of_pools if shape.instance_type or shape.capacity]
    if len(with_figures) == len(of_pools):
        return _common_share(of_pools, placement.amounts)
    # A pool that states no figures leaves it to the instance types that the pod selects.
    stand_ins = conventional or of_pools
    return _common_share(with_figures + stand_ins, placement.amounts)


def _share_given_by_the_pools(pod: PodView, placement: Placement, policy: Policy) -> int:
    """Return the interfaces for a pod that didn't ask. Raise UnmetRequest if adding them could do harm."""
    shapes = policy.index.members(placement.usable)
    takes_whole_nodes = all(_fraction(shape, placement.amounts) == 1 for shape in shapes)
    all_are_automatic = not placement.usable & ~policy.with_automatic_efa
    if not (takes_whole_nodes and all_are_automatic and _runs_only_on(shapes, placement, policy)):
        raise _unsized("it may also run on other nodes")
    count = _common_share(shapes, placement.amounts)
    if kueue.misses_added_devices(pod):
        cause = "Kueue would not charge its queue for it"
        raise UnmetRequest(Code.COUNT_REFUSED, EFA_ANNOTATION, cause, write_in_the_container(f"{EFA}: {count}"))
    return count


def _runs_only_on(shapes: list[Shape], placement: Placement, policy: Policy) -> bool:
    """Return whether affinity keeps the pod to its pools, or it selects only their instance types."""
    if placement.confined:
        return True
    types = {shape.instance_type for shape in shapes if shape.instance_type}
    return all(shape.instance_type in types for shape in policy.index.members(placement.conventional))


def _fraction(shape: Shape, amounts: dict[str, float]) -> float | None:
    """Return how much of a node's devices the pod takes, or None if that isn't known."""
    fractions = []
    for resource, amount in amounts.items():
        if not shape.capacity.get(resource):
            return None
        # Trainium2 advertises half of its cores by default, or all of them, as the node is set up.
        is_stated = shape.pool is not None and resource in shape.pool.resources
        if resource == NEURON_CORE and shape.model == "trainium2" and not is_stated:
            return None
        fractions.append(amount / shape.capacity[resource])
    return max(fractions, default=None)


def _common_share(shapes: list[Shape], amounts: dict[str, float]) -> int:
    """Return the pod's number of interfaces. Raise UnmetRequest unless it is known, and the same on every shape."""
    name_by_share = {}
    for shape in shapes:
        name = _name_of(shape)
        fraction = _fraction(shape, amounts)
        if fraction is None or EFA not in shape.capacity:
            if not name:
                raise _unsized("it may run on any instance type")
            raise _unsized(f"the figures for its request on {name} aren't known")
        share = int(shape.capacity[EFA] * fraction + _ROUNDING_ERROR)
        name_by_share[share] = name

    if not name_by_share:
        raise _unsized("no known instance type can hold it")
    if 0 in name_by_share:
        raise _unsized(f"on {name_by_share[0]} it is less than one interface")
    if len(name_by_share) > 1:
        shares = listed(f"{share} on {name}" for share, name in name_by_share.items())
        raise _unsized(f"it is {shares}")
    return next(iter(name_by_share))


def _name_of(shape: Shape) -> str:
    if shape.instance_type:
        return shape.instance_type
    return f"pool {shape.pool.name}" if shape.pool else ""


def _unsized(why: str) -> UnmetRequest:
    cause = f"the pod's share of EFA can't be worked out: {why}"
    fix = f"Select one instance type, or put a number in the annotation {EFA_ANNOTATION}."
    return UnmetRequest(Code.EFA_UNSIZED, EFA_ANNOTATION, cause, fix)


def hugepages(pod: PodView, demand: Demand, placement: Placement, policy: Policy) -> list[Amount] | Reason | None:
    """Return the hugepages for the container that uses EFA, the reason why it can't have them, or None if none are due.

    Every pool that the pod can use must ask for the same amount, because hugepages stop scale-from-zero elsewhere.
    """
    if not placement.usable & policy.with_hugepages or not placement.confined or pod.spec.get("resources"):
        return None
    wanted = {pool.hugepages for pool in policy.index.pools_in(placement.usable)}
    efa_users = [ask.container for ask in demand.asks if ask.resource == EFA and ask.amount > 0]
    if len(wanted) > 1 or not efa_users:
        return None

    container = efa_users[-1]
    named = container.amounts("requests") | container.amounts("limits")
    if any(name.startswith("hugepages-") for name in named):
        return None
    if "cpu" not in named and "memory" not in named:
        cause = "no hugepages were added, because the API server accepts them only beside cpu or memory"
        return Reason(Code.HUGEPAGES_SKIPPED, f"{container.field}.resources", cause, "Request cpu or memory.")
    amount = wanted.pop()
    return [Amount(container, side, _HUGEPAGES, amount) for side in SIDES]
