"""Says what the scan could not check, so that a short report isn't taken for a clean one.

A kind of object can be missing because the user may not list it, or because a dump leaves it out. The first is always
reported. The second is reported only if the cluster should have some, since most clusters lack some of the kinds.
"""

from collections.abc import Iterator

from webhook.capacity.autoscaler_status import AUTOSCALER_STATUS
from webhook.fixes import Gap
from webhook.kube.times import written
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import pods_of_unknown_share
from webhook.state.kinds import REGISTRATION, plural_of
from webhook.text import brief, counted, listed

# What the scan can't check without each kind.
_NEEDED_FOR = {
    "Node": "any node",
    "NodePool": "pools that have no nodes, or Karpenter's disruption settings",
    "Pod": "stray, blocking or pending pods",
    "DaemonSet": "device plugins, or what a new taint would shut out",
    "PodDisruptionBudget": "disruption budgets",
    "Namespace": "which mode each is in",
    "NodeClaim": "since when Karpenter's nodes have been idle, or why a launch fails",
    "Event": "what the autoscalers say of pending pods and idle nodes",
    "CapacityBuffer": "whether one keeps a node up",
    "PersistentVolumeClaim": "where pods with volumes can run",
    "PersistentVolume": "where pods with volumes can run",
    "StorageClass": "where pods with new volumes can run",
    "ResourceClaim": "which devices claims are for",
    "ResourceClaimTemplate": "which devices claims are for",
    "DeviceClass": "which devices claims are for",
    REGISTRATION: "whether accelgate is installed",
}
_IN_EVERY_CLUSTER = ("Node", "Pod", "DaemonSet", "PodDisruptionBudget")


def unchecked(state: ClusterState) -> Iterator[Gap]:
    """Yield a gap for each kind of object that the scan needed and didn't see."""
    expected = _expected_kinds(state)
    for kind, subject in _NEEDED_FOR.items():
        objects = plural_of(kind)
        if state.is_forbidden(kind):
            message = f"listing {objects} is forbidden, so the scan could not check {subject}"
            yield Gap(kind=kind, forbidden=True, message=message)
        elif kind in expected and not state.knows(kind):
            message = f"found no {objects}; if the cluster has some, the scan could not check {subject}"
            yield Gap(kind=kind, forbidden=False, message=message)

    if namespace := state.collected.only_namespace:
        message = f"the dump has pods only from the namespace {brief(namespace)}, so it seems to lack kubectl's -A"
        yield Gap(kind="Pod", forbidden=False, message=message)

    if _lacks_autoscaler_status(state) and state.status_stale_since:
        message = f"cluster-autoscaler has not written its status since {written(state.status_stale_since)}; see why"
        yield Gap(kind="ConfigMap", forbidden=False, message=message)
    elif _lacks_autoscaler_status(state):
        forbidden = state.is_forbidden("ConfigMap")
        problem = "may not read" if forbidden else "found no groups in"
        message = (
            f"{problem} the ConfigMap {AUTOSCALER_STATUS}, "
            "so cluster-autoscaler is not known to remove a node; a dump needs it too"
        )
        yield Gap(kind="ConfigMap", forbidden=forbidden, message=message)

    pods = [pod.id for node in state.accelerator_nodes.values() if node.busy for pod in pods_of_unknown_share(node)]
    if pods:
        message = (
            f"the share of the devices is unknown for {counted(len(pods), 'pod')} ({listed(pods, 3)}), "
            "so the bill has an upper bound for it, or the cause unknown"
        )
        yield Gap(kind="DeviceShare", forbidden=False, message=message)


def _expected_kinds(state: ClusterState) -> set[str]:
    """Return the kinds that this cluster should have, going by the objects that were seen."""
    expected = set(_IN_EVERY_CLUSTER)
    if state.policy.inventory.has_karpenter:
        expected.add("NodePool")
    for node in state.accelerator_nodes.values():
        if any(pod.demand.unresolved and pod.spec.get("resourceClaims") for pod in node.users):
            expected.add("ResourceClaim")
        for pod in node.strays:
            expected.update(state.unread_volume_kinds(pod))
    return expected


def _lacks_autoscaler_status(state: ClusterState) -> bool:
    """Return whether an idle node isn't Karpenter's, while cluster-autoscaler's groups aren't known."""
    if state.node_groups:
        return False
    return any(node.nodepool is None and not node.busy for node in state.accelerator_nodes.values())
