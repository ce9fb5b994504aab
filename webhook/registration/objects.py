"""What the chart installed: where its objects are, and how the server writes its own fields into them."""

from typing import NamedTuple

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import Json, dig
from webhook.kube.selectors import label_selector_matches
from webhook.kube.store import Kind

MUTATING = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
VALIDATING = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
BACKSTOPS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
SECRET_ANNOTATION = "accelgate.io/tls-secret"
MANAGER = "accelgate"
CALL_SECONDS = 5


def registration_paths(name: str) -> tuple[str, str]:
    # Mutating registrations run in name order. Going last lets us see a GPU that another webhook adds.
    return f"{MUTATING}/zz-{name}", f"{VALIDATING}/{name}"


def read_registrations(cluster: Cluster, name: str) -> dict[str, Json]:
    """By path. The off switch deletes them, so either may be absent."""
    return {path: found for path in registration_paths(name) if (found := cluster.get(path, CALL_SECONDS))}


def write(cluster: Cluster, path: str, current: Json, patch: list[Json]) -> bool:
    """Apply a JSON Patch unless the object has changed since it was read. Returns whether there was any."""
    if patch:
        current = _patch(cluster, path, current, patch)
    # Helm 4 won't set a field that another manager owns, and a rollback or a change of tls.mode must set ours.
    managers = enumerate(current["metadata"].get("managedFields") or ())
    if own := [position for position, entry in managers if entry.get("manager") == MANAGER]:
        _patch(cluster, path, current, [{"op": "remove", "path": f"/metadata/managedFields/{it}"} for it in own[::-1]])
    return bool(patch)


def _patch(cluster: Cluster, path: str, current: Json, patch: list[Json]) -> Json:
    version = {"op": "replace", "path": "/metadata/resourceVersion", "value": current["metadata"]["resourceVersion"]}
    try:
        return cluster.call("PATCH", path, [version, *patch], CALL_SECONDS, fieldManager=MANAGER)
    except ClusterError as error:
        # A patch that no longer fits the object is refused as invalid before its version is looked at.
        if (
            error.status == 422
            and dig(cluster.get(path, CALL_SECONDS), "metadata", "resourceVersion") != version["value"]
        ):
            error.status = 409
        raise


def changes(prefix: str, current: Json, wanted: Json) -> list[Json]:
    """The operations that give these keys their wanted values. An empty value removes its key."""
    return [
        {"op": "add", "path": f"{prefix}/{key}", "value": value}
        if value
        else {"op": "remove", "path": f"{prefix}/{key}"}
        for key, value in wanted.items()
        if (current.get(key) or None) != (value or None)
    ]


class InstalledPolicy(NamedTuple):
    source: str
    namespace: str
    text: bytes


def our_webhooks(registration: Json) -> list[Json]:
    return [it for it in registration.get("webhooks") or () if (it.get("name") or "").endswith(".accelgate.io")]


# Each of accelgate's modes, with the selector of the namespaces that are in it.
ModeSelectors = list[tuple[str, Json]]


def _mode_selectors(registration: Json) -> ModeSelectors | None:
    webhooks = our_webhooks(registration)
    return [(hook["name"].partition(".")[0], hook.get("namespaceSelector") or {}) for hook in webhooks] or None


REGISTRATION = Kind(
    "MutatingWebhookConfiguration", "admissionregistration.k8s.io", "mutatingwebhookconfigurations", _mode_selectors
)


def mode_of(namespace_labels: Json, selectors: ModeSelectors) -> str:
    return next((mode for mode, selector in selectors if label_selector_matches(selector, namespace_labels)), "off")


def installed_policy(cluster: Cluster, webhooks: list[Json]) -> InstalledPolicy | None:
    """Its ConfigMap has the name of the webhooks' Service. None if there is none, or if we may not read it."""
    service = next(filter(None, (dig(each, "clientConfig", "service") for each in webhooks)), None)
    if not service:
        return None
    namespace, name = service["namespace"], service["name"]
    try:
        text = dig(cluster.get(f"/api/v1/namespaces/{namespace}/configmaps/{name}"), "data", "policy.yaml")
    except ClusterError as error:
        if error.status != 403:
            raise
        return None
    return None if text is None else InstalledPolicy(f"ConfigMap {namespace}/{name}", namespace, text.encode())
