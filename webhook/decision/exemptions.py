"""Pods that the guard leaves alone: exempt ones, and those whose node somebody else decides."""

from webhook.capacity.accelerators import is_on
from webhook.decision.kueue import MANAGED_LABEL, PODSET_LABEL
from webhook.decision.result import Code, Reason, annotation_field
from webhook.decision.view import PodView
from webhook.kube import Json, dig
from webhook.kube.device_signs import device_sign
from webhook.kube.pods import MIRROR_ANNOTATION, display_name
from webhook.kube.selectors import HOSTNAME, REQUIRED, label_selector_matches
from webhook.kube.times import deadline
from webhook.kube.wire import Metadata
from webhook.policy.model import Exemption, Policy
from webhook.text import brief, quoted

ALLOW, ALLOW_UNTIL = "accelgate.io/allow", "accelgate.io/allow-until"

VALIDATOR = "nvidia-operator-validator"
MOUNTPOINT_NAMESPACE = "mount-s3"
NODE_HELPERS = {
    "node-debugger-": "a `kubectl debug node` pod",
    "mps-control-daemon-": "the MPS daemon of NVIDIA's DRA driver",
}

# Tekton's steps that share a volume must run on the node of this helper, which has their selector and no device.
AFFINITY_ASSISTANT = ("app.kubernetes.io/component", "affinity-assistant")

KUEUE_LABELS = (PODSET_LABEL, MANAGED_LABEL)

POD_AFFINITY = f"spec.affinity.podAffinity.{REQUIRED}"


def ask_to_be_allowed(policy: Policy) -> str:
    if policy.settings.guard.self_declared_exemptions:
        return f'annotate the pod {ALLOW}: "<reason>"'
    return "ask for an exemption in the policy"


def out_of_scope(pod: PodView, policy: Policy) -> Reason | None:
    if pod.namespace in policy.excluded_namespaces:
        return Reason(Code.EXCLUDED_NAMESPACE, "metadata.namespace", f"{pod.namespace} is an excluded namespace")
    # Anyone can write the annotation, but only a kubelet makes mirror pods.
    if MIRROR_ANNOTATION in pod.annotations and (pod.requester or "").startswith("system:node:"):
        return Reason(Code.MIRROR_POD, annotation_field(MIRROR_ANNOTATION), "mirrors a kubelet's static pod")
    return None


def belongs_on_the_node(pod: PodView, policy: Policy) -> Reason | None:
    if pod.from_daemonset:
        return Reason(Code.DAEMONSET, "metadata.ownerReferences", "DaemonSet pods don't keep a node up")
    if pod.namespace == MOUNTPOINT_NAMESPACE:
        return Reason(Code.NODE_HELPER, "metadata.namespace", "Mountpoint pods serve the S3 volumes of their node")
    if pod.service_account == VALIDATOR and (
        policy.settings.guard.self_declared_exemptions
        or pod.requester == f"system:serviceaccount:{pod.namespace}:{VALIDATOR}"
    ):
        return Reason(Code.NODE_HELPER, "spec.serviceAccountName", "the NVIDIA GPU Operator validates each new node")
    for position, exemption in enumerate(policy.exemptions):
        if _fits_the_pod(exemption, pod) and exemption.fits_requester(pod.requester or ""):
            why = f": {brief(exemption.settings.reason)}" if exemption.settings.reason else ""
            return Reason(Code.POLICY_EXEMPTION, "metadata", f"fits exemptions[{position}] of the policy{why}")
    return _self_declared(pod) if policy.settings.guard.self_declared_exemptions else None


def might_be_exempt(pod: PodView, policy: Policy) -> Reason | None:
    """For a pod whose requester isn't known: whether the right one would exempt it."""
    if pod.service_account == VALIDATOR or any(_fits_the_pod(exemption, pod) for exemption in policy.exemptions):
        cause = "it is exempt if the right requester creates it, and a running pod doesn't show who did"
        return Reason(Code.UNKNOWN_REQUESTER, "metadata", cause)
    return None


def _fits_the_pod(exemption: Exemption, pod: PodView) -> bool:
    return bool(
        exemption.settings.labels.items() <= (pod.metadata.get("labels") or {}).items()
        and exemption.fits_namespace(pod.namespace)
        and exemption.fits_service_account(pod.service_account)
    )


def names_its_own_node(metadata: Metadata) -> str:
    """What the pod is, if it is a helper that sets nodeName itself."""
    return next((what for prefix, what in NODE_HELPERS.items() if display_name(metadata).startswith(prefix)), "")


