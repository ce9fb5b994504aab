"""Pods that the guard leaves alone."""

from webhook.decision.draft import Draft
from webhook.decision.result import Reason, annotation_field
from webhook.kube.pods import MIRROR_ANNOTATION, display_name
from webhook.policy.model import Exemption, Policy
from webhook.text import brief, quoted

ALLOW = "accelgate.io/allow"

_VALIDATOR = "nvidia-operator-validator"
_MOUNTPOINT_NAMESPACE = "mount-s3"
_NODE_HELPERS = {
    "node-debugger-": "a `kubectl debug node` pod",
    "mps-control-daemon-": "the MPS daemon of NVIDIA's DRA driver",
}


def out_of_scope(pod: Draft, policy: Policy) -> Reason | None:
    if pod.namespace in policy.excluded_namespaces:
        return Reason("excluded-namespace", "metadata.namespace", f"{pod.namespace} is an excluded namespace")
    # Anyone can write the annotation, but only a kubelet makes mirror pods.
    if MIRROR_ANNOTATION in pod.annotations and pod.requester.startswith("system:node:"):
        return Reason("mirror-pod", annotation_field(MIRROR_ANNOTATION), "mirrors a kubelet's static pod")
    return None


def belongs_on_the_node(pod: Draft, policy: Policy) -> Reason | None:
    if pod.from_daemonset:
        return Reason("daemonset", "metadata.ownerReferences", "DaemonSet pods don't keep a node up")
    if pod.namespace == _MOUNTPOINT_NAMESPACE:
        return Reason("node-helper", "metadata.namespace", "Mountpoint pods serve the S3 volumes of their node")
    if pod.service_account == _VALIDATOR and (
        policy.self_declared_exemptions or pod.requester == f"system:serviceaccount:{pod.namespace}:{_VALIDATOR}"
    ):
        return Reason("node-helper", "spec.serviceAccountName", "the NVIDIA GPU Operator validates each new node")
    for position, exemption in enumerate(policy.exemptions):
        if _fits(exemption, pod):
            why = f": {brief(exemption.reason)}" if exemption.reason else ""
            return Reason("policy-exemption", "metadata", f"fits exemptions[{position}] of the policy{why}")
    return _self_declared(pod) if policy.self_declared_exemptions else None


def _fits(exemption: Exemption, pod: Draft) -> bool:
    facts = {"namespaces": pod.namespace, "serviceAccounts": pod.service_account, "requesters": pod.requester}
    labels = pod.metadata.get("labels") or {}
    return exemption.labels.items() <= labels.items() and all(test(facts[key]) for key, test in exemption.tests.items())


def _self_declared(pod: Draft) -> Reason | None:
    if why := (pod.annotations.get(ALLOW) or "").strip():
        return Reason("allowed", annotation_field(ALLOW), f"allowed by its author: {quoted(why)}")
    if pod.spec.get("nodeName"):
        for prefix, what in _NODE_HELPERS.items():
            if display_name(pod.metadata).startswith(prefix):
                return Reason("node-helper", "metadata.name", f"is {what}")
    return None
