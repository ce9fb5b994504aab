"""A cluster as the scan's rules see it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from webhook.decision.running import read_running
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, display_name
from webhook.kube.selectors import Selection, label_selector_matches, required_terms
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.taints import Taint, Tolerations
from webhook.kube.wire import Metadata, PodSpec
from webhook.policy.accelerators import Accelerator
from webhook.policy.model import Policy
from webhook.policy.pools import Pool


class Workload(NamedTuple):
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


class Finding(NamedTuple):
    code: str
    node: str | None
    pod: str | None
    workload: Workload | None  # what the finding is grouped under; None for the nodes themselves
    message: str
    fix: str


def timestamp(value: object) -> float | None:
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class Scheduled:
    """A pod or a DaemonSet: something with a pod spec that decides where it can run."""

    def __init__(self, metadata: Metadata, spec: PodSpec) -> None:
        self.metadata, self.spec = metadata, spec
        self.name = display_name(metadata)
        self.namespace: str = metadata.get("namespace") or "default"
        self.id = f"{self.namespace}/{self.name}"

    @property
    def workload(self) -> Workload:
        return Workload("DaemonSet", self.namespace, self.name)

    def selects(self, node: Node) -> bool:
        return Selection.of(self.spec, required_terms(self.spec)).admits(node.name, node.labels)

    def stopped_by(self, taints: list[Taint]) -> list[Taint]:
        return Tolerations(self.spec.get("tolerations") or ()).stopped_by(taints)

    def can_run_on(self, node: Node) -> bool:
        return self.selects(node) and not self.stopped_by(node.lasting_taints)


class ScannedPod(Scheduled):
    def __init__(self, raw: Json, policy: Policy, snapshot: Snapshot) -> None:
        super().__init__(raw.get("metadata") or {}, raw.get("spec") or {})
        self.raw = {"metadata": self.metadata, "spec": self.spec}
        self.status: Json = raw.get("status") or {}
        self.owner = controller_of(self.metadata) or {}
        self.running = read_running(self.raw, self.namespace, policy, snapshot)
        self.annotations = self.running.view.annotations

    @property
    def workload(self) -> Workload:
        kind, name = self.owner.get("kind") or "Pod", self.owner.get("name") or self.name
        revision = dig(self.metadata, "labels", "pod-template-hash")
        if kind == "ReplicaSet" and revision and name.endswith(f"-{revision}"):
            kind, name = "Deployment", name.removesuffix(f"-{revision}")
        return Workload(kind, self.namespace, name)


@dataclass
class AcceleratorNode:
    node: Node
    accelerator: Accelerator
    pool: Pool | None
    annotations: Json
    started_at: float | None
    pods: list[ScannedPod] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def busy(self) -> bool:
        return any(pod.running.uses_device for pod in self.pods)

    def finding(self, code: str, message: str, fix: str) -> Finding:
        return Finding(code, self.name, None, None, message, fix)


@dataclass
class Facts:
    policy: Policy
    now: float
    startup_seconds: float
    complete: bool = False  # a live cluster, where a kind that lists no objects has none
    snapshot: Snapshot = field(default_factory=Snapshot)
    accelerator_nodes: dict[str, AcceleratorNode] = field(default_factory=dict)
    pending: list[ScannedPod] = field(default_factory=list)
    retired: list[ScannedPod] = field(default_factory=list)
    daemonsets: list[Scheduled] = field(default_factory=list)
    budgets: dict[str, list[Json]] = field(default_factory=dict)  # by namespace
    seen: set[str] = field(default_factory=set)  # kinds
    forbidden: set[str] = field(default_factory=set)

    def has_started(self, each: AcceleratorNode) -> bool:
        return each.started_at is None or self.now - each.started_at >= self.startup_seconds

    def knows(self, kind: str) -> bool:
        return kind in self.seen or (self.complete and kind not in self.forbidden)

    def budgets_of(self, pod: ScannedPod) -> list[Json]:
        labels = pod.metadata.get("labels") or {}
        return [
            it
            for it in self.budgets.get(pod.namespace, ())
            if label_selector_matches(dig(it, "spec", "selector"), labels)
        ]
