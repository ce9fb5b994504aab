"""Requests and limits."""

from webhook.decision.codes import Code
from webhook.decision.demand import Demand
from webhook.decision.plan import Amount
from webhook.decision.result import Reason, UnmetRequest
from webhook.decision.view import PodView
from webhook.kube.pods import SIDES, Ask, Container, containers
from webhook.kube.quantity import differ
from webhook.policy.accelerators import EFA
from webhook.text import brief, listed, quoted

CONTAINER_ANNOTATION = "accelgate.io/container"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


def amounts_to_add(demand: Demand) -> list[Amount]:
    # The API server refuses an extended resource that has a request and no limit.
    limits = [
        Amount(container, "limits", resource, container.amounts("requests")[resource])
        for container, resource, _ in demand.asks
        if resource not in container.amounts("limits") and resource in container.amounts("requests")
    ]
    return limits + [
        Amount(ask.container, side, ask.resource, str(ask.amount)) for ask in demand.granted for side in SIDES
    ]


def unequal_amounts(demand: Demand) -> list[Reason]:
    reasons = []
    for container, resource, _ in demand.asks:
        requests, limits = container.amounts("requests"), container.amounts("limits")
        if resource in limits and resource in requests and differ(requests[resource], limits[resource]):
            cause = f"{brief(resource)} has request {brief(requests[resource])} and limit {brief(limits[resource])}"
            fix = "Make them equal: the API server refuses the pod otherwise."
            reasons.append(Reason(Code.UNEQUAL_AMOUNTS, f"{container.field}.resources", cause, fix))
    return reasons


def with_counts(pod: PodView, demand: Demand) -> Demand:
    """With the counts in its annotations granted to a container."""
    for annotation, resource, number in demand.counts:
        container = target_container(pod, demand, annotation)
        own = next(
            (ask for ask in demand.asks if ask.container.field == container.field and ask.resource == resource), None
        )
        if own is None:
            demand = demand.granting(Ask(container, resource, number))
        elif own.amount != number:
            cause = f"asks for {number} {resource}, but {container.field}.resources has {own.amount:g}"
            raise UnmetRequest(Code.CONFLICTING_REQUEST, annotation, cause, "Make them equal, or remove one.")
    return demand


def target_container(pod: PodView, demand: Demand, annotation: str) -> Container:
    everyone = containers(pod.spec)
    by_name = {container.raw.get("name"): container for container in everyone}
    if (name := pod.annotations.get(CONTAINER_ANNOTATION)) is not None:
        if name not in by_name:
            fix = f"Name one of {listed(map(str, by_name))}."
            raise UnmetRequest(
                Code.UNKNOWN_CONTAINER, CONTAINER_ANNOTATION, f"no container is called {quoted(name)}", fix
            )
        return by_name[name]
    main = [container for container in everyone if container.group == "containers"]
    asking = [ask for ask in demand.asks if ask.amount > 0]
    with_accelerator = [ask.container for ask in asking if ask.resource != EFA]
    for candidates in (
        [container for container in with_accelerator if container.group == "containers"],
        with_accelerator,
        [ask.container for ask in asking],
        [container for container in main if container.raw.get("name") == pod.annotations.get(_DEFAULT_CONTAINER, "")],
        main,
    ):
        if len({container.field for container in candidates}) == 1:
            return candidates[0]
    # Not the first one: in an Argo pod that is `wait`.
    cause = f"it could be meant for any of the containers {listed(str(each.raw.get('name')) for each in main)}"
    raise UnmetRequest(
        Code.AMBIGUOUS_CONTAINER, annotation, cause, f"Name one in the annotation {CONTAINER_ANNOTATION}."
    )
