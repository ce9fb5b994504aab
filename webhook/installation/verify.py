"""Whether the API server really calls the installed webhook, which failurePolicy: Ignore hides, and if not, why."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.result import MODE_LABEL, MODES
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.quantity import parse_quantity
from webhook.kube.selectors import label_selector_matches
from webhook.policy.load import parse_settings
from webhook.registration.objects import BACKSTOPS, BINDINGS, MUTATING, SECRET_ANNOTATION, VALIDATING, installed_policy
from webhook.review import CAN_RESCUE, PROBE_ANNOTATION, PROBLEM, probe_answer
from webhook.text import brief, nearest, quoted
from webhook.tls.certificates import from_pem, now
from webhook.tls.shared_ca import bundle_of, secret_field

_AMOUNTS = {"cpu": "10m", "memory": "16Mi"}
_NEAR_MISS = 0.8  # how alike a value and a mode must be, from 0 to 1
_MINIMUM = re.compile(r"minimum ([a-z-]+) usage per \w+ is ([0-9]+[A-Za-z]*)")  # in a LimitRange's refusal


def _small_pod(amounts: Json) -> Json:
    """Acceptable to the restricted Pod Security profile and to a ResourceQuota, so that it reaches the webhooks."""
    container = {
        "name": "probe",
        "image": "never-pulled",
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"securityContext": security, "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "accelgate-verify-"}, "spec": spec}


class Probe(NamedTuple):
    modes: dict[str, str]  # the mode in which each webhook answered
    refusal: str
    seconds: float
    problems: list[str]  # as the replicas that answered report them
    pod: Json  # as it was admitted
    can_rescue: bool


def probe(cluster: Cluster, namespace: str, pod: Json | None = None) -> Probe:
    """Creates this pod as a dry run, or else a small one of our own."""
    if pod is None:
        small = probe(cluster, namespace, _small_pod(_AMOUNTS))
        # The largest of a resource's minimums comes last, and so stays in the dict.
        minimums = dict(sorted(_MINIMUM.findall(small.refusal), key=lambda pair: parse_quantity(pair[1])))
        return probe(cluster, namespace, _small_pod(_AMOUNTS | minimums)) if minimums else small
    annotations = (dig(pod, "metadata", "annotations") or {}) | {PROBE_ANNOTATION: "true"}
    marked = pod | {"metadata": pod["metadata"] | {"annotations": annotations}}
    started = time.monotonic()
    answer = cluster.send("POST", f"/api/v1/namespaces/{namespace}/pods", marked, 75, dryRun="All")
    modes: Json = {
        webhook: warning.rpartition(" ")[2]
        for warning in answer.warnings
        for webhook in ("mutate", "validate")
        if warning.startswith(probe_answer(webhook, ""))
    }
    refusal = str(answer.body.get("message")) if answer.status >= 400 else ""
    problems = [warning.removeprefix(PROBLEM) for warning in answer.warnings if warning.startswith(PROBLEM)]
    return Probe(modes, refusal, time.monotonic() - started, problems, answer.body, CAN_RESCUE in answer.warnings)


class Outcome(NamedTuple):
    called: bool
    message: str
    problems: Sequence[str] = ()


class Registered(NamedTuple):
    webhook: Json
    secret: str


def registrations(cluster: Cluster) -> dict[str, list[Registered]]:
    return {
        name: [
            Registered(webhook, dig(registration, "metadata", "annotations", SECRET_ANNOTATION) or "")
            for registration in cluster.items(path)
            for webhook in registration.get("webhooks") or ()
            if webhook["name"].endswith(".accelgate.io")
        ]
        for name, path in (("mutate", MUTATING), ("validate", VALIDATING))
    }


def selecting(registered: list[Registered], namespace: Json) -> Registered | None:
    labels = dig(namespace, "metadata", "labels") or {}
    return next(
        (it for it in registered if label_selector_matches(it.webhook.get("namespaceSelector") or {}, labels)), None
    )


def verify_namespace(cluster: Cluster, namespace: Json, registered: dict[str, list[Registered]]) -> Outcome:
    result = probe(cluster, namespace["metadata"]["name"])
    silent = [name for name in registered if name not in result.modes]
    if not silent:
        return Outcome(True, f"both webhooks are called, in mode {result.modes['mutate']}", result.problems)
    if not registered[silent[0]]:
        return Outcome(False, f"the {silent[0]} webhook has no registration; run helm upgrade --install")
    if not (chosen := selecting(registered[silent[0]], namespace)):
        return Outcome(False, _why_not_selected(namespace, registered[silent[0]]))
    if result.refusal and "failed calling webhook" not in result.refusal:
        stage = "was called, but then" if result.modes else "could not be tested:"
        return Outcome(
            False, f"the webhook {stage} the API server refused the dry-run pod: {brief(result.refusal, 300)}"
        )
    return Outcome(False, f"the {silent[0]} webhook is not reached: {_why_not_reached(cluster, chosen, result)}")


def unknown_mode(namespace: Json) -> str:
    """What is wrong with the namespace's label, if anything. No registration selects a value that is no mode."""
    known, mode = (*MODES, "off"), dig(namespace, "metadata", "labels", MODE_LABEL)
    if mode is None or mode in known:
        return ""
    name = namespace["metadata"]["name"]
    problem = f"{name}: its label {MODE_LABEL} is {quoted(mode)}, which is no mode, so accelgate ignores the namespace"
    # Only a near miss gets a command: whoever wrote "disabled" or "no-enforce" must not be handed one that enforces.
    meant = nearest(mode, known, cutoff=_NEAR_MISS)
    if meant and abs(len(meant) - len(mode)) <= 1:
        return f"{problem}; did you mean: kubectl label namespace {name} {MODE_LABEL}={meant} --overwrite"
    return f"{problem}; set it to one of {', '.join(known)}"


