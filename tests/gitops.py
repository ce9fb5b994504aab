"""The chart as GitOps installs it: rendered by `helm template`, and applied on the server's side."""

import json

import yaml

from devcluster.release import CHART, NAME, NAMESPACE, Release

MANAGER = "kubectl"


class AppliedRelease(Release):
    """Helm keeps no record of it, and its hook is an ordinary Job."""

    manifests = ""

    def upgrade(self, values):
        given = json.dumps({"service": {"port": self._port}} | values)
        template = ["template", NAME, CHART, "-n", NAMESPACE, "--kube-version=1.30.0", "-f", "-"]
        self.manifests = self.plane.tool("helm", *template, stdin=given)
        self.apply()

    def apply(self):
        """Without --force-conflicts, so that a field that anyone else writes fails it."""
        self.kubectl("apply", "--server-side")

    def uninstall(self):
        self.kubectl("delete", "--ignore-not-found", "--wait=false")

    def kubectl(self, *arguments):
        return self.plane.tool("kubectl", *arguments, "-f", "-", stdin=self.manifests)

    def live_objects(self):
        return json.loads(self.kubectl("get", "--show-managed-fields", "-o", "json"))["items"]

    def drift(self):
        """Return each field in which the cluster differs from the manifests, with its value in the cluster."""
        rendered_objects = filter(None, yaml.safe_load_all(self.manifests))
        found = {}
        for rendered, live in zip(rendered_objects, self.live_objects(), strict=True):
            name = f"{live['kind']}/{live['metadata']['name']}"
            [applied] = [entry for entry in live["metadata"]["managedFields"] if entry["manager"] == MANAGER]
            found |= _differences(rendered, live, applied["fieldsV1"], name)
            if live["apiVersion"].startswith("admissionregistration.k8s.io/"):
                found |= _defaults(rendered, live, name)
        return found


def _differences(rendered, live, owned, path):
    """Compare the fields that the chart sets. `owned` is the API server's own tree of them.

    A leaf of that tree is applied as a whole, so a default that the API server adds inside it is a difference too.
    """
    if not owned or not isinstance(rendered, dict | list):
        return {} if rendered == live else {path: live}
    found = {}
    if isinstance(rendered, dict):
        for key, value in rendered.items():
            found |= _differences(value, live.get(key), owned.get(f"f:{key}"), f"{path}.{key}")
    else:
        for position, (item, live_item) in enumerate(zip(rendered, live, strict=True)):
            found |= _differences(item, live_item, _owned_of_item(owned, live_item), f"{path}[{position}]")
    return found


def _owned_of_item(owned, item):
    """The tree names an item of a list by its keys, as in k:{"name":"tls"}."""
    for name, fields in owned.items():
        if name.startswith("k:") and json.loads(name[2:]).items() <= item.items():
            return fields
    return None


def _defaults(rendered, live, path):
    """Return what the API server added to a registration, an admission policy or a binding."""
    written_by_the_server = {"matchConditions", "rules", "variables", "validations"}
    pairs = zip(rendered.get("webhooks") or [rendered["spec"]], live.get("webhooks") or [live["spec"]], strict=True)
    found = {}
    for rendered_part, live_part in pairs:
        for key in live_part.keys() - rendered_part.keys() - written_by_the_server:
            found[f"{path}.{key}"] = live_part[key]
    return found
