"""Unpacks and judges pods: once for all that are alike, and in the monitor only again when something has changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, cast

import jsonpatch
import orjson

from webhook.capacity.fit import fit
from webhook.capacity.pools import Source
from webhook.decision.exemptions import ALLOW_UNTIL, names_its_own_node
from webhook.decision.existing import Running, read_running
from webhook.decision.neighbours import Neighbours
from webhook.decision.result import ENFORCE, Code, Decision
from webhook.kube import Json
from webhook.kube.pods import MIRROR_ANNOTATION
from webhook.kube.selectors import HOSTNAME, NODE_NAME
from webhook.kube.snapshot import Snapshot
from webhook.kube.wire import PodSpec
from webhook.policy.model import Policy
from webhook.state.pod_summary import PodSummary, has_persistent_volumes

_MOST_RECENT = 1024  # more than a node has pods
_MOST_PATCHED = 256
_MOST_KEPT_BYTES = 5 * 2**20  # of packed pods, which take about six times as much once they are read
_BYTES_OF_A_READING = 300  # beside its metadata and its spec
_MIRROR = MIRROR_ANNOTATION.encode()
_DOUBTS = (Code.SOFT, Code.NO_SAFE_FENCE, Code.MAY_STAY_PENDING, Code.NO_CPU_NODES)


class Replacement(NamedTuple):
    """What admission would do with a pod's replacement."""

    decision: Decision  # without its patch
    is_patched: bool
    spec: bytes
    spec_patch: bytes  # a fence is large, so pods that get the same one share it

    @property
    def is_softly_fenced(self) -> bool:
        return self.decision.verdict.is_fenced and bool(self.doubt)

    @property
    def is_firmly_fenced(self) -> bool:
        return self.decision.verdict.is_fenced and not self.doubt

    @property
    def doubt(self) -> str:
        """Why its fence would be soft."""
        return next((reason.cause for reason in self.decision.reasons if reason.code is Code.SOFT), "")


class _Likeness(NamedTuple):
    namespace: str
    mode: str
    metadata: bytes
    spec: bytes
    name: str  # these two are empty unless admission looks at them
    node: str


@dataclass(slots=True, eq=False)
class Reading:
    """What is known of all the pods that admission can't tell apart."""

    running: Running
    likeness: _Likeness
    is_kept: bool = False  # for as long as the reader is; the others are dropped when they haven't been used lately
    replacement: Replacement | None = None
    rests_on_nodes: bool = False  # its replacement is fenced, though no lasting pool is sure to take it


@dataclass
class Memory:
    """What one turn of the monitor leaves for the next. It holds while the policy and the pools are the same."""

    policy: Policy | None = None
    device_classes: Json = field(default_factory=dict)
    readings: dict[_Likeness, Reading] = field(default_factory=dict)

    def policy_for(self, policy: Policy, snapshot: Snapshot) -> Policy:
        """The last turn's if it is equal, since the readings refer to its accelerators. Otherwise they are dropped."""
        classes = snapshot.all("DeviceClass")
        if not (self.policy and _basis(self.policy) == _basis(policy) and self.device_classes == classes):
            self.policy, self.device_classes, self.readings = policy, classes, {}
        return self.policy


def _basis(policy: Policy) -> object:
    settings = policy.settings  # whether a key was written counts too
    return settings, settings.model_fields_set, policy.own_namespace, policy.inventory._replace(last_seen=())


def _lasts(reading: Reading) -> bool:
    """Not if it rests on what changes under one policy: claims, volumes, nodes, room in a pool, or the time."""
    view, demand = reading.running.view, reading.running.demand
    if reading.likeness.name or view.spec.get("resourceClaims"):
        return False
    if reading.replacement is None:
        return True
    reasons = reading.replacement.decision.reasons
    return not (
        demand.accelerators
        or reading.rests_on_nodes
        or has_persistent_volumes(view.spec)
        or any(Neighbours.of(view.spec))
        or ALLOW_UNTIL in view.annotations
        or any(need.key in (HOSTNAME, NODE_NAME) for need in view.selection.requirements)
        or any(reason.code in _DOUBTS for reason in reasons)
    )


