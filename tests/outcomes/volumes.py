"""Bound volumes, as an earlier run of a workload would have left them."""

from devcluster.process import wait_for
from tests.outcomes.cases import CLAIM


def add_bound_claim(plane, namespace, name, place):
    """Its volume has the same name, and only nodes that meet the requirement `place` can mount it."""
    claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
    claim = plane.call("POST", claims, {"metadata": {"name": name}, "spec": CLAIM})
    spec = {
        "accessModes": CLAIM["accessModes"],
        "capacity": CLAIM["resources"]["requests"],
        "csi": {"driver": "disks.example.com", "volumeHandle": name},
        "claimRef": {"namespace": namespace, "name": name, "uid": claim["metadata"]["uid"]},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [place]}]}},
    }
    plane.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})
    wait_for(lambda: plane.call("GET", f"{claims}/{name}")["status"]["phase"] == "Bound", f"{name} to be bound")


def remove_claim(plane, namespace, name):
    plane.call("DELETE", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
    plane.call("DELETE", f"/api/v1/persistentvolumes/{name}")
