"""Finds the pods that the guard leaves alone.

Some are out of scope, such as those in kube-system. Some are exempt, because they belong on accelerator nodes or
because the policy or their author says so. Others are strays that may have a reason to be there, or whose node
Kueue chooses. Each check returns the reason, or None.
"""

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

ALLOW = "accelgate.io/allow"
ALLOW_UNTIL = "accelgate.io/allow-until"

VALIDATOR = "nvidia-operator-validator"  # a service account
MOUNTPOINT_NAMESPACE = "mount-s3"
# Pods that set their own nodeName, by how their names start.
NODE_HELPERS = {
    "node-debugger-": "a `kubectl debug node` pod",
    "mps-control-daemon-": "the MPS daemon of NVIDIA's DRA driver",
}

# Tekton's steps that share a volume must run on the node of this helper, which has their selector and no device.
AFFINITY_ASSISTANT = ("app.kubernetes.io/component", "affinity-assistant")

KUEUE_LABELS = (PODSET_LABEL, MANAGED_LABEL)

POD_AFFINITY = f"spec.affinity.podAffinity.{REQUIRED}"


def ask_to_be_allowed(policy: Policy) -> str:
    """Return the clause that tells an author how to get a pod exempted."""
    if policy.settings.guard.self_declared_exemptions:
        return f'annotate the pod {ALLOW}: "<reason>"'
    return "ask for an exemption in the policy"


def out_of_scope(pod: PodView, policy: Policy) -> Reason | None:
    """Return why the pod gets nothing from us, even if it requests an accelerator."""
    if pod.namespace in policy.excluded_namespaces:
        return Reason(Code.EXCLUDED_NAMESPACE, "metadata.namespace", f"{pod.namespace} is an excluded namespace")
    # Anyone can write the annotation, but only a kubelet makes mirror pods.
    if MIRROR_ANNOTATION in pod.annotations and (pod.requester or "").startswith("system:node:"):
        return Reason(Code.MIRROR_POD, annotation_field(MIRROR_ANNOTATION), "mirrors a kubelet's static pod")
    return None


def exemption_for(pod: PodView, policy: Policy) -> Reason | None:
    """Return why the pod may run on accelerator nodes without requesting a device."""
    trusts_authors = policy.settings.guard.self_declared_exemptions
    if pod.from_daemonset:
        return Reason(Code.DAEMONSET, "metadata.ownerReferences", "DaemonSet pods don't keep a node up")
    if pod.namespace == MOUNTPOINT_NAMESPACE:
        return Reason(Code.NODE_HELPER, "metadata.namespace", "Mountpoint pods serve the S3 volumes of their node")
    if pod.service_account == VALIDATOR:
        is_from_the_validator = pod.requester == f"system:serviceaccount:{pod.namespace}:{VALIDATOR}"
        if trusts_authors or is_from_the_validator:
            cause = "the NVIDIA GPU Operator validates each new node"
            return Reason(Code.NODE_HELPER, "spec.serviceAccountName", cause)

    for position, exemption in enumerate(policy.exemptions):
        if _fits_the_pod(exemption, pod) and exemption.fits_requester(pod.requester or ""):
            cause = f"fits exemptions[{position}] of the policy"
            if exemption.settings.reason:
                cause += f": {brief(exemption.settings.reason)}"
            return Reason(Code.POLICY_EXEMPTION, "metadata", cause)
    return _self_declared(pod) if trusts_authors else None


def might_be_exempt(pod: PodView, policy: Policy) -> Reason | None:
    """Return a reason if the right requester would exempt the pod. This is for a pod whose requester isn't known."""
    if pod.service_account == VALIDATOR or any(_fits_the_pod(exemption, pod) for exemption in policy.exemptions):
        cause = "it is exempt if the right requester creates it, and a running pod doesn't show who did"
        return Reason(Code.UNKNOWN_REQUESTER, "metadata", cause)
    return None


def _fits_the_pod(exemption: Exemption, pod: PodView) -> bool:
    """Return whether the pod meets all of the exemption's conditions, apart from the requester."""
    labels = pod.metadata.get("labels") or {}
    return bool(
        exemption.settings.labels.items() <= labels.items()
        and exemption.fits_namespace(pod.namespace)
        and exemption.fits_service_account(pod.service_account)
    )


def names_its_own_node(metadata: Metadata) -> str:
    """Return what the pod is, if it is a helper that sets nodeName itself, and otherwise an empty string."""
    name = display_name(metadata)
    for prefix, description in NODE_HELPERS.items():
        if name.startswith(prefix):
            return description
    return ""


