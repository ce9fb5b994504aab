"""Requests and limits."""

from webhook.decision.demand import Demand
from webhook.decision.draft import Draft
from webhook.decision.result import UnmetRequest
from webhook.kube.pods import Ask, Container, containers
from webhook.kube.quantity import differ
from webhook.policy.accelerators import EFA
from webhook.text import brief, listed, quoted

CONTAINER_ANNOTATION = "accelgate.io/container"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


def fill_limits(pod: Draft, demand: Demand) -> None:
    """The API server refuses an extended resource that has a request and no limit."""
    for container, resource, _ in demand.asks:
        requests, limits = container.amounts("requests"), container.amounts("limits")
        if resource not in limits:
            pod.set_amount(container, "limits", resource, requests[resource])
        elif resource in requests and differ(requests[resource], limits[resource]):
            cause = f"{brief(resource)} has request {brief(requests[resource])} and limit {brief(limits[resource])}"
            fix = "Make them equal: the API server refuses the pod otherwise."
            pod.note("unequal-amounts", f"{container.field}.resources", cause, fix)


def apply_counts(pod: Draft, demand: Demand) -> None:
    """Turn the counts in annotations into requests and limits."""
    for resource, (annotation, count) in demand.counts.items():
        container = target_container(pod, demand, annotation)
        own = next(
            (ask for ask in demand.asks if ask.container.field == container.field and ask.resource == resource), None
        )
        if own is None:
            give(pod, demand, container, resource, count)
        elif own.amount != count:
            cause = f"asks for {count} {resource}, but {container.field}.resources has {own.amount:g}"
            raise UnmetRequest("conflicting-request", annotation, cause, "Make them equal, or remove one.")


def give(pod: Draft, demand: Demand, container: Container, resource: str, count: int) -> None:
    for side in ("requests", "limits"):
        pod.set_amount(container, side, resource, str(count))
    demand.asks.append(Ask(container, resource, count))
    # Effective amounts depend on the order in which containers start.
    demand.asks.sort(key=lambda ask: (ask.container.group == "containers", ask.container.position))


def target_container(pod: Draft, demand: Demand, annotation: str) -> Container:
    everyone = containers(pod.spec)
    by_name = {container.raw.get("name"): container for container in everyone}
    if (name := pod.annotations.get(CONTAINER_ANNOTATION)) is not None:
        if name not in by_name:
            fix = f"Name one of {listed(map(str, by_name))}."
            raise UnmetRequest("unknown-container", CONTAINER_ANNOTATION, f"no container is called {quoted(name)}", fix)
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
    raise UnmetRequest("ambiguous-container", annotation, cause, f"Name one in the annotation {CONTAINER_ANNOTATION}.")
