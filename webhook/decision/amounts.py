"""The requests and limits that we add to a pod's containers.

A device that has a request but no limit gets the limit. A count in one of our annotations becomes a request and a limit
in one container, unless the policy or Kueue's accounting forbids that.
"""

from webhook.capacity.instances import EFA
from webhook.decision import kueue
from webhook.decision.demand import EFA_ANNOTATION, Demand
from webhook.decision.plan import Amount
from webhook.decision.result import Code, Reason, UnmetRequest
from webhook.decision.view import PodView
from webhook.kube.pods import SIDES, Ask, Container, containers
from webhook.kube.quantity import differ
from webhook.policy.model import Policy
from webhook.text import brief, listed, quoted

CONTAINER_ANNOTATION = "accelgate.io/container"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


def amounts_to_add(demand: Demand) -> list[Amount]:
    amounts = []
    # The API server refuses an extended resource that has a request and no limit.
    for container, resource, _ in demand.asks:
        if resource in container.amounts("limits"):
            continue
        requests = container.amounts("requests")
        if resource in requests:
            amounts.append(Amount(container, "limits", resource, requests[resource]))
    for ask in demand.granted:
        for side in SIDES:
            amounts.append(Amount(ask.container, side, ask.resource, str(ask.amount)))
    return amounts


def unequal_amounts(demand: Demand) -> list[Reason]:
    """Return a warning for each device whose request differs from its limit."""
    reasons = []
    for container, resource, _ in demand.asks:
        requests = container.amounts("requests")
        limits = container.amounts("limits")
        if resource in limits and resource in requests and differ(requests[resource], limits[resource]):
            cause = f"{brief(resource)} has request {brief(requests[resource])} and limit {brief(limits[resource])}"
            fix = "Make them equal: the API server refuses the pod otherwise."
            reasons.append(Reason(Code.UNEQUAL_AMOUNTS, f"{container.field}.resources", cause, fix))
    return reasons


def with_counts(pod: PodView, demand: Demand) -> Demand:
    """Return the demand with the counts in its annotations granted to a container."""
    for annotation, resource, number in demand.counts:
        container = target_container(pod, demand, annotation)
        own = _ask_of(container, resource, demand)
        if own is None:
            demand = demand.granting(Ask(container, resource, number))
        elif own.amount != number:
            cause = f"asks for {number} {resource}, but {container.field}.resources has {own.amount:g}"
            raise UnmetRequest(Code.CONFLICTING_REQUEST, annotation, cause, "Make them equal, or remove one.")
    return demand


def _ask_of(container: Container, resource: str, demand: Demand) -> Ask | None:
    for ask in demand.asks:
        if ask.container.field == container.field and ask.resource == resource:
            return ask
    return None


def refuse_forbidden_counts(pod: PodView, demand: Demand, policy: Policy) -> None:
    """Raise UnmetRequest if an annotation would add devices where that isn't allowed.

    Some policies allow no such annotation. And we may add the devices after Kueue has charged its queue.
    """
    if not policy.settings.count_annotations:
        cause = "the policy doesn't let an annotation add devices"
    elif kueue.misses_added_devices(pod):
        cause = "Kueue doesn't see this annotation, so its queue would not be charged for the devices"
    else:
        return

    added = {ask.resource for ask in with_counts(pod, demand).granted}
    annotations, limits = [], []
    for count in demand.counts:
        if count.resource in added:
            annotations.append(count.annotation)
            limits.append(f"{count.resource}: {count.number}")
    names_efa = any(ask.resource == EFA for ask in demand.asks)
    if demand.efa_auto and demand.accelerators and not names_efa:
        annotations.append(EFA_ANNOTATION)
        limits.append(f"{EFA}: <number>")
    if annotations:
        raise UnmetRequest(Code.COUNT_REFUSED, annotations[0], cause, write_in_the_container(", ".join(limits)))


def write_in_the_container(limits: str) -> str:
    """Return the advice for a pod whose devices we can't add."""
    return f"Write it in the container, as resources: {{limits: {{{limits}}}}}."


def target_container(pod: PodView, demand: Demand, annotation: str) -> Container:
    """Return the container that gets the devices which an annotation asks for. Raise UnmetRequest if none is clear."""
    all_containers = containers(pod.spec)
    name = pod.annotations.get(CONTAINER_ANNOTATION)
    if name is not None:
        return _container_named(name, all_containers)

    main = [container for container in all_containers if container.group == "containers"]
    with_device = [ask.container for ask in demand.asks if ask.amount > 0]
    with_accelerator = [ask.container for ask in demand.asks if ask.amount > 0 and ask.resource != EFA]
    main_with_accelerator = [container for container in with_accelerator if container.group == "containers"]
    default_name = pod.annotations.get(_DEFAULT_CONTAINER, "")
    default = [container for container in main if container.raw.get("name") == default_name]
    for candidates in (main_with_accelerator, with_accelerator, with_device, default, main):
        if len({container.field for container in candidates}) == 1:
            return candidates[0]

    # The first container is no safe guess: in an Argo pod that is `wait`.
    names = listed(str(container.raw.get("name")) for container in main)
    cause = f"it could be meant for any of the containers {names}"
    fix = f"Name one in the annotation {CONTAINER_ANNOTATION}."
    raise UnmetRequest(Code.AMBIGUOUS_CONTAINER, annotation, cause, fix)


def _container_named(name: str, all_containers: list[Container]) -> Container:
    by_name = {container.raw.get("name"): container for container in all_containers}
    if name not in by_name:
        cause = f"no container is called {quoted(name)}"
        fix = f"Name one of {listed(map(str, by_name))}."
        raise UnmetRequest(Code.UNKNOWN_CONTAINER, CONTAINER_ANNOTATION, cause, fix)
    return by_name[name]