def _self_declared(pod: PodView) -> Reason | None:
    """Return an exemption that rests only on what the pod says of itself."""
    why = _reason_to_allow(pod) if ALLOW in pod.annotations else ""
    if why and not why_not_allowed(pod):
        end = pod.annotations.get(ALLOW_UNTIL)
        until = f" until {brief(end.strip())}" if end else ""
        return Reason(Code.ALLOWED, annotation_field(ALLOW), f"allowed by its author{until}: {quoted(why)}")

    helper = names_its_own_node(pod.metadata) if pod.spec.get("nodeName") else ""
    if helper:
        return Reason(Code.NODE_HELPER, "metadata.name", f"is {helper}")

    labels = pod.metadata.get("labels") or {}
    if AFFINITY_ASSISTANT in labels.items():
        return Reason(Code.NODE_HELPER, "metadata.labels", "is Tekton's affinity assistant, whose node its steps share")
    return None


def _reason_to_allow(pod: PodView) -> str:
    return (pod.annotations.get(ALLOW) or "").strip()


def why_not_allowed(pod: PodView) -> Reason | None:
    """Return why the pod's `allow` annotation doesn't count, if it has one that doesn't."""
    why = _reason_to_allow(pod)
    if not why:
        return None
    if not is_on(why) or why.lower() == "off":
        fix = "To allow the pod on accelerator nodes, give a reason there."
        return Reason(Code.NOT_ALLOWED, annotation_field(ALLOW), f"{quoted(why)} allows nothing", fix)
    if ALLOW_UNTIL not in pod.annotations:
        return None

    text = (pod.annotations[ALLOW_UNTIL] or "").strip()
    end = deadline(text)
    if end is None:
        cause = f"{quoted(text)} is no date or time, so {ALLOW} doesn't count"
        fix = 'Write it as "2030-12-31" or "2030-12-31T18:00:00Z".'
    elif end <= pod.now:
        cause = f"the exemption ended with {brief(text)}"
        fix = "If the pod still needs it, write a later date."
    else:
        return None
    return Reason(Code.NOT_ALLOWED, annotation_field(ALLOW_UNTIL), cause, fix)


def placed_by_kueue(pod: PodView, aimed: bool, policy: Policy) -> Reason | None:
    """Return a reason if Kueue chooses the stray's nodes, and a fence could contradict that.

    A flavor that covers CPU and GPUs gives a job's launcher the GPU selector and toleration too.
    """
    labels = pod.metadata.get("labels") or {}
    if PODSET_LABEL in labels:
        label = PODSET_LABEL
    elif MANAGED_LABEL in labels:
        label = MANAGED_LABEL
    else:
        return None
    if not policy.settings.guard.self_declared_exemptions:  # anyone can write the label
        return None
    if not (aimed or pod.selection.selector or pod.spec.get("schedulingGates")):
        return None  # no flavor will contradict a fence
    cause = "Kueue places this pod, so it may run on an accelerator node without requesting a device"
    fix = "To keep it off, use the mode redirect, or cover cpu with a flavor that names no nodes."
    return Reason(Code.KUEUE, f"metadata.labels[{label}]", cause, fix)


def _same_node_terms(pod: PodView) -> list[Json]:
    """Return the terms of its required pod affinity that put it on one node with other pods."""
    terms = dig(pod.spec, "affinity", "podAffinity", REQUIRED) or ()
    return [term for term in terms if term.get("topologyKey") == HOSTNAME]


def reason_to_stay(pod: PodView, effect: str) -> Reason | None:
    """Return why a stray may need accelerator nodes after all. `effect` says what is therefore not done to it."""
    # A term that selects the pod's own labels counts too: the steps of a workflow that share a node have one.
    if "affinity" in pod.spec and _same_node_terms(pod):
        cause = f"the pod must share a node with another, which may use a device, {effect}"
        fix = "It may keep an accelerator node up; see that it ends when that pod does."
        return Reason(Code.TIED_TO_A_POD, POD_AFFINITY, cause, fix)
    if sign := device_sign(pod.spec):
        cause = f"the pod has {sign.what} and may use a device without requesting it, {effect}"
        return Reason(Code.DEVICE_SIGN, sign.field, cause, "Request the device, or remove this.")
    return None


def accelerated_follower(pod: PodView, policy: Policy) -> Reason | None:
    """Return a warning for an accelerated pod that must join a pod of another kind, which we may have fenced."""
    if "affinity" not in pod.spec:
        return None
    own_labels = pod.metadata.get("labels") or {}
    if all(label_selector_matches(term.get("labelSelector"), own_labels) for term in _same_node_terms(pod)):
        return None
    cause = "the pod must share a node with another, and stays Pending if that one is kept off accelerator nodes"
    fix = f"Unless that pod requests a device, {ask_to_be_allowed(policy)}."
    return Reason(Code.TIED_TO_A_POD, POD_AFFINITY, cause, fix)
