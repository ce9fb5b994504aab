"""What stops each autoscaler from removing a node, with its default flags."""

from collections.abc import Iterator
from typing import NamedTuple

from webhook.kube import Json, dig
from webhook.kube.durations import parse_duration
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.taints import Taint
from webhook.scan.facts import AcceleratorNode, Facts, ScannedPod, timestamp
from webhook.text import listed

KARPENTER, CLUSTER_AUTOSCALER = "Karpenter", "cluster-autoscaler"

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_SAFE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
_DISRUPTED = Taint("karpenter.sh/disrupted", "")
_REPLICATED_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet", "Job")
_SYSTEM_POD_SECONDS = 3600  # --blocking-system-pod-distruption-timeout, as it is spelled


class Blocker(NamedTuple):
    pod: ScannedPod | None
    rule: str
    fix: str


def autoscaler_of(each: AcceleratorNode) -> str:
    return KARPENTER if NODEPOOL_LABEL in each.node.labels else CLUSTER_AUTOSCALER


def blockers(each: AcceleratorNode, facts: Facts) -> list[Blocker]:
    return list((_karpenter if autoscaler_of(each) == KARPENTER else _cluster_autoscaler)(each, facts))


def _annotate(pod: ScannedPod, change: str) -> str:
    lasting = ", and change its template to match" if pod.owner else ""
    return f"kubectl annotate pod -n {pod.namespace} {pod.name} --overwrite {change}{lasting}"


def _node_annotation(each: AcceleratorNode, key: str) -> Iterator[Blocker]:
    if each.annotations.get(key) == "true":
        yield Blocker(None, f"the node is annotated {key}", f"kubectl annotate node {each.name} {key}-")


def spent_budgets(pod: ScannedPod, budgets: list[Json]) -> Iterator[Blocker]:
    for budget in budgets:
        if not dig(budget, "status", "disruptionsAllowed"):
            name = dig(budget, "metadata", "name")
            fix = f"Add a replica, or loosen the budget: kubectl edit pdb -n {pod.namespace} {name}"
            yield Blocker(pod, f"the PodDisruptionBudget {name} allows no disruption", fix)


def _cluster_autoscaler(each: AcceleratorNode, facts: Facts) -> Iterator[Blocker]:
    yield from _node_annotation(each, _SCALE_DOWN_DISABLED)
    for pod in each.pods:
        if not (
            pod.running.view.from_daemonset or pod.running.is_mirror or pod.annotations.get(_SAFE_TO_EVICT) == "true"
        ):
            yield from _undrainable(pod, facts)


def _undrainable(pod: ScannedPod, facts: Facts) -> Iterator[Blocker]:
    allow, budgets = _annotate(pod, f"{_SAFE_TO_EVICT}=true"), facts.budgets_of(pod)
    if pod.annotations.get(_SAFE_TO_EVICT) == "false":
        yield Blocker(pod, f'the pod is annotated {_SAFE_TO_EVICT}: "false"', allow)
    if not pod.owner:
        yield Blocker(pod, "the pod has no controller", allow)
    elif pod.owner.get("kind") not in _REPLICATED_KINDS:
        yield Blocker(pod, f"the pod's controller is a {pod.owner.get('kind')}, a kind that it doesn't know", allow)

    safe = [name for name in (pod.annotations.get(_SAFE_VOLUMES) or "").split(",") if name]
    if local := [
        str(it.get("name")) for it in pod.spec.get("volumes") or () if _is_local(it) and it.get("name") not in safe
    ]:
        fix = _annotate(pod, f"{_SAFE_VOLUMES}={','.join(safe + local)}")
        yield Blocker(pod, f"the pod has local storage ({listed(local)})", fix)

    created = timestamp(pod.metadata.get("creationTimestamp"))
    young = created is None or facts.now - created < _SYSTEM_POD_SECONDS
    if pod.namespace == "kube-system" and young and not budgets and "PodDisruptionBudget" not in facts.forbidden:
        rule = "the pod is in kube-system, is under an hour old and has no PodDisruptionBudget"
        yield Blocker(pod, rule, f"Give it a PodDisruptionBudget, or: {allow}")
    yield from spent_budgets(pod, budgets)


def _is_local(volume: Json) -> bool:
    return "hostPath" in volume or ("emptyDir" in volume and dig(volume, "emptyDir", "medium") != "Memory")


def _karpenter(each: AcceleratorNode, facts: Facts) -> Iterator[Blocker]:
    yield from _node_annotation(each, _DO_NOT_DISRUPT)
    if each.node.labels.get("karpenter.sh/initialized") != "true" and facts.has_started(each):
        fix = "Get its device plugin running and its startup taints removed, or delete its NodeClaim."
        yield Blocker(None, "the node never initialised (it has no karpenter.sh/initialized label)", fix)
    for pod in each.pods:
        if _forbids_disruption(pod, facts.now):
            yield Blocker(pod, f"the pod is annotated {_DO_NOT_DISRUPT}", _annotate(pod, f"{_DO_NOT_DISRUPT}-"))
        # Karpenter doesn't evict a pod that tolerates its taint, so no budget is asked.
        if pod.running.is_mirror or not pod.stopped_by([_DISRUPTED]):
            continue
        budgets = facts.budgets_of(pod)
        if len(budgets) > 1:
            names = listed(sorted(str(dig(it, "metadata", "name")) for it in budgets))
            rule = f"the pod has more than one PodDisruptionBudget ({names}), which eviction doesn't support"
            yield Blocker(pod, rule, "Change their selectors so that only one covers it.")
        elif not (
            budgets and dig(budgets[0], "spec", "unhealthyPodEvictionPolicy") == "AlwaysAllow" and _is_unready(pod)
        ):
            yield from spent_budgets(pod, budgets)


def _forbids_disruption(pod: ScannedPod, now: float) -> bool:
    """The value is "true", or a duration counted from the pod's start."""
    value = pod.annotations.get(_DO_NOT_DISRUPT) or ""
    if seconds := parse_duration(value):
        return now - (timestamp(pod.status.get("startTime")) or now) < seconds
    return value == "true"


def _is_unready(pod: ScannedPod) -> bool:
    return any(it.get("type") == "Ready" and it.get("status") == "False" for it in pod.status.get("conditions") or ())
