"""Which nodes a pod spec allows, by its node selector, required node affinity and tolerations.

This is the quick question about one existing node. `capacity.fit` also weighs requests, volumes and new nodes.
"""

from collections.abc import Iterable
from typing import NamedTuple

from webhook.kube.selectors import Selection, required_terms
from webhook.kube.snapshot import Node
from webhook.kube.taints import Taint, Tolerations
from webhook.kube.wire import PodSpec


class Constraints(NamedTuple):
    selection: Selection
    tolerations: Tolerations

    @classmethod
    def of(cls, spec: PodSpec) -> "Constraints":
        """Read the spec as it is stored, with whatever accelgate added to it."""
        selection = Selection.of(spec, required_terms(spec))
        return cls(selection, Tolerations(spec.get("tolerations") or ()))

    def selects(self, node: Node) -> bool:
        return self.selection.admits(node.name, node.labels)

    def stopped_by(self, taints: Iterable[Taint]) -> list[Taint]:
        return self.tolerations.stopped_by(taints)

    def can_run_on(self, node: Node) -> bool:
        return self.selects(node) and not self.stopped_by(node.lasting_taints)
