"""What protects a pod from being moved by accelgate, or on its advice.

Eviction and the gate share this one list. Each names the protections that it waives, and says why. The autoscalers'
own rules are separate, since they model other programs.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from webhook.decision.result import FENCING_MODES, Verdict
from webhook.kube.device_signs import device_sign
from webhook.kube.pods import REPLACING_KINDS
from webhook.kube.times import written
from webhook.scaledown.cluster_autoscaler import SAFE_TO_EVICT, unsafe_local_volumes
from webhook.scaledown.karpenter import DO_NOT_DISRUPT, forbids_disruption
from webhook.state.cluster_state import ClusterState
from webhook.state.kinds import Budget
from webhook.state.pod import Pod
from webhook.state.shared_gpus import is_kai_reservation
from webhook.text import listed

# The KAI scheduler, and Run:ai before it, hold a shared GPU with a pod in this namespace by default.
_RESERVATION_NAMESPACES = ("kai-resource-reservation", "runai-reservation")


class Protection(Enum):
    RESERVATION = auto()
    EXEMPT = auto()
    NOT_REPLACED = auto()
    DO_NOT_DISRUPT = auto()
    NOT_SAFE_TO_EVICT = auto()
    DEVICE_SIGN = auto()
    HOST_PATH = auto()
    EMPTY_DIR = auto()
    EPHEMERAL_VOLUME = auto()
    REPLACEMENT_DENIED = auto()
    RESCUED = auto()
    NOT_READY = auto()
    SIBLING_PENDING = auto()
    BUDGET = auto()  # its PodDisruptionBudgets allow no eviction, or aren't known to
    BUDGET_FOR_ALL = auto()  # they allow some of the pods to go at once, but not all


class ProtectedPod(NamedTuple):
    pod: Pod
    protection: Protection
    why: str


def protections(pods: Sequence[Pod], state: ClusterState, waived: Collection[Protection]) -> Iterator[ProtectedPod]:
    """Yield what protects these pods, which would be moved together. One pod stands for its like replicas."""
    distinct: dict[Hashable, Pod] = {}
    for pod in pods:
        distinct.setdefault((pod.namespace, pod.metadata_key, pod.spec_key, pod.status), pod)
    for pod in distinct.values():
        for protection, detect in _DETECTORS.items():
            if protection not in waived and (why := detect(pod, state)):
                yield ProtectedPod(pod, protection, why)
    if Protection.BUDGET_FOR_ALL not in waived:
        yield from _beyond_their_budgets(pods, state)


def is_a_reservation(pod: Pod) -> bool:
    """Return whether the pod holds a GPU for other pods, which their scheduler deletes once it is gone."""
    return pod.namespace in _RESERVATION_NAMESPACES or is_kai_reservation(pod)


# Each detector returns why its protection applies to the pod, or None.


def _reservation(pod: Pod, _state: ClusterState) -> str | None:
    return "it holds a shared GPU for other pods, which would be deleted with it" if is_a_reservation(pod) else None


def _exempt(pod: Pod, _state: ClusterState) -> str | None:
    decision = pod.replacement.decision
    if decision.verdict in (Verdict.EXEMPT, Verdict.UNKNOWN):
        return f"it is exempt, or may be: {decision.reasons[-1].cause}"
    return None


def _not_replaced(pod: Pod, _state: ClusterState) -> str | None:
    owner = pod.owner
    if not owner:
        return "it has no controller to replace it"
    if owner.get("kind") not in REPLACING_KINDS:
        return f"a {owner.get('kind')} may not replace it, or would lose its work"
    return None


# Either autoscaler's annotations count, whichever runs the node.


def _do_not_disrupt(pod: Pod, state: ClusterState) -> str | None:
    return f"it is annotated {DO_NOT_DISRUPT}" if forbids_disruption(pod, state.now) else None


def _not_safe_to_evict(pod: Pod, _state: ClusterState) -> str | None:
    value = pod.annotations.get(SAFE_TO_EVICT)
    return f'it is annotated {SAFE_TO_EVICT}: "{value}"' if value in ("false", "on-completion") else None


def _device_sign(pod: Pod, _state: ClusterState) -> str | None:
    sign = device_sign(pod.spec) if pod.is_stray else None
    return f"it may use a device without requesting one, as it has {sign.what}" if sign else None


def _host_path(pod: Pod, _state: ClusterState) -> str | None:
    unsafe = unsafe_local_volumes(pod)
    return _lost_data(pod, [name for name in _volumes_of_type(pod, "hostPath") if name in unsafe])


def _empty_dir(pod: Pod, _state: ClusterState) -> str | None:
    unsafe = unsafe_local_volumes(pod)
    return _lost_data(pod, [name for name in _volumes_of_type(pod, "emptyDir") if name in unsafe])


def _ephemeral_volume(pod: Pod, _state: ClusterState) -> str | None:
    return _lost_data(pod, _volumes_of_type(pod, "ephemeral"))


def _volumes_of_type(pod: Pod, source: str) -> list[str]:
    return [str(volume.get("name")) for volume in pod.volumes if source in volume]


def _lost_data(pod: Pod, volumes: list[str]) -> str | None:
    if volumes and pod.annotations.get(SAFE_TO_EVICT) != "true":
        return f"it would lose local data ({listed(volumes)})"
    return None


def _replacement_denied(pod: Pod, state: ClusterState) -> str | None:
    if state.mode_of(pod.namespace) not in FENCING_MODES:
        return None
    decision = pod.replacement.decision
    if decision.verdict is not Verdict.REJECTED:
        return None
    reason = decision.reasons[0]
    return f"its replacement would be denied: {reason.field}: {reason.cause}"


def _rescued(pod: Pod, state: ClusterState) -> str | None:
    if until := state.rescued.get(pod.workload):
        return f"it was rescued when no CPU node could be had, and is left alone until {written(until)}"
    return None


def _not_ready(pod: Pod, _state: ClusterState) -> str | None:
    return "it is not Ready" if pod.status.unready_since or pod.status.crash_loops else None


def _sibling_pending(pod: Pod, state: ClusterState) -> str | None:
    return "another of its pods is waiting for a node" if pod.workload in state.waiting_workloads else None


def _budget(pod: Pod, state: ClusterState) -> str | None:
    if state.is_forbidden("PodDisruptionBudget"):
        return "disruption budgets can't be read"
    budgets = state.budgets_of(pod)
    if len(budgets) > 1:
        return "it has more than one PodDisruptionBudget"  # the API server then refuses every eviction
    if budgets and budgets[0].allowed < 1:
        return _too_few_disruptions(budgets[0])
    return None


def _beyond_their_budgets(pods: Sequence[Pod], state: ClusterState) -> Iterator[ProtectedPod]:
    disruptions = Counter[tuple[str, str]]()
    for pod in pods:
        for budget in state.budgets_of(pod):
            disruptions[pod.namespace, budget.name] += 1
            if disruptions[pod.namespace, budget.name] > budget.allowed:
                yield ProtectedPod(pod, Protection.BUDGET_FOR_ALL, _too_few_disruptions(budget))


def _too_few_disruptions(budget: Budget) -> str:
    return f"the PodDisruptionBudget {budget.name} allows too few disruptions"


# In the order in which they are reported.
_DETECTORS: dict[Protection, Callable[[Pod, ClusterState], str | None]] = {
    Protection.RESERVATION: _reservation,
    Protection.EXEMPT: _exempt,
    Protection.NOT_REPLACED: _not_replaced,
    Protection.DO_NOT_DISRUPT: _do_not_disrupt,
    Protection.NOT_SAFE_TO_EVICT: _not_safe_to_evict,
    Protection.DEVICE_SIGN: _device_sign,
    Protection.HOST_PATH: _host_path,
    Protection.EMPTY_DIR: _empty_dir,
    Protection.EPHEMERAL_VOLUME: _ephemeral_volume,
    Protection.REPLACEMENT_DENIED: _replacement_denied,
    Protection.RESCUED: _rescued,
    Protection.NOT_READY: _not_ready,
    Protection.SIBLING_PENDING: _sibling_pending,
    Protection.BUDGET: _budget,
}
