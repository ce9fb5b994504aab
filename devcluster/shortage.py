"""What EC2 does to Karpenter on a bad day: it has no capacity, or its machines boot slowly.

A shortage on AWS has two phases, which take turns. First NodeClaims fail to launch, and Karpenter deletes them and
makes new ones: that is `failing_launches`. Then Karpenter remembers for some minutes that the types are sold out, makes
no NodeClaim for them, and turns to other NodePools if the pod allows: that is a NodePool with `SOLD_OUT`. In both, the
NodePool is Ready and looks as it always does.
"""

import contextlib
from collections.abc import Iterator

from devcluster.instance_types import AWS
from devcluster.karpenter import NODE_CLAIMS, NODE_CLASS, Karpenter
from devcluster.other_webhook import other_webhook
from devcluster.plane import Plane
from devcluster.process import wait_for
from webhook.kube import Json
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.registration.objects import MUTATING

# A NodePool's requirement for real CPU types that the kwok provider's catalogue doesn't offer.
SOLD_OUT: Json = {"key": f"{AWS}/instance-family", "operator": "In", "values": ["m6i"]}

_NODE_CLASS = f"/apis/{NODE_CLASS['group']}/v1alpha1/kwoknodeclasses/{NODE_CLASS['name']}"
_CLAIM_CREATION = {
    "apiGroups": ["karpenter.sh"],
    "apiVersions": ["v1"],
    "resources": ["nodeclaims"],
    "operations": ["CREATE"],
}
_MISSING_CLASS = "no-capacity"


@contextlib.contextmanager
def failing_launches(plane: Plane, nodepool: str) -> Iterator[None]:
    """Each new NodeClaim of this NodePool fails with an InsufficientCapacityError, so Karpenter deletes it.

    The kwok provider gives that error for a NodeClaim whose node class doesn't exist, so a webhook names such a class.
    """
    patch = [{"op": "replace", "path": "/spec/nodeClassRef/name", "value": _MISSING_CLASS}]
    with other_webhook(plane, "none", lambda _review: patch):
        only_this_pool = {"matchLabels": {NODEPOOL_LABEL: nodepool}}
        for_claims = [
            {"op": "replace", "path": "/webhooks/0/rules", "value": [_CLAIM_CREATION]},
            {"op": "replace", "path": "/webhooks/0/objectSelector", "value": only_this_pool},
        ]
        plane.call("PATCH", f"{MUTATING}/zzz-other", for_claims)
        wait_for(lambda: _class_of_a_new_claim(plane, nodepool) == _MISSING_CLASS, "launches to fail")
        yield


def _class_of_a_new_claim(plane: Plane, nodepool: str) -> str:
    claim = {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": "probe", "labels": {NODEPOOL_LABEL: nodepool}},
        "spec": {"nodeClassRef": NODE_CLASS, "requirements": []},
    }
    return str(plane.call("POST", NODE_CLAIMS, claim, dryRun="All")["spec"]["nodeClassRef"]["name"])


def failed_launches(karpenter: Karpenter) -> int:
    """Return how many NodeClaims have failed for want of capacity since Karpenter started."""
    lines = karpenter.log.read_text().splitlines()
    return sum("failed launching nodeclaim" in line and "insufficient capacity" in line for line in lines)


@contextlib.contextmanager
def slow_boots(plane: Plane, seconds: int) -> Iterator[None]:
    """NodeClaims launch at once, and their Nodes appear this much later.

    Wait for each such Node, because the kwok provider makes it even if its NodeClaim has been deleted.
    """
    plane.call("PATCH", _NODE_CLASS, {"spec": {"nodeRegistrationDelay": f"{seconds}s"}})
    try:
        yield
    finally:
        plane.call("PATCH", _NODE_CLASS, {"spec": {"nodeRegistrationDelay": None}})