def backstop_state(cluster: Cluster) -> Outcome:
    """Read from its objects: it denies nothing that a live webhook has seen, so no pod can show it."""
    ours = {"labelSelector": "app.kubernetes.io/name=accelgate"}
    try:
        policies, bindings = (list(cluster.items(path, **ours)) for path in (BACKSTOPS, BINDINGS))
    except ClusterError as error:
        if error.status != 403:
            raise
        return Outcome(False, "not known, as you may not list ValidatingAdmissionPolicies and their bindings")
    bound = {dig(each, "spec", "policyName") for each in bindings}
    if not (installed := [each for each in policies if each["metadata"]["name"] in bound]):
        return Outcome(False, "not installed, so aimed pods are admitted while no replica answers")
    if not any(dig(each, "spec", "validations") for each in installed):
        return Outcome(False, "not in force, as no replica has written its rules")
    return Outcome(
        True, "in force: pods that are surely aimed are denied in enforce namespaces even with no replica up"
    )


def policy_problems(cluster: Cluster, registered: list[Registered]) -> list[str] | None:
    """Of the installed policy, which the replicas may not have yet. None if it can't be read."""
    try:
        if not (policy := installed_policy(cluster, [each.webhook for each in registered])):
            return None
        parse_settings(policy.text, policy.source)
    except InputError as error:
        return str(error).splitlines()
    return []


def is_switched_off(registered: list[Registered]) -> bool:
    """By the chart's `enabled: false`, which asks for namespaces that have no name."""
    nameless = {"key": "kubernetes.io/metadata.name", "operator": "DoesNotExist"}
    return all(nameless in (dig(it.webhook, "namespaceSelector", "matchExpressions") or ()) for it in registered)


def _why_not_selected(namespace: Json, registered: list[Registered]) -> str:
    name, labels = namespace["metadata"]["name"], namespace["metadata"].get("labels") or {}
    if not selecting(registered, {"metadata": {"labels": labels | {MODE_LABEL: "enforce"}}}):
        return "the registration excludes this namespace, whatever its label"
    state = (
        f"its label {MODE_LABEL} is {quoted(labels[MODE_LABEL])}"
        if MODE_LABEL in labels
        else f"it has no label {MODE_LABEL}"
    )
    return f"{state}; opt in with: kubectl label namespace {name} {MODE_LABEL}=audit --overwrite"


def _why_not_reached(cluster: Cluster, chosen: Registered, result: Probe) -> str:
    service = dig(chosen.webhook, "clientConfig", "service")
    if not service:
        return (
            _bundle_fault(cluster, chosen, "")
            or f"check that the API server can reach {dig(chosen.webhook, 'clientConfig', 'url')}"
        )
    namespace, name, port = service["namespace"], service["name"], "the container's port"
    try:
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        slices = list(cluster.items(path, labelSelector=f"kubernetes.io/service-name={name}"))
        if not any(
            dig(it, "conditions", "ready") is not False for each in slices for it in each.get("endpoints") or ()
        ):
            also = " (and caBundle is empty until one starts)" if not bundle_of(chosen.webhook) else ""
            return f"the Service {namespace}/{name} has no ready endpoints{also}; see: kubectl get pods -n {namespace}"
        port = next((f"port {it['port']}" for each in slices for it in each.get("ports") or () if it.get("port")), port)
    except ClusterError as error:
        if error.status != 403:
            raise
        port += " (its endpoints could not be read, so check those first)"
    if fault := _bundle_fault(cluster, chosen, namespace):
        return fault
    timed_out = "the call timed out, so " if result.seconds >= chosen.webhook.get("timeoutSeconds", 10) else ""
    said = f" The API server said: {brief(result.refusal, 300)}" if result.refusal else ""
    return (
        f"{timed_out}the likely cause is the network: open {port} to the control plane in the "
        f"nodes' security group and in any NetworkPolicy.{said}"
    )


def _bundle_fault(cluster: Cluster, chosen: Registered, namespace: str) -> str:
    fix = "the webhook's log, or cert-manager's, says why"
    trusted = [it for it in from_pem(bundle_of(chosen.webhook)) if it.not_valid_after_utc > now()]
    if not trusted:
        return f"caBundle is empty, damaged or expired; {fix}"
    if not (chosen.secret and namespace):
        return ""
    answer = cluster.send("GET", f"/api/v1/namespaces/{namespace}/secrets/{chosen.secret}")  # may be forbidden
    served = from_pem(secret_field(answer.body, "tls.crt")) + from_pem(secret_field(answer.body, "ca.crt"))
    if served and not any(it == ca or it.issuer == ca.subject for it in served for ca in trusted):
        return f"caBundle doesn't have the CA of the Secret {namespace}/{chosen.secret}; {fix}"
    if served and served[0].not_valid_after_utc < now():
        return f"the certificate in the Secret {namespace}/{chosen.secret} has expired; renew it"
    return ""
