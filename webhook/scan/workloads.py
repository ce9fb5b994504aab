"""Pods and DaemonSets as the scan's rules see them."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import jsonpatch
import orjson

from webhook.decision.exemptions import names_its_own_node
from webhook.decision.existing import Running, read_running, resubmitted
from webhook.decision.record import RECORD, parse_record
from webhook.decision.result import ENFORCE, Decision
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, workload_of
from webhook.kube.selectors import Selection, required_terms
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.taints import Taint, Tolerations
from webhook.kube.wire import Metadata, Owner, PodSpec
from webhook.policy.model import Policy
from webhook.scan.pod_summary import PodSummary

_MOST_UNPACKED = 1024  # more than a node has pods
_MOST_JUDGED = 4096


class Workload(NamedTuple):
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


class Constraints(NamedTuple):
    """Where a pod spec lets its pod run, with whatever accelgate added to it."""

    selection: Selection
    tolerations: Tolerations

    @classmethod
    def of(cls, spec: PodSpec) -> "Constraints":
        return cls(Selection.of(spec, required_terms(spec)), Tolerations(spec.get("tolerations") or ()))

    def selects(self, node: Node) -> bool:
        return self.selection.admits(node.name, node.labels)

    def stopped_by(self, taints: Iterable[Taint]) -> list[Taint]:
        return self.tolerations.stopped_by(taints)

    def can_run_on(self, node: Node) -> bool:
        return self.selects(node) and not self.stopped_by(node.lasting_taints)


class DaemonSet(NamedTuple):
    namespace: str
    name: str
    spec: PodSpec
    constraints: Constraints

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def workload(self) -> Workload:
        return Workload("DaemonSet", self.namespace, self.name)


class Replacement(NamedTuple):
    """What admission would do with a pod's replacement. The patch is left out: a fence is large."""

    decision: Decision
    is_patched: bool


class PodReader:
    """Unpacks pods as they are needed, and keeps only the latest."""

    def __init__(self, policy: Policy, snapshot: Snapshot, mode_of: Callable[[str], str | None], now: float) -> None:
        def unpack(key: str, summary: PodSummary) -> Running:
            namespace, _, name = key.partition("/")
            metadata = orjson.loads(summary.metadata) | {"name": name, "namespace": namespace}
            spec = orjson.loads(summary.spec.packed) | ({"nodeName": summary.node} if summary.node else {})
            return read_running({"metadata": metadata, "spec": spec}, namespace, policy, snapshot)

        self._policy, self._snapshot, self._mode_of, self._now = policy, snapshot, mode_of, now
        self.unpack: Callable[[str, PodSummary], Running] = lru_cache(_MOST_UNPACKED)(unpack)
        self._judged: dict[object, Replacement] = {}
        self._admitted: dict[object, Running] = {}

    def replacement(self, pod: "ScannedPod") -> Replacement:
        if (known := self._judged.get(key := pod.likeness)) is None:
            if len(self._judged) >= _MOST_JUDGED:
                self._judged.clear()
            decision = self._decide(pod)
            known = self._judged[key] = Replacement(decision._replace(patch=[]), bool(decision.patch))
        return known

    def _decide(self, pod: "ScannedPod") -> Decision:
        mode = self._mode_of(pod.namespace) or ENFORCE
        return pod.running.replacement(self._policy, self._snapshot, mode, self._now)

    def admitted_anew(self, pod: "ScannedPod") -> Running:
        if (known := self._admitted.get(key := pod.likeness)) is None:
            if len(self._admitted) >= _MOST_UNPACKED:
                self._admitted.clear()
            raw = orjson.loads(orjson.dumps(resubmitted(pod.raw)[0]))
            jsonpatch.apply_patch(raw, self._decide(pod).patch, in_place=True)
            known = self._admitted[key] = read_running(raw, pod.namespace, self._policy, self._snapshot)
        return known


class ScannedPod:
    __slots__ = ("_reader", "id", "summary")

    def __init__(self, key: str, summary: PodSummary, reader: PodReader) -> None:
        self.id, self.summary, self._reader = key, summary, reader

    @property
    def namespace(self) -> str:
        return self.id.partition("/")[0]

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]

    @property
    def running(self) -> Running:
        return self._reader.unpack(self.id, self.summary)

    @property
    def replacement(self) -> Replacement:
        return self._reader.replacement(self)

    @property
    def admitted_anew(self) -> Running:
        """Its replacement, as `redirect` would patch it in a namespace of that mode, and `enforce` in any other."""
        return self._reader.admitted_anew(self)

    @property
    def metadata(self) -> Metadata:
        return self.running.view.metadata

    @property
    def spec(self) -> PodSpec:
        return self.running.view.spec

    @property
    def raw(self) -> Json:
        return {"metadata": self.metadata, "spec": self.spec}

    @property
    def annotations(self) -> Mapping[str, str]:
        return self.running.view.annotations

    @property
    def record(self) -> dict[str, str]:
        """What admission noted of its changes."""
        return parse_record(self.annotations.get(RECORD) or "")

    @property
    def owner(self) -> Owner:
        return controller_of(self.metadata) or {}

    @property
    def priority(self) -> int:
        return int(dig(self.spec, "priority") or 0)

    @property
    def volumes(self) -> list[Json]:
        return list(dig(self.spec, "volumes") or ())

    @property
    def likeness(self) -> object:
        """The same for pods that admission can't tell apart."""
        is_special = self.running.is_mirror or names_its_own_node(self.metadata)
        return self.id if is_special else (self.namespace, self.summary.metadata, self.summary.spec.packed)

    @property
    def workload(self) -> Workload:
        kind, name = workload_of(self.metadata) or ("", "")
        return _shared_workload(kind or "Pod", self.namespace, name or self.name)


_shared_workload = lru_cache(_MOST_JUDGED)(Workload)
