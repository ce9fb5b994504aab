"""A cluster as the scan's rules see it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

from webhook.capacity.accelerators import Accelerator
from webhook.capacity.autoscaler_status import NodeGroup, names_of_groups
from webhook.capacity.pools import Pool
from webhook.capacity.prices import Prices
from webhook.capacity.volumes import PodVolume, volumes_of
from webhook.decision.record import RESCUED
from webhook.decision.result import MODE_LABEL, MODES
from webhook.kube import Json
from webhook.kube.nodepools import CAPACITY_TYPE, NODEPOOL_LABEL, NodePool
from webhook.kube.pods import pod_requests
from webhook.kube.selectors import label_selector_matches
from webhook.kube.snapshot import KINDS, STORAGE_CLASS, VOLUME, VOLUME_CLAIM, Node, Snapshot
from webhook.policy.model import Policy, with_discovery
from webhook.registration.objects import mode_of
from webhook.state.autoscaler_records import Event, NodeClaim
from webhook.state.collect import Collected
from webhook.state.kinds import REGISTRATION, Budget
from webhook.state.pod import Constraints, DaemonSet, ScannedPod, Workload
from webhook.state.pod_reader import Memory, PodReader
from webhook.state.pod_summary import PodSummary

STARTUP_SECONDS = 600.0

_RESCUE_COUNTS_SECONDS = 24 * 3600
_RESCUED = f"{RESCUED}=".encode()
# In a pod's packed metadata, so that the other pods need not be unpacked.
_ASKS_BY_ANNOTATION = re.compile(rb'"accelgate\.io/(gpu|neuron|efa|model)":')
_PREPAID = {CAPACITY_TYPE: "reserved", "eks.amazonaws.com/capacityType": "CAPACITY_BLOCK"}
_SPOT = {CAPACITY_TYPE: "spot", "eks.amazonaws.com/capacityType": "SPOT"}


@dataclass
class AcceleratorNode:
    node: Node
    accelerator: Accelerator
    pool: Pool | None
    hourly_cost: float | None
    last_pod_event: float | None  # from Karpenter's NodeClaim
    pods: list[ScannedPod] = field(default_factory=list)
    past_pods: list[ScannedPod] = field(default_factory=list)  # ended or terminating

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def nodepool(self) -> str | None:
        return self.node.labels.get(NODEPOOL_LABEL)

    @property
    def is_prepaid(self) -> bool:
        """A capacity reservation is paid for whether or not a node runs in it."""
        return not _PREPAID.items().isdisjoint(self.node.labels.items())

    @property
    def is_spot(self) -> bool:
        return not _SPOT.items().isdisjoint(self.node.labels.items())

    def without(self, gone: Collection[ScannedPod]) -> "AcceleratorNode":
        return replace(self, pods=[pod for pod in self.pods if pod not in gone])

    @cached_property
    def users(self) -> list[ScannedPod]:
        return [pod for pod in self.pods if pod.running.uses_device]

    @cached_property
    def strays(self) -> list[ScannedPod]:
        return [pod for pod in self.pods if pod.running.is_stray]

    @property
    def busy(self) -> bool:
        return bool(self.users)

    @property
    def last_device_use(self) -> float | None:
        """As far as its finished pods show."""
        ends = (pod.summary.trouble.ended_at for pod in self.past_pods if pod.running.uses_device)
        return max(filter(None, ends), default=None)


class Facts:
    def __init__(
        self,
        found: Collected,
        policy: Policy,
        prices: Prices,
        now: float,
        startup_seconds: float = STARTUP_SECONDS,
        memory: Memory | None = None,
    ) -> None:
        store, memory = found.store, memory or Memory()
        self.found, self.prices, self.now, self.startup_seconds = found, prices, now, startup_seconds
        self.nodes: dict[str, Node] = dict(sorted(store.all("Node").items()))
        self.nodepools: dict[str, NodePool] = store.all("NodePool")
        self.nodeclaims: dict[str, NodeClaim] = dict(sorted(store.all("NodeClaim").items()))
        self.node_groups: list[NodeGroup] = [
            group
            for groups in store.all("ConfigMap").values()
            for group in groups
            if not (found.live and group.is_stale(now))
        ]
        self.capacity_buffers: list[str] = sorted(store.all("CapacityBuffer"))
        self.events: dict[str, list[Event]] = defaultdict(list)  # by what they are about
        for event in store.all("Event").values():
            self.events[event.about].append(event)
        self.snapshot = Snapshot({kind.name: store.all(kind.name) for kind in KINDS} | {"Node": self.nodes})
        self.snapshot.served = found.known & {STORAGE_CLASS.name}
        self.snapshot.autoscaled_groups = names_of_groups(self.node_groups)
        discovered = with_discovery(policy, self.snapshot, found.remembered.current(now))
        self.policy = memory.policy_for(discovered, self.snapshot)
        self.reader = PodReader(self.policy, self.snapshot, self.mode_of, now, memory)
        self.daemonsets = [
            DaemonSet(*_split(key), spec, Constraints.of(spec)) for key, spec in sorted(store.all("DaemonSet").items())
        ]
        self._namespaces: dict[str, Json] = store.all("Namespace")
        self._modes: list[tuple[str, Json]] = [each for modes in store.all(REGISTRATION).values() for each in modes]
        self._budgets: dict[str, list[Budget]] = defaultdict(list)
        for key, budget in sorted(store.all("PodDisruptionBudget").items()):
            self._budgets[_split(key)[0]].append(budget)
        self._covering: dict[object, list[Budget]] = {}
        self._daemon_requests: dict[str, Counter[str]] = {}

        self.accelerator_nodes = self._accelerator_nodes()
        self.requested: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))  # by node
        self.repelling: set[bytes] = set()  # the required anti-affinity of every bound pod
        self.lowest_priority: dict[str, int] = {}  # of each node's pods
        self.rescued: dict[Workload, float] = {}  # those that were rescued in the last day, and when that day ends
        self.pending: list[ScannedPod] = []
        self.retired: list[ScannedPod] = []
        self.annotated: list[ScannedPod] = []  # that ask for a device by one of our annotations
        pods = store.all("Pod")
        for key in sorted(pods):
            self._add_pod(key, pods[key])

    def _accelerator_nodes(self) -> dict[str, AcceleratorNode]:
        policy, prices = self.policy, self.prices.hourly
        pod_events = {claim.node: claim.last_pod_event for claim in self.nodeclaims.values()}
        return {
            name: AcceleratorNode(
                node, accelerator, policy.pool_of(node), prices.get(node.instance_type), pod_events.get(name)
            )
            for name, node in self.nodes.items()
            if (accelerator := policy.accelerator_of(node))
        }

    def _add_pod(self, key: str, summary: PodSummary) -> None:
        pod, is_active = ScannedPod(key, summary, self.reader), summary.is_active
        if each := self.accelerator_nodes.get(summary.node):
            (each.pods if is_active else each.past_pods).append(pod)
        if is_active and _ASKS_BY_ANNOTATION.search(summary.metadata):
            self.annotated.append(pod)
        if is_active and summary.spec.retired:
            self.retired.append(pod)
        if is_active and not summary.node:
            self.pending.append(pod)
        if _RESCUED in summary.metadata and RESCUED in pod.record:  # the first test saves reading every pod
            self._note_rescue(pod)
        if summary.trouble.ended or not summary.node:  # a terminating pod still has its room
            return
        if summary.spec.repels:
            self.repelling.add(summary.spec.repels)
        priority = summary.spec.priority
        self.lowest_priority[summary.node] = min(priority, self.lowest_priority.get(summary.node, priority))
        requested = self.requested[summary.node]
        for resource, amount in summary.spec.requests:
            requested[resource] += amount

    def _note_rescue(self, pod: ScannedPod) -> None:
        until = (pod.summary.created or self.now) + _RESCUE_COUNTS_SECONDS
        if until > self.rescued.get(pod.workload, self.now):
            self.rescued[pod.workload] = until

    @cached_property
    def readiness(self) -> Counter[tuple[str | None, bool]]:
        """Karpenter's initialised nodes, by NodePool and by whether they are Ready."""
        counted = filter(is_initialized, self.nodes.values())
        return Counter((node.labels.get(NODEPOOL_LABEL), node.is_ready) for node in counted)

    def daemon_requests(self, node: Node) -> Counter[str]:
        if node.name not in self._daemon_requests:
            running = (Counter(pod_requests(it.spec)) for it in self.daemonsets if it.constraints.can_run_on(node))
            self._daemon_requests[node.name] = sum(running, Counter[str]())
        return self._daemon_requests[node.name]

    def knows(self, kind: str) -> bool:
        return kind in self.found.known

    def volumes_of(self, pod: ScannedPod) -> list[PodVolume]:
        return list(volumes_of(pod.spec, pod.namespace, self.snapshot))

    def unread_volume_kinds(self, pod: ScannedPod) -> list[str]:
        """Return the kinds that weren't read, if it isn't known where one of the pod's volumes can be mounted."""
        if all(volume.topology is not None for volume in self.volumes_of(pod)):
            return []
        return [kind.name for kind in (VOLUME_CLAIM, VOLUME, STORAGE_CLASS) if not self.knows(kind.name)]

    @property
    def sees_every_place(self) -> bool:
        """False if nodes or NodePools are known to be missing."""
        lacks_nodepools = self.policy.inventory.karpenter and not self.knows("NodePool")
        return not lacks_nodepools and self.found.forbidden.isdisjoint({"Node", "NodePool"})

    def is_past_startup(self, since: float | None) -> bool:
        return since is None or self.now - since >= self.startup_seconds

    @property
    def is_not_installed(self) -> bool:
        return self.knows(REGISTRATION) and not self._modes

    def labels_of(self, namespace: str) -> Json:
        return self._namespaces.get(namespace) or {}

    def mode_of(self, namespace: str) -> str | None:
        """None if the namespace wasn't seen."""
        if (labels := self._namespaces.get(namespace)) is None:
            return None
        if self._modes:  # they also know a default mode for the whole cluster
            return mode_of(labels, self._modes)
        return str(labels[MODE_LABEL]) if labels.get(MODE_LABEL) in MODES else "off"

    def budgets_of(self, pod: ScannedPod) -> list[Budget]:
        if (key := (pod.namespace, pod.summary.metadata)) not in self._covering:
            labels, budgets = pod.metadata.get("labels") or {}, self._budgets.get(pod.namespace, ())
            self._covering[key] = [each for each in budgets if label_selector_matches(each.selector, labels)]
        return self._covering[key]


def is_initialized(node: Node) -> bool:
    """Karpenter has seen its node get Ready, with all its resources."""
    return node.labels.get("karpenter.sh/initialized") == "true"


def _split(key: str) -> tuple[str, str]:
    namespace, _, name = key.partition("/")
    return namespace, name
