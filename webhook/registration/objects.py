"""The registrations that the chart installs: where they are, how to read them, and how to write into them.

Helm owns these objects, and the replicas fill in a few fields, such as `caBundle` and `matchConditions`. Each write is
a JSON Patch that fails if the object has changed since it was read, so replicas never undo each other or Helm.
"""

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

# Each of accelgate's modes, with the selector of the namespaces that are in it.
ModeSelectors = list[tuple[str, Json]]


def registration_paths(name: str) -> tuple[str, str]:
    """Return the paths of a release's mutating and validating registrations."""
    # Mutating registrations run in name order. Going last lets us see a GPU that another webhook adds.
    return f"{MUTATING}/zz-{name}", f"{VALIDATING}/{name}"


def read_registrations(cluster: Cluster, name: str) -> dict[str, Json]:
    """Return a release's registrations by path. The off switch deletes them, so either may be absent."""
    registrations = {}
    for path in registration_paths(name):
        if registration := cluster.get(path, CALL_SECONDS):
            registrations[path] = registration
    return registrations


def our_webhooks(registration: Json) -> list[Json]:
    """Return the webhooks of a registration that are accelgate's."""
    webhooks = registration.get("webhooks") or ()
    return [webhook for webhook in webhooks if (webhook.get("name") or "").endswith(".accelgate.io")]


def _mode_selectors(registration: Json) -> ModeSelectors | None:
    """Return the selector of each mode, or None if the registration is not accelgate's."""
    selectors = []
    for webhook in our_webhooks(registration):
        mode, _, _ = webhook["name"].partition(".")
        selectors.append((mode, webhook.get("namespaceSelector") or {}))
    return selectors or None


REGISTRATION = Kind(
    "MutatingWebhookConfiguration", "admissionregistration.k8s.io", "mutatingwebhookconfigurations", _mode_selectors
)


def mode_of(namespace_labels: Json, selectors: ModeSelectors) -> str:
    """Return the mode of the first webhook that selects the namespace, or "off" if none does."""
    for mode, selector in selectors:
        if label_selector_matches(selector, namespace_labels):
            return mode
    return "off"


def changes(prefix: str, current: Json, wanted: Json) -> list[Json]:
    """Return the patch that gives the keys under `prefix` their wanted values. An empty value removes its key."""
    patch = []
    for key, value in wanted.items():
        if value and value != current.get(key):
            patch.append({"op": "add", "path": f"{prefix}/{key}", "value": value})
        elif not value and current.get(key):
            patch.append({"op": "remove", "path": f"{prefix}/{key}"})
    return patch


def write(cluster: Cluster, path: str, current: Json, patch: list[Json]) -> bool:
    """Apply a JSON Patch unless the object has changed since it was read. Return whether there was anything to do."""
    if patch:
        current = _patch(cluster, path, current, patch)
    # Helm 4 won't set a field that another manager owns, and a rollback or a change of tls.mode must set ours.
    if disowning := _disowning_patch(current):
        _patch(cluster, path, current, disowning)
    return bool(patch)


def _disowning_patch(current: Json) -> list[Json]:
    """Return the patch that removes our entries from managedFields, last first so that the positions stay true."""
    patch: list[Json] = []
    for position, entry in enumerate(current["metadata"].get("managedFields") or ()):
        if entry.get("manager") == MANAGER:
            patch.insert(0, {"op": "remove", "path": f"/metadata/managedFields/{position}"})
    return patch


def _patch(cluster: Cluster, path: str, current: Json, patch: list[Json]) -> Json:
    """Return the patched object. If it has changed since it was read, raise a ClusterError with the status 409."""
    version = current["metadata"]["resourceVersion"]
    precondition = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
    try:
        return cluster.call("PATCH", path, [precondition, *patch], CALL_SECONDS, fieldManager=MANAGER)
    except ClusterError as error:
        # A patch that no longer fits the object is refused as invalid before its version is looked at.
        if error.status == 422:
            latest = cluster.get(path, CALL_SECONDS)
            if dig(latest, "metadata", "resourceVersion") != version:
                error.status = 409
        raise
