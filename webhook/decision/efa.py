"""Sizing a pod's share of a node's EFA interfaces."""

from webhook.decision.codes import Code
from webhook.decision.demand import EFA_ANNOTATION, Demand
from webhook.decision.placement import Placement
from webhook.decision.plan import Amount
from webhook.decision.resources import target_container
from webhook.decision.result import Reason, UnmetRequest
from webhook.decision.view import PodView
from webhook.kube.pods import SIDES, Ask
from webhook.policy.accelerators import EFA, NEURON_CORE
from webhook.policy.model import Policy
from webhook.policy.shapes import Shape
from webhook.text import listed

_HUGEPAGES = "hugepages-2Mi"
_NAME_A_NUMBER = f"Select one instance type, or put a number in the annotation {EFA_ANNOTATION}."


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
    if not any(whole):
        return None
    try:
        if (
            not all(whole)
            or not _only_there(placement, shapes, policy)
            or placement.usable & ~policy.with_automatic_efa
        ):
            raise unsized("it may also run on other nodes")
        return Ask(target_container(pod, demand, EFA_ANNOTATION), EFA, _share(shapes, placement.amounts))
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
