"""Pods and DaemonSets as the scan's rules see them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from webhook.decision.existing import Running
from webhook.decision.record import RECORD, parse_record
from webhook.kube import Json, dig
from webhook.kube.pods import controller_of, workload_of
from webhook.kube.selectors import Selection, required_terms
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint, Tolerations
from webhook.kube.wire import Metadata, Owner, PodSpec
from webhook.state.pod_reader import PodReader, Reading, Replacement, patched_spec
from webhook.state.pod_summary import PodSummary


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


class ScannedPod:
    __slots__ = ("_kept", "_reader", "id", "summary")

    def __init__(self, key: str, summary: PodSummary, reader: PodReader) -> None:
        self.id, self.summary, self._reader = key, summary, reader
        self._kept: Reading | None = None

    @property
    def _reading(self) -> Reading:
        if self._kept:
            return self._kept
        reading = self._reader.read(self.id, self.summary)
        self._kept = reading if reading.is_kept else None
        return reading

    @property
    def namespace(self) -> str:
        return self.id.partition("/")[0]

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]

    @property
    def running(self) -> Running:
        """It is shared with the pods that are like this one, so it has neither its name nor its node."""
        return self._reading.running

    @property
    def replacement(self) -> Replacement:
        return self._reader.replacement(self._reading)

    @property
    def admitted_anew(self) -> Running:
        """With the spec that `redirect` would give its replacement in a namespace of that mode, or else `enforce`."""
        return self._reader.admitted_anew(self._reading)

    def could_return_to(self, node: Node) -> bool:
        """Whether its replacement could run there."""
        return _constraints_anew(self.replacement.spec, self.replacement.spec_patch).can_run_on(node)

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
        return self.summary.spec.priority

    @property
    def volumes(self) -> list[Json]:
        return list(dig(self.spec, "volumes") or ())

    @property
    def workload(self) -> Workload:
        kind, name = workload_of(self.metadata) or ("", "")
        return _shared_workload(kind or "Pod", self.namespace, name or self.name)


_shared_workload = lru_cache(4096)(Workload)


@lru_cache(256)
def _constraints_anew(spec: bytes, patch: bytes) -> Constraints:
    return Constraints.of(patched_spec(spec, patch))
