"""A cluster as the scan's rules see it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from webhook.decision.demand import Demand, read_demand
from webhook.decision.draft import Draft
from webhook.decision.result import UnmetRequest
from webhook.kube import Json, dig
from webhook.kube.pods import MIRROR_ANNOTATION, controller_of, display_name
from webhook.kube.selectors import Selection, label_selector_matches, required_terms
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.taints import Taint, Tolerations
from webhook.policy.accelerators import Accelerator
from webhook.policy.model import Policy
from webhook.policy.pools import Pool


class Finding(NamedTuple):
    code: str
    node: str | None
    pod: str | None
    workload: str  # what the finding is grouped under
    message: str
    fix: str


def timestamp(value: object) -> float | None:
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _demand(pod: Json, namespace: str, policy: Policy) -> Demand:
    try:
        return read_demand(Draft(pod, namespace, ""), policy, Snapshot())
    except UnmetRequest:  # it was admitted with a malformed annotation, so only its resources count
        return read_demand(Draft({"spec": pod["spec"]}, namespace, ""), policy, Snapshot())


class Scheduled:
    """A pod or a DaemonSet: something with a pod spec that decides where it can run."""

    def __init__(self, metadata: Json, spec: Json) -> None:
        self.metadata, self.spec = metadata, spec
        self.name = display_name(metadata)
        self.namespace: str = metadata.get("namespace") or "default"
        self.id = f"{self.namespace}/{self.name}"

    def selects(self, node: Node) -> bool:
        return Selection.of(self.spec, required_terms(self.spec)).admits(node.name, node.labels)

    def stopped_by(self, taints: list[Taint]) -> list[Taint]:
        return Tolerations(self.spec.get("tolerations") or ()).stopped_by(taints)

    def can_run_on(self, node: Node) -> bool:
        return self.selects(node) and not self.stopped_by(node.lasting_taints)


class Pod(Scheduled):
    def __init__(self, raw: Json, policy: Policy) -> None:
        super().__init__(raw.get("metadata") or {}, raw.get("spec") or {})
        self.raw = {"metadata": self.metadata, "spec": self.spec}
        self.status: Json = raw.get("status") or {}
        self.annotations: Json = self.metadata.get("annotations") or {}
        self.owner = controller_of(self.metadata) or {}
        self.is_mirror = MIRROR_ANNOTATION in self.annotations
        self.is_daemon = self.owner.get("kind") == "DaemonSet"
        self.demand = _demand(self.raw, self.namespace, policy)

    @property
    def uses_device(self) -> bool:
        """A dump has no claims in it, and a pod that holds one on an accelerator node most likely holds the device."""
        return bool(self.demand.accelerators or self.demand.unresolved_claims)

    @property
    def workload(self) -> str:
        kind, name = self.owner.get("kind") or "Pod", self.owner.get("name") or self.name
        revision = dig(self.metadata, "labels", "pod-template-hash")
        if kind == "ReplicaSet" and revision and name.endswith(f"-{revision}"):
            kind, name = "Deployment", name.removesuffix(f"-{revision}")
        return f"{kind} {self.namespace}/{name}"


@dataclass
class AcceleratorNode:
    node: Node
    accelerator: Accelerator
    pool: Pool | None
    annotations: Json
    started_at: float | None
    pods: list[Pod] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def busy(self) -> bool:
        return any(pod.uses_device for pod in self.pods)

    def finding(self, code: str, message: str, fix: str) -> Finding:
        return Finding(code, self.name, None, "Nodes", message, fix)


@dataclass
class Facts:
    policy: Policy
    now: float
    startup_seconds: float
    complete: bool = False  # a live cluster, where a kind that lists no objects has none
    snapshot: Snapshot = field(default_factory=Snapshot)
    nodes: list[Node] = field(default_factory=list)
    accelerator_nodes: dict[str, AcceleratorNode] = field(default_factory=dict)
    pending: list[Pod] = field(default_factory=list)
    retired: list[Pod] = field(default_factory=list)
    daemonsets: list[Scheduled] = field(default_factory=list)
    budgets: dict[str, list[Json]] = field(default_factory=dict)  # by namespace
    seen: set[str] = field(default_factory=set)  # kinds
    forbidden: set[str] = field(default_factory=set)

    def has_started(self, each: AcceleratorNode) -> bool:
        return each.started_at is None or self.now - each.started_at >= self.startup_seconds

    def knows(self, kind: str) -> bool:
        return kind in self.seen or (self.complete and kind not in self.forbidden)

    def budgets_of(self, pod: Pod) -> list[Json]:
        labels = pod.metadata.get("labels") or {}
        return [
            it
            for it in self.budgets.get(pod.namespace, ())
            if label_selector_matches(dig(it, "spec", "selector"), labels)
        ]
