"""The pods that a pod's required pod affinity ties it to.

Each term of the affinity keeps the pod to the nodes that share a label's value with the node of a matching pod. A term
that chooses namespaces by their labels is left out, since those namespaces may not have been read.
"""

from typing import NamedTuple

from webhook.kube import Json, dig
from webhook.kube.selectors import HOSTNAME, REQUIRED, Requirement
from webhook.pending.lookups import Lookups
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import brief, listed


class Tie(NamedTuple):
    """One term of the affinity."""

    topology_key: str
    selector: Json
    partners: list[Pod]  # those that match, and have a node

    def as_requirement(self, state: ClusterState) -> Requirement | None:
        """Return what the term asks of a node, or None if it has no partner, or a partner's node is not known."""
        values = set()
        for partner in self.partners:
            node = state.nodes.get(partner.node_name)
            if node is None or self.topology_key not in node.labels:
                return None
            values.add(node.labels[self.topology_key])
        return Requirement(self.topology_key, "In", sorted(values)) if values else None

    def in_words(self) -> str:
        place = "the node" if self.topology_key == HOSTNAME else f"the {brief(self.topology_key)}"
        if not self.partners:
            return f"its pod affinity ties it to {place} of a pod {self._selector_in_words()}, and none is seen to run"
        names = listed([partner.id for partner in self.partners], 2)
        nodes = listed([partner.node_name for partner in self.partners], 2)
        noun = "the pod" if len(self.partners) == 1 else "one of the pods"
        return f"its pod affinity ties it to {place} of {noun} {names} (on {nodes})"

    def _selector_in_words(self) -> str:
        labels = [f"{key}={value}" for key, value in (self.selector.get("matchLabels") or {}).items()]
        expressions = [str(Requirement.of(raw)) for raw in self.selector.get("matchExpressions") or ()]
        return f"with {listed(labels + expressions)}" if labels or expressions else "that it selects"


def affinity_terms(spec: object) -> list[Json]:
    """Return the terms of the required pod affinity whose namespaces are known."""
    terms = dig(spec, "affinity", "podAffinity", REQUIRED) or ()
    return [term for term in terms if term.get("namespaceSelector") is None]


def namespaces_of(term: Json, own_namespace: str) -> list[str]:
    namespaces = term.get("namespaces")
    if namespaces and isinstance(namespaces, list):
        return [str(namespace) for namespace in namespaces]
    return [own_namespace]


def ties_of(pod: Pod, lookups: Lookups) -> list[Tie]:
    ties = []
    for term in affinity_terms(pod.spec):
        selector = term.get("labelSelector")
        partners = []
        for namespace in namespaces_of(term, pod.namespace):
            partners += lookups.bound_pods(namespace, selector)
        ties.append(Tie(term.get("topologyKey") or "", selector or {}, partners))
    return ties
