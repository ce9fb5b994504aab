"""A pod that is in the cluster already: whether it belongs where it is, and what its replacement would get."""

from typing import NamedTuple

from webhook.decision.aim import aimed_selection
from webhook.decision.demand import Demand, read_demand
from webhook.decision.engine import decide
from webhook.decision.exemptions import names_its_own_node
from webhook.decision.result import Decision, UnmetRequest
from webhook.decision.view import PodView, view_of
from webhook.kube import Json
from webhook.kube.pods import CONTROLLERS, MIRROR_ANNOTATION, controller_of, metadata_of
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy


class Running(NamedTuple):
    view: PodView
    demand: Demand

    @property
    def uses_device(self) -> bool:
        """A pod on an accelerator node whose request we can't resolve most likely holds the device."""
        return bool(self.demand.accelerators or self.demand.unresolved)

    @property
    def is_mirror(self) -> bool:
        return MIRROR_ANNOTATION in self.view.annotations

    @property
    def is_stray(self) -> bool:
        """On an accelerator node: it has no use for the device, and doesn't come and go with the node."""
        return not (self.uses_device or self.view.from_daemonset or self.is_mirror)

    def selects_accelerators(self, policy: Policy, snapshot: Snapshot) -> bool:
        """Whether its author left it no other nodes, be it exempt or not."""
        raw, _ = resubmitted({"metadata": self.view.metadata, "spec": self.view.spec})
        return bool(aimed_selection(self.view._replace(spec=raw["spec"]), policy, snapshot))

    def replacement(self, policy: Policy, snapshot: Snapshot) -> Decision:
        raw, requester = resubmitted({"metadata": self.view.metadata, "spec": self.view.spec})
        return decide(raw, self.view.namespace, requester, policy, snapshot)


def read_running(raw: Json, namespace: str, policy: Policy, snapshot: Snapshot) -> Running:
    view = view_of(raw, namespace, creator_of(raw))
    try:
        return Running(view, read_demand(view, policy, snapshot))
    except UnmetRequest:  # it was admitted with a malformed annotation, so only its resources count
        return Running(view, read_demand(view._replace(annotations={}), policy, snapshot))


def resubmitted(raw: Json) -> tuple[Json, str | None]:
    """The pod as its replacement would be submitted, and by whom if that can be known."""
    metadata, requester = metadata_of(raw), creator_of(raw)
    if MIRROR_ANNOTATION in (metadata.get("annotations") or {}) or names_its_own_node(metadata):
        return raw, requester
    # The scheduler wrote nodeName.
    return raw | {"spec": {key: value for key, value in raw["spec"].items() if key != "nodeName"}}, requester


def creator_of(raw: Json) -> str | None:
    """None unless a kubelet or a built-in controller made the pod."""
    metadata = metadata_of(raw)
    if MIRROR_ANNOTATION in (metadata.get("annotations") or {}):
        return f"system:node:{raw['spec'].get('nodeName')}"
    owner = controller_of(metadata) or {}
    # OpenKruise and Volcano have a DaemonSet and a Job of their own.
    return None if "." in str(owner.get("apiVersion")) else CONTROLLERS.get(owner.get("kind", ""))