def _self_declared(pod: PodView) -> Reason | None:
    if (why := (pod.annotations.get(ALLOW) or "").strip()) and not why_not_allowed(pod):
        until = f" until {brief(text.strip())}" if (text := pod.annotations.get(ALLOW_UNTIL)) else ""
        return Reason(Code.ALLOWED, annotation_field(ALLOW), f"allowed by its author{until}: {quoted(why)}")
    if pod.spec.get("nodeName") and (what := names_its_own_node(pod.metadata)):
        return Reason(Code.NODE_HELPER, "metadata.name", f"is {what}")
    if AFFINITY_ASSISTANT in (pod.metadata.get("labels") or {}).items():
        return Reason(Code.NODE_HELPER, "metadata.labels", "is Tekton's affinity assistant, whose node its steps share")
    return None


def why_not_allowed(pod: PodView) -> Reason | None:
    """Why the pod's `allow` annotation doesn't count, if it has one."""
    if not (why := (pod.annotations.get(ALLOW) or "").strip()):
        return None
    if not is_on(why) or why.lower() == "off":
        fix = "To allow the pod on accelerator nodes, give a reason there."
        return Reason(Code.NOT_ALLOWED, annotation_field(ALLOW), f"{quoted(why)} allows nothing", fix)
    if ALLOW_UNTIL not in pod.annotations:
        return None
    text = (pod.annotations[ALLOW_UNTIL] or "").strip()
    if (end := deadline(text)) is None:
        cause = f"{quoted(text)} is no date or time, so {ALLOW} doesn't count"
        fix = 'Write it as "2030-12-31" or "2030-12-31T18:00:00Z".'
    elif end <= pod.now:
        cause, fix = f"the exemption ended with {brief(text)}", "If the pod still needs it, write a later date."
    else:
        return None
    return Reason(Code.NOT_ALLOWED, annotation_field(ALLOW_UNTIL), cause, fix)


def placed_by_kueue(pod: PodView, aimed: bool, policy: Policy) -> Reason | None:
    """A flavor that covers CPU and GPUs gives a job's launcher the GPU selector and toleration too."""
    labels = (pod.metadata.get("labels") or {}).keys() & KUEUE_LABELS
    if not labels or not policy.settings.guard.self_declared_exemptions:
        return None
    if not (aimed or pod.selection.selector or pod.spec.get("schedulingGates")):
        return None  # no flavor will contradict a fence
    cause = "Kueue places this pod, so it may run on an accelerator node without requesting a device"
    return Reason(
        Code.KUEUE,
        f"metadata.labels[{max(labels)}]",
        cause,
        "To keep it off, use the mode redirect, or cover cpu with a flavor that names no nodes.",
    )


def same_node_terms(pod: PodView) -> list[Json]:
    """The terms of its required pod affinity that put it on one node with other pods."""
    terms = dig(pod.spec, "affinity", "podAffinity", REQUIRED) or ()
    return [term for term in terms if term.get("topologyKey") == HOSTNAME]


def _follows_another_pod(pod: PodView) -> bool:
    own = pod.metadata.get("labels") or {}
    return any(not label_selector_matches(term.get("labelSelector"), own) for term in same_node_terms(pod))


def reason_to_stay(pod: PodView, effect: str) -> Reason | None:
    """Why a stray may need accelerator nodes after all. `effect` says what is therefore not done to it."""
    # Also with a pod that has the same labels: the steps of a workflow that share a node do.
    if "affinity" in pod.spec and same_node_terms(pod):
        cause = f"the pod must share a node with another, which may use a device, {effect}"
        fix = "It may keep an accelerator node up; see that it ends when that pod does."
        return Reason(Code.TIED_TO_A_POD, POD_AFFINITY, cause, fix)
    if sign := device_sign(pod.spec):
        cause = f"the pod has {sign.what} and may use a device without requesting it, {effect}"
        return Reason(Code.DEVICE_SIGN, sign.field, cause, "Request the device, or remove this.")
    return None


def accelerated_follower(pod: PodView, policy: Policy) -> Reason | None:
    if not ("affinity" in pod.spec and _follows_another_pod(pod)):
        return None
    cause = "the pod must share a node with another, and stays Pending if that one is kept off accelerator nodes"
    return Reason(
        Code.TIED_TO_A_POD, POD_AFFINITY, cause, f"Unless that pod requests a device, {ask_to_be_allowed(policy)}."
    )
