"""Says why the API server did not call a webhook, and what to do about it.

With `failurePolicy: Ignore`, the API server gives no reason. So the causes are tried in the order of a call: the
registration, its namespace selector, the Service's endpoints, the certificates, and last the network.
"""

from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.result import MODE_LABEL, MODES
from webhook.installation.find import Service, Webhook
from webhook.installation.probe import Probe
from webhook.kube import Json, dig
from webhook.text import brief, nearest, quoted
from webhook.tls.certificates import from_pem, now
from webhook.tls.shared_ca import bundle_of, secret_field

_NEAR_MISS = 0.8  # how alike a label's value and a mode must be, from 0 to 1
_DEFAULT_TIMEOUT_SECONDS = 10
_SEE_THE_LOG = "the webhook's log, or cert-manager's, says why"


def why_not_called(cluster: Cluster, namespace: Json, stage: str, webhooks: list[Webhook], result: Probe) -> str:
    """Return why none of these webhooks answered the probe. `stage` says whether they mutate or validate."""
    if not webhooks:
        return f"the {stage} webhook has no registration; run helm upgrade --install"

    labels = dig(namespace, "metadata", "labels") or {}
    selecting = [webhook for webhook in webhooks if webhook.selects(labels)]
    if not selecting:
        return _why_not_selected(namespace["metadata"]["name"], labels, webhooks)

    if result.refusal and not result.was_refused_for_a_failed_call:
        how_far = "was called, but then" if result.modes else "could not be tested:"
        return f"the webhook {how_far} the API server refused the dry-run pod: {brief(result.refusal, 300)}"
    return f"the {stage} webhook is not reached: {_why_not_reached(cluster, selecting[0], result)}"


def unknown_mode(namespace: Json) -> str | None:
    """Return what is wrong with the namespace's label, if its value is no mode. No webhook selects such a value."""
    known = (*MODES, "off")
    value = dig(namespace, "metadata", "labels", MODE_LABEL)
    if value is None or value in known:
        return None
    name = namespace["metadata"]["name"]
    problem = f"{name}: its label {MODE_LABEL} is {quoted(value)}, which is no mode, so accelgate ignores the namespace"
    # Only a near miss gets a command: whoever wrote "disabled" or "no-enforce" must not be handed one that enforces.
    meant = nearest(value, known, cutoff=_NEAR_MISS)
    if meant and abs(len(meant) - len(value)) <= 1:
        return f"{problem}; did you mean: kubectl label namespace {name} {MODE_LABEL}={meant} --overwrite"
    return f"{problem}; set it to one of {', '.join(known)}"


def _why_not_selected(name: str, labels: Json, webhooks: list[Webhook]) -> str:
    opted_in = labels | {MODE_LABEL: "enforce"}
    if not any(webhook.selects(opted_in) for webhook in webhooks):
        return "the registration excludes this namespace, whatever its label"
    fix = f"opt in with: kubectl label namespace {name} {MODE_LABEL}=audit --overwrite"
    if MODE_LABEL in labels:
        return f"its label {MODE_LABEL} is {quoted(labels[MODE_LABEL])}; {fix}"
    return f"it has no label {MODE_LABEL}; {fix}"


def _why_not_reached(cluster: Cluster, webhook: Webhook, result: Probe) -> str:
    service = webhook.service
    if service is None:
        if fault := _certificate_fault(cluster, webhook):
            return fault
        return f"check that the API server can reach {dig(webhook.raw, 'clientConfig', 'url')}"

    slices = _endpoint_slices(cluster, service)
    if slices is not None and not _has_a_ready_endpoint(slices):
        namespace, name = service
        also = "" if bundle_of(webhook.raw) else " (and caBundle is empty until one starts)"
        return f"the Service {namespace}/{name} has no ready endpoints{also}; see: kubectl get pods -n {namespace}"
    if fault := _certificate_fault(cluster, webhook):
        return fault

    has_timed_out = result.seconds >= webhook.raw.get("timeoutSeconds", _DEFAULT_TIMEOUT_SECONDS)
    evidence = "the call timed out, so " if has_timed_out else ""
    said = f" The API server said: {brief(result.refusal, 300)}" if result.refusal else ""
    return (
        f"{evidence}the likely cause is the network: open {_port_in_words(slices)} to the control plane in the "
        f"nodes' security group and in any NetworkPolicy.{said}"
    )


def _endpoint_slices(cluster: Cluster, service: Service) -> list[Json] | None:
    """Return the Service's EndpointSlices, or None if we may not list them."""
    path = f"/apis/discovery.k8s.io/v1/namespaces/{service.namespace}/endpointslices"
    try:
        return list(cluster.items(path, labelSelector=f"kubernetes.io/service-name={service.name}"))
    except ClusterError as error:
        if error.status != 403:
            raise
        return None


def _has_a_ready_endpoint(slices: list[Json]) -> bool:
    for endpoint_slice in slices:
        for endpoint in endpoint_slice.get("endpoints") or ():
            if dig(endpoint, "conditions", "ready") is not False:  # Kubernetes reads a missing value as ready
                return True
    return False


def _port_in_words(slices: list[Json] | None) -> str:
    if slices is None:
        return "the container's port (its endpoints could not be read, so check those first)"
    for endpoint_slice in slices:
        for port in endpoint_slice.get("ports") or ():
            if port.get("port"):
                return f"port {port['port']}"
    return "the container's port"


def _certificate_fault(cluster: Cluster, webhook: Webhook) -> str | None:
    """Return why the API server can't trust the webhook's certificate, or None if no fault shows."""
    trusted = [ca for ca in from_pem(bundle_of(webhook.raw)) if ca.not_valid_after_utc > now()]
    if not trusted:
        return f"caBundle is empty, damaged or expired; {_SEE_THE_LOG}"
    if webhook.service is None or not webhook.tls_secret:
        return None

    namespace, name = webhook.service.namespace, webhook.tls_secret
    secret = cluster.send("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}").body
    served = from_pem(secret_field(secret, "tls.crt")) + from_pem(secret_field(secret, "ca.crt"))
    if not served:  # also if we may not read the Secret
        return None
    if not any(certificate == ca or certificate.issuer == ca.subject for certificate in served for ca in trusted):
        return f"caBundle doesn't have the CA of the Secret {namespace}/{name}; {_SEE_THE_LOG}"
    if served[0].not_valid_after_utc < now():
        return f"the certificate in the Secret {namespace}/{name} has expired; renew it"
    return None
