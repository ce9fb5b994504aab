"""Pods whose node somebody else decides: Kueue, or another pod that they must share a node with."""

from webhook.decision.codes import Code
from webhook.decision.exemptions import ask_to_be_allowed
from webhook.decision.result import Reason
from webhook.decision.view import PodView
from webhook.kube import dig
from webhook.kube.selectors import HOSTNAME, REQUIRED, label_selector_matches
from webhook.policy.model import Policy

# Kueue puts the first on a pod whose scheduling it has written, and the second on a gated one that it will write.
KUEUE_LABELS = ("kueue.x-k8s.io/podset", "kueue.x-k8s.io/managed")

_POD_AFFINITY = f"spec.affinity.podAffinity.{REQUIRED}"


def placed_by_kueue(pod: PodView, aimed: bool, policy: Policy) -> Reason | None:
    """A flavor that covers CPU and GPUs gives a job's launcher the GPU selector and toleration too."""
    labels = (pod.metadata.get("labels") or {}).keys() & KUEUE_LABELS
    if not labels or not policy.settings.guard.self_declared_exemptions:
        return None
    if not (
        aimed or pod.spec.get("nodeSelector") or pod.spec.get("schedulingGates")
    ):  # no flavor will contradict a fence
        return None
    cause = "Kueue places this pod, so it may run on an accelerator node without requesting a device"
    return Reason(
        Code.KUEUE,
        f"metadata.labels[{max(labels)}]",
        cause,
        "To keep it off, cover cpu with a flavor that names no nodes.",
    )


def _follows_another_pod(pod: PodView) -> bool:
    own = pod.metadata.get("labels") or {}
    return any(
        term.get("topologyKey") == HOSTNAME and not label_selector_matches(term.get("labelSelector"), own)
        for term in dig(pod.spec, "affinity", "podAffinity", REQUIRED) or ()
    )


def unfenced_follower(pod: PodView) -> Reason | None:
    if not ("affinity" in pod.spec and _follows_another_pod(pod)):
        return None
    cause = "the pod must share a node with another, which may use a device, so it was not fenced"
    return Reason(Code.TIED_TO_A_POD, _POD_AFFINITY, cause, "See that it ends when that pod does.")


def accelerated_follower(pod: PodView, policy: Policy) -> Reason | None:
    if not ("affinity" in pod.spec and _follows_another_pod(pod)):
        return None
    cause = "the pod must share a node with another, and stays Pending if that one is kept off accelerator nodes"
    return Reason(
        Code.TIED_TO_A_POD, _POD_AFFINITY, cause, f"Unless that pod requests a device, {ask_to_be_allowed(policy)}."
    )