class PodReader:
    def __init__(
        self, policy: Policy, snapshot: Snapshot, mode_of: Callable[[str], str | None], now: float, memory: Memory
    ) -> None:
        self._policy, self._snapshot, self._mode_of, self._now = policy, snapshot, lru_cache(None)(mode_of), now
        # What this reader doesn't use is gone with it.
        self._earlier, self._kept = memory.readings, dict[_Likeness, Reading]()
        memory.readings = self._kept
        self._room = _MOST_KEPT_BYTES
        self._specs: dict[bytes, Json] = {}  # of the kept readings, which share them
        self._recent = lru_cache(_MOST_RECENT)(self._unpack)

    def read(self, key: str, summary: PodSummary) -> Reading:
        namespace, _, name = key.partition("/")
        is_itself = _MIRROR in summary.metadata or names_its_own_node({"name": name})
        identity = (name, summary.node) if is_itself else ("", "")
        mode = self._mode_of(namespace) or ENFORCE
        likeness = _Likeness(namespace, mode, summary.metadata, summary.spec.packed, *identity)
        return self._kept.get(likeness) or (self._keep(likeness) if self._room > 0 else self._recent(likeness))

    def _keep(self, likeness: _Likeness) -> Reading:
        reading = self._earlier.pop(likeness, None)
        if not (reading and _lasts(reading)):
            reading = self._unpack(likeness)
        self._room -= _BYTES_OF_A_READING + len(likeness.metadata)
        if likeness.node or likeness.spec not in self._specs:
            self._room -= len(likeness.spec)
        if not likeness.node:
            self._specs.setdefault(likeness.spec, dict(reading.running.view.spec))
        reading.is_kept, self._kept[likeness] = True, reading
        return reading

    def _unpack(self, likeness: _Likeness) -> Reading:
        metadata = orjson.loads(likeness.metadata) | {"name": likeness.name, "namespace": likeness.namespace}
        spec = self._specs.get(likeness.spec) or orjson.loads(likeness.spec)
        raw = {"metadata": metadata, "spec": spec | {"nodeName": likeness.node} if likeness.node else spec}
        return Reading(read_running(raw, likeness.namespace, self._policy, self._snapshot), likeness)

    def replacement(self, reading: Reading) -> Replacement:
        if reading.replacement is None:
            decision = reading.running.replacement(self._policy, self._snapshot, reading.likeness.mode, self._now)
            packed = orjson.dumps([operation for operation in decision.patch if operation["path"].startswith("/spec")])
            reading.replacement = Replacement(
                decision._replace(patch=[]), bool(decision.patch), reading.likeness.spec, _shared(packed)
            )
            reading.rests_on_nodes = decision.verdict.is_fenced and not self._has_a_lasting_pool(reading)
        return reading.replacement

    def _has_a_lasting_pool(self, reading: Reading) -> bool:
        """Without one, a firm fence rests on a running node, or on a group that cluster-autoscaler still lists."""
        needs = reading.running.view.needs()
        pools = (pool for pool in self._policy.cpu_places if pool.source is not Source.REMEMBERED)
        return any(fit(needs, pool).is_sure_but_for_room for pool in pools)

    def admitted_anew(self, reading: Reading) -> Running:
        view, replacement = reading.running.view, self.replacement(reading)
        raw = {"metadata": view.metadata, "spec": patched_spec(replacement.spec, replacement.spec_patch)}
        return read_running(raw, view.namespace, self._policy, self._snapshot)


@lru_cache(_MOST_PATCHED)
def _shared(packed: bytes) -> bytes:
    """orjson's own result holds on to a buffer several times its size."""
    return bytes(memoryview(packed))


@lru_cache(_MOST_PATCHED)
def patched_spec(spec: bytes, patch: bytes) -> PodSpec:
    pod = jsonpatch.apply_patch({"spec": orjson.loads(spec)}, orjson.loads(patch), in_place=True)
    return cast(PodSpec, pod["spec"])
